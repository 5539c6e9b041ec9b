"""The keys of the `train` block."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from trainkit.base.credentials import masked_urls
from trainkit.config.objectives import ObjectiveKeys
from trainkit.config.section import (
    Conflict,
    Count,
    CountOrZero,
    Fixed,
    Positive,
    Sent,
    derived,
    key,
)

TRACKER_KEYS = ("mlflow", "wandb", "tracker_project")  # they say where metrics go, and are no part of a run's identity
MLFLOW_ADDRESS = r"https?://[^\s/]\S*|databricks(://\S+)?"


class TrainConfig(ObjectiveKeys):
    steps: Annotated[Count, Sent.TO_ALL] = derived(
        "Optimizer steps. Default: computed from `epochs` if that is set, or else 2000. "
        "For a text encoder, an `ensemble` or a `tabular` model it follows from the table's size, "
        "and so does `eval_every`. For a pretrained model on conversations or prompts, both follow from their number."
    )
    epochs: Positive | None = key(None, "Passes over the training data, in place of `steps`.", le=10**6)
    batch: Annotated[Count, Sent.TO_ALL] = key(
        12,
        "The global batch size: examples per step, over all ranks and micro-batches. For an `ensemble` it follows "
        "from the table's size, and for a `tabular` model it is 128.",
        le=2**24,
    )
    fit_head_first: Annotated[bool | None, Fixed("it is done before the first step")] = key(
        None,
        "Before step 0, fit a text encoder's new output layer for classes or tags, on the encoder as it is. "
        "A job ignores it.",
    )
    micro_batch: Annotated[Count | None, Sent.TO_ALL] = key(
        None, "The most examples in one forward pass on each rank. Gradients are accumulated up to `batch`."
    )
    eval_every: CountOrZero = key(
        250, "Steps between evaluations; 0: only at the end. A `transformers` model gets at least four."
    )
    eval_examples: Annotated[Count, Fixed("the best checkpoint is chosen on one evaluation subset")] = derived(
        "The size of the evaluation subset: the validation examples that every evaluation during training uses. "
        "Default: 256 text windows (32 for a pretrained model, or `eval_replies` if that is more), 256 audio clips, "
        "all pairs, or 10,000 examples of other data (2,000 for a pretrained encoder).",
    )
    save_every: CountOrZero = key(250, "Steps between checkpoints; 0: only at a new best, a pause and the end.")
    keep: Count | Literal["all"] = key(3, "How many recent checkpoints to keep in addition to the best one, or `all`.")
    patience: Count | None = key(None, "Early stopping: stop after this many evaluations in a row without a new best.")
    stop_past_best: bool | None = key(
        None,
        "Stop once the run is plainly past its best. Default: true with `default_checkpoint: best` and no `patience`, "
        "until you resume with more steps.",
    )
    refit_steps: Count | None = key(
        None,
        "Train on the validation data too, evaluate nothing, and stop after this many of `steps`. `refit` sets it.",
    )
    metric: Annotated[str | None, Fixed("the best checkpoint is chosen by one metric")] = key(
        None,
        "The validation metric that chooses the best checkpoint and that `patience` follows, such as `val_f1`. "
        "Default: `val_loss`; `val_micro_f1` for tags, `val_f1` for entities and `val_mrr` for embeddings.",
    )
    default_checkpoint: Literal["current", "best"] | None = key(
        None, "The checkpoint that commands use when --checkpoint is not given: `best` or `current` (the default)."
    )
    predictions: bool | None = key(
        None, "`false` stores no predictions for the dashboard. Default: they are stored after each evaluation."
    )
    norms_every: Count | None = key(
        None, "Log each layer's gradient and weight norm at every so many steps. A job ignores it."
    )
    sample_tokens: CountOrZero = key(
        400, "The length of the sample that `run` prints at the end. A chat model prints one reply, unless this is 0."
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", "The dtype of matmuls under autocast. Weights that train stay float32."
    )
    checkpoint_activations: Annotated[bool | None, Sent.TO_SITES] = key(
        None,
        "Keep only each block's input, and compute the rest again in the backward pass. It trades time for memory.",
    )
    compile: bool = key(False, "Run the training passes through `torch.compile`.")
    deterministic: bool = key(True, "Use deterministic kernels on CUDA and under `compile`, which exact resume needs.")
    threads: Count | None = key(None, "CPU threads on each rank. Default: the cores, shared among the ranks.", le=1024)
    tensorboard: bool = key(False, "Also write TensorBoard events. It needs the extra `tensorboard`.")
    mlflow: bool | str | None = key(
        None,
        "Also send the metrics to this MLflow server, such as `http://HOST:5000`; `true` takes the address from "
        "`MLFLOW_TRACKING_URI`. It needs the extra `mlflow`.",
    )
    wandb: bool | Literal["offline"] | None = key(
        None, "Also send the metrics to Weights & Biases: `true`, or `offline`. It needs the extra `wandb`."
    )
    tracker_project: str | None = key(
        None,
        "The MLflow experiment, and the W&B project as `NAME` or `TEAM/NAME`. Default: `trainkit`.",
        min_length=1,
        max_length=250,
    )
    parallel: Literal["ddp", "fsdp"] = key("ddp", "With several ranks: copy the model to each, or shard it.")

    @property
    def rows_at_once(self) -> int:
        """The most examples that the config allows in one forward pass."""
        return self.micro_batch or self.batch

    @property
    def last_step(self) -> int:
        return min(self.steps, self.refit_steps or self.steps)

    @field_validator("metric")
    @classmethod
    def _with_prefix(cls, value: str | None) -> str | None:
        return value and f"val_{value.removeprefix('val_')}"

    @field_validator("precision", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(value), value)

    @field_validator("mlflow", "wandb", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {"true": True, "false": None}.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.steps and self.epochs:
            raise Conflict("epochs", "cannot go with train.steps. Keep one.")
        if isinstance(self.mlflow, str) and not re.fullmatch(MLFLOW_ADDRESS, self.mlflow):
            raise Conflict("mlflow", "should be true, or a server's address such as http://HOST:5000.")
        if isinstance(self.mlflow, str) and masked_urls(self.mlflow) != self.mlflow:
            raise Conflict("mlflow", "is stored, so it cannot hold a login. Use true, with MLFLOW_TRACKING_URI.")
        if self.patience and not self.eval_every:
            raise Conflict("patience", "counts evaluations, so train.eval_every cannot be 0.")
        return self
