"""Every config key: its type, its limits, its default and what it means.

A run stores its config with every derived key set, so it does not depend on a later release's defaults.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.federated import FederatedConfig
from trainkit.config.model import ModelConfig
from trainkit.config.section import (
    OWN,
    Arguments,
    BelowOne,
    Conflict,
    Count,
    CountOrZero,
    Kinds,
    Location,
    Names,
    NotNegative,
    Positive,
    Section,
    Sha256,
    Widths,
    as_list,
    derived,
    key,
    names_code,
)

LABELLED_KINDS = ("table", "images")  # of data
TOKEN_KINDS = ("text", "tokens", "chat")
FOLD_KEYS = ("folds", "fold")
AUGMENTATIONS = ("crop", "flip", "color")
PRETRAINED = "pretrained"  # as data.tokenizer
CUSTOM = "custom"  # the task kind of a config with `task:`

# The kinds of data that each objective learns from. The first that fits the data is the default.
OBJECTIVES = {
    "next_token": ("text", "tokens"),
    "chat": ("chat",),
    "preference": ("chat",),
    "classification": ("table", "images"),
    "regression": ("table",),
    "transcription": ("audio",),
}
# The built-in models that take each kind of data. A pretrained one of the kind `transformers` may take any.
MODELS = {
    "text": ("decoder", "gpt2", "mlp"),
    "tokens": ("decoder", "gpt2", "mlp"),
    "chat": ("decoder", "gpt2"),
    "table": ("tabular", "mlp"),
    "images": ("mlp", "cnn"),
    "audio": (),
}


class DataConfig(Section):
    kind: Literal["text", "tokens", "chat", "table", "images", "audio"] = key(
        "text", "`tokens` reads token bins that were tokenized elsewhere."
    )
    path: Location | None = key(
        None, "A file, folder, glob, URL or `hf://datasets/OWNER/NAME/FILES`. Default: the built-in corpus."
    )
    sha256: Sha256 | None = key(None, "The hash that the file at `path` must have. A URL needs one.")
    val_path: Location | None = key(None, "Separate validation data, in place of `val_fraction`.")
    test_path: Location | None = key(None, "Test data. It is read only by `eval --split test`.")
    val_fraction: float = key(
        0.1, "The fraction held out for validation: the end of a text, or that fraction of each class.", gt=0, lt=1
    )
    val_size: Count | None = key(
        None,
        "The amount held out as a count, in place of `val_fraction`: characters of text, tokens of a bin, or examples.",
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
    label: Location = derived("The column to predict. For audio, the default is `text`.")
    columns: Names | None = key(None, "The names of all columns, in order, for a file that has no header.")
    id: Names | None = key(None, "Columns that are not inputs, and are copied into the output of `predict`.")
    numeric: Names | None = key(None, "Columns that are numbers, even if they look like ids.")
    text: Names | None = key(None, "Columns that are free text, whatever they look like.")
    missing: Names | None = key(None, "Further cells that mean a missing value, such as `unknown` or `-999`.")
    not_missing: Names | None = key(None, "Labels such as `NA` that are classes, and not missing.")
    date_order: Literal["day_first", "month_first"] | None = key(
        None, "`day_first` or `month_first`, for a file whose dates do not show it."
    )
    ignore: Names | None = key(None, "Columns that are not inputs, such as ids.")
    categorical: Names | None = key(None, "Columns to treat as categorical, even if they look numeric.")
    decimal: Literal["point", "comma"] | None = key(
        None, "The decimal mark, `point` or `comma`, for a file in which it is ambiguous."
    )
    labels: Location | None = key(None, "The IDX label file of `path`.")
    val_labels: Location | None = key(None, "The IDX label file of `val_path`.")
    test_labels: Location | None = key(None, "The IDX label file of `test_path`.")
    image_size: Annotated[Widths, Field(min_length=1, max_length=2)] | None = key(
        None,
        "The size to resize image files to: one number, or [height, width]. Default: their most common size, at most "
        "64 pixels a side.",
    )
    standardise: bool | None = key(
        None,
        "Default: scale each channel to mean 0 and standard deviation 1. `false` scales pixels to the range 0 to 1.",
    )
    augment: Names | None = key(
        None, "Random changes to the training images: any of `crop`, `flip` and `color`, or `true` for all three."
    )
    language: str | None = key(None, "The language that a multilingual Whisper model hears, such as `en` or `arabic`.")
    group: str | None = key(
        None, "The column by which the dashboard groups audio clips. Default: `speaker`, if there is one."
    )

    KINDS: ClassVar[Kinds] = {
        "text": {"tokenizer": "char", "encoding": None, "vocab_size": None},
        "tokens": {"tokenizer": None, "vocab_size": None},
        "chat": {"tokenizer": "byte", "encoding": None, "chat_template": None},
        "table": dict.fromkeys(
            [
                "encoding",
                "label",
                "columns",
                "id",
                "ignore",
                "numeric",
                "categorical",
                "text",
                "missing",
                "not_missing",
                "decimal",
                "date_order",
                *FOLD_KEYS,
            ]
        ),
        "images": dict.fromkeys(
            ["labels", "val_labels", "test_labels", "image_size", "standardise", "augment", *FOLD_KEYS]
        ),
        "audio": dict.fromkeys(["encoding", "label", "columns", "language", "group", *FOLD_KEYS]),
    }

    @property
    def is_labelled(self) -> bool:
        return self.kind in LABELLED_KINDS

    @property
    def held_out(self) -> float | list[int]:
        """What fixes the validation split."""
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
        if not isinstance(names, list) or not all(name in (*AUGMENTATIONS, "colour") for name in names):
            raise ValueError(f"should be true, false, or a list of {', '.join(AUGMENTATIONS)}")
        return [name for name in AUGMENTATIONS if name in names or (name == "color" and "colour" in names)]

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
        if self.kind != "text" and self.path is None:
            raise Conflict("kind", f"is {self.kind}, which needs data.path.")
        if self.kind == "table" and self.label is None:
            raise Conflict("kind", "is table, which needs data.label: the name of the column to predict.")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise Conflict("fold", "counts from 0, and should be below data.folds.")
        self.fold = (self.fold or 0) if self.folds else None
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


class OptimConfig(Section):
    kind: Literal["adamw", "muon", "sgd"] = key(
        "adamw", "`muon` trains the blocks' weight matrices with Muon, and the rest with AdamW."
    )
    lr: Positive = derived("The peak learning rate.")
    schedule: Literal["cosine", "linear", "constant"] = key("cosine", "How the learning rate decays to `min_ratio`.")
    warmup: CountOrZero = derived("Learning-rate warm-up steps. Default: 5% of the steps.")
    decay_fraction: float = key(
        1.0, "The learning rate decays over this last fraction of the steps, and is constant before that.", gt=0, le=1
    )
    min_ratio: float = key(0.1, "The final learning rate, as a fraction of the peak.", ge=0, le=1)
    weight_decay: NotNegative = derived("Applied to weight matrices only. With `muon`, only to those that Muon trains.")
    clip: NotNegative = key(1.0, "The largest gradient norm; 0 turns clipping off.")
    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(as_list)] = derived("AdamW's beta1 and beta2.")
    momentum: BelowOne = derived("Nesterov momentum.")
    newton_schulz_steps: Count = derived("Newton-Schulz iterations that orthogonalise each update.", le=20)
    embedding_lr: Positive = derived("AdamW's peak learning rate for the embeddings. Default: `adamw_lr`.")
    adamw_lr: Positive = derived("AdamW's peak learning rate for the head, norms and biases. Default: half of `lr`.")

    KINDS: ClassVar[Kinds] = {
        "adamw": {"lr": 1e-3, "weight_decay": 0.1, "betas": (0.9, 0.95)},
        "muon": {
            **{"lr": 0.02, "weight_decay": 0.0, "betas": (0.9, 0.95), "momentum": 0.9, "newton_schulz_steps": 5},
            **{"embedding_lr": None, "adamw_lr": None},
        },
        "sgd": {"lr": 0.1, "weight_decay": 0.0, "momentum": 0.0},
    }

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.fill_in(self.kind)
        if self.kind == "muon" and self.lr:
            self.adamw_lr = self.adamw_lr or self.lr / 2
            self.embedding_lr = self.embedding_lr or self.adamw_lr
        return self


class TrainConfig(Section):
    steps: Count = derived(
        "Optimizer steps. Default: computed from `epochs` if that is set, or else 2000. "
        "For a `tabular` model it follows from the table's size, and so does `eval_every`."
    )
    epochs: Positive | None = key(None, "Passes over the training data, in place of `steps`.", le=10**6)
    batch: Count = key(12, "The global batch size: examples per step, over all ranks and micro-batches.", le=2**24)
    micro_batch: Count | None = key(
        None, "The most examples in one forward pass on each rank. Gradients are accumulated up to `batch`."
    )
    eval_every: CountOrZero = key(
        250, "Steps between evaluations; 0: only at the end. A `transformers` model gets at least four."
    )
    eval_examples: Count = derived(
        "The size of the evaluation subset: the validation examples that every evaluation during training uses. "
        "Default: 256 text windows (32 for a pretrained model), 256 audio clips, "
        "or 10,000 examples of other data (2,000 for a pretrained encoder).",
    )
    save_every: CountOrZero = key(250, "Steps between checkpoints; 0: only at a new best, a pause and the end.")
    keep: Count | Literal["all"] = key(3, "How many recent checkpoints to keep in addition to the best one, or `all`.")
    patience: Count | None = key(None, "Early stopping: stop after this many evaluations in a row without a new best.")
    metric: str | None = key(
        None,
        "The validation metric that chooses the best checkpoint and that `patience` follows, such as `val_f1`. "
        "Default: `val_loss`.",
    )
    default_checkpoint: Literal["current", "best"] | None = key(
        None, "The checkpoint that commands use when --checkpoint is not given: `best` or `current` (the default)."
    )
    class_weights: Literal["balanced"] | dict[str, Positive] | None = key(
        None, "Weights in the loss, as in `{fraud: 10}`; or `balanced`, which gives every class the same total weight."
    )
    beta: Positive | None = key(
        None, "For `objective: preference`: how strongly DPO keeps the model near its reference. Default: 0.1."
    )
    predictions: bool | None = key(
        None, "`false` stores no predictions for the dashboard. Default: they are stored after each evaluation."
    )
    sample_tokens: CountOrZero = key(400, "The length in tokens of the sample that `run` prints at the end.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", "The dtype of matmuls under autocast. Weights that train stay float32."
    )
    checkpoint_activations: bool | None = key(
        None,
        "Keep only each block's input, and compute the rest again in the backward pass. It trades time for memory.",
    )
    compile: bool = key(False, "Run the training passes through `torch.compile`.")
    deterministic: bool = key(True, "Use deterministic kernels on CUDA and under `compile`, which exact resume needs.")
    threads: Count | None = key(None, "CPU threads on each rank. Default: the cores, shared among the ranks.", le=1024)
    tensorboard: bool = key(False, "Also write TensorBoard events. It needs the extra `tensorboard`.")
    parallel: Literal["ddp", "fsdp"] = key("ddp", "With several ranks: copy the model to each, or shard it.")

    @property
    def rows_at_once(self) -> int:
        """The most examples that the config allows in one forward pass."""
        return self.micro_batch or self.batch

    @field_validator("metric")
    @classmethod
    def _with_prefix(cls, value: str | None) -> str | None:
        return value and f"val_{value.removeprefix('val_')}"

    @field_validator("precision", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(value), value)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.steps and self.epochs:
            raise Conflict("epochs", "cannot go with train.steps. Keep one.")
        if self.patience and not self.eval_every:
            raise Conflict("patience", "counts evaluations, so train.eval_every cannot be 0.")
        return self


class Config(Section):
    name: str = key(
        "run", "The first part of the run folder's name. Default: the config file's name.", min_length=1, max_length=200
    )
    seed: CountOrZero = key(0, "All randomness is derived from it.")
    device: str = key("auto", "`auto` (cuda, then mps, then cpu), `cpu`, `mps`, `cuda` or `cuda:N`.")
    tags: Names = key([], "Your own labels for the run.")
    notes: str | None = key(None, "Free-text notes about the run.")
    mirror: Location | None = key(None, "A folder or fsspec address to which the run is copied as it trains.")
    task: str | None = key(None, "Your own task, as `file.py:Name`, in place of `data` and `model`.")
    args: Arguments | None = key(None, "Keyword arguments for your task.")
    objective: str | None = key(
        None,
        f"What the model learns: {', '.join(f'`{name}`' for name in OBJECTIVES)}. Default: it follows from the data. "
        "A table gets `regression` if its label is a number with too many values to be classes.",
    )
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    optim: OptimConfig = Field(default_factory=OptimConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    federated: FederatedConfig | None = None

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", value):
            raise ValueError("should be auto, cpu, mps, cuda or cuda:N")
        return value

    @field_validator("task")
    @classmethod
    def _is_code(cls, value: str | None) -> str | None:
        if value is not None and not names_code(value):
            raise ValueError("should be file.py:Name or package.module:Name")
        return value

    @field_validator("objective")
    @classmethod
    def _is_an_objective(cls, value: str | None) -> str | None:
        if value is not None and value not in OBJECTIVES:
            raise ValueError(f"should be one of {', '.join(OBJECTIVES)}")
        return value

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, given: Any) -> Any:
        data, model = given.get("data"), given.get("model", {})
        if isinstance(model, dict) and model.get("pretrained"):
            has_tokens = isinstance(data, dict) and data.get("kind", "text") in TOKEN_KINDS
            return given | {"data": {"tokenizer": PRETRAINED} | data} if has_tokens else given
        if isinstance(data, dict) and isinstance(model, dict) and data.get("kind") in LABELLED_KINDS:
            return given | {"model": {"kind": "mlp"} | model}
        if isinstance(model, dict) and model.get("kind") == "mlp":
            return given | {"model": {"context": 8} | model}
        return given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.task and (self.data.to_dict(), self.model.to_dict()) != (
            DataConfig().to_dict(),
            ModelConfig().to_dict(),
        ):
            raise Conflict("task", "brings its own data and model. Remove those blocks, and pass it `args`.")
        if self.task and self.objective:
            raise Conflict("objective", "cannot go with `task`, which has its own loss. Remove one of them.")
        if self.objective and self.objective not in (possible := objectives_for(self.data.kind)):
            raise Conflict(
                "objective", f"is {self.objective}, but data.kind {self.data.kind} needs {' or '.join(possible)}."
            )
        if self.train.class_weights and self.task_kind != "classification":
            raise Conflict("train.class_weights", "is for classification. Remove it.")
        if self.train.beta and self.objective != "preference":
            raise Conflict("train.beta", "is for objective: preference. Remove it.")
        if self.objective == "preference" and not self.model.pretrained:
            raise Conflict("objective", "is preference, which needs a model.pretrained as its reference.")
        if self.federated and self.data.folds:
            raise Conflict("data.folds", "cannot go with `federated`. Add federated=false to cross-validate the model.")
        has_shards = self.federated and not self.federated.local_data
        if self.objective == "preference" and has_shards:
            raise Conflict("objective", "is preference, which in a federated job needs federated.local_data=true.")
        if self.task and self.federated and self.federated.local_data:
            raise Conflict("task", "loads its own data, so it cannot go with federated.local_data. Use model.kind.")
        if self.args and not self.task:
            raise Conflict("args", "is for a `task` of your own. A model's arguments go under model.args.")
        if self.model.pretrained and self.data.tokenizer not in (None, PRETRAINED):
            raise Conflict("data.tokenizer", "cannot go with model.pretrained, which brings its own. Remove it.")
        if self.data.tokenizer == PRETRAINED and not self.model.pretrained:
            raise Conflict("data.tokenizer", "needs a model.pretrained.")
        if has_shards and self.data.augment:
            raise Conflict(
                "data.augment",
                "cannot go with `federated`, whose volunteers get fixed examples, unless with local_data.",
            )
        if self.data.kind == "audio" and (has_shards or self.train.parallel == "fsdp"):
            raise Conflict("data.kind", "is audio, which trains neither under fsdp nor in a job without local_data.")
        if self.model.kind == "transformers" or (self.model.pretrained and "kind" not in self.model.model_fields_set):
            return self  # checked again once that model is open
        if not (fitting := MODELS[self.data.kind]):
            raise Conflict("data.kind", "is audio, which needs a model.pretrained, such as openai/whisper-tiny.")
        if self.data.is_labelled and self.model.kind == "mlp" and "context" in self.model.model_fields_set:
            raise Conflict("model.context", "is for text. Remove it.")
        if self.model.kind not in fitting and not names_code(self.model.kind):
            raise Conflict(
                "model.kind", f"is {self.model.kind}, but data.kind {self.data.kind} needs {' or '.join(fitting)}."
            )
        return self

    @property
    def code(self) -> str | None:
        """The user's own code that this config names, if any."""
        return self.task or (self.model.kind if names_code(self.model.kind) else None)

    @property
    def task_kind(self) -> str:
        """Its key in `tasks.KINDS`."""
        return task_kind_of({"task": self.task, "objective": self.objective, "data": {"kind": self.data.kind}})

    @property
    def family(self) -> str:
        """Its key in `models.families.FAMILIES`."""
        return OWN if self.task else self.model.family

    @property
    def last_step(self) -> int:
        """A job's step is its round."""
        return self.federated.rounds if self.federated else self.train.steps

    @property
    def job(self) -> FederatedConfig:
        """The `federated` block, for code that only ever sees federated configs."""
        assert self.federated, "this config has no federated block"
        return self.federated

    def to_dict(self) -> dict[str, Any]:
        names = [name for name in SECTIONS if getattr(self, name) and not (self.task and name in ("data", "model"))]
        blocks = {name: getattr(self, name).to_dict() for name in names}
        return self.model_dump(mode="json", exclude_none=True, exclude=set(SECTIONS)) | blocks

    @property
    def sha256(self) -> str:
        return sha256_json(self.to_dict())

    def resolved(self, train_examples: int) -> Self:
        """A copy in which the keys that depend on the amount of data are set."""
        config = self.model_copy(deep=True)
        train, job = config.train, config.federated
        if train.epochs:
            at_once = train.batch * (job.k if job else 1)
            train.steps, train.epochs = math.ceil(train.epochs * train_examples / at_once), None
        if job:  # the schedule runs over the steps of a volunteer who takes part in every round
            job.rounds = job.rounds or (math.ceil(train.steps / job.local_steps) if train.steps else 20)
            train.steps = job.rounds * job.local_steps
        if self.model.kind == "tabular" and not job:
            train.steps = train.steps or _tabular_steps(train_examples, train.batch)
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
        if self.data.kind in TOKEN_KINDS and not self.task and self.model.kind != "mlp":  # each is a context window
            return 32 if self.model.pretrained else 256
        return 256 if self.data.kind == "audio" else 2000 if self.model.kind == "transformers" else 10_000


def _tabular_steps(examples: int, batch: int) -> int:
    """A small table needs many passes, and a large one few. The rule was fitted on tables of 300 to 30,000 rows."""
    epochs = 40 * (300 / examples) ** 0.3
    return 20 * math.ceil(min(20_000, max(100, epochs * examples / batch)) / 20)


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


def objectives_for(data_kind: str) -> list[str]:
    return [name for name, kinds in OBJECTIVES.items() if data_kind in kinds]


def task_kind_of(config: Mapping[str, Any]) -> str:
    """The task kind of a stored config. A config with no `objective` has the default one for its kind of data."""
    if config.get("task"):
        return CUSTOM
    return config.get("objective") or objectives_for(config.get("data", {}).get("kind", "text"))[0]
