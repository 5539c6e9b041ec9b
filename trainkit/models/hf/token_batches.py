"""Running a text encoder on token ids (batch, length) that are padded with -1, with little work spent on padding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

PADDING = -1
TOKENS_AT_ONCE = 2048  # without gradients, on a CPU. A larger pass is slower, since it leaves the cache.
GPU_FACTOR = 16
# The encoders that take packed rows, and whether each counts its positions from after its padding id.
_PACKS = dict.fromkeys(["bert", "distilbert", "electra"], False)
_PACKS |= dict.fromkeys(["camembert", "mpnet", "roberta", "xlm-roberta"], True)


def ids_and_mask(network: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """As transformers takes them, cut to the longest text."""
    mask = inputs >= 0
    longest = int(mask.sum(1).max())
    ids = inputs.long().where(mask, network.config.pad_token_id or 0)
    return ids[:, :longest], mask[:, :longest].long()


def token_outputs(model: Any, inputs: Tensor, compute: Callable[..., Tensor]) -> Tensor:
    """(batch, length, outputs), with any values for the padding. `compute` takes the network's arguments."""
    config = model.network.config
    if inputs.is_cpu and config.model_type in _PACKS and len(inputs) > 1:
        return _packed(inputs, compute, config)

    def padded(part: Tensor) -> Tensor:
        input_ids, attention_mask = ids_and_mask(model.network, part)
        outputs = compute(input_ids=input_ids, attention_mask=attention_mask)
        return F.pad(outputs, (0, 0, 0, part.shape[1] - outputs.shape[1]))

    return by_length(model, inputs, padded)


def _packed(inputs: Tensor, compute: Callable[..., Tensor], config: Any) -> Tensor:
    """Several texts share a row. Each has its own positions, and attends only to itself."""
    is_token = inputs >= 0
    lengths = is_token.sum(1).tolist()
    filled = [0] * max(1, sum(lengths) // max(lengths))
    rows, starts = (torch.zeros(len(lengths), 1, dtype=torch.long) for _ in range(2))
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        rows[text] = row = filled.index(min(filled))
        starts[text] = filled[row]
        filled[row] += lengths[text]
    shape = (len(filled), max(filled))
    positions = torch.arange(inputs.shape[1]).expand(inputs.shape)
    slots = (rows * shape[1] + starts + positions).where(is_token, 0)

    def laid_out(values: Tensor, padding: int) -> Tensor:
        return torch.full(shape, padding).flatten().scatter(0, slots[is_token], values[is_token].long()).view(shape)

    texts = laid_out(torch.arange(len(inputs))[:, None].expand(inputs.shape), PADDING)
    mask = torch.where(texts[:, None, :, None] == texts[:, None, None, :], 0.0, torch.finfo(torch.bfloat16).min)
    first = config.pad_token_id + 1 if _PACKS[config.model_type] else 0
    ids = laid_out(inputs, config.pad_token_id or 0)
    outputs = compute(input_ids=ids, attention_mask=mask, position_ids=laid_out(positions, 0) + first)
    return outputs.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, inputs.shape)


def by_length(model: Any, inputs: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """On a CPU, short, middling and long texts each get their own pass. With less padding it is twice as fast."""
    is_sharded = hasattr(model, "unshard")  # FSDP needs the same number of passes on every rank
    if is_sharded or not inputs.is_cpu or len(inputs) < 8:
        return compute(inputs)
    order = (inputs >= 0).sum(1).argsort(stable=True)
    # The words are looked up once for all passes, since each lookup has a gradient as large as the whole table.
    table = model.network.get_input_embeddings()
    outputs = []
    words = table(inputs.long().where(inputs >= 0, model.network.config.pad_token_id or 0))
    for part in order.tensor_split([len(order) // 2, len(order) * 13 // 16]):
        with table.register_forward_hook(partial(_looked_up, words[part, : (inputs[part] >= 0).sum(1).max()])):
            outputs.append(compute(inputs[part]))
    return torch.cat(outputs)[order.argsort()]


def _looked_up(words: Tensor, _table: nn.Module, _ids: object, output: Tensor) -> Tensor:
    """A forward hook. A model that pads the ids by itself keeps its own lookup."""
    return words if words.shape == output.shape else output


@torch.no_grad()
def outputs_of_each(model: nn.Module, sequences: Sequence[NDArray[np.int64]], most_rows: int | None) -> list[Tensor]:
    """The model's output for each sequence, in float32 on the CPU. Those of like length share a pass."""
    device = next(model.parameters()).device
    most_tokens = TOKENS_AT_ONCE * (1 if device.type == "cpu" else GPU_FACTOR)
    waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    outputs: dict[int, Tensor] = {}
    while len(outputs) < len(waiting):
        rows = max(1, most_tokens // len(sequences[waiting[len(outputs)]]))
        part = waiting[len(outputs) : len(outputs) + min(rows, most_rows or rows)]
        inputs = nn.utils.rnn.pad_sequence([torch.from_numpy(sequences[index]) for index in part], True, PADDING)
        outputs |= zip(part, model(inputs.to(device)).float().cpu(), strict=True)
    return [outputs[index] for index in range(len(sequences))]
