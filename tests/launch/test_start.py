import json
import math
import re
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch

import trainkit
from tests.helpers import REPOSITORY, losses, prose, strict_json
from trainkit.config.load import load_config
from trainkit.runs.folder import RunFolder


def test_a_run_leaves_the_documented_folder(tiny):
    result = trainkit.train(tiny, {"seed": 3})
    run = RunFolder(result.run_dir)
    assert re.fullmatch(r"tiny_seed03_\d{14}", run.id)
    assert {path.name for path in run.path.iterdir()} == {
        *(".lock", "manifest.json", "config.yaml", "log.txt", "metrics.jsonl", "status.json", "scores.json"),
        *("results.json", "predictions", "checkpoints", "data"),
    }
    manifest = run.manifest
    assert (manifest["schema"], manifest["kind"], manifest["state"], manifest["torch"]) == (
        1,
        "train",
        "completed",
        version("torch"),
    )
    assert manifest["data"]["sources"]["path"]["sha256"] == trainkit.sha256_file("input.txt")
    assert manifest["config_sha256"] == load_config(run.path / "config.yaml").sha256
    assert [(a["first_step"], a["overrides"], a["device"], a["ranks"]) for a in manifest["attempts"]] == [
        (0, {"seed": 3}, "cpu", 1)
    ]
    assert [run.status[key] for key in ("phase", "step", "total_steps")] == ["completed", 20, 20]
    assert [row["step"] for row in run.metrics()] == list(range(1, 21))
    assert [row["step"] for row in run.metrics() if "val_loss" in row] == [10, 20]
    assert "step 10  val_loss" in (run.path / "log.txt").read_text()

    checkpoint = run.path / "checkpoints" / (run.path / "checkpoints/CURRENT").read_text().strip()
    receipt = strict_json((checkpoint / "receipt.json").read_text())
    assert set(receipt["files"]) == {
        "model.safetensors",
        "optimizer.safetensors",
        "tokenizer.json",
        "prompting.json",
        "checkpoint.json",
    }
    assert all(trainkit.sha256_file(checkpoint / name) == sha256 for name, sha256 in receipt["files"].items())
    assert result.weights_sha256 == receipt["files"]["model.safetensors"] == manifest["weights_sha256"]
    assert receipt["labelSchemaSha256"] == receipt["files"]["tokenizer.json"]
    assert "model.layers.0.self_attn.q_proj.weight" in safetensors.torch.load_file(checkpoint / "model.safetensors")


def test_each_evaluation_stores_continuations_of_the_same_validation_prompts(tiny):
    folder = trainkit.train(tiny).run_dir / "predictions"
    items = json.loads((folder / "items.json").read_text())["items"]
    tail = prose()[int(len(prose()) * 0.9) :]
    assert len(items) == 36
    assert all(item["prompt"] + item["reference"] in tail for item in items)
    early, late = (json.loads((folder / f"step_{step}.json").read_text())["outputs"] for step in (10, 20))
    assert [len(output) for output in early] == [len(item["reference"]) for item in items]
    assert early != late


@pytest.mark.parametrize(
    "overrides", ["model.kind=gpt2", "optim.kind=muon", "optim.kind=sgd optim.lr=0.5", "data.tokenizer=bpe"]
)
def test_it_learns(tiny, overrides):
    result = trainkit.train(tiny, [*overrides.split(), "train.steps=60", "train.eval_every=0", "train.save_every=0"])
    assert result.val_loss < 0.8 * losses(result.run_dir)[0]


def test_evaluating_and_saving_do_not_change_the_weights_and_the_seed_does(tiny):
    plain = trainkit.train(tiny, ["train.eval_every=0", "train.save_every=0"])
    busy = trainkit.train(tiny, ["train.eval_every=3", "train.save_every=2", "train.eval_examples=5"])
    assert busy.weights_sha256 == plain.weights_sha256 != trainkit.train(tiny, ["seed=1"]).weights_sha256
    assert busy.val_loss == pytest.approx(plain.val_loss, rel=1e-6)


def test_training_scores_the_evaluation_subset_and_the_last_step_scores_all(tiny):
    result = trainkit.train(tiny, ["train.eval_examples=4"])
    run = RunFolder(result.run_dir)
    tail = prose()[int(len(prose()) * 0.9) :]
    assert [row["val_tokens"] for row in run.metrics() if "val_loss" in row] == [4 * 16, len(tail) - 1]
    assert run.store.current().info()["score"] != result.val_loss
    assert result.figures["val_perplexity"] == pytest.approx(math.exp(result.val_loss))
    assert result.figures["val_bits_per_byte"] == pytest.approx(
        result.val_loss / math.log(2) * len(tail) / len(tail.encode())
    )


