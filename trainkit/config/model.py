"""The keys of the `model` block."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from trainkit.config.section import (
    MAY_CHANGE,
    OWN,
    Arguments,
    BelowOne,
    Conflict,
    Count,
    Kinds,
    Location,
    Names,
    Positive,
    Section,
    Sha256,
    Widths,
    derived,
    family,
    key,
    own_code,
)

# Keys that say where the weights come from and which of them train. The others describe the network.
FINE_TUNING_KEYS = (
    "pretrained",
    "revision",
    "sha256",
    "lora",
    "quantize",
    "trainable",
    "freeze_encoder",
    "mean_pooling",
)
# The keys that name a user's code for a part of a built-in model, in the order in which they are applied.
PARTS = ("attention", "mlp", "norm", "edit")
PART_KEYS = (*PARTS, *(f"{part}_args" for part in PARTS))


class Lora(Section):
    rank: Count = key(8, "The rank of the LoRA matrices.", le=4096)
    alpha: Positive | None = key(None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.")
    dropout: BelowOne = key(0.0, "The dropout probability on the adapters' inputs.")
    targets: Names | None = key(
        None, "Patterns for the layers to adapt. Default: every linear layer except the output head."
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.alpha = self.alpha or 2.0 * self.rank
        return self

    @property
    def scale(self) -> float:
        return (self.alpha or 0) / self.rank


class RopeScaling(Section):
    """With the names that Hugging Face's configs use."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: Positive
    original_max_position_embeddings: Count = derived("Required for `llama3` and `yarn`.")
    low_freq_factor: Positive = derived("Required for `llama3`.")
    high_freq_factor: Positive = derived("Required for `llama3`.")
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: Positive | None = None
    truncate: bool | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    attn_factor: Positive | None = None  # transformers ignores it, and so do we. It is kept for the export.

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        required = {
            "llama3": ["original_max_position_embeddings", "low_freq_factor", "high_freq_factor"],
            "yarn": ["original_max_position_embeddings"],
        }
        for name in required.get(self.rope_type, []):
            if getattr(self, name) is None:
                raise Conflict("rope_type", f"is {self.rope_type}, which needs {name}.")
        return self


_TRANSFORMER: dict[str, Any] = dict.fromkeys(
    ["layers", "heads", "width", "context", "dropout", "mlp_width", "positions", "vocab_size", "norm_eps"]
)


