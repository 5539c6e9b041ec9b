"""What a private job takes from the public sample: the model's inputs, and its calibration."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import trainkit
from tests.encoders import write_photos
from tests.federated.conftest import site_link
from tests.helpers import REPOSITORY, newest_run, prose, table_text
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.federated.rounds.calibration import fit_scale_and_bias, output_spans
from trainkit.runs.folder import RunFolder
from trainkit.training.tensor_files import named_tensors, read_arrays

PRIVATE = REPOSITORY / "configs/private.yaml"
NOISY = ["federated.local_data=true", "federated.privacy.epsilon=3"]


def patients(count, seed):
    """Whose true risk is known: the logistic function of 1.5 x - 2."""
    draws, rows = random.Random(seed), []
    for _ in range(count):
        x = draws.gauss(0, 1)
        has_died = draws.random() < 1 / (1 + np.exp(2 - 1.5 * x))
        rows.append([f"{x:.4f}", draws.choice(["north", "south"]), "died" if has_died else "lived"])
    return rows


def write(path, rows):
    Path(path).write_text(table_text([["x", "ward", "outcome"], *rows]))
    return path


def assets_of(config, *keys):
    return new_experiment(load_config(config, [*NOISY, *keys])).prepared.assets


def test_a_simulation_stores_no_planted_value_wherever_its_row_falls():
    rows = patients(300, 0)
    write("all.csv", rows)
    keys = ["data.path=all.csv", "data.label=outcome", "data.val_fraction=0.3", "train.class_weights=balanced"]
    clean, changed = assets_of(PRIVATE, *keys), 0
    for number in range(12):
        write("all.csv", [*rows, [f"98765.{number}", "ada@example.org", "died"]])
        assets = assets_of(PRIVATE, *keys)
        x = json.loads(assets["labels.json"])["preprocessing"]["columns"][1]
        assert b"ada@" not in assets["labels.json"] and max(x["range"][1], x["mean"], x["std"], *x["edges"]) < 4
        changed += assets != clean
    assert 0 < changed < 8  # only where the row is one of the public sample


def test_a_given_validation_set_is_the_sample():
    keys = ["data.path=all.csv", "data.label=outcome", f"data.val_path={write('sample.csv', patients(100, 1))}"]
    write("all.csv", patients(200, 2))
    first = assets_of(PRIVATE, *keys)
    write("all.csv", patients(300, 3))
    assert assets_of(PRIVATE, *keys) == first
    write("all.csv", [*patients(200, 2), ["1", "north", "moved"]])
    with pytest.raises(trainkit.InputError, match="(?s)'moved'.*public sample"):
        assets_of(PRIVATE, *keys)


@pytest.mark.parametrize("tokenizer", [["data.tokenizer=char"], ["data.tokenizer=bpe", "data.vocab_size=300"]])
def test_a_tokenizer_learns_nothing_from_the_protected_text(tiny, tokenizer):
    Path("input.txt").write_text("qzx#42 " * 50 + prose(), "utf-8")
    first = assets_of(tiny, *tokenizer)
    Path("input.txt").write_text("jjkw@7 " * 50 + prose(), "utf-8")
    assert assets_of(tiny, *tokenizer) == first


def test_pixel_statistics_come_from_the_sample():
    keys = [f"data.path={write_photos()}", "data.val_fraction=0.5"]
    first = new_experiment(load_config(REPOSITORY / "configs/mnist_mlp.yaml", [*NOISY, *keys]))
    protected = sorted(Path("photos").rglob("*.png"))[first.task.train.rows[0]]
    for shade in range(20):
        Image.new("RGB", (500, 500), (shade, 255, 255)).save(protected)
        second = new_experiment(load_config(REPOSITORY / "configs/mnist_mlp.yaml", [*NOISY, *keys]))
        if second.task.train_size == first.task.train_size:
            break
    assert second.prepared.assets == first.prepared.assets


def test_a_protected_simulation_records_no_score_or_loss_of_its_sites(cli):
    shown = cli("run", PRIVATE, "federated.rounds=2").err
    run = newest_run()
    assert shown.count("examples  val_loss") == 4 and "examples  val_loss" not in (run.path / "log.txt").read_text()
    assert not {"loss", "sites_loss"} & {name for row in run.metrics() for name in row}


@pytest.mark.parametrize("data", [["data.path=sample.csv", "federated.site_paths=all.csv"], ["data.path=all.csv"]])
def test_a_note_on_a_protected_cell_is_shown_and_not_logged(cli, data):
    write("sample.csv", patients(100, 1))
    write("all.csv", [*patients(200, 0), ["1", "ada@example.org", "died"]])
    keys = ["data.label=outcome", "federated.rounds=1", "federated.privacy.epsilon=3"]
    assert "ada@example.org" in cli("run", PRIVATE, *data, *keys).err
    assert "ada@example.org" not in (newest_run().path / "log.txt").read_text()
    assert ("epsilon does not protect" in cli("export", "--out", "out").out) == (len(data) == 1)


def test_a_learner_replays_only_the_public_sample(cli):
    keys = [f"data.path={write('all.csv', patients(200, 0))}", "data.label=outcome", "federated.rounds=1"]
    result = trainkit.train(PRIVATE, [*keys, *NOISY])
    sample = {"input": {"x": 1, "ward": "north"}, "label": "died", "reviewed": True}
    Path("new.jsonl").write_text(json.dumps(sample))
    cli("learn", result.run_dir, "new.jsonl", "--epochs", 1)
    kept = read_arrays(newest_run().path / "data/original.safetensors")
    assert np.array_equal(kept["trained.inputs"], kept["held.inputs"])
    assert len(kept["held.inputs"]) == result.figures["val_examples"] < 40


def test_the_scale_and_bias_are_those_of_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    draws = torch.Generator().manual_seed(0)
    margins = torch.randn(20_000, generator=draws) * 6
    targets = (torch.rand(20_000, generator=draws) < (0.2 * margins - 1).sigmoid()).long()
    scale, bias = fit_scale_and_bias(torch.stack([torch.zeros(20_000), margins], 1), targets, None)
    oracle = LogisticRegression(C=1e9).fit(margins[:, None], targets)
    assert (scale, bias[1] - bias[0]) == pytest.approx((oracle.coef_.item(), oracle.intercept_.item()), abs=0.005)


def test_a_small_sample_with_no_error_gives_no_certainty():
    targets = torch.tensor([0, 1] * 9)
    logits = 10.0 * nn.functional.one_hot(targets)
    scale, bias = fit_scale_and_bias(logits, targets, None)
    assert (logits * scale + torch.tensor(bias)).softmax(-1).max() == pytest.approx(10 / 11, abs=0.01)


@pytest.mark.parametrize(("last", "count"), [(nn.Identity(), 2), (nn.LogSoftmax(-1), 2), (nn.Tanh(), 0)])
def test_the_output_layer_is_found_or_left_alone(last, count):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 2), last), torch.randn(8, 3)
    spec = WeightSpec.of(model, is_mlp=False)

    def logits(weights):
        spec.load(model, weights)
        return model(inputs).detach()

    assert output_spans(model, spec, logits, spec.flatten(named_tensors(model))) == [[8, 12], [12, 14]][:count]


@pytest.mark.lengthy
def test_a_private_models_risks_hold_on_new_patients_and_every_command_uses_them(hub, cli):
    new = patients(4000, 3)
    keys = [f"data.path={write('sample.csv', patients(1000, 1))}", "data.label=outcome", *NOISY]
    hub.start(PRIVATE, [*keys, "federated.sites=a", "federated.secure_aggregation=false", "federated.rounds=12"])
    command = [
        "volunteer",
        site_link(hub, "a"),
        "--data",
        write("a.csv", patients(1500, 2)),
        "data.val_path=sample.csv",
    ]
    cli(*command, "--rounds", 6)
    before = hub.coordinator.jobs[hub.job].job.state.weights
    hub.start(hub.job, port=hub.port)
    assert np.array_equal(hub.coordinator.jobs[hub.job].job.state.weights, before)
    report = cli(*command, "--json").json
    run = RunFolder(newest_run().path)
    assert report["val_loss"] == pytest.approx(run.store.current().result()["val_loss"], abs=1e-4)
    assert all(cli("aggregate", "--round", number, "--json").json["confirmed"] for number in (0, 6, 11))

    cli("export", "--out", "export", "--checkpoint", "current")
    risks = np.array([row["probabilities"]["died"] for row in trainkit.load("export").predict(write("new.csv", new))])
    true_risks = 1 / (1 + np.exp(2 - 1.5 * np.array([float(row[0]) for row in new])))
    assert np.abs(risks - true_risks).mean() < 0.06
    assert true_risks[risks < 0.05].mean() < 0.08
