import shutil
from pathlib import Path

import pytest
import torch

import trainkit
from tests.helpers import losses
from tests.inference.test_stage import logits_of, stage_of, with_adapter
from tests.pretrained import write_chats
from tests.tasks.language.test_chat import chatting
from trainkit.models.lm import kernels

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA GPUs")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no Apple GPU")
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")


@pytest.mark.parametrize(
    ("overrides", "nproc"),
    [
        pytest.param("train.compile=true", 1, marks=[needs_compiler, pytest.mark.lengthy]),
        pytest.param("device=cuda", 1, marks=needs_cuda),
        pytest.param("device=cuda optim.kind=muon train.compile=true", 1, marks=needs_cuda),
        pytest.param("device=cuda train.precision=float16", 1, marks=needs_cuda),
        pytest.param("device=cuda train.parallel=ddp", 2, marks=needs_two_gpus),
        pytest.param("device=cuda train.parallel=fsdp", 2, marks=needs_two_gpus),
        pytest.param("device=mps", 1, marks=needs_mps),
    ],
)
def test_it_follows_the_plain_cpu_and_resumes(tiny, overrides, nproc):
    overrides = ["model.dropout=0", *overrides.split()]
    plain = trainkit.train(tiny, [*overrides, "device=cpu", "train.compile=false", "train.precision=float32"])
    uninterrupted = trainkit.train(tiny, overrides, nproc=nproc)
    assert losses(uninterrupted.run_dir) == pytest.approx(losses(plain.run_dir), abs=0.05)
    trainkit.train(tiny, overrides, nproc=nproc, stop_at=7)
    resumed = trainkit.resume(nproc=nproc)
    if "device=mps" in overrides:  # it adds in a varying order, so the manual promises no exact resume there
        assert losses(resumed.run_dir) == pytest.approx(losses(uninterrupted.run_dir), abs=1e-3)
    else:
        assert resumed.weights_sha256 == uninterrupted.weights_sha256


@needs_cuda
@pytest.mark.parametrize("precision", ["float32", "auto", "float16"])
@pytest.mark.parametrize("overrides", ["train.checkpoint_activations=true", "model.lora.rank=4"])
def test_fine_tuning_on_chats_follows_the_cpu_and_resumes(pretrained, overrides, precision):
    write_chats(Path("chats.jsonl"))
    config = chatting(pretrained("qwen3", torch.bfloat16))
    plain = trainkit.train(config, [overrides, "device=cpu", "train.precision=float32"])
    on_gpu = [overrides, "device=cuda", f"train.precision={precision}"]
    uninterrupted = trainkit.train(config, on_gpu)
    assert losses(uninterrupted.run_dir) == pytest.approx(losses(plain.run_dir), abs=0.1)
    trainkit.train(config, on_gpu, stop_at=2)
    assert trainkit.resume().weights_sha256 == uninterrupted.weights_sha256


@needs_cuda
@pytest.mark.parametrize("quantized", [None, "int4"])
@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_a_served_batch_with_an_adapter_follows_the_cpu(pretrained, variant, quantized):
    folder = pretrained(variant, torch.bfloat16)
    adapters = [None, with_adapter(folder, 1, 4, "all-linear")[1]]
    steps = [[("base", length, 0), ("run", length, 1)] for length in (40, 1, 1)]
    stages = (stage_of(folder, adapters=adapters, quantized=quantized, device=name) for name in ("cuda", "cpu"))
    found, expected = (logits_of(stage, steps) for stage in stages)
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0, check_device=False)


@needs_cuda
def test_grouped_heads_in_float32_take_no_memory_for_attention_weights():
    q = torch.randn(1, 8, 8192, 64, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels.attention(q, q[:, :2], q[:, :2], 0.0).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8 * 8192**2
