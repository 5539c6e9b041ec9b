"""How a language model is prompted, and where its text ends. It is stored with the tokenizer."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainkit.base.files import check_schema, json_bytes
from trainkit.data.tokenizer import Tokenizer

FILE = "prompting.json"
SCHEMA = 1


@dataclass(frozen=True)
class Prompting:
    start_token: int  # used in place of an empty prompt
    stop_tokens: list[int] = field(default_factory=list)
    never: list[int] = field(default_factory=list)  # suppressed when generating: the model was not trained on them
    prefix: list[int] = field(default_factory=list)  # goes before every plain prompt, as Llama's BOS token does
    special_tokens: dict[str, str] = field(default_factory=dict)  # `eos_token` and the like, which templates use
    chat_template: str | None = None

    @staticmethod
    def from_bytes(content: bytes) -> "Prompting":
        check_schema(record := json.loads(content), SCHEMA, Path(FILE))
        return Prompting(**{name: value for name, value in record.items() if name != "schema"})

    def to_bytes(self) -> bytes:
        return json_bytes({"schema": SCHEMA, **asdict(self)})

    def ids(self, tokenizer: Tokenizer, prompt: str) -> list[int]:
        return self.prefix + tokenizer.encode(prompt) or [self.start_token]
