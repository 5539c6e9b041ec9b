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
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.fitted import Fitted
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table.numbers import is_number
from trainkit.data.table.spellings import is_boolean, matcher, natural_order, truth_of
from trainkit.data.table.table import cell_of
from trainkit.runs.metrics import ACCURACY, LOSS, UP_TO_ONE, Metric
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
from trainkit.tasks.heads.calibration import fit_temperature
from trainkit.tasks.heads.curves import by_threshold, reliability
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.calibration import Calibration
from trainkit.training.task import cross_entropy

MAX_CLASSES = 10_000
MAX_MATRIX = 1000  # classes
MAX_CONFUSIONS = 15
THRESHOLD_ADVICE = "`trainkit eval --report FILE.html` shows what each one finds, and `predict --threshold` applies it."


class Classes(Head):
    """Class weights shift the logits by their logarithms. The probabilities undo that, and the choice of a label,
    which is the class with the highest probability times its weight, keeps it.
    """

    declared_metrics = (
        LOSS,
        ACCURACY,
        Metric(
            "val_f1",
            True,
            bounds=UP_TO_ONE,
            meaning="How well it finds each class, averaged so that rare ones count fully. 1 is perfect.",
        ),
        Metric(
            "val_auc",
            True,
            bounds=UP_TO_ONE,
            meaning="How well it ranks one class above the other. 0.5 is a coin toss, and 1 is perfect.",
        ),
    )
    picks_one_label = True

    def __init__(self, fitted: Fitted, config: Config, calibration: Calibration | None = None) -> None:
        super().__init__(fitted, config, calibration)
        self.loss_ceiling = 1000 * math.log(len(self.labels))  # one outlier can cost a great deal
        by_class = config.train.class_weights
        self._loss_weights = np.array(
            list(by_class.values()) if isinstance(by_class, dict) else [1.0] * len(self.labels)
        )

    @staticmethod
    def evidence(raw: RawExamples) -> str | None:
        labels = set(raw.present_labels())
        return f"its {len(labels)} numbers look like codes" if len(labels) > 2 and all(map(is_number, labels)) else None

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

    def describe(self) -> str:
        return f"of {len(self.labels)} classes"

    def activation(self) -> nn.Module:
        return Calibrated(*self.linear_part(), nn.Softmax(-1))

    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> Calibration:
        scale, offsets = fit_temperature(outputs.double().numpy(), targets.numpy(), -np.log(self._loss_weights))
        rarer = {"rarer": int(2 * targets.sum() <= len(targets))} if len(self.labels) == 2 else {}
        return {"scale": scale, **({"offsets": offsets.tolist()} if offsets.any() else {}), **rarer}

    def linear_part(self) -> tuple[float, Tensor]:
        offsets = self.calibration.get("offsets", -np.log(self._loss_weights))
        return self.calibration.get("scale", 1.0), torch.tensor(offsets, dtype=torch.float32)

    @property
    def decision_weights(self) -> NDArray[np.float64]:
        return np.array(self.calibration.get("decision_weights", self._loss_weights))

    @property
    def sought(self) -> int | None:
        """Of two classes, the one that a plain threshold is for: a yes, or else the rarer one."""
        if is_boolean(self.labels):
            return int(bool(truth_of(self.labels[1])))
        return self.calibration.get("rarer")

    def for_export(self, threshold: Threshold | None = None) -> Calibration:
        weights = self.decision_weights if threshold is None else self._weights_for(threshold)
        if not np.ptp(weights) and not np.ptp(self.decision_weights):
            return self.calibration
        return {**self.calibration, "offsets": self.linear_part()[1].tolist(), "decision_weights": weights.tolist()}

    def _weights_for(self, threshold: Threshold) -> NDArray[np.float64]:
        if len(self.labels) != 2:
            raise InputError(f"A threshold is for two classes, and this model has {len(self.labels)}. Leave it out.")
        if not isinstance(threshold, Mapping):
            if self.sought is None:
                raise InputError(f"Say which class the threshold is for, as in {self.labels[1]}={threshold}.")
            threshold = {self.labels[self.sought]: threshold}
        if len(found := thresholds_by_index(threshold, self.labels)) != 1:
            raise InputError("Give a threshold for one of the two classes. The other gets the rest.")
        ((index, value),) = found.items()
        return np.array([value, 1 - value] if index else [1 - value, value])

    def decision_rule(self) -> str:
        weights = self.decision_weights
        if not np.ptp(weights):
            return ""
        if len(weights) > 2:
            return "The label is the class whose probability, times its weight in `train.class_weights`, is highest."
        index = int(weights.argmax()) if self.sought is None else self.sought
        threshold = 1 - weights[index] / weights.sum()
        return f"The label is {self.labels[index]!r} if its probability is above {threshold:.4g}."

    def predictions(self, scores: Tensor) -> list[Prediction]:
        return [
            {
                "label": self.labels[chosen],
                "confidence": row[chosen],
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for row, chosen in zip(scores.tolist(), self._chosen(scores).tolist(), strict=True)
        ]

    def _chosen(self, scores: Tensor) -> Indices:
        return np.asarray((scores.numpy() * self.decision_weights).argmax(1))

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

    def measure(self, outputs: Tensor, targets: Tensor) -> Measured:
        scale, offsets = self.linear_part()
        logits = outputs * scale + offsets
        weights = torch.from_numpy(self._loss_weights).float()
        probabilities = logits.softmax(-1)
        predicted = self._chosen(probabilities)
        measured = {
            "loss": F.cross_entropy(logits + weights.log(), targets, weights, reduction="none").double().numpy(),
            "true": targets.numpy(),
            "predicted": predicted,
            "confidence": probabilities.numpy()[np.arange(len(predicted)), predicted],
        }
        if len(self.labels) == 2:
            measured["margin"] = (logits[:, 1] - logits[:, 0]).numpy()
            measured["rank"] = np.unique(measured["margin"], return_inverse=True)[1]
        return measured

    def figures(self, measured: Measured) -> dict[str, Any]:
        right, true, predicted = self._counts(measured)
        return {
            "val_loss": float(measured["loss"].mean()),
            "val_acc": float(right.sum() / true.sum()),
            "val_f1": macro_f1(right, true, predicted),
            **({"val_auc": _auc(measured["rank"], measured["true"])} if "rank" in measured else {}),
            "val_baseline_acc": float(true.max() / true.sum()),
        }

    def warnings(self, measured: Measured, independent: int) -> list[str]:
        true = measured["true"]
        predicted = measured["predicted"]
        counts = np.bincount(true, minlength=len(self.labels))
        commonest = counts.argmax()
        never = [repr(self.labels[index]) for index in np.setdiff1d(true, predicted)]
        # McNemar's test against always guessing the commonest class, at about the 5% level. Errors count as weighted.
        noise = math.sqrt(len(true) / independent)
        weights = self.decision_weights[true]
        rival = (counts * self.decision_weights).argmax()
        gains = weights * ((predicted == true).astype(int) - (true == rival))
        is_no_better = (
            len(set(true)) > 1 and gains.sum() <= 2 * noise * np.linalg.norm(gains) and (predicted != true).any()
        )
        if (is_no_better or never) and (auc := _clear_auc(measured, noise)):
            if np.ptp(self.decision_weights) and not never:  # the user has chosen where the line is
                return []
            return [
                f"The model {'never' if never else 'seldom'} finds {self.labels[1 - commonest]!r}, but it does rank "
                f"the examples (AUC {auc:.2f}). It needs a threshold. {THRESHOLD_ADVICE}"
            ]
        found = []
        if is_no_better:
            found.append(
                f"The accuracy, {np.mean(predicted == true):.1%}, is not clearly better than the "
                f"{np.mean(true == commonest):.1%} of always guessing {self.labels[commonest]!r}."
            )
        if never:
            advice = "" if self.config.train.class_weights else " For rare classes, try train.class_weights=balanced."
            found.append(f"The model never predicts {join_names(never, 8)}, so it finds no example of that.{advice}")
        return found

    def details(self, measured: Measured) -> dict[str, Any]:
        """Each class's metrics, the commonest confusions, and the confusion matrix (rows true, columns predicted)."""
        cells = Counter(zip(measured["true"].tolist(), measured["predicted"].tolist(), strict=True))
        confusions = [
            [self.labels[true], self.labels[said], count] for (true, said), count in cells.most_common() if true != said
        ]
        per_class = label_figures(self.labels, *self._counts(measured))
        details: dict[str, Any] = {
            "labels": self.labels,
            "per_class": per_class,
            "confusions": confusions[:MAX_CONFUSIONS],
        }
        if len(indices := range(len(self.labels))) <= MAX_MATRIX:
            details["confusion"] = [[cells[true, said] for said in indices] for true in indices]
        if "margin" not in measured:
            return details | {
                "calibration": reliability(measured["confidence"], measured["true"] == measured["predicted"])
            }
        rarer = int(2 * measured["true"].sum() <= len(measured["true"]))
        curves = {}
        for index in dict.fromkeys([rarer if self.sought is None else self.sought, rarer]):
            probabilities = torch.from_numpy(measured["margin"] * (1 if index else -1)).sigmoid().numpy()
            curves[self.labels[index]] = by_threshold(probabilities, measured["true"] == index)
        calibration = reliability(probabilities, measured["true"] == index) | {"label": self.labels[index]}
        return details | {"calibration": calibration, "thresholds": curves}

    def main_metric(self) -> MainMetric:
        return MainMetric(ACCURACY, "accuracy")

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Ten times less likely than under a blind guess."""
        return outputs.softmax(-1)[range(len(targets)), targets] < 0.1 / len(self.labels)

    def recalls(self, measured: Measured) -> dict[str, tuple[int, int]]:
        right, true, _ = self._counts(measured)
        return {self.labels[index]: (int(right[index]), int(true[index])) for index in np.flatnonzero(true)}

    def _counts(self, measured: Measured) -> tuple[Indices, Indices, Indices]:
        """For each class: its examples that are predicted right, all its examples, and all that are predicted as it."""
        true = measured["true"]
        predicted = measured["predicted"]
        size = len(self.labels)
        right = np.bincount(true[true == predicted], minlength=size)
        return right, np.bincount(true, minlength=size), np.bincount(predicted, minlength=size)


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


def _auc(ranks: Indices, true: Indices) -> float | None:
    """The chance that a positive example ranks above a negative one, with ties as half. None with only one class."""
    negatives, positives = np.bincount(2 * ranks + true, minlength=2 * ranks.max() + 2).reshape(-1, 2).T
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None


def _clear_auc(measured: Measured, noise: float) -> float | None:
    """The AUC, if the Mann-Whitney test puts it above chance at about the 1% level."""
    if "rank" not in measured or (auc := _auc(measured["rank"], measured["true"])) is None:
        return None
    count = len(measured["true"])
    positives = int(measured["true"].sum())
    return auc if auc - 0.5 > 2.6 * noise * math.sqrt((count + 1) / (12 * positives * (count - positives))) else None


HEAD = Classes
