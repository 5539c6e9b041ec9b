import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.helpers import flip_byte, prose
from trainkit import InputError, Learner, TrainkitError
from trainkit.ondevice.learner import checked_batch
from trainkit.runs.folder import RunFolder
from trainkit.tasks.tensor_spec import TensorSpec, fixed_shape

X, Y = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 0, 1, 2])

OWN = """
import torch, trainkit
from torch import nn

class Counting(nn.Sequential):
    def forward(self, x):
        self.calls += 1
        return super().forward(x)

class Line(trainkit.Task):
    train_size = val_size = 16
    def build_model(self):
        model = Counting(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
        model.register_buffer("calls", torch.zeros(()))
        return model
    def train_batch(self, indices, epochs):
        return self.val_batch(indices)
    def val_batch(self, indices):
        x = torch.tensor([[index / 8, index % 3] for index in indices])
        return x, x.sum(1, keepdim=True)
    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])
"""


@pytest.fixture
def own():
    Path("line.py").write_text(OWN)
    return trainkit.train({"task": "line.py:Line", "train": {"steps": 5}}).run_dir


def saved(learner):
    return load_file(learner.run_dir / "checkpoints" / learner.generation / "model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_learns_in_a_run_of_its_own_which_it_finds_again(plants, cli):
    before = contents(plants)
    with Learner(plants) as learner:
        assert torch.equal(learner.infer(X), trainkit.load(plants).model(X))
        losses = [learner.train(X, Y, reviewed=True, lr=0.05) for _ in range(20)]
        name, learnt = learner.save("batch 1"), learner.infer(X)
    assert losses[-1] < losses[0] / 2
    assert contents(plants) == before
    receipt = json.loads((learner.run_dir / "checkpoints" / name / "receipt.json").read_text())
    assert (receipt["datasetRevision"], receipt["reviewedSamplesSeen"]) == ("batch 1", 120)
    assert "optimizer.safetensors" in receipt["files"]
    with Learner(plants) as again:
        assert (again.run_dir, again.generation) == (learner.run_dir, name)
        assert "is open in process" in cli("rollback", again.run_dir, "--to", 0, status=2).err
    assert torch.equal(trainkit.load(learner.run_dir).model(X), learnt)
    shutil.rmtree(plants)
    for command in ("verify", "eval", "show"):
        cli(command, "learner")
    assert "trainkit learn" in cli("resume", "learner", status=2).err
    assert "cannot be reproduced" in cli("reproduce", "learner", status=2).err
    with pytest.raises(InputError, match="closed"):
        learner.infer(X)


def test_a_step_is_adamws(plants):
    model = trainkit.load(plants).model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), weight_decay=0)
    with Learner(plants, lr=0.01) as learner:
        for _ in range(3):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(X[:4]), Y[:4])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            assert learner.train(X, Y, reviewed=[True] * 4 + [False] * 2) == pytest.approx(loss.item(), abs=1e-5)
        assert learner.reviewed_samples_seen == 12
        assert torch.allclose(learner.infer(X), model(X), atol=1e-4)


def test_parameters_outside_the_trainable_patterns_and_buffers_stay_identical(own):
    with Learner(own, trainable=["3"]) as learner:
        first = saved(learner)
        learner.infer(X[:, :2])
        learner.train(X[:, :2], X[:, :1], reviewed=True)
        learner.save()
        assert {name for name, now in saved(learner).items() if not torch.equal(now, first[name])} == {
            "3.weight",
            "3.bias",
        }
    with pytest.raises(InputError, match="cannot change"):
        Learner(learner.run_dir, trainable=["0"])


def test_a_loss_that_is_not_finite_restores_the_last_checkpoint(own):
    with Learner(own) as learner:
        learner.train(X[:, :2], X[:, :1], reviewed=True)
        name, expected = learner.save(), learner.infer(X[:, :2])
        learner.train(X[:, :2], X[:, :1], reviewed=True)
        with pytest.raises(TrainkitError, match=f"loss is not finite.*{name}"):
            learner.train(X[:, :2], X[:, :1] * 1e30, reviewed=True)
        assert torch.equal(learner.infer(X[:, :2]), expected)
        assert (learner.step, learner.reviewed_samples_seen) == (1, 6)
    assert [row["step"] for row in RunFolder(learner.run_dir).metrics()] == [0, 1]


def test_bad_input_is_refused_and_changes_nothing(plants):
    for options, said in [
        ({"threads": 9}, "1 to 8"),
        ({"lr": 2}, "1e-06 to 1"),
        ({"trainable": ["nothing"]}, "matches"),
    ]:
        with pytest.raises(InputError, match=said):
            Learner(plants, **options)
    assert len(list(plants.parent.iterdir())) == 1
    with Learner(plants) as learner:
        expected = learner.infer(X)
        for inputs, targets, options, said in [
            (X[:, :4], Y, {}, r"should have \(examples, 5\)"),
            (X[:0], Y[:0], {}, "shape"),
            (X / 0, Y, {}, "not finite"),
            (X.double() * 1e300, Y, {}, "not finite"),
            ([[1], [2, 3]], Y, {}, "one shape"),
            (X, Y[:3], {}, "a row for each"),
            (X, Y + 1, {}, "from 0 to 2"),
            (X, Y.float(), {}, "should be torch.int64"),
            (X, ["oak"] * 5 + ["elm"], {}, "elm"),
            (X, Y, {"lr": 1e-7}, "learning rate"),
            (X, Y, {"lr": float("nan")}, "learning rate"),
            (X, Y, {"reviewed": False}, "only reviewed"),
            (X, Y, {"reviewed": "no"}, "True or False"),
        ]:
            with pytest.raises(InputError, match=said):
                learner.train(inputs, targets, **{"reviewed": True} | options)
        assert torch.equal(learner.infer(X.numpy()), expected)


