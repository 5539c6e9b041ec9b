"""`trainkit prepare`: getting a config's data ready, with no run made."""

import itertools
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.load import ConfigSource, Overrides, load_config
from trainkit.data.chat.dataset import ChatData
from trainkit.data.encoder.dataset import EncoderData
from trainkit.data.text.corpus import TextData
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.experiment.inputs import new_inputs


def prepare(config: ConfigSource, overrides: Overrides = (), show: int = 0) -> dict[str, Any]:
    """Download, check and convert the data ahead of a run, and return a summary, with `show` examples."""
    inputs = new_inputs(load_config(config, overrides), with_code=False)
    if inputs.config.task:
        raise InputError("A task of your own brings its own data, so there is nothing to prepare.")
    if isinstance(data := inputs.data, TextData | ChatData):  # these need no task, and torch would cost memory
        examples = [_spans(data.tokenizer, *example) for example in data.examples(show, inputs.config.model.context)]
        sides = ("chosen", "rejected") if isinstance(data, ChatData) and data.are_pairs else ("",)
        titles = (f"example {number} {side}".strip() for number in itertools.count(1) for side in sides)
        shown = [{"title": title, "spans": spans} for spans, title in zip(examples, titles, strict=False)]
        return data.summary() | ({"examples": shown} if show else {})
    if show and isinstance(inputs.data, EncoderData):
        raise InputError("--show is for text, images and clips. Without it, `prepare` checks these files.")
    if show and inputs.config.data.kind == "table":
        raise InputError(
            "--show is for text, images and clips. For a table, `prepare` prints how it reads each column."
        )

    from trainkit.experiment.build import prepare_task
    from trainkit.experiment.preview import preview

    prepared = prepare_task(inputs)[1]
    return prepared.sizes | prepared.summary | (preview(prepared.task, show) if show else {})


def _spans(tokenizer: Tokenizer, ids: list[int], is_target: list[bool]) -> list[dict[str, Any]]:
    """The example's text, cut wherever the tokens change between trained and not trained."""
    spans = []
    end = 0
    for is_trained, run in itertools.groupby(is_target):
        start = end
        end = end + len(list(run))
        text = "".join(tokenizer.decode_stream(ids[:start], ids[start:end]))
        spans.append({"text": text, "tokens": end - start, "trained": is_trained})
    return spans
