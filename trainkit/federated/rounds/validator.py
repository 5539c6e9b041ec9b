"""The coordinator's own copy of the model: it evaluates weights on the validation set, and checks updates."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.federated.protocol.sparse import densities_of
from trainkit.federated.protocol.weights import Vector, WeightSpec, frozen_of, norm
from trainkit.federated.rounds.aggregators import distance
from trainkit.federated.rounds.calibration import Calibration, calibrated, fit_scale_and_bias, output_spans
from trainkit.federated.rounds.setup import JobSetup
from trainkit.models.families import family_of
from trainkit.tasks.predictor import outputs_on
from trainkit.tasks.supervised import SupervisedTask
from trainkit.training.evaluate import (
    Sums,
    add_sums,
    eval_remainder,
    eval_subset,
    evaluate,
    evaluating,
    store_predictions,
)
from trainkit.training.optimizers.optim import hidden_matrices
from trainkit.training.runtime import COMPUTE
from trainkit.training.step import fresh_model
from trainkit.training.tensor_files import named_tensors, read_into, stored_tensors, write_tensors

PREDICTING_SHARE = 0.1  # the largest fraction of the time that is spent on storing predictions


class Validator:
    """Each job on a coordinator has one, and they take turns at the device."""

    def __init__(self, setup: JobSetup) -> None:
        self._setup = setup
        self._predict_at = 0.0
        self._base: Vector | None = None  # the weights for which `_max_distance` was computed
        self._output_spans: list[list[int]] | None = None
        with self._computing():
            self._model = fresh_model(setup.task, setup.config.seed).to(setup.runtime.device)
        self.spec = WeightSpec.of(self._model, bool(family_of(setup.config).mlp_widths))
        self.hidden_matrices = self.spec.spans(hidden_matrices(self._model))
        self.densities = densities_of(self._model, self.spec, setup.config.job.sent_density)

    def weights(self, path: Path | None = None) -> Vector:
        """The model's weights as a vector, after loading the checkpoint file `path` if one is given."""
        with COMPUTE:
            if path:
                read_into(stored_tensors(self._model, self._setup.config.model.is_partial), path)
            return self.spec.flatten(named_tensors(self._model))

    def write(self, path: Path) -> None:
        with COMPUTE:
            write_tensors(path, stored_tensors(self._model, self._setup.config.model.is_partial))

    def frozen(self) -> list[memoryview]:
        """The bytes of the frozen parameters. A volunteer has to download them if they are pretrained."""
        with COMPUTE:
            arrays = [tensor.detach().cpu().float().numpy() for tensor in frozen_of(self._model)]
            return [array.ravel().view(np.uint8).data for array in arrays]

    def check_update(self, update: Vector, base: Vector, base_loss: float) -> dict[str, Any]:
        """Returns an update's distance and metrics, or raises an `InputError` that names the failed check."""
        if not np.isfinite(update).all():
            raise InputError("The update holds a value that is not finite.")
        parameter_count = self.spec.parameter_count
        if self._base is not base:
            self._base = base
            self._max_distance = 2 * norm(base[:parameter_count]) + 20
        length = distance(update, base, parameter_count)
        limit = self._max_distance
        if not length <= limit:
            raise InputError(f"The update lies {length:.4g} from the current weights. The limit is {limit:.4g}.")
        if not self._setup.config.job.validation_gate:
            return {"distance": length, "val_loss": None, "val_acc": None}
        update = calibrated(update, self.calibrate(update))  # as the weights behind `base_loss` were
        metrics = self.evaluate(update)[1]
        max_loss = base_loss + 0.15 * abs(base_loss) + 0.25
        if not -math.inf < metrics["val_loss"] <= max_loss:
            raise InputError(f"The update's validation loss is {metrics['val_loss']:.4g}. The limit is {max_loss:.4g}.")
        return {"distance": length, "val_loss": metrics["val_loss"], "val_acc": metrics.get("val_acc")}

    def calibrate(self, weights: Vector) -> Calibration | None:
        """None unless the job trains a classifier by DP-SGD."""
        task = self._setup.task
        config = self._setup.config
        if not (config.job.privacy and isinstance(task, SupervisedTask) and task.head.picks_one_label):
            return None
        examples = eval_subset(task, config.train)

        def logits(vector: Vector, count: int = 8) -> Tensor:
            with self._computing(), evaluating(self._model):
                self.spec.load(self._model, vector)
                return outputs_on(self._model, task.val, examples[:count], task.rows_at_once, self._model)

        all_logits = logits(weights, len(examples))
        if not all_logits.isfinite().all():
            return None
        if self._output_spans is None:
            self._output_spans = output_spans(self._model, self.spec, logits, weights)
            if not self._output_spans:
                say("note   The model does not end in a linear layer with a bias, so it cannot be calibrated.")
        if not self._output_spans:
            return None
        targets = torch.from_numpy(task.val.targets(examples))
        scale, bias = fit_scale_and_bias(all_logits, targets, config.train.class_weights)
        return {"scale": scale, "bias": bias, "spans": self._output_spans}

    def evaluate(self, weights: Vector) -> tuple[Sums, dict[str, float]]:
        """Evaluate on the fixed subset of the validation set. The model keeps these weights."""
        with COMPUTE:
            self.spec.load(self._model, weights)
        sums = self._sums(eval_subset(self._setup.task, self._setup.config.train))
        return sums, self._setup.task.figures(sums)

    def full_sums(self, fixed: Sums) -> Sums:
        """The sums for the weights last evaluated, over the whole validation set."""
        rest = eval_remainder(self._setup.task, self._setup.config.train)
        return add_sums(fixed, self._sums(rest)) if len(rest) else fixed

    def store_predictions(self, run_dir: Path, step: int, is_last: bool) -> None:
        """Volunteers wait while this runs, so if it is slow and rounds are quick, it skips some rounds."""
        if self._setup.config.train.predictions is False:
            return
        start = time.monotonic()
        if start >= self._predict_at or is_last:
            with self._computing():
                store_predictions(self._setup.task, self._model, self._setup.runtime, run_dir, step)
            spent = time.monotonic() - start
            self._predict_at = start + spent / PREDICTING_SHARE if spent > 0.05 else 0.0

    def _sums(self, examples: Any) -> Sums:
        setup = self._setup
        with self._computing():
            return evaluate(setup.task, self._model, examples, setup.config.train, setup.runtime, lambda _: None)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with COMPUTE, self._setup.runtime.applied():
            yield
