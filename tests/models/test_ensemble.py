"""The default for tables: each member holds out a fold, and the run stays an ordinary one."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.helpers import REPOSITORY, newest_run, run_process, table_text
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS
from trainkit.training.optimizers.muon import Muon

TABLE = REPOSITORY / "configs/table.yaml"
OWN = ["data.path=a.csv", "data.label=y", "device=cpu", "train.stop_past_best=false"]


def write(label, count=150, name="a.csv"):
    draws = np.random.default_rng(0)
    rows = [{"a": round(draws.normal(), 3), "b": round(draws.normal(), 3), "c": "rgb"[n % 3]} for n in range(count)]
    rows = [row | {"y": label(row, draws)} for row in rows]
    Path(name).write_text(table_text([list(rows[0]), *(list(map(str, row.values())) for row in rows)]))
    return rows


def price(row, draws):
    return round(1000 * np.exp(1.2 * row["a"] + (row["c"] == "r") + draws.normal(0, 0.2)), 2)


def folds_of(result):
    return np.array(json.loads(Path(result.run_dir, "data/split.json").read_text())["folds"])


def test_every_row_trains_and_the_figure_is_that_of_unseen_rows(cli):
    rows = write(lambda _, draws: draws.choice(["p", "q"]), 100)
    result = trainkit.train(TABLE, [*OWN, "train.steps=200", "train.batch=100", "train.default_checkpoint=current"])
    assert np.bincount(folds_of(result)).tolist() == pytest.approx([0, 20, 20, 20, 20, 20], abs=1)
    assert result.figures["val_examples"] == 100 and result.figures["val_acc"] < 0.65
    model = trainkit.load(result)
    inputs = model.preprocessor.encode(model.preprocessor.from_values(rows, [""] * 100), print).inputs(np.arange(100))
    right = model.model(torch.from_numpy(inputs), each_member=True).argmax(2).numpy() == [r["y"] == "q" for r in rows]
    is_held = folds_of(result) == np.arange(1, 6)[:, None]
    assert right[~is_held].mean() > 0.75 and right[is_held].mean() == pytest.approx(result.figures["val_acc"])


def test_a_members_weights_do_not_depend_on_the_labels_of_its_fold():
    write(lambda row, _: "pq"[row["a"] > 0])
    result = trainkit.train(TABLE, [*OWN, "train.steps=5"])
    loaded = trainkit.load(result)
    inputs = torch.rand(10, *loaded.info["shapes"]["input_shape"])
    inputs[:, -1] = 2
    gradients = []
    for label in (0, 1):
        loaded.model.zero_grad()
        loaded.task.loss(loaded.model, (inputs, torch.full((10,), label)))[0].backward()
        gradients.append(loaded.model.hidden[0].weight.grad.flatten(1).abs().sum(1))
    assert all((gradient == 0).tolist() == [False, True, False, False, False] for gradient in gradients)


def test_a_group_has_one_fold():
    lines = [f"P{n // 6},{n * 37 % 101},{'pq'[n // 6 % 2]}\n" for n in range(180)]
    Path("a.csv").write_text("patient_id,x,y\n" + "".join(lines))
    folds = folds_of(trainkit.train(TABLE, [*OWN, "train.steps=2"])).reshape(30, 6)
    assert (folds == folds[:, :1]).all() and set(folds[:, 0]) == {1, 2, 3, 4, 5}


def test_the_model_is_the_average_of_the_trained_weights_and_resumes_exactly():
    write(price)
    keys = [*OWN, "train.steps=12", "train.default_checkpoint=current"]
    whole = trainkit.train(TABLE, keys)
    paused = trainkit.train(TABLE, keys, stop_at=6)
    before = load_file(newest_run().store.current().path / WEIGHTS)["output.weight"]
    trainkit.resume(paused, stop_at=7)
    after = newest_run().store.current().path
    trained = load_file(after / OPTIMIZER)["output.weight.trained"]
    torch.testing.assert_close(load_file(after / WEIGHTS)["output.weight"], before + (trained - before) / (1 + 0.1 * 6))
    assert trainkit.resume(paused).weights_sha256 == whole.weights_sha256


@torch.no_grad()
def test_muon_updates_each_member_as_if_it_were_alone():
    stack = torch.nn.Parameter(torch.randn(3, 8, 4))
    alone = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    stack.grad = torch.randn(3, 8, 4)
    for weight, gradient in zip(alone, stack.grad, strict=True):
        weight.grad = gradient.clone()
    Muon({"w": stack}, {stack}, {stack}, 0.1, 0.1, 0.9, 5).update(1.0, torch.tensor(1), None)
    Muon(dict(zip("abc", alone, strict=True)), set(alone), set(), 0.1, 0.1, 0.9, 5).update(1.0, torch.tensor(1), None)
    torch.testing.assert_close(stack, torch.stack(alone), atol=2e-3, rtol=0)


@pytest.mark.lengthy
def test_a_long_tailed_price_is_never_negative_also_in_onnx():
    rows = write(price, 300)
    result = trainkit.train(TABLE, [*OWN, "train.steps=100"])
    assert result.figures["val_r2"] > 0.8
    rows += [row | {"a": -6.0} for row in rows[:9]]
    predictions = trainkit.load(result).predict(rows)
    assert min(row["low"] for row in predictions) >= 0 and min(row["value"] for row in predictions) > 0
    trainkit.export(result, "out", format="onnx")
    inputs = {name: np.array([row[name] for row in rows], object if name == "c" else np.float32) for name in "abc"}
    found = onnxruntime.InferenceSession("out/model.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(found.ravel(), [row["value"] for row in predictions], rtol=1e-3, atol=0.2)


def test_learn_trains_on_corrected_rows_and_keeps_them_out_of_their_member(cli):
    rows = write(lambda row, _: "pq"[row["a"] > 0])
    run = trainkit.train(TABLE, [*OWN, "train.steps=10"]).run_dir
    samples = [{"label": row.pop("y"), "input": row, "reviewed": True} for row in rows[:30]]
    Path("samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    report = cli("learn", run, "samples.jsonl", "--json").json
    assert report["promoted"] and report["after"]["old"]["examples"] == 150
    assert cli("eval", report["run_dir"], "--json").json["val_loss"] == pytest.approx(report["val_loss"], rel=1e-4)
    learnt = load_file(newest_run().store.current().path / "samples.safetensors")["trained.inputs"]
    assert len(learnt) == 27 and learnt[:, -1].min() >= 1


@pytest.mark.parametrize(
    "keys", [["model.kind=mlp"], ["model.kind=tabular"], ["optim.kind=adamw"], ["data.val_size=40"]]
)
def test_the_shipped_config_takes_another_model_optimizer_or_split(keys):
    write(lambda row, _: "pq"[row["a"] > 0])
    assert trainkit.train(TABLE, [*OWN, *keys, "train.steps=80"]).figures["val_acc"] > 0.85


@pytest.mark.lengthy
def test_two_ranks_train_the_same_model():
    write(price)
    keys = [*OWN, "train.steps=10", "model.dropout=0"]
    two = json.loads(run_process("run", TABLE, *keys, "--nproc", 2, "--json").stdout)
    assert two["val_loss"] == pytest.approx(trainkit.train(TABLE, keys).val_loss, rel=0.02)
