"""Reading a config's files, by `data.kind`. The task decides what is learnt from them."""

from collections.abc import Callable, Mapping

from trainkit.config.schema import Config
from trainkit.data.labelled import LabelledData, read_labelled_data
from trainkit.data.language import ChatData, TextData, read_chat_data, read_text_data
from trainkit.data.sources import Sources

Dataset = TextData | ChatData | LabelledData

READERS: dict[str, Callable[[Config, Sources, Mapping[str, bytes], bool], Dataset]] = {
    "text": read_text_data,
    "tokens": read_text_data,
    "chat": read_chat_data,
    "table": read_labelled_data,
    "images": read_labelled_data,
}


def read_dataset(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> Dataset | None:
    """None for a task that brings its own data. `assets` are the tokenizer or labels that the model already has."""
    return READERS[config.data.kind](config, sources, assets, is_new) if sources else None
