"""What the tasks of language models share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainkit.base.errors import InputError
from trainkit.config.changes import overridden
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides, absolute, load_config
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.chat.dataset import ChatData
from trainkit.data.datasets import stored_prompting
from trainkit.data.io.sources import gather
from trainkit.data.order import Indices
from trainkit.data.text import prompting as promptings
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.corpus import TextData
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.inference.generate import Generator
from trainkit.inference.reply import Settings
from trainkit.inference.sampling import Sampling
from trainkit.models.families import family_of
from trainkit.runs.locate import PathLike, short_path
from trainkit.runs.metrics import MAX_EXPONENT
from trainkit.tasks.base import PreparedTask
from trainkit.tasks.language.prompt_files import Replier
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import Task

PREDICTED_TOKENS = 400  # in a reply at most, unless the run's own limit is higher
_REPLY_LIMIT = "train.max_reply_tokens"


class LanguageModel(LoadedModel):
    next_command: ClassVar[tuple[str, ...]] = ("sample", "--tokens", "1000", "--seed", "1")
    expects_chat = False  # whether it was trained on chats

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.assets[tokenizers.FILE].decode())

    @cached_property
    def prompting(self) -> Prompting:
        return stored_prompting(self.assets)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.model)

    def sample(
        self,
        prompt: str = "",
        tokens: int = 400,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The continuation of `prompt`: `tokens` tokens, or fewer if the model generates a stop token."""
        return "".join(self.stream(prompt, tokens, Sampling(temperature, top_k, top_p, seed)))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        tokens: int = 400,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The assistant's reply to a user's message, or to a list of messages, each with `role` and `content`."""
        return "".join(self.stream(self.chat_ids(messages), tokens, Sampling(temperature, top_k, top_p, seed)))

    def chat_ids(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        prompter = ChatPrompter(self.tokenizer, self.prompting)
        return prompter.encode(prompter.text(listed))

    def stream(self, prompt: str | list[int], tokens: int, sampling: Sampling) -> Iterator[str]:
        """The continuation, streamed. Bad input raises in this call, and not on the first iteration."""
        if tokens < 0:
            raise InputError(f"The number of tokens should be 0 or more, not {tokens}.")
        ids = self.prompting.ids(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        settings = Settings(tokens, sampling, self.prompting.stop_tokens, self.prompting.never)
        return self.generator.stream(ids, settings, self.config.model.longest, self.tokenizer)

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For each prompt in a file, a folder or a glob: its place as `input`, and the greedy reply as `text`."""
        return [prediction for part in self.predict_in_parts(source, overrides) for prediction in part]

    def predict_in_parts(self, source: PathLike, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        if _REPLY_LIMIT in overridden(overrides, {}):  # only a config for conversations has that key
            config = load_config({"data": {"kind": "chat", "path": Path.cwd()}}, overrides)
            limit = config.train.max_reply_tokens or PREDICTED_TOKENS
        else:
            config = config_for_other_data(self.config.to_dict(), overrides)
            limit = max(PREDICTED_TOKENS, config.train.max_reply_tokens or 0)
        encoding = config.data.encoding
        continues_lines = self.run is not None and not self.expects_chat
        replier = Replier(
            self.generator, self.tokenizer, self.prompting, self.config.model, continues_lines, encoding, limit
        )
        return replier.predictions(gather(absolute(str(source), Path.cwd()), "path"))

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        row = {name: value for name, value in prediction.items() if for_csv or name not in ("prompt", "finish_reason")}
        return [row | {"input": short_path(prediction["input"])}]

    def worst_examples(
        self, task: Any, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        return list(task.worst_replies(sums, are_wrong)[:count]) if task.generates else []

    def batch_spec(self) -> list[TensorSpec]:
        tokens = range(self.info["shapes"]["vocab_size"])
        window = (range(1, self.config.model.longest + 1),)
        targets = () if family_of(self.config).predicts_last_token_only else window
        return [TensorSpec("inputs", torch.int64, window, tokens), TensorSpec("targets", torch.int64, targets, tokens)]

    def example_text(self) -> str:
        """A sample to print at the end of the run."""
        return self.sample(tokens=self.config.train.sample_tokens)


def language_shapes(config: Config, tokenizer: Tokenizer, prompting: Prompting) -> dict[str, Any]:
    model = config.model
    if model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        raise InputError(f"model.vocab_size is below the tokenizer's {tokenizer.vocab_size:,}. Leave it out.")
    # An MLP has a weight for every token at every position, so it gets no end-of-text token that its text never holds.
    drops_last = family_of(config).mlp_widths and prompting.never == [tokenizer.vocab_size - 1]
    vocab_size = tokenizer.vocab_size - 1 if drops_last else tokenizer.vocab_size
    return {"vocab_size": model.vocab_size or vocab_size, "context": model.context}


def language_assets(tokenizer: Tokenizer, prompting: Prompting) -> dict[str, bytes]:
    return {tokenizers.FILE: tokenizer.definition.encode(), promptings.FILE: prompting.to_bytes()}


def prepared_language_task(
    config: Config, data: TextData | ChatData, task: Task, shapes: dict[str, Any]
) -> PreparedTask:
    return PreparedTask(
        task,
        data.revision,
        data.sizes(),
        data.describe(),
        data.tokenizer.sha256,
        language_assets(data.tokenizer, data.prompting),
        shapes,
        output_shape=(config.model.context, shapes["vocab_size"]) if config.has_own_model else None,
        split=data.split,
    )


def loss_ceiling(tokenizer: Tokenizer) -> float:
    """100 times the loss of a uniform guess."""
    return 100 * math.log(tokenizer.vocab_size + 1)


def token_metrics(sums: Mapping[str, float]) -> dict[str, Any]:
    loss = sums["loss"] / sums["count"]
    perplexity = math.exp(loss) if loss < MAX_EXPONENT else None
    return {"val_loss": loss, "val_perplexity": perplexity, "val_tokens": int(sums["count"])}