def test_a_language_model_learns_and_its_output_is_bounded(pretrained):
    Path("input.txt").write_text(prose())
    model = {"pretrained": str(pretrained("llama")), "context": 16, "lora": {}}
    run = trainkit.train({"data": {"path": "input.txt"}, "model": model, "train": {"steps": 1}})
    tokens = torch.arange(21)[None]
    with Learner(run, lr=0.02) as learner:
        losses = [learner.train(tokens[:, :-1], tokens[:, 1:], reviewed=True) for _ in range(4)]
        learner.save()
        assert losses[-1] < losses[0]
        assert all("lora_" in name for name in saved(learner))
        with pytest.raises(InputError, match="128 MiB"):
            learner.infer(torch.zeros(820, 128, dtype=torch.int64))
    with Learner(run) as reopened:
        assert torch.equal(trainkit.load(learner.run_dir).model(tokens), reopened.infer(tokens))


def test_restoring_goes_to_any_checkpoint_deletes_none_and_refuses_incompatible_ones(plants, own):
    relabelled = Path("other.csv")
    relabelled.write_text(Path("plants.csv").read_text().replace("oak", "pine"))
    other = trainkit.train(plants / "config.yaml", ["data.path=other.csv", "name=other"]).run_dir
    with Learner(plants) as learner:
        outputs = {learner.generation: learner.infer(X)}
        for _ in range(5):
            learner.train(X, Y, reviewed=True)
            outputs[learner.save()] = learner.infer(X)
        for name in reversed(outputs):
            assert (learner.restore(name), learner.infer(X).tolist()) == (name, outputs[name].tolist())
        names = list(outputs)
        flip_byte(learner.run_dir / "checkpoints" / names[2] / "model.safetensors")
        learner.train(X, Y, reviewed=True)
        candidate = learner.infer(X)
        for unfit, said in [
            (names[2], "does not match its hash"),
            (RunFolder(own).store.current().path, "another model"),
            (RunFolder(other).store.current().path, "other labels"),
            (99, "no checkpoint 99"),
        ]:
            with pytest.raises(InputError, match=said):
                learner.restore(unfit)
            assert torch.equal(learner.infer(X), candidate)
        learner.restore(RunFolder(plants).store.current().path)
        assert torch.equal(learner.infer(X), outputs[names[0]])
    assert len(RunFolder(learner.run_dir).store.checkpoints()) == 7


def test_calls_from_threads_run_one_at_a_time(plants):
    def work(_):
        learner.train(X, Y, reviewed=True)
        learner.infer(X)
        return learner.save()

    with Learner(plants, threads=2) as learner, ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(work, range(12)))) == 12
    with Learner(plants, threads=2, runs="alone") as alone:
        for _ in range(12):
            alone.train(X, Y, reviewed=True)
        alone.save()
    assert RunFolder(alone.run_dir).manifest["weights_sha256"] == RunFolder(learner.run_dir).manifest["weights_sha256"]


FINE_TUNING = """
import sys, torch, trainkit
with trainkit.Learner(sys.argv[1], runs=sys.argv[2]) as learner:
    while learner.step < float(sys.argv[3]):
        draws = torch.Generator().manual_seed(learner.step)
        learner.train(torch.randn(4, 5, generator=draws), torch.randint(3, (4,), generator=draws), reviewed=True)
        if learner.step % 4 == 0:
            print(learner.save(), flush=True)
"""


def test_killed_and_reopened_it_ends_as_an_uninterrupted_one(plants, spawn, monkeypatch):
    for lines in (1, 7):
        process = spawn(plants, "killed", "inf", command=[sys.executable, "-c", FINE_TUNING])
        acknowledged = [process.stdout.readline().strip() for _ in range(lines)][-1]
        process.kill()
        process.wait()
        [run] = map(RunFolder, Path("killed").iterdir())
        assert acknowledged in [checkpoint.name for checkpoint in run.store.lineage()]
    end = run.store.current().step + 40
    for runs in ("killed", "unbroken"):
        monkeypatch.setattr(sys, "argv", ["", str(plants), runs, str(end)])
        exec(FINE_TUNING)
    killed, unbroken = (RunFolder(next(Path(runs).iterdir())).store.current() for runs in ("killed", "unbroken"))
    assert killed.result() == unbroken.result()
    assert killed.receipt()["datasetRevision"] == unbroken.receipt()["datasetRevision"]


def test_only_tokens_need_targets_of_the_inputs_shape():
    rows = TensorSpec("inputs", torch.float32, fixed_shape(5))
    tags = TensorSpec("targets", torch.uint8, fixed_shape(3), range(2))
    assert checked_batch([rows, tags], [X, torch.ones(6, 3, dtype=torch.uint8)])[1].shape == (6, 3)
    tokens = [TensorSpec(name, torch.int64, (range(1, 9),), range(4)) for name in ("inputs", "targets")]
    with pytest.raises(InputError, match="a token for each token"):
        checked_batch(tokens, [[[1, 2, 3]], [[1, 2]]])
