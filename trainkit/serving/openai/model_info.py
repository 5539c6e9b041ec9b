"""The language models of one server, and which of them a request names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainkit.base.console import join_names
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.serving.openai.errors import RequestError
from trainkit.serving.openai.tool_calls import CallFormat

_RUN_ID = re.compile(r"(.+)_seed\d+_\d{14}.*")


@dataclass(frozen=True)
class ModelInfo:
    """What reading a request, and wording its answer, need to know of the model."""

    name: str
    tokenizer: Tokenizer
    prompting: Prompting
    context: int  # tokens
    slides: bool  # a model trained here slides its window past its context length, as `sample` does
    adapter: int = 0  # its number among the models that share the base

    @cached_property
    def prompter(self) -> ChatPrompter:
        if self.prompting.chat_template is None:
            text = f"{self.name} has no chat template: it only continues text. Use /v1/completions."
            raise RequestError(text, "messages")
        return ChatPrompter(self.tokenizer, self.prompting)

    @cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self.prompter)

    def answers_to(self, name: str) -> bool:
        """Also a model folder's path, and a start of a run's id that has the run's whole name."""
        run = _RUN_ID.fullmatch(self.name)
        is_run = bool(run and self.name.startswith(name) and name.startswith(run[1]))
        return is_run or Path(name).name == Path(self.name).name


def named(models: Sequence[ModelInfo], name: str | None) -> ModelInfo:
    found = [model for model in models if model.name == name]
    found = found or [model for model in models if not name or model.answers_to(name)]
    if len(found) == 1:
        return found[0]
    served = join_names([model.name for model in found or models], 12)
    if found:
        raise RequestError(f"This server has several models. Set `model` to one of: {served}.", "model")
    raise RequestError(f"This server serves {served}, and has no model {name!r:.200}.", "model", "model_not_found", 404)
