"""The keys of the `optim` block."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from trainkit.config.section import (
    BelowOne,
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
)


class OptimConfig(Section):
    kind: Annotated[Literal["adamw", "muon", "sgd"], Fixed("the saved state belongs to that optimizer")] = key(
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
    average: Annotated[float | None, Fixed("the saved state belongs to that optimizer")] = key(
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
    }

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.fill_in(self.kind)
        if self.kind == "muon" and self.lr:
            self.adamw_lr = self.adamw_lr or self.lr / 2
            self.embedding_lr = self.embedding_lr or self.adamw_lr
        return self
