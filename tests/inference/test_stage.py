"""Both backends against transformers and peft. The torch one, which serves on a GPU, runs on the CPU here."""

import itertools
import random

import pytest
import torch

from tests.pretrained import FAMILIES, oracle
from trainkit import TrainkitError
from trainkit.experiment.pretrained import network_of, open_model
from trainkit.hub.weights import Adapter, Weights
from trainkit.inference.stage import ChunkSpec, ModelSpec, Stage
from trainkit.inference.stage_weights import StageWeights
from trainkit.inference.torch_backend import TorchBackend
from trainkit.models.lm.quantize import dequantize, quantize

CPU = torch.device("cpu")
TOKENS = random.Random(0).choices(range(3, 300), k=100)


def stage_of(folder, backend="compiled", adapters=(None,), quantized=None, batches=True, device="cpu"):
    stored = open_model(str(folder), None, None)
    spec = ModelSpec(network_of(stored), stored.shapes, "float32", 10_000, len(adapters))
    stage = spec.stage(torch.device(device))
    if backend == "torch":
        stage = Stage(TorchBackend(spec.skeleton(), len(adapters), CPU, torch.float32, batches), 10_000)
    weights = StageWeights(spec.skeleton(), stored.weights, adapters, quantized)
    stage.backend.load_ends(weights.ends())
    for span in (range(2), range(2, 4), range(4)):  # as when layers move between nodes
        for layer in stage.keep_only(span):
            stage.load_layer(layer, weights.layer(layer))
    return stage


def logits_of(stage, steps):
    """Each step is a list of (sequence, length, adapter). Returns each sequence's logits at all its positions."""
    found = {}
    for step in steps:
        chunks = [ChunkSpec(name, len(found.get(name, [])), length, 100, adapter) for name, length, adapter in step]
        tokens = [token for chunk in chunks for token in TOKENS[chunk.start : chunk.end]]
        hidden = stage.forward(stage.embed(tokens, chunks), chunks)
        for chunk, logits in zip(chunks, stage.logits(hidden.split([chunk.length for chunk in chunks])), strict=True):
            found.setdefault(chunk.sequence, []).extend(logits)
    return {name: torch.stack(rows) for name, rows in found.items()}


def alone(stage, lengths=(37, 1, 61, 1), adapter=0):
    return logits_of(stage, [[("a", length, adapter)] for length in lengths])["a"]


@torch.no_grad()
def expected_from(model):
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("compiled", torch.float32), ("compiled", torch.bfloat16), ("compiled", torch.half), ("torch", torch.bfloat16)],
)
@pytest.mark.parametrize("variant", FAMILIES)
def test_chunks_and_single_tokens_give_transformers_logits(pretrained, variant, backend, dtype):
    folder = pretrained(variant, dtype)
    torch.testing.assert_close(alone(stage_of(folder, backend)), expected_from(oracle(folder)[0]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize(
    ("variant", "kind"), [("gpt2", "int8"), ("gpt2", "int4"), ("qwen2", "int8"), ("qwen3", "int4")]
)
def test_a_quantised_model_gives_transformers_logits_for_the_rounded_weights(pretrained, variant, kind, backend):
    folder = pretrained(variant)
    model = oracle(folder)[0]
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and "wpe" not in name:
            matrix = parameter.data.T if ".c_" in name else parameter.data
            is_in_block = name.split(".")[2:3] and name.split(".")[2].isdecimal()
            matrix.copy_(
                dequantize(quantize(matrix, kind if is_in_block and "v_proj" not in name else "int8"), torch.float32)
            )
    found = alone(stage_of(folder, backend, quantized=kind))
    torch.testing.assert_close(found, expected_from(model), atol=3e-3, rtol=0)  # inputs are rounded to 16 bits


def with_adapter(folder, seed, rank, targets):
    """peft's model, and its adapter as it saves it."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=3, target_modules=targets, fan_in_fan_out="gpt2" in folder.name)
    model = peft.get_peft_model(oracle(folder)[0], config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(f"adapter{seed}")
    saved = Weights.in_files(folder.parent / f"adapter{seed}" / "adapter_model.safetensors")
    return model, Adapter({name.removeprefix("base_model.model."): saved[name] for name in saved}, 3 / rank)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize(("variant", "some"), [("llama-biases", ["v_proj", "down_proj"]), ("gpt2", ["c_attn"])])
def test_each_sequence_of_a_batch_gets_its_own_adapter_as_in_peft(pretrained, variant, some, backend):
    folder = pretrained(variant, torch.bfloat16)
    models, adapters = zip(with_adapter(folder, 1, 5, "all-linear"), with_adapter(folder, 2, 40, some), strict=True)
    stage = stage_of(folder, backend, [*adapters, None])
    found = logits_of(stage, [[(str(number), length, number) for number in range(3)] for length in (60, 1, 39)])
    for number, model in enumerate([*models, oracle(folder)[0]]):
        torch.testing.assert_close(found[str(number)], expected_from(model), atol=5e-4, rtol=0)
    assert all((first - second).abs().max() > 0.5 for first, second in itertools.combinations(found.values(), 2))


@pytest.mark.parametrize(
    ("variant", "dtype", "quantized"),
    [
        ("qwen2", torch.float32, None),
        ("gpt2", torch.bfloat16, None),
        ("llama-biases", torch.bfloat16, "int8"),
        ("qwen3", torch.bfloat16, "int4"),
    ],
)
def test_a_token_has_the_same_bits_in_any_batch_chunk_and_number_of_threads(
    pretrained, monkeypatch, variant, dtype, quantized
):
    folder = pretrained(variant, dtype)
    stage = stage_of(folder, adapters=[None, with_adapter(folder, 1, 3, "all-linear")[1]], quantized=quantized)
    expected = [alone(stage, [1] * 100, adapter) for adapter in (0, 1)]
    draws = random.Random(0)
    monkeypatch.setattr("trainkit.inference.cpu.program._BYTES_FOR_A_THREAD", 1)
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        steps = [
            [(str(number), draws.choice([1, 1, 2, 3, 7, 14]), number % 2) for number in draws.sample(range(9), size)]
            for size in (1, 2, 3, 5, 9, 9, 9)
        ]
        for name, logits in logits_of(stage, steps).items():
            assert torch.equal(logits, expected[int(name) % 2][: len(logits)])


def test_without_batching_the_torch_backend_gives_each_sequence_its_own_bits(pretrained):
    stage = stage_of(pretrained("qwen3"), "torch", batches=False)
    found = logits_of(stage, [[("a", length, 0), ("b", 7, 0)] for length in (37, 1, 61, 1)])
    assert torch.equal(found["a"], alone(stage))


@pytest.mark.parametrize(
    ("shape", "chunk"),
    [((4, 32), ChunkSpec("a", 0, 4, 3)), ((4, 32), ChunkSpec("a", 0, 4, 9, 1)), ((3, 32), ChunkSpec("a", 0, 4, 9))],
)
def test_a_chunk_that_does_not_fit_never_reaches_the_kernels(pretrained, shape, chunk):
    with pytest.raises(TrainkitError, match="do not fit"):
        stage_of(pretrained("llama")).forward(torch.zeros(shape), [chunk])
