"""`Preprocessor`: all that depends on the kind of input. Each kind has a subclass, in its own folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from pydantic import TypeAdapter

from trainkit.base.console import say
from trainkit.config.data import DataConfig
from trainkit.data.examples import Examples, InputArray
from trainkit.data.io.sources import SourceFile, Sources
from trainkit.data.order import Indices
from trainkit.data.relations import Relations
from trainkit.data.splits import Hashes
from trainkit.data.transformers_files import TransformersFiles

Warn = Callable[[str], None]


@dataclass(frozen=True)
class SplitFiles:
    split: str  # train, val or test
    inputs: list[SourceFile]
    labels: list[SourceFile] | None = None  # if they are in files of their own

    @classmethod
    def of(cls, sources: Sources, split: str) -> Self:
        prefix = "val_" if split == "val" else ""
        return cls(split, sources[f"{prefix}path"], sources.get(f"{prefix}labels"))


class RawExamples(ABC):
    """Examples as their files have them."""

    @property
    @abstractmethod
    def origin(self) -> str:
        """The file or the folder, for messages."""

    @property
    @abstractmethod
    def places(self) -> list[str]:
        """For each example, its file and line, or its file's name."""

    @property
    @abstractmethod
    def labels(self) -> list[str]:
        """As they are written. It raises if the files have none."""

    def single_labels(self, known: Sequence[str] = ()) -> list[str]:
        """The labels, where each example must have exactly one. `known` are the classes that a model already has."""
        return self.labels

    def missing_labels(self, known: Sequence[str] = ()) -> list[int]:
        """The examples that have none. `known` are the classes that a model already has."""
        return []

    def present_labels(self) -> list[str]:
        missing = set(self.missing_labels())
        return [label for row, label in enumerate(self.single_labels()) if row not in missing]

    def note_label_spellings(self) -> None:  # noqa: B027 (only a table's labels are typed by hand)
        """Say which labels `single_labels` reads as others."""

    @abstractmethod
    def hashes(self) -> Hashes:
        """Of each example's content alone."""

    @abstractmethod
    def part(self, rows: Sequence[int]) -> Self:
        """These examples, read as if there were no others."""

    @abstractmethod
    def joined(self, other: Self) -> Self: ...

    @cached_property
    def relations(self) -> Relations:
        return Relations()

    def check_named_columns(self) -> None:  # noqa: B027
        """Refuse a data.group or a data.time that these examples lack. Later files may lack them."""


@dataclass(frozen=True)
class FitOptions:
    rows: Indices  # the examples to learn from
    table_encoding: str
    context: int
    pretrained: TransformersFiles | None = None
    is_sample: bool = False  # the rows stand for many more
    fewest_rows: int = 1  # that must share a value for it to be stored


Raw = TypeVar("Raw", bound=RawExamples)


@dataclass(frozen=True, kw_only=True)
class Preprocessor(ABC, Generic[Raw]):
    """Its fields are what it has learnt from the training data. labels.json stores them."""

    unit: ClassVar[str]  # what one example is called
    file_kind: ClassVar[str | None] = None  # if one input is a file, and not an object of named values

    pretrained: TransformersFiles | None = field(default=None, compare=False)  # stored in a file of its own

    @classmethod
    def from_json(cls, record: Mapping[str, Any], pretrained: TransformersFiles | None) -> Self:
        return TypeAdapter(cls).validate_python({**record, "pretrained": pretrained})

    def to_json(self) -> dict[str, Any]:
        adapter = TypeAdapter(type(self))
        return dict(adapter.dump_python(self, mode="json", exclude={"pretrained"}, exclude_defaults=True))

    # Fitting

    @classmethod
    @abstractmethod
    def read_to_fit(cls, files: SplitFiles, data: DataConfig) -> Raw: ...

    @classmethod
    @abstractmethod
    def fit(cls, raw: Raw, options: FitOptions) -> Self: ...

    # Reading and encoding

    @abstractmethod
    def read(self, files: SplitFiles, data: DataConfig) -> Raw:
        """Labelled examples."""

    @abstractmethod
    def read_inputs(self, location: str, data: DataConfig) -> Iterator[tuple[Self, Raw]]:
        """The examples to predict, in a file, a folder or a glob, a part at a time.

        Each part comes with the preprocessor for it, which knows what the whole file shows of its notation.
        """

    @abstractmethod
    def from_values(self, values: Sequence[Any], places: list[str]) -> Raw:
        """Examples that a program or a request gives one by one."""

    @abstractmethod
    def encode(self, raw: Raw, warn: Warn = say) -> Examples: ...

    def encode_values(self, values: Sequence[Any], places: list[str], warn: Warn = say) -> InputArray:
        return self.encode(self.from_values(values, places), warn).inputs(np.arange(len(values)))

    def for_strangers(self) -> Self:
        """A copy whose warnings quote nothing rare from the training data."""
        return self

    def is_slow(self, data: DataConfig) -> bool:
        """Whether batches are worth making ahead of the step."""
        return False

    # Describing

    @abstractmethod
    def describe(self) -> str:
        """The inputs in a few words."""

    @abstractmethod
    def form(self) -> dict[str, Any]:
        """What a page needs to ask for one input."""

    @abstractmethod
    def learnt_from_data(self, is_whole: bool) -> list[str]:
        """What it reveals of the training data. Without `is_whole`, only what is needed to compute the inputs."""

    def model_shapes(self) -> dict[str, Any]:
        """What a model is built from, beside the shape of one input."""
        return {}

    def byte_images(self) -> dict[str, Any] | None:
        """If an input is an image of bytes, standardised: its `shape`, `mean` and `std`."""
        return None

    def input_positions(self, raw: Raw) -> dict[str, list[int]]:
        """By column name, where its values are in an encoded example."""
        return {}

    def id_columns(self, raw: Raw) -> dict[str, list[str]]:
        """By name, the values that `predict` copies beside each prediction."""
        return {}

    def leak_warnings(self, train: Raw, train_rows: Indices, val: Raw, val_rows: Indices) -> list[str]:
        """Signs that something gives the label away."""
        return []
