"""How a language model is prompted, and where its text ends. It is stored with the tokenizer."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainkit.base.files import check_schema, json_bytes
from trainkit.data.text.tokenizer import Tokenizer

FILE = "prompting.json"
SCHEMA = 2


@dataclass(frozen=True)
class Prompting:
    start_token: int  # used in place of an empty prompt
    stop_tokens: list[int] = field(default_factory=list)
    never: list[int] = field(default_factory=list)  # suppressed when generating: the model was not trained on them
    prefix: list[int] = field(default_factory=list)  # goes before every plain prompt, as Llama's BOS token does
    special_tokens: dict[str, str] = field(default_factory=dict)  # `eos_token` and the like, which templates use
    chat_template: str | None = None
    sampling: dict[str, Any] = field(
        default_factory=dict
    )  # the pretrained model's defaults, as transformers names them
    schema: int = SCHEMA

    @property
    def is_first_release(self) -> bool:
        """Whether it is from a run of format 1, whose data must give the very tokens that it gave then."""
        return self.schema == 1

    @property
    def text_prefix(self) -> list[int]:
        """What each document and each window of training text starts with."""
        return [] if self.is_first_release else self.prefix

    @staticmethod
    def from_bytes(content: bytes) -> "Prompting":
        check_schema(record := json.loads(content), SCHEMA, Path(FILE))
        return Prompting(**record)

    def to_bytes(self) -> bytes:
        record = {"schema": self.schema} | asdict(self)
        return json_bytes({name: value for name, value in record.items() if value or name != "sampling"})

    def ids(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        return self.prefix + tokenizer.encode(prompt) or [self.start_token]
