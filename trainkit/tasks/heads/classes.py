"""Classification: one class for each example."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.config.objectives import objectives_for
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.fitted import Fitted
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table.numbers import is_number
from trainkit.data.table.spellings import matcher, natural_order
from trainkit.data.table.table import cell_of
from trainkit.runs.metrics import ACCURACY, LOSS, Metric
from trainkit.tasks.heads.base import Head, Loss, MainMetric, label_figures, macro_f1, numbered
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import cross_entropy

MAX_CLASSES = 10_000


class Classes(Head):
    declared_metrics = (LOSS, ACCURACY, Metric("val_f1", True), Metric("val_auc", True))
    picks_one_label = True

    def __init__(self, fitted: Fitted, config: Config) -> None:
        super().__init__(fitted, config)
        self.loss_ceiling = 1000 * math.log(len(self.labels))  # one outlier can cost a great deal

    @staticmethod
    def strata(raw: RawExamples, known: Sequence[str]) -> list[str]:
        return raw.single_labels(known)

    @staticmethod
    def fit(raw: RawExamples, rows: Indices, preprocessor: Preprocessor[Any]) -> Fitted:
        raw.note_label_spellings()
        return Fitted(preprocessor, _classes(raw.single_labels(), raw.origin))

    def resolve_keys(self, raw: RawExamples, rows: Indices) -> dict[str, Any]:
        """A weight for every class, in the classes' order, so that the loss needs no data."""
        if not (asked := self.config.train.class_weights):
            return {}
        if asked == "balanced":
            counts = np.bincount(self.targets(raw)[rows], minlength=len(self.labels)).tolist()
            weights = [float(f"{len(rows) / len(counts) / max(1, count):.4g}") for count in counts]
            return {"class_weights": dict(zip(self.labels, weights, strict=True))}
        find = matcher(self.labels)
        if unknown := [label for label in asked if find(label) is None]:
            known = join_names(self.labels, 20)
            raise InputError(f"train.class_weights names {unknown[0]!r}. The classes are: {known}.")
        by_index = {find(label): weight for label, weight in asked.items()}
        return {"class_weights": {label: by_index.get(index, 1.0) for index, label in enumerate(self.labels)}}

    def data_warnings(self) -> list[str]:
        are_many_numbers = len(self.labels) > 12 and all(map(is_number, self.labels))
        could_be_regression = "regression" in objectives_for(self.config.data.kind)
        if self.config.objective or not (are_many_numbers and could_be_regression):
            return []
        return [
            f"{self.config.data.label} has {len(self.labels)} different numbers, and each is taken as a class. If it "
            "is a quantity, add objective=regression. If they are classes, objective=classification ends this warning."
        ]

    def describe(self) -> str:
        return f"of {len(self.labels)} classes"

    def activation(self) -> nn.Module:
        return nn.Softmax(-1)

    def predictions(self, scores: Tensor) -> list[Prediction]:
        return [
            {
                "label": self.labels[row.index(max(row))],
                "confidence": max(row),
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for row in scores.tolist()
        ]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        if not for_csv:
            return {"label": prediction["label"], "confidence": f"{prediction['confidence']:.1%}"}
        each = {f"p({label})": round(probability, 6) for label, probability in prediction["probabilities"].items()}
        return {"label": prediction["label"], "confidence": round(prediction["confidence"], 6), **each}

    def target_spec(self) -> TensorSpec:
        return TensorSpec("targets", torch.int64, (), range(len(self.labels)))

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        labels = [value if isinstance(value, str) else cell_of(value) for value in values]
        find = matcher(self.labels)
        indices = {label: find(label) for label in dict.fromkeys(labels)}
        if new := [label for label, index in indices.items() if index is None]:
            raise InputError(
                f"{places[labels.index(new[0])]} has the label {new[0]!r}, which the model was not trained on."
                f"{suggestion(new[0], self.labels)} It knows: {join_names(self.labels, 20)}."
            )
        return np.array([indices[label] for label in labels], np.int64)

    def targets(self, raw: RawExamples) -> Targets:
        return self.encode(raw.single_labels(self.labels), raw.places)

    def encode_batch(self, given: Any) -> Any:
        """Labels, or else the classes' numbers."""
        has_labels = isinstance(given, list | tuple) and any(type(value) is str for value in given)
        return self.encode(list(map(str, given)), numbered(len(given))) if has_labels else given

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": self.labels[target], "group": self.labels[target]}

    @staticmethod
    def loss_function(config: Config) -> Loss:
        if not isinstance(by_class := config.train.class_weights, dict):
            return cross_entropy
        weights = torch.tensor(list(by_class.values()))

        def weighted(outputs: Tensor, targets: Tensor) -> tuple[Tensor, int]:
            return F.cross_entropy(outputs.float(), targets, weights.to(outputs.device), reduction="sum"), len(targets)

        return weighted

    @property
    def has_plain_cross_entropy(self) -> bool:
        return not self.config.train.class_weights

    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        loss, count = self.loss(outputs, targets)
        sums = {"loss": loss, "count": count, "true": targets.tolist(), "predicted": outputs.argmax(-1).tolist()}
        return sums | ({"margin": (outputs[:, 1] - outputs[:, 0]).tolist()} if len(self.labels) == 2 else {})

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        right, true, predicted = self._counts(sums)
        return {
            "val_loss": sums["loss"] / sums["count"],
            "val_acc": float(right.sum() / sums["count"]),
            "val_f1": macro_f1(right, true, predicted),
            **({"val_auc": _auc(np.array(sums["margin"]), np.array(sums["true"]))} if "margin" in sums else {}),
            "val_baseline_acc": float(true.max() / sums["count"]),
        }

    def warnings(self, sums: Mapping[str, Any]) -> list[str]:
        true = np.array(sums["true"])
        predicted = np.array(sums["predicted"])
        commonest = np.bincount(true).argmax()
        found = []
        # McNemar's test against always guessing the commonest class, at about the 5% level.
        wins = np.sum((predicted == true) & (true != commonest))
        losses = np.sum((predicted != true) & (true == commonest))
        if len(set(true)) > 1 and wins - losses <= 2 * math.sqrt(wins + losses) and (predicted != true).any():
            found.append(
                f"The accuracy, {np.mean(predicted == true):.1%}, is not clearly better than the "
                f"{np.mean(true == commonest):.1%} of always guessing {self.labels[commonest]!r}."
            )
        if never := [repr(self.labels[index]) for index in np.setdiff1d(true, predicted)]:
            advice = "" if self.config.train.class_weights else " For rare classes, try train.class_weights=balanced."
            found.append(f"The model never predicts {join_names(never, 8)}, so it finds no example of that.{advice}")
        return found

    def details(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """Each class's metrics, and the confusion matrix (rows true, columns predicted)."""
        confusion = np.zeros((len(self.labels), len(self.labels)), dtype=np.int64)
        np.add.at(confusion, (sums["true"], sums["predicted"]), 1)
        per_class = label_figures(self.labels, *self._counts(sums))
        return {"labels": self.labels, "per_class": per_class, "confusion": confusion.tolist()}

    def main_metric(self) -> MainMetric:
        return MainMetric(ACCURACY, "accuracy")

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Ten times less likely than under a blind guess."""
        return outputs.softmax(-1)[range(len(targets)), targets] < 0.1 / len(self.labels)

    def recalls(self, sums: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
        right, true, _ = self._counts(sums)
        return {self.labels[index]: (int(right[index]), int(true[index])) for index in np.flatnonzero(true)}

    def _counts(self, sums: Mapping[str, Any]) -> tuple[Indices, Indices, Indices]:
        """For each class: its examples that are predicted right, all its examples, and all that are predicted as it."""
        true = np.array(sums["true"])
        predicted = np.array(sums["predicted"])
        size = len(self.labels)
        right = np.bincount(true[true == predicted], minlength=size)
        return right, np.bincount(true, minlength=size), np.bincount(predicted, minlength=size)


def could_be_classes(labels: list[str]) -> bool:
    return len(set(labels)) <= _most_classes(labels) and len(set(labels)) < len(labels)


def _most_classes(labels: list[str]) -> int:
    return min(MAX_CLASSES, max(20, len(labels) // 3))


def _classes(labels: list[str], origin: str) -> list[str]:
    counts = Counter(labels)
    if len(counts) < 2:
        raise InputError(
            f"Every example in {origin} has the label {labels[0]!r}. A classifier needs two classes or more."
        )
    if len(counts) > _most_classes(labels):
        problem = "That is an id or a measurement, and not a class."
        if len(counts) > MAX_CLASSES:
            problem = f"A classifier takes up to {MAX_CLASSES:,} classes."
        raise InputError(
            f"{origin} has {len(counts):,} different labels in {len(labels):,} examples. {problem} "
            "To predict a number, set objective=regression."
        )
    if rare := [label for label, count in counts.items() if count == 1]:
        say(f"These labels have only one example each: {', '.join(map(repr, rare[:10]))}. Are they misspelt?")
    return natural_order(counts)


def _auc(margins: NDArray[np.float64], true: Indices) -> float | None:
    """The chance that a positive example scores above a negative one, with ties as half. None with only one class."""
    positives = margins[true == 1]
    negatives = np.sort(margins[true == 0])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.sum() / (2 * len(positives) * len(negatives)))


HEAD = Classes
