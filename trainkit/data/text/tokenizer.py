"""Tokenizers. Every kind is stored as a Hugging Face tokenizer.json, and used from that alone."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from trainkit.base.errors import InputError, TrainkitError, first_line, suggestion
from trainkit.base.hashing import sha256_bytes
from trainkit.data.text.documents import BREAK, END_OF_TEXT

FILE = "tokenizer.json"
END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")  # in order of preference
# Qwen's way to split text into words. Ollama before 0.30 applies it to any model with QK-norm, whatever the file says.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Ids = NDArray[np.integer[Any]]


class Tokenizer:
    def __init__(self, definition: str) -> None:
        self.definition = definition  # the text of tokenizer.json
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        self.end_of_text = _end_token(self.backend)

    @staticmethod
    def from_file(path: Path) -> "Tokenizer":
        return Tokenizer(path.read_bytes().decode())

    @property
    def sha256(self) -> str:
        return sha256_bytes(self.definition.encode())

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, what: str = "The prompt") -> list[int]:
        """Ids for a short text. A character that the vocabulary lacks is an error, and is never dropped."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{what} is not valid text in this terminal's encoding. Use UTF-8.") from None
        if (ids := self.look_up(text.replace(END_OF_TEXT, BREAK), what)) is not None:
            return [int(token) for token in ids]
        try:
            return list(self.backend.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # the library raises nothing narrower
            words = [word for word in text.split() if self.backend.token_to_id(word) is None]
            raise InputError(
                f"{what} holds {words[0] if words else error!r}, which is not in the vocabulary."
            ) from None

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be only part of a character."""
        spelt = self.backend.id_to_token(token) or ""
        text = self.decode([token])
        if "\ufffd" not in text:
            lost_space = spelt.startswith("▁") and spelt != text and not text.startswith(" ")
            return (" " + text if lost_space else text).encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelt):
            return bytes.fromhex(byte[1])
        spelling = byte_spelling()
        return bytes(map(spelling.__getitem__, spelt)) if set(spelt) <= spelling.keys() else text.encode()

    def decode_stream(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to `prompt`, streamed. A character split over tokens is yielded once complete."""
        detokenizer = Detokenizer(self, prompt)
        yield from filter(None, map(detokenizer.add, ids))
        if rest := detokenizer.rest():
            yield rest

    def look_up(self, text: str, what: str) -> Ids | None:
        """Ids by lookup table, for tokenizers of single characters or bytes: 100 times faster. None for the others."""
        if self._table is None:
            return None
        unit, table = self._table
        if unit == "byte":  # UTF-8 never holds 0xFF, so that byte can stand for a break
            return table[np.frombuffer(b"\xff".join(part.encode() for part in text.split(BREAK)), np.uint8)]
        ids = table[code_points(text)]
        if ids.size and ids.min() < 0:
            character = text[int(ids.argmin())]
            raise InputError(
                f"{what} holds {character!r} (U+{ord(character):04X}), which is not in the model's vocabulary. "
                "Remove it, or train with data.tokenizer=byte or bpe, which know every character."
            )
        return ids

    @cached_property
    def _table(self) -> tuple[str, NDArray[np.int32]] | None:
        if self.definition == byte_definition():
            return "byte", np.array([*range(255), 256], dtype=np.int32)
        spec = json.loads(self.definition)
        model = spec["model"]
        added = [token["content"] for token in spec["added_tokens"]]
        extras = [spec["normalizer"], spec["pre_tokenizer"], *map(model.get, ("merges", "unk_token", "byte_fallback"))]
        extras += map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"))
        if model["type"] != "BPE" or any(extras) or added != [END_OF_TEXT]:
            return None
        table = np.full(0x110000, -1, dtype=np.int32)
        for token, number in (model["vocab"] | {BREAK: self.end_of_text}).items():
            if len(token) == 1:
                table[ord(token)] = number
        return "char", table


class Detokenizer:
    """The text that tokens add to a prompt, one token at a time."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        # The stream would treat a prompt that ends in U+FFFD as incomplete, and return all of it as new text.
        self._stream = decoders.DecodeStream([] if tokenizer.decode(prompt).endswith("\ufffd") else prompt)

    def add(self, token: int) -> str:
        """The new text. It is empty while a character that is split over tokens is incomplete."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # invalid UTF-8 changed text that was already returned; there is no narrower class
            text = self.rest()
            self._stream = decoders.DecodeStream([token])
        if text is not None:
            self._pending.clear()
        return text or ""

    def rest(self) -> str:
        """The text of the final tokens that never formed a complete character."""
        return self._tokenizer.decode(self._pending)


def code_points(text: str) -> NDArray[np.uint32]:
    return np.array([text], dtype=f"U{len(text) or 1}").view(np.uint32)[: len(text)]


def _end_token(backend: tokenizers.Tokenizer) -> int | None:
    added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    return next((added[token] for token in END_TOKENS if token in added), None)


def _to_definition(backend: tokenizers.Tokenizer, add_end_token: bool = True) -> str:
    """The stored form: no padding, truncation, post-processor or dropout. End-of-text is appended if missing."""
    backend.no_padding()
    backend.no_truncation()
    backend.post_processor = None
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    if add_end_token and _end_token(backend) is None:
        backend.add_special_tokens([END_OF_TEXT])
    return str(backend.to_str())


def char_definition(characters: Iterable[str]) -> str:
    """Characters in sorted order. As a BPE with no merges, this is a form that transformers also reads."""
    vocabulary = {character: number for number, character in enumerate(sorted(characters))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    return _to_definition(backend)


@cache
def byte_spelling() -> dict[str, int]:
    """Byte-level files spell a printable byte as itself, and the others from U+0100 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    substitutes = iter(range(0x100, 0x200))
    return {chr(byte if byte in printable else next(substitutes)): byte for byte in range(256)}


def byte_definition() -> str:
    """A token's id is its byte."""
    return _to_definition(_byte_level(models.BPE(byte_spelling(), [])))


def bpe_definition(texts: Iterable[str], vocab_size: int) -> str:
    backend = _byte_level(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size - 1, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return _to_definition(backend)


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def numbers_definition(vocab_size: int) -> str:
    """For bins whose tokenizer is unknown: the text of a token is its id, as in "17 4 60"."""
    backend = tokenizers.Tokenizer(models.WordLevel({str(number): number for number in range(vocab_size)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return str(backend.to_str())


def named_definition(name: str) -> str:
    """A tokenizer that is not learnt from the data: "byte", a tokenizer.json or its folder, or a Hub name."""
    if name == "byte":
        return byte_definition()
    path = Path(name) if Path(name).is_absolute() else _from_hub(name)
    path = path / FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"data.tokenizer: there is no file at {path}.")
    return _to_definition(_read(path))


def pretrained_definition(path: Path) -> tuple[str, list[int]]:
    """A model's tokenizer.json, and the ids that it puts before every text."""
    backend = _read(path)
    backend.no_padding()
    marked = backend.encode([backend.id_to_token(min(backend.get_vocab().values()))], is_pretokenized=True)
    added = itertools.takewhile(lambda pair: pair[1] is None, zip(marked.ids, marked.sequence_ids, strict=True))
    return _to_definition(backend, add_end_token=False), [token for token, _ in added]


def _read(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_bytes().decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a Hugging Face tokenizer.json ({error}).") from None


def _from_hub(name: str) -> Path:
    kinds = (
        "data.tokenizer is char, byte, bpe, a Hub name such as openai-community/gpt2, or the path of a tokenizer.json."
    )
    if "/" not in name and (near := suggestion(name, ["char", "byte", "bpe", "character"])):
        raise InputError(f"There is no tokenizer {name!r}.{near.replace('character', 'char')} {kinds}")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, FILE))
    except errors.LocalEntryNotFoundError:
        raise TrainkitError(
            f"Cannot fetch the tokenizer {name} from the Hugging Face Hub, and it is not in the cache. "
            "With no network, give a file: data.tokenizer=PATH/TO/tokenizer.json"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise InputError(f"The Hub has no {FILE} for {name!r} ({first_line(error)}). {kinds}") from None
    except Exception as error:  # a broken transfer raises from the HTTP client, from Xet, or from a size check
        raise TrainkitError(
            f"The download of the tokenizer {name} broke off ({first_line(error)}). Run the command again."
        ) from None
