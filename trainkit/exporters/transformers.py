"""A whole model, as transformers loads it."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from trainkit.base.devices import DTYPES
from trainkit.base.files import json_bytes
from trainkit.exporters.source import ExportFormat, check_written
from trainkit.hub import stored
from trainkit.hub.model_config import from_hugging_face, to_hugging_face
from trainkit.hub.save import write_tokenizer
from trainkit.hub.stored import StoredModel
from trainkit.hub.weights import Weights
from trainkit.models.families import family_of, meta_model
from trainkit.training.tensor_files import named_tensors, untied, write_tensors

SHARD_BYTES = 2_000_000_000  # one shard is in memory at a time


def write_model(folder: Path, model: StoredModel, dtype: str) -> None:
    config, prompting = to_hugging_face(model.config, model.shapes["vocab_size"]), model.prompting
    stops = prompting.stop_tokens
    ends = {"bos_token_id": prompting.start_token, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    (folder / stored.CONFIG).write_bytes(json_bytes(config | ends | {"dtype": dtype, "torch_dtype": dtype}))
    generation = (
        prompting.sampling
        | ends
        | {
            "pad_token_id": [*stops, *prompting.never, None][0],
            "suppress_tokens": prompting.never or None,
        }
    )
    (folder / stored.GENERATION).write_bytes(json_bytes(generation))
    as_read = from_hugging_face(config, model.name)
    assert as_read
    expected = untied(named_tensors(meta_model(as_read, model.shapes)))
    _write_shards(folder, model.weights, expected, getattr(torch, dtype))
    write_tokenizer(folder, model.assets, model.config.longest)
    written = Weights.in_files(*(folder / file for file in stored.weight_files(folder, model.name)))
    check_written(written, model.weights, expected.keys() & model.weights.keys())


def _write_shards(folder: Path, weights: Weights, expected: dict[str, Tensor], dtype: torch.dtype) -> None:
    sizes = {name: tensor.numel() * dtype.itemsize for name, tensor in expected.items()}
    groups, files = list(_shard_groups(sizes)), dict[str, str]()
    for number, names in enumerate(groups, start=1):
        file = stored.WEIGHTS if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
        shard = {name: weights[name] if name in weights else torch.zeros(expected[name].shape) for name in names}
        write_tensors(folder / file, {name: tensor.to(dtype) for name, tensor in shard.items()})
        files |= dict.fromkeys(names, file)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / stored.INDEX).write_text(json.dumps(index, indent=2))


def _shard_groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    group, total = list[str](), 0
    for name, size in sizes.items():
        if group and total + size > SHARD_BYTES:
            yield group
            group, total = [], 0
        group.append(name)
        total += size
    yield group


FORMAT = ExportFormat(
    write=lambda source, folder: write_model(folder, source.model, source.dtype),
    refusal=lambda config: None if family_of(config).hugging_face else "transformers has no class for this model.",
    usage=lambda _: (
        """from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)"""
    ),
    dtypes=DTYPES,
    card_header=lambda _: {"library_name": "transformers", "pipeline_tag": "text-generation"},
)
