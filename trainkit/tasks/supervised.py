"""Learning from labelled rows, texts or images. A `Preprocessor` makes the inputs, and a `Head` judges the outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import say, unrecorded
from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.base.user_code import Code
from trainkit.config.objectives import OBJECTIVES, misplaced_key, objective_of_key, objectives_for
from trainkit.config.schema import Config
from trainkit.data import fitted as fitted_files
from trainkit.data.choose_split import divide
from trainkit.data.examples import Examples, Targets
from trainkit.data.fitted import Fitted, preprocessor_for
from trainkit.data.io.sources import Sources
from trainkit.data.labelled import LabelledData
from trainkit.data.order import Indices
from trainkit.data.preprocessor import FitOptions, RawExamples, SplitFiles
from trainkit.data.splits import Unsplit
from trainkit.models.ensemble import holds_out
from trainkit.models.families import family_of
from trainkit.models.hf.classifiers import TextClassifier
from trainkit.models.shapes import output_size
from trainkit.tasks.base import BuildModel, LossOnly, PreparedTask, Records, ShardFormat, one_group_warning
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.tasks.heads.base import Head, Loss, Measured, head_class, sort_keys
from trainkit.tasks.linear_probe import fit_output_layer
from trainkit.tasks.predictor import Predictor, outputs_on, stacked
from trainkit.training.calibration import Calibration
from trainkit.training.runtime import Runtime
from trainkit.training.task import Batch, Task

ITEMS = 60  # validation examples whose predictions are stored at each evaluation
ITEMS_OF_A_CLASS = 6  # at least, if there are few classes
MAX_CLASSES_SHOWN = 200
FEWEST_GROUPS = 8  # for a warning to count groups, and not examples. With fewer, no model would pass.
FEW = 10  # validation examples
MAX_OUTPUT = 1e6  # beyond it, or if one is not finite, training has diverged
FEWEST_ROWS_IF_PROTECTED = 3  # that must share a value for it to be stored, in a sample that was split off


class SupervisedTask(ExamplesTask):
    keeps_outputs = True

    def __init__(
        self,
        head: Head,
        raws: tuple[RawExamples, RawExamples],
        train: Examples,
        val: Examples,
        build: Callable[[], nn.Module],
    ) -> None:
        """`raws` are what `train` and `val` were encoded from."""
        super().__init__(train, val, build, head.config)
        self.head = head
        self.train_raw, self.val_raw = raws
        self.has_plain_cross_entropy = head.has_plain_cross_entropy
        self.loss_ceiling = head.loss_ceiling
        self.declared_metrics = head.declared_metrics
        self.prefetch = head.fitted.preprocessor.is_slow(self.config.data)
        self.data_warnings: list[str] = []

    @cached_property
    def _shown(self) -> Indices:
        """Evenly spaced validation examples, and then further ones of each class that has few among them."""
        shown = np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(np.int64))
        if not self.head.labels:
            return shown
        classes = sort_keys(self.val.targets(np.arange(self.val_size)))
        each = max(1, min(ITEMS_OF_A_CLASS, ITEMS // len(self.head.labels)))
        further = (
            np.setdiff1d(np.flatnonzero(classes == own), shown)[: max(0, each - np.sum(classes[shown] == own))]
            for own in np.unique(classes)[:MAX_CLASSES_SHOWN]
        )
        return np.concatenate([shown, *further])

    @property
    def calibration(self) -> Calibration:
        return self.head.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self.head.calibration = calibration

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return _batch(self.train, np.array(indices), self._augmentation_seeds(indices, epochs))

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return _batch(self.val, np.array(indices))

    def records(self) -> Records:
        hashes = self.train_raw.hashes()[self.train.rows]

        def batch(indices: Indices, step: int | None) -> Batch:
            if step is None:
                return _batch(self.train, indices)
            seeds = self._augmentation_seeds(hashes[indices].tolist(), [step] * len(indices))
            return _batch(self.train, indices, seeds)

        return Records(self.head.fitted.preprocessor.unit, hashes, batch)

    def shard_format(self) -> ShardFormat:
        image = self.head.fitted.preprocessor.byte_images()
        if image and self.has_plain_cross_entropy and len(self.head.labels) <= 256:
            return ShardFormat("pixels", header=image, job={"picture": image | {"labels": self.head.labels}})
        return ShardFormat()

    def label_order(self) -> tuple[Targets, Targets]:
        train, val = (sort_keys(split.targets_by_row[split.rows]) for split in (self.train, self.val))
        return train, val

    def before_training(self, model: nn.Module, runtime: Runtime, identity: Any, is_start: bool) -> None:
        is_wanted = is_start and self.config.train.fit_head_first and self.head.labels
        if is_wanted and isinstance(model, TextClassifier) and not model.output_layer.weight.any():
            fit_output_layer(model.to(runtime.device), self.train, self.head.loss)
            model.cpu()
        super().before_training(model, runtime, identity, is_start)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return _loss(self.config, self.head.loss, self._forward(model), batch)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        """The outputs are kept, since they are calibrated once all are known."""
        outputs = self._forward(model)(batch[0]).float()
        loss, count = self.head.loss(outputs, batch[1])
        lists = {"outputs": list(outputs.cpu().numpy()), "targets": list(batch[1].cpu().numpy())}
        return {"loss": loss, "count": count, **self.head.counts(outputs, batch[1]), **lists}

    def fit_calibration(self, sums: Mapping[str, Any]) -> Calibration:
        outputs, targets = stacked(sums)
        return self.head.fit_calibration(outputs, targets) if outputs.abs().max() < MAX_OUTPUT else {}

    def measured(self, sums: Mapping[str, Any]) -> Measured:
        return self.head.measure(*stacked(sums))

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.head.figures(self.measured(sums)) | {"val_examples": int(sums["count"])}

    def figures_of_part(self, sums: Mapping[str, Any]) -> Callable[[Indices], dict[str, Any]]:
        measured = self.measured(sums)
        return lambda rows: self.head.figures({name: values[rows] for name, values in measured.items()})

    def val_groups(self) -> tuple[Indices, str]:
        return self._val_groups

    @cached_property
    def _val_groups(self) -> tuple[Indices, str]:
        return self.val_raw.relations.clusters(self.val.rows, len(self.val_raw.places))

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        measured = self.measured(sums)
        groups, unit = self.val_groups()
        count = len(measured["loss"])
        independent = len(np.unique(groups)) if unit.startswith("values of") else count
        independent = min(count, independent if independent >= FEWEST_GROUPS else count)
        too_few = [f"With only {units.plural(count, 'example')}, these figures say little."] if count < FEW else []
        return [*too_few, *self.data_warnings, *self.head.warnings(measured, independent), *one_group_warning(self)]

    def items(self) -> list[dict[str, Any]]:
        pairs = zip(self.val.rows[self._shown].tolist(), self.val.targets(self._shown).tolist(), strict=True)
        return [self.val.show(row) | self.head.reference(target) for row, target in pairs]

    def predict(self, model: nn.Module) -> list[Any]:
        """Without what has an entry for every label, which would make the files large."""
        outputs = outputs_on(model, self.val, self._shown, self.rows_at_once, self._forward(model))
        return [
            {key: value for key, value in prediction.items() if not isinstance(value, dict)}
            for prediction in self.head.predictions(self.head.activation()(outputs))
        ]

    def _augmentation_seeds(self, examples: Sequence[int], times: Sequence[int]) -> list[int]:
        if not self.config.data.augment:
            return []
        return [derive_seed(self.config.seed, "augment", *pair) for pair in zip(examples, times, strict=True)]

    def _forward(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return partial(model, is_encoded=True) if self.is_encoded else model


def prepare(config: Config, data: LabelledData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    is_sample = bool(config.federated and config.federated.validates_on_whole_sample)
    is_protected = config.splits_off_sample and not data.fitted
    with _explaining_sample() if is_protected else nullcontext():
        public = data.validation_part() if is_protected else data.raw
        if not (config.objective or data.fitted):
            config = _with_objective(config, public)
    with unrecorded() if config.splits_off_sample else nullcontext():
        data = replace(data, raw=_labelled(data.raw, config, data.fitted))
        public = _labelled(public, config, data.fitted) if is_protected else data.raw
    strata = head_class(config.task_kind).strata(data.raw, data.fitted.labels if data.fitted else ())
    unsplit = Unsplit(strata, data.raw.hashes)
    (train_rows, val_rows), split = divide(config, data.sources, unsplit, lambda: data.raw.relations, data.split)

    with _explaining_sample() if is_protected else nullcontext():
        options = FitOptions(train_rows, family_of(config).table_encoding, config.model.context, data.pretrained)
        if is_protected:
            options = replace(options, rows=np.arange(len(public.places)), fewest_rows=FEWEST_ROWS_IF_PROTECTED)
        fitted = data.fitted or _fit(config, public, replace(options, is_sample=is_sample or is_protected))
        head = _head_with_its_keys(config, fitted, public, options.rows)
        with unrecorded() if config.splits_off_sample else nullcontext():  # a warning may quote a protected cell
            examples = _encoded(data.raw, head)

    preprocessor = fitted.preprocessor
    examples = examples.with_folds(split.folds) if split.folds else examples
    train = replace(examples, rows=train_rows)
    val = replace(examples, rows=val_rows)
    val_raw = data.raw
    if data.sources.get("val_path") and not config.is_refit:
        val_raw = _labelled(preprocessor.read(SplitFiles.of(data.sources, "val"), data.config), config, fitted)
        val = _encoded(val_raw, head)
    input_shape = list(train.inputs(np.zeros(1, np.int64)).shape[1:])
    shapes = {**head.model_shapes(), "input_shape": input_shape, **preprocessor.model_shapes()}
    output_sizes: dict[str, Any] = {key: shapes[key] for key in ("classes", "outputs") if key in shapes}
    if data.pretrained and data.pretrained.has_head_for(head.labels, OBJECTIVES[config.task_kind].problem_type):
        shapes["keeps_head"] = True

    task = SupervisedTask(head, (data.raw, val_raw), train, val, lambda: build(shapes))
    if len(val) and not (is_sample or config.is_refit):  # nothing trains on a sample
        is_first = np.array(split.folds) == 1
        sides = (np.flatnonzero(~is_first), np.flatnonzero(is_first)) if split.folds else (train_rows, val.rows)
        task.data_warnings = preprocessor.leak_warnings(data.raw, sides[0], val_raw, sides[1])
    amount = f"{len(val):,}" if is_sample else f"{len(train):,} training and {len(val):,} validation"
    amount = f"{len(train):,}" if split.folds else amount
    roles = "\n       Each example is scored by the one network that does not train on it." if split.folds else ""
    return PreparedTask(
        task,
        split.revision(data.revision),
        {"train_examples": len(train), "val_examples": len(val), **output_sizes, "input_shape": input_shape},
        f"{amount} examples {head.describe()}\n       {preprocessor.describe()}{roles}",
        head.sha256(),
        {fitted_files.FILE: data.fitted_file or fitted.to_bytes()},
        shapes,
        output_shape=(output_size(shapes),),
        config=head.config,
        summary={key: value for key, value in fitted.to_json().items() if value},
        split=split,
    )


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    loss = head_class(config.task_kind).loss_function(config)
    return LossOnly(config, build, partial(_loss, config, loss))


def on_other_data(loaded: Predictor, config: Config, sources: Sources) -> Task:
    head = type(loaded.head)(loaded.head.fitted, config, loaded.head.calibration)
    raw = _labelled(loaded.preprocessor.read(SplitFiles.of(sources, "test"), config.data), config, head.fitted)
    examples = _encoded(raw, head)
    return SupervisedTask(head, (raw, raw), examples, examples, lambda: loaded.model)


def _loss(config: Config, loss: Loss, model: Callable[..., Tensor], batch: Batch) -> tuple[Tensor, Tensor | int]:
    """An ensemble's members each learn by themselves, from the rows that are not in their fold."""
    inputs, targets = batch[:2]
    if not (members := config.model.members):
        return loss(model(inputs), targets)
    outputs = model(inputs, each_member=True)
    outputs = torch.where(holds_out(inputs, members)[..., None], outputs.detach(), outputs)
    total, count = loss(outputs.flatten(0, 1), targets.expand(members, *targets.shape).flatten(0, 1))
    return total / members, count // members


