import errno
import hashlib
import itertools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import trainkit
from tests.helpers import Crash, Saboteur, flip_byte
from trainkit import TrainkitError, load_checkpoint, save_checkpoint


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    return model


def test_a_checkpoint_comes_back_with_its_record_and_its_tied_weights():
    sha256 = save_checkpoint("ck", tied(0), {"lr": 0.1}, {"step": 7})
    record = load_checkpoint("ck", model := tied(1))
    assert sha256 == record["weights_sha256"] == hashlib.sha256(Path("ck/model.safetensors").read_bytes()).hexdigest()
    assert (record["config"], record["step"], record["_missing"], record["_unexpected"]) == ({"lr": 0.1}, 7, [], [])
    torch.testing.assert_close(model.state_dict(), tied(0).state_dict())
    assert model[2].weight is model[0].weight
    assert sorted(path.name for path in Path("ck").iterdir()) == ["checkpoint.json", "model.safetensors"]
    assert Path("ck/model.safetensors").stat().st_mode == Path("ck/checkpoint.json").stat().st_mode


def test_compiled_and_wrapped_models_are_stored_as_the_plain_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").exists() else "lo0")
    plain = save_checkpoint("plain", tied(0), {})
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel
        for wrap in (
            torch.compile,
            ddp,
            lambda model: ddp(torch.compile(model)),
            lambda model: torch.compile(ddp(model)),
        ):
            assert save_checkpoint("wrapped", wrap(tied(0)), {}) == plain
            load_checkpoint("plain", wrap(model := tied(1)))
            assert torch.equal(model[0].weight, tied(0)[0].weight)
    finally:
        dist.destroy_process_group()


def test_not_strict_reports_what_differs_and_strict_changes_nothing():
    save_checkpoint("ck", nn.ModuleDict({"same": nn.Linear(2, 2), "wider": nn.Linear(2, 2), "old": nn.PReLU()}), {})
    model = nn.ModuleDict({"same": nn.Linear(2, 2), "wider": nn.Linear(3, 2), "new": nn.PReLU()})
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(
        TrainkitError, match="missing: new.weight; unexpected: old.weight; of another shape: wider.weight"
    ):
        load_checkpoint("ck", model)
    torch.testing.assert_close(model.state_dict(), fresh)
    record = load_checkpoint("ck", model, strict=False)
    assert (record["_missing"], record["_unexpected"]) == (["wider.weight", "new.weight"], ["old.weight"])
    assert record["_shape_mismatch"] == ["wider.weight"]
    assert torch.equal(model["wider"].weight, fresh["wider.weight"])
    assert not torch.equal(model["same"].weight, fresh["same.weight"])


def test_a_pair_written_by_another_program_loads_and_a_flipped_byte_does_not():
    Path("ck").mkdir()
    safetensors.torch.save_file({"weight": torch.tensor([3.0])}, "ck/model.safetensors")
    Path("ck/checkpoint.json").write_text(json.dumps({"weights_sha256": trainkit.sha256_file("ck/model.safetensors")}))
    load_checkpoint("ck", model := nn.PReLU())
    assert model.weight == 3
    flip_byte(Path("ck/model.safetensors"), -1)
    with pytest.raises(TrainkitError, match="does not match the hash"):
        load_checkpoint("ck", model)


def test_weights_that_are_not_finite_never_replace_a_checkpoint():
    good = save_checkpoint("ck", nn.PReLU(), {})
    with pytest.raises(TrainkitError, match="not finite"):
        save_checkpoint("ck", nn.PReLU(init=float("nan")), {})
    assert load_checkpoint("ck", nn.PReLU())["weights_sha256"] == good


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), Crash()], ids=["error", "crash"])
def test_two_failed_saves_in_a_row_at_any_operations_leave_a_matching_pair(monkeypatch, error):
    def sabotaged_save(folder, value, fail_at):
        with monkeypatch.context() as patch:
            saboteur = Saboteur(patch, fail_at, error)
            try:
                save_checkpoint(folder, nn.PReLU(init=value), {"value": value})
            except type(error):
                pass
        record = load_checkpoint(folder, model := nn.PReLU())
        assert record["config"]["value"] == model.weight.item()
        return saboteur.struck, model.weight.item()

    for first, second in itertools.product(range(1, 15), repeat=2):
        save_checkpoint(folder := f"{first}-{second}", nn.PReLU(init=1.0), {"value": 1.0})
        struck, survivor = sabotaged_save(folder, 2.0, first)
        assert sabotaged_save(folder, 3.0, second)[1] in (survivor, 3.0)
    assert not struck  # so every operation has had its turn


def test_a_run_and_its_checkpoints_load_too(tiny):
    result = trainkit.train(tiny)
    model = trainkit.load(result).model
    checkpoint = sorted(result.run_dir.glob("checkpoints/*-step20"))[0]
    assert {load_checkpoint(path, model)["weights_sha256"] for path in (result, checkpoint)} == {result.weights_sha256}
    with pytest.raises(trainkit.InputError, match="a run's checkpoints, which are never changed"):
        save_checkpoint(checkpoint, model, {})
