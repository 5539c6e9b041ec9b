"""Multi-label classification: any number of tags for each example, each with a probability of its own."""

import ast
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.fitted import Fitted
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table import numbers
from trainkit.data.table.spellings import NO_NAME, matcher, natural_order, note_spellings, usual_spellings
from trainkit.data.table.table import cell_of, tidy
from trainkit.runs.metrics import LOSS, UP_TO_ONE, Metric
from trainkit.tasks.heads.base import (
    Calibrated,
    Head,
    Loss,
    MainMetric,
    Measured,
    Threshold,
    label_figures,
    macro_f1,
    numbered,
    thresholds_by_index,
)
from trainkit.tasks.heads.calibration import MAX_LOGITS, fit_temperature
from trainkit.tasks.heads.curves import by_threshold, reliability
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.calibration import Calibration

MAX_TAGS = 10_000
MAX_TARGETS = 2_000_000_000  # examples times tags. Each is a byte in memory.
THRESHOLD = 0.5  # a tag is predicted if its probability is above it, unless the user gives another
MAX_CURVES = 30  # of the commonest tags, by threshold
ALL_TAGS = ""  # as a label among the curves
SEPARATORS = "|;,"  # a tag may contain a later one, as in `Smith, J; Lee, K`
MICRO_F1 = Metric(
    "val_micro_f1",
    True,
    "micro F1 {}",
    denominator="tags",
    baseline="the commonest tags",
    bounds=UP_TO_ONE,
    meaning="How well it finds the tags without giving wrong ones. 1 is perfect.",
    headline="The model's score is {}, where 1 means every tag found and none wrong.",
)
MACRO_F1 = Metric(
    "val_macro_f1", True, "macro F1 {}", bounds=UP_TO_ONE, meaning="The same, averaged so that rare tags count fully."
)
_FOR_ENTITIES = "To find entities, use configs/entities.yaml."
_RANGE = r"[\[(]-?[\d.]+\s*[-,]\s*-?[\d.]+[\])]"  # classes such as [18, 25] or [0-10]
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# A list; a set or a Postgres array, but no JSON object; a tuple, but no name such as (other).
_LIST = re.compile(rf"\[.*\]|\{{(?!\s*(?:{_QUOTED})\s*:).*\}}|\((?:{_QUOTED}|\d+),.*\)|(?:set)?\(\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|\d+)\)")  # as NumPy 2 prints the items of a list


