"""Files of conversations, preference pairs or prompts as tokenized examples, through the cache."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import IS_TARGET, ChatEncoder, with_template
from trainkit.data.chat.conversations import (
    EXAMPLE,
    Conversation,
    RecordReader,
    Skipped,
    has_known_layout,
)
from trainkit.data.chat.prompts import Prompt, prompt_records
from trainkit.data.choose_split import GIVEN, KeptSplit, choose
from trainkit.data.io.cache import cached
from trainkit.data.io.records import Record, first_record_in, is_named_as_records, read_records
from trainkit.data.io.sources import SourceFile, Sources, fingerprint
from trainkit.data.mixture import Mixture
from trainkit.data.order import Indices
from trainkit.data.relations import Relations, names_person, repeating
from trainkit.data.splits import ConversationSplit, Hashes, HashSplit, Split, Unsplit
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.corpus import Example
from trainkit.data.text.prompting import Prompting, stored_tokenizer
from trainkit.data.text.tokenizer import Tokenizer

_CONVERSATION_ID = re.compile(r"(.*\.)?(conversation|dialog(ue)?|session|thread|chat)_?id", re.IGNORECASE)


class TooLong(InputError):
    """No example fits in the context."""

    def __init__(self, message: str, longest: int) -> None:
        super().__init__(message)
        self.longest = longest


@dataclass(frozen=True)
class Chats:
    """Examples of any length, concatenated in one array. Of preference pairs, each chosen one precedes its rejected."""

    stored: NDArray[np.uint32]
    rows: Indices  # (examples, 4): where each starts and ends, a hash of its conversation, and its record's number
    revision: str
    read_records: Callable[[], Iterator[tuple[str, Record]]]  # reads the files again, with each record's place
    longest: int  # tokens in the longest example of the files, before any was cut or skipped

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int) -> tuple[Indices, NDArray[np.bool_]]:
        """Its tokens, and which of them are the assistant's."""
        stored = self.stored[self.rows[index, 0] : self.rows[index, 1]]
        return (stored % IS_TARGET).astype(np.int64), stored >= IS_TARGET

    def prompts(self, indices: Sequence[int], read: Callable[[str, Record], Prompt] = Prompt.of) -> dict[int, Prompt]:
        """The records of some examples, each of which is the last of its record."""
        wanted = {int(self.rows[index, 3]): index for index in indices}
        numbered = enumerate(itertools.islice(self.read_records(), max(wanted, default=0)), start=1)
        return {wanted[number]: read(*placed) for number, placed in numbered if number in wanted}

    def records(self) -> tuple[list[Indices], Hashes]:
        """Each record's examples, of which a template can make several, and its conversation's hash."""
        firsts = np.flatnonzero(np.diff(self.rows[:, 3], prepend=-1))
        return np.split(np.arange(len(self)), firsts[1:]), self.rows[firsts, 2].astype(np.uint64)


