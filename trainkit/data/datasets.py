"""Reading a config's files, by `data.kind`. The task decides what is learnt from them."""

from collections.abc import Callable, Mapping

from trainkit.config.data import TOKEN_KINDS, DataConfig
from trainkit.config.schema import Config
from trainkit.data import format1
from trainkit.data.audio.clips import SpeechData, gather_clips, read_speech_data
from trainkit.data.chat.dataset import ChatData, read_chat_data
from trainkit.data.encoder.dataset import EncoderData, read_encoder_data
from trainkit.data.io.sources import SourceFile, Sources, gather, locations
from trainkit.data.labelled import LabelledData, read_labelled_data
from trainkit.data.text import prompting as promptings
from trainkit.data.text.corpus import TextData, read_text_data
from trainkit.data.text.prompting import Prompting

Dataset = TextData | ChatData | LabelledData | SpeechData | EncoderData

READERS: dict[str, Callable[[Config, Sources, Mapping[str, bytes], bool], Dataset]] = {
    "text": read_text_data,
    "tokens": read_text_data,
    "chat": read_chat_data,
    "table": read_labelled_data,
    "images": read_labelled_data,
    "audio": read_speech_data,
    "entities": read_encoder_data,
    "pairs": read_encoder_data,
}


def gather_for(data: DataConfig, location: str | None, key: str, sha256: str | None = None) -> list[SourceFile]:
    """The files at a location. For audio, they are a table and the clips that it names."""
    return (
        gather_clips(data, location, key, sha256)
        if location and data.kind == "audio"
        else gather(location, key, sha256)
    )


def gather_all(data: DataConfig) -> Sources:
    places = locations(data).items()
    return {key: gather_for(data, location, key, data.sha256 if key == "path" else None) for key, location in places}


def read_dataset(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> Dataset | None:
    """None for a task that brings its own data. `assets` are the tokenizer, labels or split that a run already has."""
    if config.federated and config.federated.validates_on_whole_sample and "val_path" not in sources:
        sources = sources | {f"val_{key}": files for key, files in sources.items()}
    if not sources:
        return None
    if config.is_refit and config.data.kind in TOKEN_KINDS:
        sources = {"path": sources["path"] + sources.get("val_path", []), "val_path": []}
    if not is_new and (data := format1.language_data(config, sources, assets)):
        return data
    return READERS[config.data.kind](config, sources, assets, is_new)


def stored_prompting(assets: Mapping[str, bytes]) -> Prompting:
    """A trained model's. It gives other text the prefix that the training text had."""
    return format1.prompting_of(assets) or Prompting.from_bytes(assets[promptings.FILE])