class Tags(Head):
    """A target is a 0 or a 1 for each tag. An example's loss is the binary cross-entropy, summed over the tags."""

    declared_metrics = (LOSS, MICRO_F1, MACRO_F1)

    def __init__(self, fitted: Fitted, config: Config, calibration: Calibration | None = None) -> None:
        super().__init__(fitted, config, calibration)
        self.loss_ceiling = 1000 * len(self.labels)

    @staticmethod
    def evidence(raw: RawExamples) -> str | None:
        cells = list(dict.fromkeys(filter(None, raw.labels)))
        if 2 * sum(map(_is_list, cells)) > len(cells):
            return None if all(re.fullmatch(_RANGE, cell) for cell in cells) else "it is a list"
        if _are_numbers(cells):
            return None
        separators = _separators(cells)
        lists = [_split(cell, separators) for cell in cells]
        example = next((cell for cell, tags in zip(cells, lists, strict=True) if len(tags) > 1), None)
        return f"it lists several tags, as in {example[:60]!r}" if example and _recombine(lists) else None

    @staticmethod
    def unlabelled(raw: RawExamples, known: Sequence[str]) -> list[int]:
        """An empty cell has no tags, unless the others are lists, where that is written []."""
        return [row for row, cell in enumerate(raw.labels) if not cell] if any(map(_is_list, set(raw.labels))) else []

    @staticmethod
    def strata(raw: RawExamples, known: Sequence[str]) -> list[str]:
        """Each example's rarest tag, so that rare tags are on both sides. Those with too few examples are pooled."""
        lists = _read(raw.labels, raw.places, known)
        counts = Counter(itertools.chain.from_iterable(lists))
        rarest = [min(tags, key=lambda tag: (counts[tag], tag), default="") for tags in lists]
        sizes = Counter(rarest)
        return [tag if sizes[tag] >= 5 or counts[tag] == 1 else "" for tag in rarest]

    @staticmethod
    def fit(raw: RawExamples, rows: Indices, preprocessor: Preprocessor[Any]) -> Fitted:
        written = list(itertools.chain.from_iterable(_read(raw.labels, raw.places)))
        usual = usual_spellings(written)
        counts = Counter(usual[tag] for tag in written)
        if not counts:
            raise InputError(f"No example in {raw.origin} has a tag.")
        if len(counts) > MAX_TAGS or len(counts) * len(raw.places) > MAX_TARGETS:
            raise InputError(
                f"{raw.origin} has {len(counts):,} tags and {len(raw.places):,} examples. The limits are {MAX_TAGS:,} "
                f"tags, and {MAX_TARGETS:,} for the two multiplied. Remove the rarest tags."
            )
        note_spellings(usual, "The label")
        if empty := raw.labels.count(""):
            say(f"note   The label is empty in {units.plural(empty, 'row')}. That is read as having no tag.")
        if rare := [repr(tag) for tag, count in counts.items() if count == 1]:
            say(f"These tags have only one example each: {join_names(rare, 10)}. Are they misspelt?")
        return Fitted(preprocessor, natural_order(counts))

    def resolve_keys(self, raw: RawExamples, rows: Indices) -> dict[str, Any]:
        """The loss is lowest long before the model has found the rarer tags."""
        return {} if self.config.train.metric else {"metric": MICRO_F1.name}

    def describe(self) -> str:
        return f"with any of {units.plural(len(self.labels), 'tag')}"

    def model_shapes(self) -> dict[str, int]:
        return {"classes": len(self.labels), "are_binary": True}

    def activation(self) -> nn.Module:
        return Calibrated(*self.linear_part(), nn.Sigmoid())

    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> Calibration:
        """One scale for all tags, each of which is a choice between a logit of 0 and its own."""
        rows = slice(None, None, 1 + 2 * outputs.numel() // MAX_LOGITS)
        logits = F.pad(outputs[rows].double().reshape(-1, 1), (1, 0)).numpy()
        return {"scale": fit_temperature(logits, targets[rows].long().flatten().numpy(), np.zeros(2))[0]}

    @property
    def thresholds(self) -> list[float]:
        return list(self.calibration.get("thresholds", [THRESHOLD] * len(self.labels)))

    def for_export(self, threshold: Threshold | None = None) -> Calibration:
        if threshold is None:
            return self.calibration
        named = threshold if isinstance(threshold, Mapping) else dict.fromkeys(self.labels, threshold)
        by_index = dict(enumerate(self.thresholds)) | thresholds_by_index(named, self.labels)
        return {**self.calibration, "thresholds": list(by_index.values())}

    def decision_rule(self) -> str:
        usual, _ = Counter(self.thresholds).most_common(1)[0]
        others = [
            f"{value:g} for {tag!r}" for tag, value in zip(self.labels, self.thresholds, strict=True) if value != usual
        ]
        if usual == THRESHOLD and not others:
            return ""
        return (
            f"A tag is predicted if its probability is above {usual:g}{''.join(f', or {other}' for other in others)}."
        )

    def predictions(self, scores: Tensor) -> list[Prediction]:
        return [
            {
                "labels": list(itertools.compress(self.labels, is_chosen)),
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for row, is_chosen in zip(scores.tolist(), (scores > torch.tensor(self.thresholds)).tolist(), strict=True)
        ]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        separator = "; " if any("," in tag for tag in self.labels) else ", "
        probabilities = prediction["probabilities"]
        if not for_csv:
            return {"labels": separator.join(f"{tag} {probabilities[tag]:.0%}" for tag in prediction["labels"]) or "-"}
        each = {f"p({tag})": round(probability, 6) for tag, probability in probabilities.items()}
        return {"labels": separator.join(prediction["labels"]), **each}

    def learnt_from_data(self) -> list[str]:
        return [units.plural(len(self.labels), "tag name")]

    def target_spec(self) -> TensorSpec:
        return TensorSpec("targets", torch.uint8, (range(len(self.labels), len(self.labels) + 1),), range(2))

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        find = matcher(self.labels)
        targets = np.zeros((len(values), len(self.labels)), np.uint8)
        for row, tags in enumerate(_read(list(map(cell_of, values)), places, self.labels)):
            for tag in tags:
                if (index := find(tag)) is None:
                    raise InputError(
                        f"{places[row]} has the tag {tag!r}, which the model was not trained on."
                        f"{suggestion(tag, self.labels)} It knows: {join_names(self.labels, 20)}."
                    )
                targets[row, index] = 1
        return targets

    def targets(self, raw: RawExamples) -> Targets:
        return self.encode(raw.labels, raw.places)

    def encode_batch(self, given: Any) -> Any:
        """A list of tags for each example; or else a tensor or an array, with a 0 or a 1 for each tag."""
        if isinstance(given, list | tuple):
            return self.encode(given, numbered(len(given)))
        if not np.isin(values := np.asarray(given), (0, 1)).all():
            raise InputError("The targets should hold a 0 or a 1 for each tag.")
        return values.astype(np.uint8)

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": list(itertools.compress(self.labels, target))}

    @staticmethod
    def loss_function(config: Config) -> Loss:
        def loss(outputs: Tensor, targets: Tensor) -> tuple[Tensor, int]:
            return F.binary_cross_entropy_with_logits(outputs.float(), targets.float(), reduction="sum"), len(targets)

        return loss

    def measure(self, outputs: Tensor, targets: Tensor) -> Measured:
        logits = outputs * self.linear_part()[0]
        losses = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").sum(1)
        probabilities = logits.sigmoid()
        return {
            "loss": losses.double().numpy(),
            "true": targets.bool().numpy(),
            "predicted": (probabilities > torch.tensor(self.thresholds)).numpy(),
            "probabilities": probabilities.numpy(),
        }

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        return {"tags": targets.sum() + (outputs > 0).sum()}

    def figures(self, measured: Measured) -> dict[str, Any]:
        right, true, predicted = self._counts(measured)
        found = np.sort(true)[::-1].cumsum()  # by always guessing the commonest tag, the two commonest, and so on
        guessed = np.arange(1, len(true) + 1) * len(measured["loss"])
        return {
            "val_loss": float(measured["loss"].mean()),
            "val_micro_f1": float(2 * right.sum() / max(1, true.sum() + predicted.sum())),
            "val_macro_f1": macro_f1(right, true, predicted) or 0.0,
            "val_baseline_micro_f1": float((2 * found / (true.sum() + guessed)).max()),
        }

    def warnings(self, measured: Measured, independent: int) -> list[str]:
        figures = self.figures(measured)
        found = []
        if (f1 := figures["val_micro_f1"]) < 1.05 * (baseline := figures["val_baseline_micro_f1"]):
            found.append(
                f"The micro F1, {f1:.3f}, is not clearly better than the {baseline:.3f} of always guessing the "
                "commonest tags."
            )
        _, true, predicted = self._counts(measured)
        if never := [repr(self.labels[index]) for index in np.flatnonzero((true > 0) & (predicted == 0))]:
            found.append(f"The model never predicts {join_names(never, 8)}, so it finds no example of that.")
        return found

    def details(self, measured: Measured) -> dict[str, Any]:
        probabilities = measured["probabilities"]
        true = measured["true"]
        curves = {ALL_TAGS: by_threshold(probabilities.ravel(), true.ravel())}
        for index in np.argsort(-true.sum(0), kind="stable")[:MAX_CURVES]:
            curves[self.labels[index]] = by_threshold(probabilities[:, index], true[:, index])
        is_possible = probabilities >= min(0.02, probabilities.max())  # the rest would fill nearly every bin
        return {
            "labels": self.labels,
            "per_class": label_figures(self.labels, *self._counts(measured)),
            "calibration": reliability(probabilities[is_possible], true[is_possible]),
            "thresholds": curves,
        }

    def main_metric(self) -> MainMetric:
        return MainMetric(MICRO_F1, "micro F1")

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """It has tags, and the model gives each of them under 1%."""
        return targets.bool().any(1) & ((outputs.sigmoid() * targets).amax(1) < 0.01)

    def recalls(self, measured: Measured) -> dict[str, tuple[int, int]]:
        right, true, _ = self._counts(measured)
        return {self.labels[index]: (int(right[index]), int(true[index])) for index in np.flatnonzero(true)}

    def _counts(self, measured: Measured) -> tuple[Indices, Indices, Indices]:
        true = measured["true"]
        predicted = measured["predicted"]
        return (true & predicted).sum(0), true.sum(0), predicted.sum(0)


def _read(cells: list[str], places: list[str], known: Sequence[str] = ()) -> list[list[str]]:
    """Each cell's tags. A known tag stays whole, even with a separator in it."""
    distinct = list(dict.fromkeys(cells))
    has_lists = any(map(_is_list, distinct))
    separators = SEPARATORS if known else _separators(distinct)
    find = matcher(known)
    by_cell = {}
    for cell in distinct:
        try:
            if find(cell) is not None:
                by_cell[cell] = [cell]
            elif not cell and has_lists:
                raise ValueError("has no tags. Write [] if it has none, or remove the row.")
            elif cell and cell.casefold() in NO_NAME:
                fix = "Write []" if has_lists else "Leave it empty"
                raise ValueError(f"has the label {cell!r}. {fix} if it has no tags, or remove the row.")
            else:
                by_cell[cell] = _listed(cell) if _is_list(cell) else _split(cell, separators, find)
        except ValueError as problem:
            raise InputError(f"{places[cells.index(cell)]} {problem}") from None
    listed = [tags for cell, tags in by_cell.items() if _is_list(cell)]
    if len(listed) > 1 and _are_word_tags(listed):
        raise InputError(f"{places[0]} has a tag for each word. {_FOR_ENTITIES}")
    if len({len(tags) for tags in listed}) == 1 and len(listed[0]) > 1 and set().union(*listed) <= {"0", "1"}:
        raise InputError(f"{places[0]} has a 0 or a 1 for each tag. List the names of the tags that it has instead.")
    return [by_cell[cell] for cell in cells]


def _are_word_tags(lists: list[list[str]]) -> bool:
    """One tag many times in most lists, as O or its number is among BIO tags."""
    return (
        2 * sum(len(tags) > 2 and 2 * max(tags.count("O"), tags.count("0")) > len(tags) for tags in lists) > len(lists)
        and len(set(map(len, lists))) > 1
    )


def _is_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def _are_numbers(cells: list[str]) -> bool:
    """Such as `3,27`. Cells such as `3,27,41` beside it show that it is two tags."""
    others = [cell for cell in cells if not numbers.is_number(numbers.split_unit(cell)[0])]
    longer = [cell for cell in others if re.fullmatch(r"\d+(,\d+){2,}", cell)]
    return 2 * len(others) < len(cells) and 10 * len(longer) < len(cells)


def _listed(cell: str) -> list[str]:
    """A list as JSON, pandas, NumPy or Postgres writes it."""
    items = _NUMPY_SCALAR.sub(r"\1", cell.removeprefix("set")[1:-1])
    try:
        values = json.loads(f"[{items}]")
    except (ValueError, RecursionError):
        if re.fullmatch(rf"\s*(?:(?:{_QUOTED})[\s,]*)+", items):
            values = [_unquoted(quoted) for quoted in re.findall(_QUOTED, items)]
        elif cell.startswith("{"):
            values = next(csv.reader([items], escapechar="\\", skipinitialspace=True))
        else:
            values = _split(items, "," if "," in items else " ")
    if re.search(r"""[{,]\s*["'](start|begin)\w*["']\s*:|^\[\s*[\[(]\d+,\s*\d+,""", cell):
        raise ValueError(f"has spans of a text as its label. {_FOR_ENTITIES}")
    if not all(isinstance(value, str | int) and not re.search(r"[{}]", str(value)) for value in values):
        raise ValueError(f"has the label {cell[:60]!r}. Tags should be a list of names or of whole numbers.")
    return [tag for tag in map(cell_of, values) if tag]


def _unquoted(quoted: str) -> str:
    try:
        return str(ast.literal_eval(quoted))
    except SyntaxError:
        return quoted[1:-1]


def _separators(cells: list[str]) -> str:
    """The first that the cells have, and each later one that parts what is left into tags."""
    parts = [cell for cell in cells if not _is_list(cell)]
    found = ""
    for mark in SEPARATORS:
        lists = [_split(part, mark) for part in parts]
        if any(mark in part for part in parts) and (not found or _recombine(lists)):
            found += mark
            parts = list(dict.fromkeys(itertools.chain.from_iterable(lists)))
    return found


def _split(cell: str, separators: str, find: Callable[[str], int | None] = lambda _: None) -> list[str]:
    if not separators or find(cell) is not None:
        return [cell] if cell else []
    return [tag for part in cell.split(separators[0]) for tag in _split(tidy(part), separators[1:], find)]


def _recombine(lists: list[list[str]]) -> bool:
    """Whether most parts also stand alone, or at another position.

    Those of `Paris, France` do not. Nor does a qualifier, as in `College` and `College, no degree`.
    """
    combined = [[tag.casefold() for tag in tags] for tags in lists if len(tags) > 1]
    alone = {tags[0].casefold() for tags in lists if len(tags) == 1}
    first = {tags[0] for tags in combined}
    later = {tag for tags in combined for tag in tags[1:]}
    free = (first & later) | ((first | later) & alone)
    return 2 * len(free) > len(first | later) and 2 * len(free & later) >= len(later)


HEAD = Tags