def test_early_stopping_ends_after_patience_and_keeps_the_best(tiny):
    Path("val.txt").write_text("XYZ" * 30)  # nothing like the training text, so it only gets worse
    overrides = ["data.val_path=val.txt", "train.steps=500", "train.eval_every=4", "train.patience=3", "train.keep=1"]
    result = trainkit.train(tiny, [*overrides, "train.eval_examples=2"])
    run = RunFolder(result.run_dir)
    best = min((row["val_loss"], row["step"]) for row in run.metrics()[:-1] if "val_loss" in row)[1]
    assert (result.state, result.step, result.figures["val_tokens"]) == ("completed", best + 3 * 4, 89)
    assert [checkpoint.step for checkpoint in run.store.checkpoints()] == [best, result.step]
    paused = trainkit.train(tiny, [*overrides, "train.eval_examples=2"], stop_at=best + 5)
    assert trainkit.resume(paused).weights_sha256 == result.weights_sha256


@pytest.mark.parametrize("more", [[], ["optim.weight_decay=0"], ["optim.kind=muon"], ["optim.lr=1e39"]])
def test_divergence_fails_with_the_step_and_advice_and_saves_nothing_broken(tiny, cli, more):
    outcome = cli("run", tiny, "optim.lr=1e9", "train.save_every=1", *more, "--json", status=1)
    assert re.search(r"diverged at step \d+.*Lower optim\.lr", outcome.err)
    run = RunFolder(Path(outcome.json["run_dir"]))
    assert (outcome.json["state"], run.store.best()) == ("failed", None)
    for path in run.path.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(path).values())
    assert all(strict_json(line) for line in (run.path / "metrics.jsonl").read_text().splitlines())
    assert "diverged" in cli("show").out


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (500, None, "validation split has 50 tokens, 15 too few"),
        (64, 65, "training split has 64 tokens, 1 too few"),
        (65, 64, "validation split has 64 tokens, 1 too few"),
        (65, 65, None),
    ],
)
def test_a_split_must_hold_one_window(tiny, cli, train, val, message):
    Path("input.txt").write_text(prose()[:train], "utf-8")
    Path("val.txt").write_text(prose()[:val], "utf-8")
    outcome = cli("run", tiny, "model.context=64", *["data.val_path=val.txt"] * bool(val), status=2 if message else 0)
    assert (message or "Completed 20 steps") in outcome.err + outcome.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.stpes=1", "Did you mean train.steps"),
        ("data.path=nothing.txt", "no file at"),
        ("device=cuda:99", "not available"),
        ("model.width=65536 model.layers=1000", "Lower model.width"),
        ("train.batch=16000000 model.width=512", "train.micro_batch"),
        ("--stop-at 0", "after step 0"),
        ("--nproc 5", "too few examples for 5 ranks"),
        ("--nproc 2 train.parallel=fsdp optim.kind=muon", "whole matrices"),
    ],
)
def test_bad_input_is_refused_before_a_run_folder_is_made(tiny, cli, arguments, words):
    assert words in cli("run", tiny, *arguments.split(), status=2).err
    assert not Path("experiments/runs").exists()


def test_a_dry_run_tells_the_sizes_and_trains_nothing(tiny, cli):
    plan = cli("run", tiny, "--dry-run", "--json").json
    assert plan["data"]["train_tokens"] + plan["data"]["val_tokens"] == len(prose())
    assert plan["memory"]["state_bytes"] == 16 * plan["parameters"]
    Path("printed.yaml").write_text(cli("run", tiny, "--dry-run").out)
    assert load_config("printed.yaml").to_dict() == plan["config"]
    assert not Path("experiments/runs").exists()


def test_bins_made_elsewhere_train_as_the_text_they_came_from(tiny, cli):
    made = cli("prepare", tiny, "--json").json
    bins = ["data.kind=tokens", f"data.path={made['train_bin']}", f"data.val_path={made['val_bin']}"]
    from_text, from_bins = trainkit.train(tiny), trainkit.train(tiny, [*bins, f"data.tokenizer={made['tokenizer']}"])
    assert (from_bins.weights_sha256, from_bins.figures) == (from_text.weights_sha256, from_text.figures)
    assert re.fullmatch(r"( \d+){5}", trainkit.load(trainkit.train(tiny, bins)).sample("1 2", tokens=5))


def test_the_built_in_corpus_is_hashed_and_kept(cli, serve_once):
    outcome = cli("run", REPOSITORY / "configs/smoke.yaml", "device=cpu")
    [run] = map(RunFolder, Path("experiments/runs").iterdir())
    [copy] = (run.path / "data/path").iterdir()
    assert run.manifest["data"]["sources"]["path"]["sha256"] == trainkit.sha256_file(copy)
    assert 'The "assert" statement' in copy.read_text("utf-8")
    assert "validation loss" in outcome.out
    assert "A sample:" in outcome.out
    for line in outcome.out.partition("Try next:")[2].strip().splitlines():
        (serve_once if " serve " in line else cli)(*line.split()[1:])