def _with_objective(config: Config, raw: RawExamples) -> Config:
    """The default stays, unless the labels call for another. The most particular is asked first."""
    default, *others = objectives_for(config.data.kind)
    for name in reversed(others):
        if evidence := head_class(name).evidence(raw):
            if key := misplaced_key(config.train, name):
                raise InputError(
                    f"train.{key} is for {objective_of_key(key)}, and the label calls for {name}. Remove it."
                )
            say(f"note   The label gets objective={name}, because {evidence}. objective={default} changes that.")
            return config.model_copy(update={"objective": name})
    if "regression" in others and (evidence := head_class(default).evidence(raw)):
        say(f"note   The label gets objective={default}, because {evidence}. objective=regression changes that.")
    return config


def _labelled(raw: RawExamples, config: Config, fitted: Fitted | None) -> RawExamples:
    """Without the examples that have no label."""
    if not (missing := head_class(config.task_kind).unlabelled(raw, fitted.labels if fitted else ())):
        return raw
    if len(missing) == len(raw.places):
        raise InputError(f"No row of {raw.origin} has a label. To get predictions for it, use `trainkit predict`.")
    marker = next((raw.labels[row] for row in missing if raw.labels[row]), None)
    advice = (
        f" If {marker!r} is a class, add data.not_missing=[{marker}]."
        if marker and config.task_kind == "classification"
        else ""
    )
    say(f"note   Skipping {units.plural(len(missing), 'row')} with no label, such as {raw.places[missing[0]]}.{advice}")
    return raw.part(np.setdiff1d(np.arange(len(raw.places)), missing).tolist())


def _fit(config: Config, raw: RawExamples, options: FitOptions) -> Fitted:
    preprocessor = preprocessor_for(config.data.kind, options.pretrained).fit(raw, options)
    return head_class(config.task_kind).fit(raw, options.rows, preprocessor)


def _head_with_its_keys(config: Config, fitted: Fitted, raw: RawExamples, rows: Indices) -> Head:
    head = head_class(config.task_kind)(fitted, config)
    train = config.train.model_copy(update=head.resolve_keys(raw, rows))
    return type(head)(fitted, config.model_copy(update={"train": train}))


@contextmanager
def _explaining_sample() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{error}\nUnder federated.privacy the labels and the columns come from the validation set, which "
            "stands for the public sample. Raise data.val_fraction, or give a sample as data.val_path."
        ) from None


def _encoded(raw: RawExamples, head: Head) -> Examples:
    return replace(head.fitted.preprocessor.encode(raw), targets_by_row=head.targets(raw))


def _batch(examples: Examples, indices: Indices, seeds: Sequence[int] = ()) -> Batch:
    return torch.from_numpy(examples.inputs(indices, seeds)), torch.from_numpy(examples.targets(indices))


MODEL = Predictor
