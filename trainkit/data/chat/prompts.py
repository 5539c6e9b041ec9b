"""Files of prompts, with or without their replies: records in any layout that training reads, or plain lines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainkit.data.chat.conversations import Conversation, RecordReader, has_prompt
from trainkit.data.io.records import Record, first_record_in, is_named_as_records, read_records
from trainkit.data.io.text_files import open_text, refuse_nul

EXAMPLE = '{"prompt": "..."}'
REPLY_TOKENS = 256  # where there are no references
MOST_REPLY_TOKENS = 2048


@dataclass(frozen=True)
class Prompt:
    place: str  # its file and line
    record: Record
    conversation: Conversation  # the messages before the reply
    reference: str | None

    @staticmethod
    def of(place: str, record: Record) -> "Prompt":
        return Prompt(place, record, *RecordReader(record, place).question())

    @staticmethod
    def of_last_trained_reply(place: str, record: Record) -> "Prompt":
        """A conversation may go on after that reply."""
        whole = RecordReader(record, place).conversation()
        replies = {turn for turn, message in enumerate(whole.messages) if message["role"] == "assistant"}
        turn = max(replies - whole.untrained, default=len(whole.messages) - 1)
        return Prompt(place, record, Conversation(whole.messages[:turn], whole.tools), whole.messages[turn]["content"])

    @property
    def text(self) -> str:
        """The last message."""
        return str(self.conversation.messages[-1]["content"])


def reply_limit(longest_reference: int) -> int:
    """In tokens: where to cut a generated reply."""
    return (
        min(MOST_REPLY_TOKENS, 8 * math.ceil(1.25 * longest_reference / 8 + 1)) if longest_reference else REPLY_TOKENS
    )


def has_plain_lines(path: Path, name: str, encoding: str | None) -> bool:
    return not is_named_as_records(path, name) and not has_prompt(first_record_in(path, encoding, has_prompt))


def prompt_records(path: Path, name: str, encoding: str | None) -> Iterator[tuple[str, Record]]:
    """Each with its place. A blank line is no prompt."""
    if not has_plain_lines(path, name, encoding):
        yield from read_records(path, encoding, EXAMPLE, has_prompt)
        return
    with open_text(path, encoding) as lines:
        for number, line in enumerate(lines, start=1):
            refuse_nul(line, path)
            if line.strip():
                yield f"{path}:{number}", {"prompt": line.rstrip("\n")}
