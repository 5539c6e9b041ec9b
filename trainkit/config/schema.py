"""The whole config: its top-level keys, and how its blocks must fit together. Each block has a file of its own.

A run stores its config with every derived key set, so it does not depend on a later release's defaults.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from trainkit.base.hashing import sha256_json
from trainkit.config.data import LABELLED_KINDS, PRETRAINED, TOKEN_KINDS, DataConfig
from trainkit.config.federated import FederatedConfig
from trainkit.config.model import ModelConfig
from trainkit.config.objectives import (
    BUILT_IN,
    CUSTOM,
    CUSTOM_LANGUAGE,
    OBJECTIVES,
    misplaced_key,
    objective_of_key,
    objectives_for,
)
from trainkit.config.optim import OptimConfig
from trainkit.config.section import (
    OWN,
    Arguments,
    Conflict,
    CountOrZero,
    Fixed,
    Location,
    Names,
    Section,
    Sent,
    key,
    names_code,
    own_code,
)
from trainkit.config.train import TrainConfig

Mark = TypeVar("Mark", Fixed, Sent)

# The built-in models that take each kind of data, the default first. One of the kind `transformers` may take any.
MODELS = {
    "text": ("decoder", "gpt2", "mlp"),
    "tokens": ("decoder", "gpt2", "mlp"),
    "chat": ("decoder", "gpt2"),
    "table": ("ensemble", "tabular", "mlp"),
    "images": ("mlp", "cnn"),
}
# The kinds of data that only a pretrained model takes, each with such a model.
_NEEDS_PRETRAINED = {
    "audio": "openai/whisper-tiny",
    "entities": "sentence-transformers/all-MiniLM-L6-v2",
    "pairs": "sentence-transformers/all-MiniLM-L6-v2",
}


class Config(Section):
    name: Annotated[str, Fixed("it names the run")] = key(
        "run", "The first part of the run folder's name. Default: the config file's name.", min_length=1, max_length=200
    )
    seed: Annotated[CountOrZero, Fixed("it names the run"), Sent.TO_ALL] = key(0, "All randomness is derived from it.")
    device: str = key("auto", "`auto` (cuda, then mps, then cpu), `cpu`, `mps`, `cuda` or `cuda:N`.")
    tags: Names = key([], "Your own labels for the run.")
    notes: str | None = key(None, "Free-text notes about the run.")
    mirror: Location | None = key(None, "A folder or fsspec address to which the run is copied as it trains.")
    task: Annotated[str | None, Fixed("the saved weights belong to that task"), Sent.TO_ALL] = key(
        None,
        "Your own task, as `file.py:Name`, in place of `data`, and of `model` but for a pretrained language model.",
    )
    args: Annotated[Arguments | None, Fixed("the saved weights belong to that task"), Sent.TO_ALL] = key(
        None, "Keyword arguments for your task."
    )
    objective: Annotated[str | None, Fixed("the saved weights belong to that objective"), Sent.TO_ALL] = key(
        None,
        f"What the model learns: {', '.join(f'`{name}`' for name in BUILT_IN)}. Default: it follows from the data. "
        "A table gets `regression` if its label is a number that does not look like a code. "
        "A label that lists several tags gets `multilabel`.",
    )
    data: Annotated[DataConfig, Fixed("a run has one data set")] = Field(default_factory=DataConfig)
    model: Annotated[ModelConfig, Fixed("the saved weights belong to that architecture"), Sent.TO_ALL] = Field(
        default_factory=ModelConfig
    )
    optim: Annotated[OptimConfig, Sent.TO_ALL] = Field(default_factory=OptimConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    federated: Annotated[FederatedConfig | None, Sent.TO_ALL] = None

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", value):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return value

    _task_is_code = field_validator("task")(own_code)

    @field_validator("objective")
    @classmethod
    def _is_an_objective(cls, value: str | None) -> str | None:
        if value is not None and value not in BUILT_IN:
            raise ValueError(f"should be one of {', '.join(BUILT_IN)}")
        return value

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, given: Any) -> Any:
        data = given.get("data")
        model = given.get("model", {})
        if isinstance(model, dict) and model.get("pretrained"):
            has_tokens = isinstance(data, dict) and data.get("kind", "text") in TOKEN_KINDS and not given.get("task")
            return given | {"data": {"tokenizer": PRETRAINED} | data} if has_tokens else given
        if isinstance(data, dict) and isinstance(model, dict) and data.get("kind") in LABELLED_KINDS:
            is_job = data["kind"] == "table" and given.get("federated") is not None
            given = given | {"model": {"kind": "tabular" if is_job else MODELS[data["kind"]][0]} | model}
            return _with_ensemble_recipe(given) if given["model"]["kind"] == "ensemble" else given
        if isinstance(model, dict) and model.get("kind") == "mlp":
            return given | {"model": {"context": 8} | model}
        return given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        has_other_model = not self.model.pretrained and self.model.to_dict() != ModelConfig().to_dict()
        if self.task and (has_other_model or self.data.to_dict() != DataConfig().to_dict()):
            raise Conflict(
                "task",
                "brings its own data and model, but for a model.pretrained. Remove those blocks, and pass it `args`.",
            )
        if self.task and self.objective:
            raise Conflict("objective", "cannot go with `task`, which has its own loss. Remove one of them.")
        if self.objective and self.objective not in (possible := objectives_for(self.data.kind)):
            raise Conflict(
                "objective", f"is {self.objective}, but data.kind {self.data.kind} needs {' or '.join(possible)}."
            )
        if name := misplaced_key(self.train, self.task_kind):
            raise Conflict(f"train.{name}", f"is for objective: {objective_of_key(name)}. Remove it.")
        has_reference_model = OBJECTIVES[self.task_kind].has_reference_model
        if has_reference_model and not self.model.pretrained:
            raise Conflict("objective", f"is {self.objective}, which needs a model.pretrained as its reference.")
        self._check_replies()
        self._check_own_parts()
        if self.model.quantize and (self.federated or self.train.parallel == "fsdp"):
            raise Conflict("model.quantize", "cannot go with `federated` or train.parallel=fsdp. Remove it.")
        if self.is_refit and (self.federated or self.task or self.data.folds):
            raise Conflict("train.refit_steps", "cannot go with `federated`, `task` or data.folds. Remove it.")
        if self.optim.average and self.train.parallel == "fsdp":
            raise Conflict("optim.average", "cannot go with train.parallel=fsdp. Remove one of them.")
        if self.federated and self.data.folds:
            raise Conflict("data.folds", "cannot go with `federated`. Add federated=false to cross-validate the model.")
        has_shards = self.federated and not self.federated.local_data
        if has_reference_model and has_shards:
            raise Conflict(
                "objective", f"is {self.objective}, which in a federated job needs federated.local_data=true."
            )
        if self.task and self.federated and self.federated.local_data:
            raise Conflict("task", "loads its own data, so it cannot go with federated.local_data. Use model.kind.")
        if self.args and not self.task:
            raise Conflict("args", "is for a `task` of your own. A model's arguments go under model.args.")
        if self.model.pretrained and self.data.tokenizer not in (None, PRETRAINED) and not self.task:
            raise Conflict("data.tokenizer", "cannot go with model.pretrained, which brings its own. Remove it.")
        if self.data.tokenizer == PRETRAINED and not self.model.pretrained:
            raise Conflict("data.tokenizer", "needs a model.pretrained.")
        if has_shards and self.data.augment:
            raise Conflict(
                "data.augment",
                "cannot go with `federated`, whose volunteers get fixed examples, unless with local_data.",
            )
        kind = self.data.kind
        if kind in _NEEDS_PRETRAINED and (has_shards or self.train.parallel == "fsdp"):
            raise Conflict("data.kind", f"is {kind}, which trains neither under fsdp nor in a job without local_data.")
        if kind == "pairs" and self.federated and self.federated.privacy:
            raise Conflict(
                "federated.privacy",
                "needs a loss for each record alone, and pairs are each other's negatives. Remove it.",
            )
        if self.model.mean_pooling and kind in _NEEDS_PRETRAINED:
            raise Conflict("model.mean_pooling", "is for a text classifier. Remove it.")
        if self.model.kind == "transformers" or (self.model.pretrained and "kind" not in self.model.model_fields_set):
            return self  # checked again once that model is open
        if not (fitting := MODELS.get(kind)):
            raise Conflict(
                "data.kind", f"is {kind}, which needs a model.pretrained, such as {_NEEDS_PRETRAINED[kind]}."
            )
        if self.data.is_labelled and self.model.kind == "mlp" and "context" in self.model.model_fields_set:
            raise Conflict("model.context", "is for text. Remove it.")
        if self.model.kind not in fitting and not names_code(self.model.kind):
            raise Conflict(
                "model.kind", f"is {self.model.kind}, but data.kind {self.data.kind} needs {' or '.join(fitting)}."
            )
        return self

    def _check_replies(self) -> None:
        train = self.train
        if self.objective == "preference" and train.beta == 0:
            raise Conflict("train.beta", "is 0, with which DPO learns nothing. Raise it.")
        if self.objective == "reward" and not train.reward:
            raise Conflict("objective", "is reward, which needs a train.reward, such as exact_match or file.py:name.")
        if not self.can_generate and (train.reward or train.score or train.eval_replies):
            name = "reward" if train.reward else "score" if train.score else "eval_replies"
            raise Conflict(f"train.{name}", "needs replies, which a job or a run under fsdp does not generate.")
        if train.eval_replies == 0 and (train.reward or train.score):
            raise Conflict("train.eval_replies", "is 0, so there would be no reply to score. Raise it.")
        names = [spec.rpartition(":")[2] for spec in self.scores]
        if len(set(names)) < len(names):
            raise Conflict("train.reward" if train.reward else "train.score", "has two functions with one name.")

    def _check_own_parts(self) -> None:
        if names_code(self.optim.kind) and self.train.parallel == "fsdp":
            raise Conflict("optim.kind", "is your own, whose state cannot be sharded. Use train.parallel=ddp.")
        if not self.federated:
            return
        if self.own_parts:
            raise Conflict(next(iter(self.own_parts)), "is your own code, and a job sends only a model.kind or a task.")
        if self.task and self.model.pretrained:
            raise Conflict("task", "with a model.pretrained cannot go with `federated`. Remove one of them.")
        if self.data.sources:
            raise Conflict("data.path", "lists sources, which a job does not mix. Give a folder or a glob.")

    @property
    def can_generate(self) -> bool:
        """During training. A site's replies would be its data, and under FSDP all ranks must make the same calls."""
        return not self.federated and self.train.parallel != "fsdp"

    @property
    def scores(self) -> list[str]:
        """The user's own functions that score replies."""
        return list(dict.fromkeys(filter(names_code, [*(self.train.reward or []), *(self.train.score or [])])))

    @property
    def own_parts(self) -> dict[str, str]:
        """By dotted key: the user's own optimizer, schedule and parts of the model."""
        named = {f"model.{part}": spec for part, spec in self.model.parts.items()}
        named |= {"optim.kind": self.optim.kind, "optim.schedule": self.optim.schedule}
        return {name: spec for name, spec in named.items() if names_code(spec)}

    @property
    def functions(self) -> list[str]:
        """All of the user's own code beside `code`."""
        return list(dict.fromkeys([*self.scores, *self.own_parts.values()]))

    @property
    def code(self) -> str | None:
        """The user's own task or model, if there is one."""
        return self.task or (self.model.kind if names_code(self.model.kind) else None)

    @property
    def has_own_model(self) -> bool:
        """Whether it takes the user's code to build the model."""
        return self.family == OWN or bool(self.model.parts)

    @property
    def task_kind(self) -> str:
        """Its key in `objectives.OBJECTIVES`."""
        blocks = {"data": {"kind": self.data.kind}, "model": {"pretrained": self.model.pretrained}}
        return task_kind_of({"task": self.task, "objective": self.objective, **blocks})

    @property
    def family(self) -> str:
        """Its key in `models.families.FAMILIES`."""
        return OWN if self.task_kind == CUSTOM else self.model.family

    @property
    def last_step(self) -> int:
        """A job's step is its round."""
        return self.federated.rounds if self.federated else self.train.last_step

    @property
    def job(self) -> FederatedConfig:
        """The `federated` block, for code that only ever sees federated configs."""
        assert self.federated, "this config has no federated block"
        return self.federated

    @property
    def is_refit(self) -> bool:
        """Whether it trains on its validation data too, and so has no score of its own."""
        return bool(self.train.refit_steps)

    @property
    def splits_off_sample(self) -> bool:
        return bool(self.federated and self.federated.splits_off_sample)

    def to_dict(self) -> dict[str, Any]:
        brought = {CUSTOM: ("data", "model"), CUSTOM_LANGUAGE: ("data",)}.get(self.task_kind, ())
        names = [name for name in SECTIONS if getattr(self, name) and name not in brought]
        blocks = {name: getattr(self, name).to_dict() for name in names}
        return self.model_dump(mode="json", exclude_none=True, exclude=set(SECTIONS)) | blocks

    @property
    def sha256(self) -> str:
        return sha256_json(self.to_dict())

    def resolved(self, train_examples: int) -> Self:
        """A copy in which the keys that depend on the amount of data are set."""
        config = self.model_copy(deep=True)
        train = config.train
        job = config.federated
        if self.model.kind in _TABLE_STEPS and "batch" not in train.model_fields_set:
            is_ensemble = self.model.kind == "ensemble"
            train.batch = min(192, max(32, 16 * (train_examples // 80))) if is_ensemble else 128
        if self.model.kind == "transformers" and self.data.kind == "table" and not (train.steps or train.epochs or job):
            passes = 6 if self.objective == "multilabel" else 3  # for 2,000 texts. Fewer need more, as do rare tags.
            train.epochs = min(12, max(1, passes * (2000 / train_examples) ** 0.7))
        if train.epochs:
            at_once = train.batch * (job.k if job else 1)
            train.steps = math.ceil(train.epochs * train_examples / at_once)
            train.epochs = None
        if job:  # the schedule runs over the steps of a volunteer who takes part in every round
            job.rounds = job.rounds or (math.ceil(train.steps / job.local_steps) if train.steps else 20)
            train.steps = job.rounds * job.local_steps
        if self.model.kind in _TABLE_STEPS and not job:
            train.steps = train.steps or _TABLE_STEPS[self.model.kind](train_examples, train.batch)
            if "eval_every" not in train.model_fields_set:
                train.eval_every = max(1, train.steps // 20)
        train.steps = train.steps or 2000
        if self.model.kind == "transformers" and not job and "eval_every" not in train.model_fields_set:
            train.eval_every = min(train.eval_every, math.ceil(train.steps / 4))
        train.eval_examples = train.eval_examples or self._default_eval_examples()
        if config.optim.warmup is None:
            config.optim.warmup = train.steps // 20
        return config

    def _default_eval_examples(self) -> int:
        if (
            self.data.kind in TOKEN_KINDS and self.task_kind != CUSTOM and self.model.kind != "mlp"
        ):  # each is a context window
            return 32 if self.model.pretrained else 256
        return 256 if self.data.kind == "audio" else 2000 if self.model.kind == "transformers" else 10_000


def _tabular_steps(examples: int, batch: int) -> int:
    """A small table needs many passes, and a large one few. The rule was fitted on tables of 300 to 30,000 rows."""
    epochs = 40 * (300 / examples) ** 0.3
    return 20 * math.ceil(min(20_000, max(100, epochs * examples / batch)) / 20)


def _ensemble_steps(examples: int, batch: int) -> int:
    """A run on a noisy table stops long before that, once it is past its best."""
    steps = max(600 * (examples / 3000) ** 0.25, 4 * examples / batch)
    return 20 * math.ceil(min(20_000, 2 * examples, steps) / 20)


_TABLE_STEPS = {"tabular": _tabular_steps, "ensemble": _ensemble_steps}


def _with_ensemble_recipe(given: dict[str, Any]) -> dict[str, Any]:
    """Its defaults in the other blocks. With another optimizer or FSDP, that has its usual ones."""
    optim, train = (given.get(name, {}) for name in ("optim", "train"))
    if not (isinstance(optim, dict) and isinstance(train, dict)):
        return given
    recipe: dict[str, dict[str, Any]] = {
        "data": {"val_fraction": 0.2},
        "model": {"dropout": 0.1},
        "train": {"default_checkpoint": "best"},
        "optim": {"lr": 0.005} if "kind" not in optim else {},
    }
    if optim.get("kind", "muon") == "muon" and train.get("parallel") != "fsdp":
        recipe["optim"] = {"kind": "muon", "weight_decay": 0.45, "newton_schulz_steps": 3}
        recipe["optim"] |= {"min_ratio": 0, "clip": 0, "average": 0.1}
    return given | {name: defaults | given.get(name, {}) for name, defaults in recipe.items()}


SECTIONS: dict[str, type[Section]] = {
    "data": DataConfig,
    "model": ModelConfig,
    "optim": OptimConfig,
    "train": TrainConfig,
    "federated": FederatedConfig,
}


def all_keys() -> list[str]:
    """Every key, dotted."""
    nested = [f"{name}.{field}" for name, section in SECTIONS.items() for field in section.model_fields]
    return [*Config.model_fields, *nested]


def marks_of(mark_type: type[Mark]) -> dict[str, Mark]:
    """By dotted key or block, the marks of a type: `Fixed` or `Sent`."""
    fields = dict(Config.model_fields)
    for block, section in SECTIONS.items():
        fields |= {f"{block}.{name}": field for name, field in section.model_fields.items()}
    return {name: mark for name, field in fields.items() for mark in field.metadata if isinstance(mark, mark_type)}


def task_kind_of(config: Mapping[str, Any]) -> str:
    """The task kind of a stored config. A config with no `objective` has the default one for its kind of data."""
    if config.get("task"):
        return CUSTOM_LANGUAGE if config.get("model", {}).get("pretrained") else CUSTOM
    return config.get("objective") or objectives_for(config.get("data", {}).get("kind", "text"))[0]
