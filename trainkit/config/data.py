"""The keys of the `data` block."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from trainkit.base.errors import InputError
from trainkit.config.section import (
    MAY_CHANGE,
    Conflict,
    Count,
    Kinds,
    Location,
    Names,
    NotNegative,
    Section,
    Sent,
    Sha256,
    Widths,
    as_list,
    derived,
    key,
)

LABELLED_KINDS = ("table", "images")  # of data
TOKEN_KINDS = ("text", "tokens", "chat")
FOLD_KEYS = ("folds", "fold")
AUGMENTATIONS = ("crop", "flip", "color")
PRETRAINED = "pretrained"  # as data.tokenizer
MAX_SOURCES = 64


class DataConfig(Section):
    # Files are identified by their hashes, so the keys that say where they are may change.
    kind: Literal["text", "tokens", "chat", "table", "images", "audio", "entities", "pairs"] = key(
        "text", "`tokens` reads token bins that were tokenized elsewhere, and `pairs` are texts that match."
    )
    path: Annotated[Location | list[Location] | None, MAY_CHANGE] = key(
        None,
        "A file, folder, archive, glob, URL or `hf://datasets/OWNER/NAME/FILES`; for a language model, also a list of "
        "such sources. Default: the built-in corpus.",
    )
    weights: Annotated[list[NotNegative], BeforeValidator(as_list)] | None = key(
        None, "For each source, its share of the training examples. Default: in proportion to their sizes."
    )
    names: Names | None = key(None, "For each source, the name in its `val_loss/NAME`. Default: its file's name.")
    sha256: Annotated[Sha256 | None, MAY_CHANGE] = key(
        None, "The hash that the file at `path` must have. A URL needs one."
    )
    val_path: Annotated[Location | list[Location | None] | None, MAY_CHANGE] = key(
        None, "Separate validation data, in place of `val_fraction`. With several sources, one or null for each."
    )
    test_path: Annotated[Location | None, MAY_CHANGE] = key(
        None, "Test data. It is scored once, when the run ends, and decides nothing."
    )
    val_fraction: Annotated[float, Sent.TO_SITES] = key(
        0.1, "The fraction held out for validation. `split` says which.", gt=0, lt=1
    )
    val_size: Count | None = key(
        None,
        "The amount held out as a count, in place of `val_fraction`: characters of text, tokens of a bin, or examples.",
    )
    split: Annotated[Literal["auto", "random", "group", "time", "end", "hash"] | None, Sent.TO_SITES] = key(
        None,
        "What is held out. `auto`, the default, chooses from the data. `group` keeps groups and copies on one side, "
        "`time` holds out the latest, `random` ignores both, and `end` is the end of a text. `hash` goes by each "
        "example's content alone, and is set under `federated.privacy`.",
    )
    group: Annotated[str | None, Sent.TO_SITES] = key(
        None,
        "The column or field whose examples stay on one side of the split, such as a patient's id. For images also "
        "`folder`. Default: an id that repeats, or `speaker`.",
    )
    time: Annotated[str | None, Sent.TO_SITES] = key(
        None, "The column of dates or numbers by which the latest rows are held out. Default: the date of the events."
    )
    folds: int | None = key(
        None,
        "For cross-validation: the number of parts that the examples are split into. `sweep --folds` sets it.",
        ge=2,
        le=100,
    )
    fold: int | None = key(
        None, "Which of the `folds` is held out, in place of `val_fraction`. It counts from 0, the default.", ge=0
    )
    encoding: str | None = key(None, "The encoding of files with no byte-order mark. Default: UTF-8.")
    tokenizer: Location = derived(
        "`char`, `byte`, `bpe`, a Hub name, a tokenizer.json, or `pretrained` (the pretrained model's tokenizer, and "
        "the default with one)."
    )
    vocab_size: Count = derived(
        "The vocabulary size for `bpe` (default 4096), or for token bins with no tokenizer.", le=2**20
    )
    chat_template: Location | None = key(None, "A Jinja file. Default: the pretrained model's, or a plain one.")
    label: Annotated[Location, Sent.TO_SITES] = derived(
        "The column to predict. For audio, the default is `text`; for images, the one column of `labels` beside the "
        "file names. For entities, it is the field of spans or tags, or the number of a CoNLL file's column."
    )
    columns: Names | None = key(None, "The names of all columns, in order, for a file that has no header.")
    sheet: Names | None = key(None, "The sheets of a workbook to read. Default: all that have the same columns.")
    id: Names | None = key(None, "Columns that are not inputs, and are copied into the output of `predict`.")
    numeric: Names | None = key(None, "Columns that are numbers, even if they look like ids.")
    text: Names | None = key(
        None,
        "Columns that are free text, whatever they look like. For entities, the field of the text or its tokens. For "
        "pairs, the fields of the query, its document and any hard negatives, in that order.",
    )
    tags: Annotated[Names | None, Sent.TO_SITES] = key(
        None, "The names of entity tags that a file gives as numbers, in order. Default: those that a Parquet file has."
    )
    query_prefix: str | None = key(None, "Put before each query. Default: the pretrained model's, if it has one.")
    document_prefix: str | None = key(None, "The same, for each document.")
    missing: Annotated[Names | None, Sent.TO_SITES] = key(
        None, "Further cells that mean a missing value, such as `unknown` or `-999`."
    )
    not_missing: Annotated[Names | None, Sent.TO_SITES] = key(
        None, "Labels such as `NA` that are classes, and not missing."
    )
    date_order: Literal["day_first", "month_first", "year_first"] | None = key(
        None, "`day_first`, `month_first` or `year_first`, for a file whose dates do not show it."
    )
    ignore: Names | None = key(None, "Columns that are not inputs, such as ids.")
    categorical: Names | None = key(None, "Columns to treat as categorical, even if they look numeric.")
    decimal: Literal["point", "comma"] | None = key(
        None, "The decimal mark, `point` or `comma`, for a file in which it is ambiguous."
    )
    labels: Annotated[Location | None, MAY_CHANGE] = key(
        None,
        "The labels of `path`: an IDX file, or a table of file names and labels. Default: such a table in its folder.",
    )
    val_labels: Annotated[Location | None, MAY_CHANGE] = key(None, "The labels of `val_path`.")
    test_labels: Annotated[Location | None, MAY_CHANGE] = key(None, "The labels of `test_path`.")
    class_level: Annotated[int | None, Sent.TO_SITES] = key(
        None,
        "Which folder of an image's path is its class: 1 for the top one, the default, or 2 for the next.",
        ge=1,
        le=9,
    )
    image_size: Annotated[Widths, Field(min_length=1, max_length=2)] | None = key(
        None,
        "The size to resize image files to: one number, or [height, width]. Default: their most common size, at most "
        "64 pixels a side.",
    )
    standardise: bool | None = key(
        None,
        "Default: scale each channel to mean 0 and standard deviation 1. `false` scales pixels to the range 0 to 1.",
    )
    augment: Annotated[Names | None, Sent.TO_SITES] = key(
        None, "Random changes to the training images: any of `crop`, `flip` and `color`, or `true` for all three."
    )
    language: Annotated[str | None, Sent.TO_SITES] = key(
        None, "The language that a multilingual Whisper model hears, such as `en` or `arabic`. Default: it is detected."
    )

    KINDS: ClassVar[Kinds] = {
        "text": {"tokenizer": "char", "encoding": None, "vocab_size": None, "split": None, "group": None},
        "tokens": {"tokenizer": None, "vocab_size": None},
        "chat": {"tokenizer": "byte", "encoding": None, "chat_template": None, "split": None, "group": None},
        "table": dict.fromkeys(
            [
                "encoding",
                "label",
                "columns",
                "sheet",
                "id",
                "ignore",
                "numeric",
                "categorical",
                "text",
                "missing",
                "not_missing",
                "decimal",
                "date_order",
                "split",
                "group",
                "time",
                *FOLD_KEYS,
            ]
        ),
        "images": dict.fromkeys(
            [
                "label",
                "labels",
                "val_labels",
                "test_labels",
                "class_level",
                "decimal",
                "image_size",
                "standardise",
                "augment",
                "encoding",
                "split",
                "group",
                *FOLD_KEYS,
            ]
        ),
        "audio": dict.fromkeys(["encoding", "label", "columns", "language", "group", "split", *FOLD_KEYS]),
        "entities": dict.fromkeys(["encoding", "text", "label", "tags", "group", "split", *FOLD_KEYS]),
        "pairs": dict.fromkeys(["encoding", "text", "query_prefix", "document_prefix", "group", "split", *FOLD_KEYS]),
    }

    @property
    def is_labelled(self) -> bool:
        return self.kind in LABELLED_KINDS

    @property
    def location(self) -> str | None:
        """`path`, for code that only ever sees one source."""
        assert not isinstance(self.path, list), "this config has several sources"
        return self.path

    @property
    def sources(self) -> dict[str, Self]:
        """If `path` lists several: by name, the config of each one alone."""
        if not isinstance(self.path, list):
            return {}
        val_paths = self.val_path if isinstance(self.val_path, list) else [None] * len(self.path)
        return {
            name: self.model_copy(update={"path": path, "val_path": val_path, "weights": None, "names": None})
            for name, path, val_path in zip(self.names or [], self.path, val_paths, strict=True)
        }

    @property
    def held_out(self) -> object:
        """What fixes the validation split."""
        if self.split == "hash":
            return [self.split, self.val_fraction]
        return [self.folds, self.fold or 0] if self.folds else self.val_size or self.val_fraction

    def training_part(self, size: int, unit: str) -> int:
        """The size of the training split: all that is not held out for validation."""
        if self.val_size and self.val_size >= size:
            raise InputError(
                f"data.val_size holds out {self.val_size:,} {unit}, and there are only {size:,}. Lower it."
            )
        return size - self.val_size if self.val_size else int(size * (1 - self.val_fraction))

    @field_validator("augment", mode="before", json_schema_input_type=list[str] | str | bool | None)
    @classmethod
    def _names_augmentations(cls, value: Any) -> Any:
        if str(value).lower() in ("true", "false", "none", "[]"):
            return list(AUGMENTATIONS) if str(value).lower() == "true" else None
        names = as_list(value)
        if not isinstance(names, list) or not all(name in AUGMENTATIONS for name in names):
            raise ValueError(f"should be true, false, or a list of {', '.join(AUGMENTATIONS)}")
        return [name for name in AUGMENTATIONS if name in names]

    @field_validator("path", "val_path", mode="before")
    @classmethod
    def _is_one_or_several(cls, value: Any) -> Any:
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(place, dict) for place in value)):
            raise ValueError("should be a path, or a list of paths with their shares in data.weights")
        if isinstance(value, list) and not 0 < len(value) <= MAX_SOURCES:
            raise ValueError(f"should list 1 to {MAX_SOURCES} sources")
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @field_validator("encoding")
    @classmethod
    def _is_a_codec(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError("should be an encoding that Python knows, such as cp1252 or utf-16-le") from None
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.fill_in(self.kind)
        self._check_sources()
        if self.kind != "text" and self.path is None:
            raise Conflict("kind", f"is {self.kind}, which needs data.path.")
        if self.kind == "table" and self.label is None:
            raise Conflict("kind", "is table, which needs data.label: the name of the column to predict.")
        if self.kind == "pairs" and self.text is not None and len(set(self.text)) < len(self.text):
            raise Conflict("text", "names one field twice.")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise Conflict("fold", "counts from 0, and should be below data.folds.")
        self.fold = (self.fold or 0) if self.folds else None
        possible = ("auto", "end", "group") if self.kind == "text" else ("auto", "random", "group", "time", "hash")
        if self.kind == "text" and self.split == "group" and not self.group:
            raise Conflict("split", "is group, which for a text needs data.group: a field of its records.")
        if self.split and self.split not in possible:
            raise Conflict("split", f"should be one of {', '.join(possible)} for data.kind {self.kind}.")
        if self.split == "hash" and (self.val_size or self.folds):
            raise Conflict("split", "holds out data.val_fraction. Remove data.val_size and data.folds.")
        if self.val_labels and not self.val_path:
            raise Conflict("val_labels", "needs a data.val_path to belong to.")
        if self.sha256 and self.path is None:
            raise Conflict("sha256", "needs a data.path to check.")
        if self.kind == "tokens" and self.tokenizer in ("char", "bpe"):
            raise Conflict(
                "tokenizer", "is learnt from text, and bins hold none. Name a tokenizer.json, or leave it out."
            )
        if self.kind == "chat" and self.tokenizer in ("char", "bpe"):
            raise Conflict(
                "tokenizer", "is learnt from plain text. For chats use byte, a Hub name or a tokenizer.json."
            )
        if self.tokenizer == "bpe":
            self.vocab_size = self.vocab_size or 4096
            if self.vocab_size < 257:
                raise Conflict("vocab_size", "should be at least 257: the 256 bytes and end-of-text.")
        elif self.vocab_size and self.tokenizer:
            raise Conflict("vocab_size", f"is set by the tokenizer {self.tokenizer}. Remove it, or use bpe.")
        return self

    def _check_sources(self) -> None:
        if not isinstance(self.path, list):
            for name in ("weights", "names", "val_path"):
                if isinstance(getattr(self, name), list):
                    raise Conflict(name, "is a list, which needs several sources, as in data.path=[a.txt,b.txt].")
            return
        if self.kind not in TOKEN_KINDS:
            raise Conflict("path", f"lists sources, which data.kind {self.kind} does not mix. Give a folder or a glob.")
        if self.sha256:
            raise Conflict("sha256", "is for one source. End each URL with #sha256=HASH instead.")
        if len(set(self.path)) < len(self.path):
            raise Conflict("path", "lists one source twice. Give it a higher weight instead.")
        self.names = self.names or _source_names(self.path)
        for name in ("weights", "names", "val_path"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, list) and len(value) == len(self.path)):
                raise Conflict(name, f"should be a list of {len(self.path)}: one for each source in data.path.")
        if self.weights and not any(self.weights):
            raise Conflict("weights", "are all 0, so nothing would be trained on.")
        are_distinct = len({name.casefold() for name in self.names}) == len(self.names)
        if not (are_distinct and all(re.fullmatch(r"[\w-]{1,60}", name) for name in self.names)):
            raise Conflict("names", "should differ from each other, and hold up to 60 letters, digits, _ or - each.")


def _source_names(places: list[str]) -> list[str]:
    """Each one's file or folder; or, where those are alike, the first folder above them in which they differ."""
    paths = [PurePosixPath(re.split(r"[*?#]", place.replace("\\", "/"))[0]).parts for place in places]
    for depth in range(1, min(map(len, paths)) + 1):
        names = [re.sub(r"[^\w-]+", "_", parts[-depth].partition(".")[0]).strip("_")[:60] for parts in paths]
        if all(names) and len({name.casefold() for name in names}) == len(names):
            return names
    return [str(number) for number in range(1, len(places) + 1)]
