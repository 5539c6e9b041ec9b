"""A user's own data and loss for a pretrained language model: `task:` together with `model.pretrained`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.datasets import TokenizerAlone
from trainkit.data.io.sources import Sources
from trainkit.tasks import custom
from trainkit.tasks.base import BuildModel, PreparedTask
from trainkit.tasks.language.model import LanguageModel, language_assets, language_shapes
from trainkit.tasks.language.token_loss import token_task_without_data
from trainkit.training.task import LanguageTask, Task


class CustomLanguageModel(LanguageModel):
    def task_on_own_data(self, config: Config, data: TokenizerAlone) -> Task:
        return _construct(self.own_code(config, str(config.task)), config, data, lambda: self.model)


def prepare(config: Config, data: TokenizerAlone, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    task = _construct(code[str(config.task)], config, data, lambda: build(shapes))
    return replace(
        custom.prepared(task),
        label_schema_sha256=data.tokenizer.sha256,
        assets=language_assets(data.tokenizer, data.prompting),
        shapes=shapes,
    )


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> None:
    """Other data is scored as conversations or as text."""


def _construct(code: Code, config: Config, data: TokenizerAlone, build: Callable[[], nn.Module]) -> Task:
    # It compiles the template, and refuses a model that has none. So it is made once, and only if it is used.
    get_prompter = functools.cache(lambda: ChatPrompter(data.tokenizer, data.prompting))

    def encode_chat(messages: Sequence[Mapping[str, Any]]) -> list[int]:
        prompter = get_prompter()
        return prompter.encode(prompter.text(list(messages), for_reply=messages[-1]["role"] != "assistant"))

    offered = {"tokenizer": data.tokenizer.backend, "encode_chat": encode_chat, "context": config.model.context}
    task = custom.construct(code, config.args, offered)
    if not isinstance(task, LanguageTask) or type(task).build_model is not LanguageTask.build_model:
        raise InputError(
            f"With a model.pretrained, {code.spec} should subclass trainkit.LanguageTask and define no build_model. "
            "To change the model, name a function in model.edit."
        )
    task.build_pretrained = build
    return task


MODEL = CustomLanguageModel
without_data = token_task_without_data
