"""The reward of grpo.yaml. A function asks by name for what it needs: `reply`, `reference`, or a record's field."""

import re


def short_answer(reply: str, reference: str) -> float:
    """1 for the reference itself. A sentence that contains its words gets a part of that, and more if it is shorter."""
    if reply.strip() == reference:
        return 1.0
    said, wanted = (re.findall(r"\w+", text.lower()) for text in (reply, reference))
    return 0.9 * 2 * len(set(said) & set(wanted)) / (len(said) + len(wanted))
