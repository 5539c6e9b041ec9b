"""Classification: one class for each row or image."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.labelled import LabelledData, Processor
from trainkit.data.order import Indices
from trainkit.data.table.numbers import is_number
from trainkit.data.table.spellings import matcher
from trainkit.data.table.table import cell_of
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.supervised import Loss, MainMetric, Objective, Predictor, SupervisedKind, TargetDescription
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.evaluate import Sums
from trainkit.training.task import cross_entropy

MAX_CLASSES = 10_000


class Classification(Objective):
    def __init__(self, processor: Processor, config: Config) -> None:
        super().__init__(processor, config)
        self.classes = processor.labels
        self._loss, self._is_weighted = self.loss_function(config), bool(config.train.class_weights)
        self.loss_ceiling = 1000 * math.log(len(self.classes))  # one outlier can cost a great deal

    @staticmethod
    def suits(labels: list[str]) -> bool:
        return len(set(labels)) <= _most_classes(labels) and len(set(labels)) < len(labels)

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        return labels

    @staticmethod
    def fit(data: LabelledData, train_rows: Indices, preprocessing: dict[str, Any]) -> Processor:
        return Processor(_classes(data.raw.labels, data.raw.inputs.origin), preprocessing)

    @staticmethod
    def resolve_keys(config: Config, processor: Processor, train_labels: list[str]) -> dict[str, Any]:
        """A weight for every class, in the classes' order, so that the loss needs no data."""
        if not (asked := config.train.class_weights):
            return {}
        classes, find = processor.labels, matcher(processor.labels)
        if asked == "balanced":
            counts = Counter(map(find, train_labels))
            weights = [len(train_labels) / len(classes) / max(1, counts[number]) for number in range(len(classes))]
            return {
                "class_weights": {label: float(f"{weight:.4g}") for label, weight in zip(classes, weights, strict=True)}
            }
        if unknown := [label for label in asked if find(label) is None]:
            raise InputError(f"train.class_weights names {unknown[0]!r}. The classes are: {join_names(classes, 20)}.")
        by_class = {find(label): weight for label, weight in asked.items()}
        return {"class_weights": {label: by_class.get(number, 1.0) for number, label in enumerate(classes)}}

    def data_warnings(self, labels: list[str], config: Config) -> list[str]:
        are_many_numbers = len(self.classes) > 12 and all(map(is_number, self.classes))
        if config.objective or not self.processor.columns or not are_many_numbers:
            return []
        return [
            f"{config.data.label} has {len(self.classes)} different numbers, and each is taken as a class. If it is a "
            "quantity, add objective=regression. If they are classes, objective=classification ends this warning."
        ]

    def warnings(self, sums: Sums) -> list[str]:
        true, predicted = np.array(sums["true"]), np.array(sums["predicted"])
        commonest, found = np.bincount(true).argmax(), []
        advice = "" if self._is_weighted else " For rare classes, try train.class_weights=balanced."
        # McNemar's test against always guessing the commonest class, at about the 5% level.
        wins = np.sum((predicted == true) & (true != commonest))
        losses = np.sum((predicted != true) & (true == commonest))
        if len(set(true)) > 1 and wins - losses <= 2 * math.sqrt(wins + losses) and (predicted != true).any():
            found.append(
                f"The accuracy, {np.mean(predicted == true):.1%}, is not clearly better than the "
                f"{np.mean(true == commonest):.1%} of always guessing {self.classes[commonest]!r}."
            )
        if never := [repr(self.classes[one]) for one in np.setdiff1d(true, predicted)]:
            found.append(f"The model never predicts {join_names(never, 8)}, so it finds no example of that.{advice}")
        return found

    def by_class(self, sums: Sums) -> dict[str, tuple[int, int]]:
        right, true, _ = self._counts(sums)
        return {label: (int(right[n]), int(true[n])) for n, label in enumerate(self.classes) if true[n]}

    def describe(self) -> TargetDescription:
        return TargetDescription(
            f"of {len(self.classes)} classes",
            {"classes": len(self.classes)},
            sha256_json(self.classes),
            TensorSpec("targets", torch.int64, (), range(len(self.classes))),
            MainMetric("acc", "accuracy", 1.0, "{:.1%}".format, _points),
            is_class=True,
        )

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        labels, find = [value if isinstance(value, str) else cell_of(value) for value in values], matcher(self.classes)
        index = {label: find(label) for label in dict.fromkeys(labels)}
        if new := [label for label, number in index.items() if number is None]:
            raise InputError(
                f"{places[labels.index(new[0])]} has the label {new[0]!r}, which the model was not trained on."
                f"{suggestion(new[0], self.classes)} It knows: {join_names(self.classes, 20)}."
            )
        return np.array([index[label] for label in labels], np.int64)

    def encode_batch(self, given: Any) -> Any:
        """Labels, or else the classes' numbers."""
        has_labels = isinstance(given, list | tuple) and any(type(one) is str for one in given)
        return super().encode_batch(list(map(str, given))) if has_labels else given

    @staticmethod
    def loss_function(config: Config) -> Loss:
        if not isinstance(by_class := config.train.class_weights, dict):
            return cross_entropy
        weights = torch.tensor(list(by_class.values()))

        def weighted(outputs: Tensor, targets: Tensor) -> tuple[Tensor, int]:
            return F.cross_entropy(outputs.float(), targets, weights.to(outputs.device), reduction="sum"), len(targets)

        return weighted

    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        loss, count = self._loss(outputs, targets)
        sums = {"loss": loss, "count": count, "true": targets.tolist(), "predicted": outputs.argmax(-1).tolist()}
        return sums | ({"margin": (outputs[:, 1] - outputs[:, 0]).tolist()} if len(self.classes) == 2 else {})

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """F1 is the mean over the classes that occur or are predicted, as scikit-learn's macro F1 is."""
        right, true, predicted = self._counts(dict(sums))
        occurs = true + predicted > 0
        return {
            "val_loss": sums["loss"] / sums["count"],
            "val_acc": float(right.sum() / sums["count"]),
            "val_f1": float(np.mean(2 * right[occurs] / (true + predicted)[occurs])),
            **({"val_auc": _auc(np.array(sums["margin"]), np.array(sums["true"]))} if "margin" in sums else {}),
            "val_baseline_acc": float(true.max() / sums["count"]),
        }

    def report(self, sums: Sums) -> dict[str, Any]:
        """Each class's metrics, and the confusion matrix (rows true, columns predicted)."""
        names = self.classes
        confusion = np.zeros((len(names), len(names)), dtype=np.int64)
        np.add.at(confusion, (sums["true"], sums["predicted"]), 1)
        counts = zip(
            names, confusion.diagonal().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist(), strict=True
        )
        classes = {
            name: {
                "precision": right / said if said else None,
                "recall": right / true if true else None,
                "f1": 2 * right / (said + true) if said + true else None,
                "support": true,
            }
            for name, right, true, said in counts
        }
        return {"labels": names, "per_class": classes, "confusion": confusion.tolist()}

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Ten times less likely than under a blind guess."""
        return outputs.softmax(-1)[range(len(targets)), targets] < 0.1 / len(self.classes)

    def predictions(self, outputs: Tensor) -> list[Prediction]:
        return [
            {
                "label": self.classes[row.index(max(row))],
                "confidence": max(row),
                "probabilities": dict(zip(self.classes, row, strict=True)),
            }
            for row in outputs.softmax(-1).tolist()
        ]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        if not for_csv:
            return {"label": prediction["label"], "confidence": f"{prediction['confidence']:.1%}"}
        each = {f"p({label})": round(probability, 6) for label, probability in prediction["probabilities"].items()}
        return {"label": prediction["label"], "confidence": round(prediction["confidence"], 6), **each}

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": self.classes[target], "group": self.classes[target]}

    def _counts(self, sums: Sums) -> tuple[Indices, Indices, Indices]:
        """For each class: its examples that are predicted right, all its examples, and all that are predicted as it."""
        true, predicted, size = np.array(sums["true"]), np.array(sums["predicted"]), len(self.classes)
        right = np.bincount(true[true == predicted], minlength=size)
        return right, np.bincount(true, minlength=size), np.bincount(predicted, minlength=size)


class Classifier(Predictor):
    objective_class = Classification

    @property
    def labels(self) -> list[str]:
        return self.processor.labels


def _auc(margins: NDArray[np.float64], true: Indices) -> float | None:
    """The chance that a positive example scores above a negative one, with ties as half. None with only one class."""
    positives, negatives = margins[true == 1], np.sort(margins[true == 0])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.sum() / (2 * len(positives) * len(negatives)))


def _points(share: float) -> str:
    points = round(100 * share, 6)
    return units.plural(int(points), "point") if points == int(points) else f"{points:g} points"


def _most_classes(labels: list[str]) -> int:
    return min(MAX_CLASSES, max(20, len(labels) // 3))


def _classes(labels: list[str], origin: str) -> list[str]:
    counts = Counter(labels)
    if len(counts) < 2:
        raise InputError(
            f"Every example in {origin} has the label {labels[0]!r}. A classifier needs two classes or more."
        )
    if len(counts) > _most_classes(labels):
        raise InputError(
            f"{origin} has {len(counts):,} different labels in {len(labels):,} examples. "
            + (
                f"A classifier takes up to {MAX_CLASSES:,} classes. "
                if len(counts) > MAX_CLASSES
                else "That is an id or a measurement, and not a class. "
            )
            + "To predict a number, set objective=regression."
        )
    if rare := [label for label, count in counts.items() if count == 1]:
        say(f"These labels have only one example each: {', '.join(map(repr, rare[:10]))}. Are they misspelt?")
    # 2 comes before 10.
    return sorted(counts, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label))


MODEL = Classifier
_KIND = SupervisedKind(Classifier)
prepare = _KIND.prepare
without_data = _KIND.without_data
on_other_data = _KIND.on_other_data
suits = _KIND.suits
