"""Our transformers as Hugging Face stores them: config.json to and from `ModelConfig`, and the names of the tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.model import ModelConfig

Json = dict[str, Any]


@dataclass(frozen=True)
class HuggingFaceFormat:
    classes: dict[str, str]  # by `model_type`: the class in transformers
    read_config: Callable[[Json, str], Json]  # config.json and the model's name, to the keys under `model`
    write_config: Callable[[ModelConfig, int], Json]  # with the vocabulary's size, as transformers 4 and 5 both read it
    trunk: str  # the prefix of every tensor's name but the head's
    embedding: str  # the name of the token embedding
    is_transposed: bool = False  # whether linear weights are (inputs, outputs)


# Our key: theirs.
_SHARED = {"vocab_size": "vocab_size", "tie_embeddings": "tie_word_embeddings"}
_GPT2 = _SHARED | {
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "mlp_width": "n_inner",
    "positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
}
_DECODER = _SHARED | {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
}

# transformers' defaults for keys that a config omits, where they differ from ours.
_DEFAULTS: dict[str, Json] = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257},
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}
_GELUS = {"gelu": "erf", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}

# Options that change what a model computes, with the values that we support. An absent option is always accepted.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "hidden_act": ("silu", "swish"),
    "activation_function": tuple(_GELUS),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    "rope_type": ("default", "linear", "llama3", "yarn"),
}


def _read_gpt2(given: Json, name: str) -> Json:
    _refuse_unsupported(given, name)
    return _renamed(given, _GPT2, name) | {"gelu": _GELUS[given.get("activation_function") or "gelu_new"]}


def _read_decoder(given: Json, name: str) -> Json:
    model_type = given["model_type"]
    rope = _rope(given, name)
    _refuse_unsupported(given | rope, name)
    in_attention = given.get("attention_bias")
    in_mlp = model_type == "llama" and given.get("mlp_bias")
    biases = "all" if in_attention and in_mlp else "attention" if in_attention else "mlp" if in_mlp else None
    theta = rope.pop("rope_theta")
    rope.pop("partial_rotary_factor", None)
    return _renamed(given, _DECODER, name) | {
        "qk_norm": model_type == "qwen3",
        "biases": "qkv" if model_type == "qwen2" else biases,
        "rope_theta": theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }


def _renamed(given: Json, keys: dict[str, str], name: str) -> Json:
    theirs = _DEFAULTS[given["model_type"]] | given
    for key in ("layers", "heads", "width", "positions", "vocab_size"):
        if not isinstance(theirs.get(keys[key]), int):
            raise InputError(f"The config.json of {name} has no integer for {keys[key]}.")
    return {key: theirs.get(their_key) for key, their_key in keys.items()}


def _rope(given: Json, name: str) -> Json:
    """transformers 5 has it all in `rope_parameters`, and earlier versions in `rope_scaling` and `rope_theta`."""
    block = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(block, dict):
        raise InputError(f"The config.json of {name} has a rope_scaling that is not an object.")
    rope = {"rope_theta": given.get("rope_theta"), "rope_type": block.get("type", "default")} | block
    if rope["rope_type"] in ("yarn", "llama3"):
        rope.setdefault("original_max_position_embeddings", given.get("max_position_embeddings"))
    return {key: value for key, value in rope.items() if key not in ("type", "finetuned")}


def _refuse_unsupported(given: Json, name: str) -> None:
    for key, supported in _SUPPORTED.items():
        if given.get(key) is not None and given[key] not in supported:
            choices = f"Supported: {', '.join(map(str, supported))}." if supported else "Use the model without it."
            raise InputError(f"{name} has {key}: {given[key]!r:.80}, which trainkit does not support. {choices}")
    refuse_others(given, "layer_types", "full_attention", name)


def refuse_others(given: Json, key: str, supported: str, name: str) -> None:
    listed = given.get(key) or []
    values = listed if isinstance(listed, list) else [listed]
    if others := [value for value in values if value != supported]:
        raise InputError(f"{name} has {others[0]} among its {key}. trainkit runs only {supported}.")


def _write_gpt2(config: ModelConfig, vocab_size: int) -> Json:
    return {
        "model_type": "gpt2",
        "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], config.dropout),
        **_their_keys(config, vocab_size, _GPT2),
    }


def _write_decoder(config: ModelConfig, vocab_size: int) -> Json:
    """Biases that the class in transformers has, and the model lacks, are exported as zeros."""
    if config.qk_norm and config.has_bias("mlp"):
        raise InputError("No class in transformers has both model.qk_norm and biases in the MLP.")
    model_type = "qwen3" if config.qk_norm else "qwen2" if config.biases == "qkv" and config.pretrained else "llama"
    theirs = {
        "model_type": model_type,
        **_their_keys(config, vocab_size, _DECODER),
        "hidden_act": "silu",
        "rope_theta": config.rope_theta,
        "rope_scaling": config.to_dict().get("rope_scaling"),
    }
    if model_type != "qwen2":
        theirs["attention_bias"] = config.has_bias("qkv")
    if model_type == "llama":
        theirs["mlp_bias"] = config.has_bias("mlp")
    return theirs


def _their_keys(config: ModelConfig, vocab_size: int, keys: dict[str, str]) -> Json:
    implied = {"positions": config.longest, "norm_eps": config.epsilon, "head_size": config.head_width}
    ours = config.to_dict() | implied | {"vocab_size": vocab_size}
    return {their_key: ours[key] for key, their_key in keys.items()}


GPT2_FORMAT = HuggingFaceFormat(
    {"gpt2": "GPT2LMHeadModel"}, _read_gpt2, _write_gpt2, "transformer.", "transformer.wte.weight", is_transposed=True
)
DECODER_FORMAT = HuggingFaceFormat(
    {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"},
    _read_decoder,
    _write_decoder,
    "model.",
    "model.embed_tokens.weight",
)
