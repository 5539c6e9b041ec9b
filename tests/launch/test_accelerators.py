import shutil

import pytest
import torch

import trainkit
from tests.helpers import losses

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA GPUs")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no Apple GPU")
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")


@pytest.mark.parametrize(
    ("overrides", "nproc"),
    [
        pytest.param("train.compile=true", 1, marks=needs_compiler),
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
