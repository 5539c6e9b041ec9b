"""Classification: one class for each row or image."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.data import tables
from trainkit.data.csv_text import tidy
from trainkit.data.labelled import LabelledData, Processor, Targets
from trainkit.data.order import Indices
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.supervised import MainMetric, Objective, Predictor, SupervisedKind, TargetDescription
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import cross_entropy, measure_with_accuracy

MAX_CLASSES = 10_000


class Classification(Objective):
    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self.classes = processor.labels
        self.loss_ceiling = 1000 * math.log(len(self.classes))  # one outlier can cost a great deal

    @staticmethod
    def suits(labels: list[str]) -> bool:
        return len(set(labels)) <= _most_classes(labels) and len(set(labels)) < len(labels)

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        return labels

    @classmethod
    def fit(cls, data: LabelledData, train_rows: Indices) -> Self:
        preprocessing = data.fit_preprocessing(train_rows)
        return cls(Processor(_classes(data.raw.labels, data.raw.inputs.origin), preprocessing))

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
        index = {label: number for number, label in enumerate(self.classes)}
        labels = [value if isinstance(value, str) and value in index else self._spelling(value) for value in values]
        if new := [label for label in dict.fromkeys(labels) if label not in index]:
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
    def loss(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        return measure_with_accuracy(outputs, targets)

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {f"val_{name}": sums[name] / sums["count"] for name in ("loss", "acc")}

    def report(self, outputs: Callable[[], Tensor], targets: Targets) -> dict[str, Any]:
        """Each class's metrics, and the confusion matrix (rows true, columns predicted)."""
        names = self.classes
        confusion = np.zeros((len(names), len(names)), dtype=np.int64)
        np.add.at(confusion, (targets, outputs().argmax(-1).numpy()), 1)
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

    def _spelling(self, given: Any) -> str:
        """JSON may spell as a number or as true what a table had as text."""
        if isinstance(given, bool):
            return next((label for label in self.classes if label.lower() == json.dumps(given)), json.dumps(given))
        text = tidy(str(given))
        return text.removesuffix(".0") if isinstance(given, float) and text not in self.classes else text


class Classifier(Predictor):
    objective_class = Classification

    @property
    def labels(self) -> list[str]:
        return self.processor.labels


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
            "That is an id or a measurement, and not a class. To predict a number, set objective=regression."
        )
    if rare := [label for label, count in counts.items() if count == 1]:
        say(f"These labels have only one example each: {', '.join(map(repr, rare[:10]))}. Are they misspelt?")
    classes = sorted(
        counts, key=lambda label: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), label), label)
    )  # 2 before 10
    tables.note_near_twins(classes, "The label")
    return classes


KIND = SupervisedKind(Classifier)
