"""The keys of the `optim` block."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, field_validator, model_validator

from trainkit.config.section import (
    OWN,
    Arguments,
    BelowOne,
    Conflict,
    Count,
    CountOrZero,
    Fixed,
    Kinds,
    NotNegative,
    Positive,
    Section,
    as_list,
    derived,
    key,
    names_code,
)

_IN_THE_STATE = Fixed("the saved state belongs to that optimizer")


class OptimConfig(Section):
    kind: Annotated[str, _IN_THE_STATE] = key(
        "adamw",
        "`adamw`, `sgd`, `muon` (for the blocks' weight matrices, with AdamW for the rest), or your own as "
        "`file.py:name`.",
    )
    args: Annotated[Arguments | None, _IN_THE_STATE] = key(None, "Keyword arguments for your own optimizer.")
    lr: Positive = derived("The peak learning rate.")
    schedule: str = key(
        "cosine",
        "How the learning rate decays to `min_ratio`: `cosine`, `linear` or `constant`. Or your own `file.py:name`.",
    )
    schedule_args: Arguments | None = key(None, "Keyword arguments for your own schedule.")
    warmup: CountOrZero = derived("Learning-rate warm-up steps. Default: 5% of the steps.")
    decay_fraction: float = key(
        1.0, "The learning rate decays over this last fraction of the steps, and is constant before that.", gt=0, le=1
    )
    min_ratio: float = key(0.1, "The final learning rate, as a fraction of the peak.", ge=0, le=1)
    weight_decay: NotNegative = derived("Applied to weight matrices only. With `muon`, only to those that Muon trains.")
    clip: NotNegative = key(1.0, "The largest gradient norm; 0 turns clipping off.")
    betas: Annotated[tuple[BelowOne, BelowOne], BeforeValidator(as_list)] = derived("AdamW's beta1 and beta2.")
    average: Annotated[float | None, _IN_THE_STATE] = key(
        None,
        "The model is a moving average of the weights, over this share of the steps so far. A job ignores it.",
        ge=0,
        le=1,
    )
    head_lr: Positive | None = key(
        None, "The peak learning rate of the last linear layer, which needs a higher one if it is new. Default: `lr`."
    )
    momentum: BelowOne = derived("Nesterov momentum.")
    newton_schulz_steps: Count = derived("Newton-Schulz iterations that orthogonalise each update.", le=20)
    embedding_lr: Positive = derived("AdamW's peak learning rate for the embeddings. Default: `adamw_lr`.")
    adamw_lr: Positive = derived("AdamW's peak learning rate for the head, norms and biases. Default: half of `lr`.")

    KINDS: ClassVar[Kinds] = {
        "adamw": {"lr": 1e-3, "weight_decay": 0.1, "betas": (0.9, 0.95), "head_lr": None},
        "muon": {
            **{"lr": 0.02, "weight_decay": 0.0, "betas": (0.9, 0.95), "momentum": 0.9, "newton_schulz_steps": 5},
            **{"embedding_lr": None, "adamw_lr": None},
        },
        "sgd": {"lr": 0.1, "weight_decay": 0.0, "momentum": 0.0},
        OWN: {"lr": 1e-3, "args": None},
    }

    @field_validator("kind")
    @classmethod
    def _is_an_optimizer(cls, value: str) -> str:
        if value not in ("adamw", "muon", "sgd") and not names_code(value):
            raise ValueError("should be adamw, muon, sgd, or your own as file.py:name")
        return value

    @field_validator("schedule")
    @classmethod
    def _is_a_schedule(cls, value: str) -> str:
        if value not in ("cosine", "linear", "constant") and not names_code(value):
            raise ValueError("should be cosine, linear, constant, or your own as file.py:name")
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.fill_in(self.kind)
        if self.schedule_args and not names_code(self.schedule):
            raise Conflict("schedule_args", "is for a schedule of your own. Remove it.")
        if self.kind == "muon" and self.lr:
            self.adamw_lr = self.adamw_lr or self.lr / 2
            self.embedding_lr = self.embedding_lr or self.adamw_lr
        return self
