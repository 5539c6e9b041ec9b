"""A language model's settings and tensors under llama.cpp's names."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.config.model import ModelConfig
from trainkit.exporters.gguf.vocabulary import add_vocabulary
from trainkit.hub.model_config import format_of, to_hugging_face
from trainkit.hub.stored import StoredModel
from trainkit.models.lm.rotary import Rotary

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def write_gguf(path: Path, model: StoredModel, dtype: str, name: str) -> None:
    """`dtype` names a GGML type. Tensors wait in a temporary file, so a large model need not fit in memory."""
    config, architecture = model.config, _architecture(model)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    try:
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "F32" else f"MOSTLY_{dtype}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_settings(writer, config, architecture)
        add_vocabulary(writer, model)
        for their_name, tensor in tensors(model):
            kind = type_of(their_name, tensor, dtype)
            writer.add_tensor(their_name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def type_of(name: str, tensor: Tensor, dtype: str) -> Type:
    """As llama.cpp's own quantiser does, it gives the embedding and the output layer more than 4 bits."""
    if tensor.ndim == 1 or name == "position_embd.weight":
        return Type.F32
    if tensor.shape[1] % gguf.GGML_QUANT_SIZES[Type[dtype]][0]:
        return Type.F16
    return Type.Q8_0 if dtype == "Q4_0" and not name.startswith("blk.") else Type[dtype]


def tensors(model: StoredModel) -> Iterator[tuple[str, Tensor]]:
    config, architecture = model.config, _architecture(model)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config.layers)
    for name in model.weights:
        tensor, their_name = model.weights[name].float(), names.get_name(name, (".weight", ".bias"))
        if their_name is None:
            raise InputError(f"llama.cpp's {architecture} has no layer {name}, so it cannot be exported.")
        if is_transposed(config, name, tensor):
            tensor = tensor.T
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbouring pairs, where we pair a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_width // 2)).transpose(1, 2).flatten(0, 2)
        yield their_name, tensor
        needs_bias = architecture == "gpt2" and their_name.startswith(("blk.", "output_norm"))
        if needs_bias and name.replace(".weight", ".bias") not in model.weights:
            yield their_name.replace(".weight", ".bias"), torch.zeros(len(tensor))
    if config.rope_scaling and config.rope_scaling.rope_type == "llama3":
        yield (
            "rope_freqs.weight",
            Rotary(config.model_copy(update={"rope_scaling": None})).inv_freq / Rotary(config).inv_freq,
        )


def is_transposed(config: ModelConfig, name: str, tensor: Tensor) -> bool:
    return format_of(config).is_transposed and tensor.ndim == 2 and ".c_" in name


def _architecture(model: StoredModel) -> str:
    config = model.config
    name = str(to_hugging_face(config, model.shapes["vocab_size"])["model_type"])
    if name == "qwen3" and config.has_bias("qkv"):
        raise InputError(
            "llama.cpp has no model with both QK-norm and self_attn.q_proj.bias, so this cannot be exported."
        )
    if name != "llama" and config.rope_scaling and config.rope_scaling.rope_type == "llama3":
        raise InputError(f"llama.cpp's {name} has no llama3 RoPE scaling, so model.rotary cannot be exported.")
    return name


def _add_settings(writer: gguf.GGUFWriter, config: ModelConfig, architecture: str) -> None:
    writer.add_context_length(config.longest)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    if architecture == "gpt2":
        writer.add_layer_norm_eps(config.epsilon)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_theta)
    if (scaling := config.rope_scaling) and scaling.rope_type != "llama3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.rope_type))
        writer.add_rope_scaling_factor(scaling.factor)
        if scaling.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(scaling.original_max_position_embeddings)
