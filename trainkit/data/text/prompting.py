"""How a language model is prompted, and where its text ends. It is stored with the tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from trainkit.base.files import check_schema, json_bytes
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.tokenizer import Tokenizer

FILE = "prompting.json"


@dataclass(frozen=True)
class Prompting:
    start_token: int  # used in place of an empty prompt
    stop_tokens: list[int] = field(default_factory=list)
    never: list[int] = field(default_factory=list)  # suppressed when generating: the model was not trained on them
    prefix: list[int] = field(default_factory=list)  # goes before every plain prompt, as Llama's BOS token does
    special_tokens: dict[str, str] = field(default_factory=dict)  # `eos_token` and the like, which templates use
    chat_template: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # the base model's defaults, as transformers names them

    schema: ClassVar[int] = 2

    @property
    def text_prefix(self) -> list[int]:
        """What each document and each window of training text starts with."""
        return self.prefix

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        record = json.loads(content)
        check_schema(record, Prompting.schema, Path(FILE))
        record.pop("schema", None)
        return cls(**record)

    def to_bytes(self) -> bytes:
        record = {"schema": self.schema} | asdict(self)
        return json_bytes({name: value for name, value in record.items() if value or name != "sampling"})

    def ids(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        return self.prefix + tokenizer.encode(prompt) or [self.start_token]


def stored_tokenizer(assets: Mapping[str, bytes]) -> tuple[Tokenizer, Prompting] | tuple[None, None]:
    """Those that the model already has."""
    if not assets:
        return None, None
    return Tokenizer(assets[tokenizers.FILE].decode()), Prompting.from_bytes(assets[FILE])