@dataclass(frozen=True)
class ChatData:
    tokenizer: Tokenizer
    prompting: Prompting
    train: Chats
    val: Chats
    are_pairs: bool
    split: KeptSplit | None = None
    are_prompts: bool = False
    mixture: Mixture | None = None

    @property
    def revision(self) -> str:
        return sha256_json([self.train.revision, self.val.revision])

    def sizes(self) -> dict[str, Any]:
        train, val = (len(split) // (2 if self.are_pairs else 1) for split in (self.train, self.val))
        return {"train_examples": train, "val_examples": val, "vocab_size": self.tokenizer.vocab_size}

    def describe(self) -> str:
        train, val, _ = self.sizes().values()
        unit = "pairs" if self.are_pairs else "prompts" if self.are_prompts else "conversations"
        return f"{train:,} training and {val:,} validation {unit}"

    def examples(self, count: int, context: int) -> list[Example]:
        """The first of the training split. A pair is two."""
        found = map(self.train.example, range(min(len(self.train), count * (2 if self.are_pairs else 1))))
        return [(ids.tolist(), is_target.tolist()) for ids, is_target in found]

    def summary(self) -> dict[str, Any]:
        return self.sizes()


class ExampleMaker:
    """Records to examples. It keeps count of all that it leaves out."""

    version: int | str = 3  # part of the cache's key, so that no two ways of making examples share their tokens
    encoder_class = ChatEncoder

    def __init__(self, tokenizer: Tokenizer, prompting: Prompting, context: int, are_pairs: bool) -> None:
        self._encoder = self.encoder_class(tokenizer, prompting)
        self._context = context
        self._are_pairs = are_pairs
        self._skipped: dict[str, list[str]] = {}  # their places, by the reason
        self._unused: dict[str, None] = {}
        self._cut: list[int] = []  # the lengths that they had
        self.longest = 0

    @staticmethod
    def records(file: SourceFile, encoding: str | None) -> Iterator[tuple[str, Record]]:
        return read_records(file.path, encoding, EXAMPLE, has_known_layout)

    def examples(self, record: Record, place: str) -> Iterator[tuple[Indices, int]]:
        """Each with the hash that decides its split."""
        try:
            conversations = self._conversations(record, place)
            examples = self._encoded(conversations, place)
        except Skipped as reason:
            self._skipped.setdefault(str(reason), []).append(Path(place).name)
            return
        messages = conversations[0].messages
        if self._are_pairs:  # pairs with one prompt stay together
            messages = messages[: len(conversations[0].untrained)]
        said = [[message["role"], message.get("content")] for message in messages]
        conversation_hash = int(sha256_json(said)[:15], 16)
        self._cut += [len(example) - 1 for example in examples if len(example) - 1 > self._context]
        yield from ((example[: self._context + 1], conversation_hash) for example in examples)

    def notes(self) -> list[str]:
        notes = [
            f"Skipping {units.plural(len(places), 'record')} {reason} ({join_names(places, 3)})."
            for reason, places in self._skipped.items()
        ]
        if self._cut:
            notes.append(
                f"Cutting {units.plural(len(self._cut), 'conversation')} short at model.context, "
                f"{self._context:,} tokens. The longest has {max(self._cut):,}."
            )
        if self._unused:
            notes.append(f"These fields of the records are not used: {join_names(list(self._unused), 12)}.")
        if self._encoder.unrendered:
            notes.append(f"The chat template leaves out these fields: {join_names(self._encoder.unrendered, 12)}.")
        return notes

    def _conversations(self, record: Record, place: str) -> tuple[Conversation, ...]:
        reader = RecordReader(record, place)
        conversations = reader.pair() if self._are_pairs else (reader.conversation(),)
        self._unused |= dict.fromkeys(reader.unused)
        return conversations

    def _encoded(self, conversations: tuple[Conversation, ...], place: str) -> list[Indices]:
        try:
            examples = [example for conversation in conversations for example in self._tokenized(conversation)]
        except Skipped:
            raise
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if self._are_pairs and len(examples) != 2:
            raise InputError(f"{place}: this chat template rewrites earlier turns, so give one reply as chosen.")
        self.longest = max(self.longest, *map(len, examples))
        fitting = list(filter(self._fits, examples))
        if not fitting or (self._are_pairs and len(fitting) < 2):
            raise Skipped(f"with a prompt longer than model.context, {self._context:,} tokens")
        if len(fitting) < len(examples):  # its later replies are lost, as when one example is cut
            self._cut.append(len(examples[-1]) - 1)
        return fitting

    def _tokenized(self, conversation: Conversation) -> Iterator[Indices]:
        return self._encoder.examples(conversation)

    def _fits(self, example: Indices) -> bool:
        return bool(np.argmax(example >= IS_TARGET) <= self._context)


class PromptMaker(ExampleMaker):
    """For rewards: an example is only a prompt. It has its conversation's hash, so it is held out if that would be."""

    version = f"prompts {ExampleMaker.version}"

    @staticmethod
    def records(file: SourceFile, encoding: str | None) -> Iterator[tuple[str, Record]]:
        return prompt_records(file.path, file.name, encoding)

    def _conversations(self, record: Record, place: str) -> tuple[Conversation, ...]:
        prompt = Prompt.of(place, record)
        messages = [*prompt.conversation.messages, {"role": "assistant", "content": prompt.reference}]
        return (replace(prompt.conversation, messages=messages),)

    def _tokenized(self, conversation: Conversation) -> Iterator[Indices]:
        yield self._encoder.prompt(replace(conversation, messages=conversation.messages[:-1]))

    def _fits(self, example: Indices) -> bool:
        return len(example) <= self._context


def read_chat_data(
    config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool, kept: KeptSplit | None = None
) -> ChatData:
    tokenizer, prompting = stored_tokenizer(assets)
    tokenizer = tokenizer or Tokenizer(tokenizers.named_definition(config.data.tokenizer))
    prompting = prompting or Prompting(tokenizer.end_of_text or 0)
    if is_new:
        prompting = with_template(prompting, tokenizer, config.data.chat_template)
    maker_class = PromptMaker if config.objective == "reward" else ExampleMaker
    return prepare_chats(config, sources, tokenizer, prompting, maker_class, kept or KeptSplit.from_assets(assets))


def prepare_chats(
    config: Config,
    sources: Sources,
    tokenizer: Tokenizer,
    prompting: Prompting,
    maker_class: type[ExampleMaker] = ExampleMaker,
    kept: KeptSplit | None = None,
) -> ChatData:
    are_pairs = config.objective == "preference"
    are_prompts = maker_class is PromptMaker

    def read(files: list[SourceFile]) -> Chats:
        return read_chats(files, config, tokenizer, prompting, are_pairs, maker_class)

    train = read(sources["path"])
    if "val_path" in sources:
        val = read(sources["val_path"]) if sources["val_path"] else train
        return ChatData(tokenizer, prompting, train, val, are_pairs, GIVEN, are_prompts)
    split = kept or _chosen_split(train, config.data, sources)
    if split.validation:
        is_held_out = np.isin(train.rows[:, 3], split.validation)
        revision = split.revision(train.revision)
        train, val = (replace(train, rows=train.rows[side], revision=revision) for side in (~is_held_out, is_held_out))
    else:
        train, val = _divided(train, config.data, sources["path"][0].path)
    return ChatData(tokenizer, prompting, train, val, are_pairs, split, are_prompts)


def _chosen_split(chats: Chats, data: DataConfig, sources: Sources) -> KeptSplit:
    """It lists the held-out records by their numbers, from 1."""
    examples, hashes = chats.records()
    numbers = np.array([chats.rows[own[0], 3] for own in examples])
    name, values = _group_field(sources["path"], data) if data.split in ("auto", "group", "time") else (None, [])
    groups = repeating(values[number - 1] for number in numbers.tolist()) if name else None
    if groups is None and data.split not in ("time", "hash"):
        return KeptSplit("random", "at random, with the copies of a conversation on one side")
    relations = Relations(name, groups, repeating(hashes.tolist()))
    split = choose(data, sources, Unsplit([""] * len(numbers)), lambda: relations)
    return replace(split, validation=numbers[split.validation].tolist())


def _group_field(files: list[SourceFile], data: DataConfig) -> tuple[str | None, list[str]]:
    """The field that says whose conversation a record is, or which one it is part of; and each record's value."""
    fields = flatten(first_record(files[0], data.encoding))
    if data.group and data.group not in fields:
        raise InputError(f"data.group: {files[0].path} has no field {data.group!r}.{suggestion(data.group, fields)}")
    found = (name for name in fields if names_person(name, ()) or _CONVERSATION_ID.fullmatch(name))
    if not (name := data.group or next(found, None)):
        return None, []
    records = (
        record for file in files for _, record in read_records(file.path, data.encoding, EXAMPLE, has_known_layout)
    )
    return name, ["" if (value := flatten(record).get(name)) is None else str(value) for record in records]


def _divided(chats: Chats, data: DataConfig, path: Path) -> tuple[Chats, Chats]:
    """The training and the validation examples. A conversation, and any copy of it, is in only one of the splits."""
    hashes = chats.rows[:, 2].astype(np.uint64)
    if data.split == "hash":
        split: Split = HashSplit(data.val_fraction)
        revision = f"{chats.revision}:{data.held_out}"
    else:
        distinct = len(np.unique(hashes))
        if distinct < 2:
            raise InputError(f"{path} has one conversation, so none can be held out. Add more.")
        kept = min(max(1, data.training_part(distinct, "conversations")), distinct - 1)
        split = ConversationSplit(kept)
        revision = f"{chats.revision}:{kept}"
    train_rows, val_rows = split.divide(Unsplit([""] * len(chats), lambda: hashes))
    chats = replace(chats, revision=revision)
    return replace(chats, rows=chats.rows[train_rows]), replace(chats, rows=chats.rows[val_rows])


def first_record(file: SourceFile, encoding: str | None) -> Record:
    """Empty for a file of plain text."""
    is_plain = not is_named_as_records(file.path, file.name)
    return {} if is_plain else first_record_in(file.path, encoding, has_known_layout)


def read_chats(
    files: list[SourceFile],
    config: Config,
    tokenizer: Tokenizer,
    prompting: Prompting,
    are_pairs: bool,
    maker_class: type[ExampleMaker] = ExampleMaker,
) -> Chats:
    encoding = config.data.encoding
    context = config.model.context

    def records() -> Iterator[tuple[str, Record]]:
        return (placed for file in files for placed in maker_class.records(file, encoding))

    def build(folder: Path) -> dict[str, Any]:
        maker = maker_class(tokenizer, prompting, context, are_pairs)
        rows: list[list[int]] = []
        start = 0
        firsts = []  # of each record's examples
        with (folder / "tokens.bin").open("wb") as out, Progress("conversations", None) as progress:
            for place, record in progress.over(records()):
                firsts.append(len(rows))
                for example, conversation_hash in maker.examples(record, place):
                    out.write(example.astype("<u4").tobytes())
                    rows.append([start, start + len(example), conversation_hash])
                    start += len(example)
        if not rows:
            message = " ".join([f"{files[0].path} holds no conversation to train on.", *maker.notes()])
            raise TooLong(message, maker.longest) if maker.longest > context else InputError(message)
        np.array(rows, "<i8").tofile(folder / "rows.bin")
        return {"notes": maker.notes(), "firsts": firsts, "longest": maker.longest}

    settings = asdict(prompting) | {"schema": maker_class.version}
    identity = [fingerprint(files), files[0].name, encoding, tokenizer.sha256, settings, context, are_pairs]
    folder, metadata = cached("conversations", identity, build, [file.path for file in files])
    for note in metadata["notes"]:
        say(f"note   {note}")
    rows = np.fromfile(folder / "rows.bin", "<i8").reshape(-1, 3)
    rows = np.column_stack([rows, np.searchsorted(metadata["firsts"], np.arange(len(rows)), "right")])
    stored = np.memmap(folder / "tokens.bin", "<u4", "r")
    return Chats(stored, rows, sha256_json(metadata["files"]), records, metadata.get("longest", 0))
