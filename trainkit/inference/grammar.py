"""Constrained decoding, through llguidance: the tokens that keep a reply within a JSON schema or a regex."""

import functools
import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.errors import InputError, first_line
from trainkit.base.extras import import_extra
from trainkit.data.text.tokenizer import Tokenizer

# With free whitespace, a small model can write nothing else until its tokens run out.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SIMPLIFY = "Use fewer alternatives: under 2,000 at any one place."


class Grammar:
    """The state of one reply."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self, size: int) -> Tensor:
        mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        self._check()
        return F.pad(mask, (0, size - len(mask)))

    def accept(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The reply cannot go on in the format asked for ({_reason(self._matcher)}). {_SIMPLIFY}")


def compile_grammar(tokenizer: Tokenizer, stops: list[int], kind: str, source: Any, field: str) -> Grammar:
    """`kind` is json_schema, regex or choice. `field` is the request's, for messages."""
    matcher_class = import_extra("llguidance", "json", field).LLMatcher
    try:
        if kind == "json_schema":
            text = matcher_class.grammar_from_json_schema(source, defaults=_COMPACT)
        elif kind == "regex":
            text = matcher_class.grammar_from_regex(source)
        else:
            text = matcher_class.grammar_from_lark(f"start: {' | '.join(map(json.dumps, source))}")
        matcher = matcher_class(_vocabulary(tokenizer, tuple(stops)), text, log_level=0)
    except ValueError as error:
        raise InputError(f"{field} cannot be enforced with this model ({first_line(error)}).") from None
    if matcher.is_error():
        raise InputError(f"{field} cannot be enforced ({_reason(matcher)}).")
    trial = matcher.deep_copy()
    trial.compute_logit_bias()  # the limits on a grammar's size are checked only here
    if trial.is_error():
        raise InputError(f"{field} is too large to enforce ({_reason(trial)}). {_SIMPLIFY}")
    return Grammar(matcher)


@functools.lru_cache(8)
def _vocabulary(tokenizer: Tokenizer, stops: tuple[int, ...]) -> Any:
    import llguidance

    return llguidance.LLTokenizer(tokenizer.definition, eos_token=list(stops) or tokenizer.end_of_text)


def _reason(matcher: Any) -> str:
    return " ".join(matcher.get_error().split())[:300]
