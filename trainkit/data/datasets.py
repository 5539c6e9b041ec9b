"""Reading a config's files, by `data.kind`. The task decides what is learnt from them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from trainkit.base.errors import InputError
from trainkit.config.data import TOKEN_KINDS, DataConfig
from trainkit.config.objectives import CUSTOM_LANGUAGE
from trainkit.config.schema import Config
from trainkit.data import format1
from trainkit.data.audio.clips import SpeechData, gather_clips, read_speech_data
from trainkit.data.chat.dataset import ChatData
from trainkit.data.chat.mixed import read_mixed_chats
from trainkit.data.encoder.dataset import EncoderData, read_encoder_data
from trainkit.data.io.sources import SourceFile, Sources, config_key, gather, locations
from trainkit.data.labelled import LabelledData, read_labelled_data
from trainkit.data.text import prompting as promptings
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.corpus import TextData, read_text_data
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer


class TokenizerAlone(NamedTuple):
    """What a task of the user's gets of a pretrained language model."""

    tokenizer: Tokenizer
    prompting: Prompting


Dataset = TextData | ChatData | LabelledData | SpeechData | EncoderData | TokenizerAlone

READERS: dict[str, Callable[[Config, Sources, Mapping[str, bytes], bool], Dataset]] = {
    "text": read_text_data,
    "tokens": read_text_data,
    "chat": read_mixed_chats,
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
    found = {
        key: gather_for(data, place, config_key(key), data.sha256 if key == "path" else None) for key, place in places
    }
    if data.sources:
        _refuse_shared_files(found)
    return found


def _refuse_shared_files(sources: Sources) -> None:
    """One source would train on what the other holds out."""
    owners: dict[str, str] = {}
    for key, files in sources.items():
        for file in files if config_key(key) == "path" else ():
            if file.size and (owner := owners.setdefault(file.sha256, key)) != key:
                names = " and ".join(own.partition("/")[2] for own in (owner, key))
                raise InputError(f"The sources {names} both hold {file.path}, or a copy of it. Keep it in one.")


def read_dataset(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> Dataset | None:
    """None for a task that brings its own data. `assets` are the tokenizer, labels or split that a run already has."""
    if config.federated and config.federated.validates_on_whole_sample and "val_path" not in sources:
        sources = sources | {f"val_{key}": files for key, files in sources.items()}
    if config.task_kind == CUSTOM_LANGUAGE:
        return TokenizerAlone(Tokenizer(assets[tokenizers.FILE].decode()), stored_prompting(assets))
    if not sources:
        return None
    if config.is_refit and config.data.kind in TOKEN_KINDS:
        training = [key for key in sources if config_key(key) == "path"]
        sources = {key: sources[key] + sources.get(f"val_{key}", []) for key in training}
        sources |= {f"val_{key}": [] for key in training}
    if not is_new and (data := format1.language_data(config, sources, assets)):
        return data
    return READERS[config.data.kind](config, sources, assets, is_new)


def stored_prompting(assets: Mapping[str, bytes]) -> Prompting:
    """A trained model's. It gives other text the prefix that the training text had."""
    return format1.prompting_of(assets) or Prompting.from_bytes(assets[promptings.FILE])