class ModelConfig(Section):
    kind: str = key(
        "decoder",
        "`decoder` (the Llama and Qwen3 layout) or `gpt2` for text; `ensemble` for tables, and their default; "
        "`tabular`, a single network for tables, and their default in a job; `cnn` for images; `mlp` for any data, and "
        "the default for images; or your own, as `file.py:name`. A pretrained model outside these has the kind "
        "`transformers`.",
    )
    pretrained: Annotated[Location | None, MAY_CHANGE] = key(
        None,
        "Start from a run, a Hub name or a Hugging Face folder, which then sets the architecture and the tokenizer.",
    )
    revision: Annotated[Location | None, MAY_CHANGE] = key(
        None, "The version of `pretrained`: a Hub branch, tag or commit; or, for a run, `best` or a step."
    )
    sha256: Sha256 | None = key(None, "The SHA-256 that the pretrained weights must have. A run records it.")
    trainable: Names | None = key(None, "Patterns for the parameters to train, such as `*.layers.29.*` or `norm`.")
    lora: Lora | None = key(None, "Train LoRA adapters, with the pretrained weights frozen. Its keys are below.")
    quantize: Literal["int8", "int4"] | None = key(
        None, "With `lora`, hold the frozen weights of a GPT-2, Llama or Qwen model in 8 or 4 bits, as QLoRA does."
    )
    freeze_encoder: bool | None = key(
        None,
        "Do not train a pretrained image, text or speech encoder: only the head, or Whisper's decoder. Of a CTC model, "
        "it freezes the convolutional feature encoder. `trainable` and `lora` take precedence.",
    )
    mean_pooling: bool | None = key(
        None,
        "Give a text classifier's head the mean of all tokens, and not the first token. It applies to BERT, "
        "DistilBERT, ELECTRA, MPNet and RoBERTa encoders that are not classifiers yet.",
    )
    layers: Count = key(4, "The number of transformer blocks.", le=1024)
    heads: Count = key(4, "The number of attention heads.")
    width: Count = key(128, "The hidden size (the width of the residual stream).", le=2**16)
    context: Count = key(
        64,
        "The context length in tokens. The default is 8 for an MLP on text, and 512 for a pretrained model, "
        "or more if its conversations need it.",
        le=2**20,
    )
    dropout: Annotated[BelowOne, MAY_CHANGE] = key(0.0, "The dropout probability.")
    mlp_width: Count = derived(
        "The MLP's inner size. Default: 8/3 of `width`, rounded up to a multiple of 32 (gpt2: 4 times `width`)."
    )
    kv_heads: Count = derived("Key and value heads, for grouped-query attention. Default: as many as `heads`.")
    qk_norm: bool | None = key(None, "Normalise queries and keys, as Qwen3 does.")
    rope_theta: Positive = derived("The base of the rotary position embeddings (RoPE).")
    rope_scaling: RopeScaling | None = key(None, "As in Hugging Face's configs: `linear`, `llama3` or `yarn`.")
    head_size: Count | None = key(None, "The size of each attention head. Default: `width` / `heads`.", le=2**12)
    biases: Literal["qkv", "attention", "mlp", "all"] | None = key(
        None, "Which projections have biases: `qkv` as in Qwen2, `attention`, `mlp` or `all`. Default: none."
    )
    positions: Count | None = key(
        None, "The longest sequence that the model accepts, in tokens. Default: `context`.", le=2**24
    )
    vocab_size: Count | None = key(
        None, "Rows of the embedding matrix. Default: the tokenizer's vocabulary size.", le=2**21
    )
    norm_eps: Positive | None = key(None, "The epsilon of the normalisation layers. Default: 1e-6 (gpt2: 1e-5).")
    gelu: Literal["erf", "tanh"] | None = key(None, "`tanh` is OpenAI's approximation. Default: `erf`, the exact one.")
    zero_init: bool | None = key(
        None, "Initialise the output projections and the head to zero, and the other weights larger. Meant for Muon."
    )
    bias: bool = derived("Use biases in linear layers and norms.")
    tie_embeddings: bool | None = key(None, "Use the embedding matrix as the output head.")
    hidden: Widths = derived("The widths of the hidden layers.")
    members: Count = derived(
        "The networks whose outputs are averaged. If `data.val_fraction` is one over this, each holds out a fold.",
        le=32,
    )
    he_init: bool | None = key(None, "Initialise with He-normal weights and zero biases, instead of torch's defaults.")
    channels: Widths = derived("The output channels of each convolution and pooling stage.")
    args: Arguments | None = key(None, "Keyword arguments for your own model's function or class.")
    attention: str | None = key(None, "Your own module, as `file.py:Name`, in place of each block's attention.")
    attention_args: Arguments | None = key(None, "Keyword arguments for it.")
    mlp: str | None = key(None, "Your own module in place of each block's MLP.")
    mlp_args: Arguments | None = key(None, "Keyword arguments for it.")
    norm: str | None = key(None, "Your own module in place of each RMSNorm of the residual stream.")
    norm_args: Arguments | None = key(None, "Keyword arguments for it.")
    edit: str | None = key(None, "Your own function, which is given the built model and returns the one to train.")
    edit_args: Arguments | None = key(None, "Keyword arguments for it.")

    KINDS: ClassVar[Kinds] = {
        "decoder": _TRANSFORMER
        | {"kv_heads": None, "qk_norm": True, "rope_theta": 1e4, "zero_init": False, "tie_embeddings": False}
        | dict.fromkeys(["rope_scaling", "head_size", "biases", *PART_KEYS]),
        "gpt2": _TRANSFORMER | {"bias": True, "tie_embeddings": True, "gelu": None, "edit": None, "edit_args": None},
        "mlp": {"dropout": None, "hidden": [256], "he_init": None, "context": None},
        "tabular": {"dropout": None, "hidden": [128, 128]},
        "ensemble": {"dropout": None, "hidden": [64, 64, 64], "members": 5},
        "cnn": {"dropout": None, "hidden": [128], "channels": [16, 32]},
        "transformers": dict.fromkeys(["width", "context", "positions", "vocab_size"]),
        OWN: {"context": None, "args": None},
    }

    @property
    def family(self) -> str:
        """Its key in `models.families.FAMILIES`."""
        return family(self.kind)

    @property
    def is_partial(self) -> bool:
        """Whether checkpoints hold only the trainable parameters, while the rest stay in the pretrained files."""
        return bool(self.pretrained and (self.lora or self.trainable or self.freeze_encoder or self.edit))

    @property
    def parts(self) -> dict[str, str]:
        """The user's code for parts of it, by key."""
        return {part: spec for part in PARTS if (spec := getattr(self, part))}

    def without_parts(self) -> Self:
        return self.model_copy(update=dict.fromkeys(PART_KEYS))

    @property
    def longest(self) -> int:
        return self.positions or self.context

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def epsilon(self) -> float:
        return self.norm_eps or (1e-5 if self.kind == "gpt2" else 1e-6)

    def has_bias(self, group: Literal["qkv", "attention", "mlp"]) -> bool:
        """Whether a group of a decoder's projections has biases. `attention` means the output projection."""
        return self.biases in (group, "all") or (group, self.biases) == ("qkv", "attention")

    @field_validator("kind")
    @classmethod
    def _is_a_model(cls, value: str) -> str:
        if value == OWN or family(value) not in cls.KINDS:
            built_in = ", ".join(kind for kind in cls.KINDS if kind != OWN)
            raise ValueError(f"should be {built_in}, or your own as file.py:name")
        return value

    _parts_are_code = field_validator(*PARTS)(own_code)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        for part in PARTS:
            if getattr(self, f"{part}_args") and part not in self.parts:
                raise Conflict(f"{part}_args", f"is for your own model.{part}, which is not set.")
        for part in self.parts:
            if part not in self.KINDS[self.family]:
                raise Conflict(part, f"is for the built-in decoder, and this model is of the kind {self.kind}.")
            if self.lora or self.trainable:
                raise Conflict(part, "cannot go with model.lora or model.trainable. Freeze weights in a model.edit.")
        return self

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.quantize and (self.trainable or not self.lora):
            raise Conflict("quantize", "is for a frozen base. Set model.lora, and no model.trainable.")
        if self.quantize and self.kind not in ("decoder", "gpt2"):
            raise Conflict("quantize", "is for GPT-2, Llama and Qwen models. Remove it.")
        if self.pretrained:  # it has no defaults: the pretrained model's own config supplies the rest
            return self
        for name in ("revision", "sha256"):
            if getattr(self, name):
                raise Conflict(name, "belongs to a model.pretrained, which is not set.")
        self.fill_in(self.kind)
        if self.context > self.longest:
            raise Conflict("context", f"is {self.context:,}, and the model takes {self.longest:,} tokens at most.")
        if "heads" not in self.KINDS[self.family]:
            return self
        if self.width % self.heads and not self.head_size:
            raise Conflict("heads", f"is {self.heads}, which does not divide model.width ({self.width}).")
        if self.kind == "gpt2":
            self.mlp_width = self.mlp_width or 4 * self.width
            return self
        self.mlp_width = self.mlp_width or 32 * math.ceil(self.width / 12)
        self.kv_heads = self.kv_heads or self.heads
        if self.heads % self.kv_heads:
            raise Conflict("kv_heads", f"is {self.kv_heads}, which does not divide model.heads ({self.heads}).")
        if self.head_width % 2:
            raise Conflict("heads", f"gives heads of size {self.head_width}; rotary positions need an even size.")
        if self.zero_init and self.tie_embeddings:
            raise Conflict("tie_embeddings", "cannot go with model.zero_init, which starts the head at zero.")
        return self

    def to_dict(self) -> dict[str, Any]:
        if self.pretrained:
            return self.model_dump(mode="json", exclude_none=True, include=self.model_fields_set)
        has_no_window = self.kind in ("mlp", "transformers") and "context" not in self.model_fields_set
        return {name: value for name, value in super().to_dict().items() if name != "context" or not has_no_window}

    def network(self) -> dict[str, Any]:
        """The keys of the same model, without adapters or any reference to a pretrained model."""
        return {name: value for name, value in self.to_dict().items() if name not in FINE_TUNING_KEYS}

    def architecture(self) -> dict[str, Any]:
        """What the stored weights depend on. Receipts hash this, so a key added later must default to None."""
        free = ("dropout", "zero_init", "he_init", "pretrained", "revision")
        return {name: value for name, value in self.to_dict().items() if name not in free}
