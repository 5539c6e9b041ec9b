import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainkit
from tests.helpers import prose


@pytest.fixture
def trained(tiny):
    return trainkit.train(tiny, ["train.keep=all", "train.eval_examples=7"])


def test_eval_repeats_the_last_steps_metric_exactly(trained, cli):
    first, second = cli("eval", "--json").json, cli("eval", trained.run_dir.name[:4], "--json").json
    assert first == second
    assert (first["val_loss"], first["weights_sha256"]) == (trained.val_loss, trained.weights_sha256)
    assert cli("eval", "--checkpoint", 5, "--json").json["val_loss"] > trained.val_loss
    assert cli("eval", "--checkpoint", "best", "--json").json["step"] == 20
    assert "5, 10, 15, 20" in cli("eval", "--checkpoint", 6, status=2).err


def test_other_data_is_scored_as_by_hand(trained, cli):
    Path("other.txt").write_text("the café", "cp1252")
    loaded = trainkit.load(trained)
    ids = torch.tensor(loaded.tokenizer.encode("the café"))
    expected = F.cross_entropy(loaded.model(ids[None, :-1])[0], ids[1:]).item()
    assert "data.encoding" in cli("eval", "--data", "other.txt", status=2).err
    report = cli("eval", "--data", "other.txt", "data.encoding=cp1252", "--json").json
    assert (report["val_loss"], report["val_tokens"]) == (pytest.approx(expected), 7)


def test_a_test_file_that_is_missing_or_bad_loses_no_run_and_can_be_scored_later(tiny, cli):
    ran = cli("run", tiny, "data.test_path=test.txt", "--json")
    assert ran.json["state"] == "completed" and "test_loss" not in ran.json and "was not scored" in ran.err
    Path("test.txt").write_text("the cat Ж", "utf-8")
    assert "'Ж'" in cli("eval", "--split", "test", status=2).err
    Path("test.txt").write_text("the cat")
    assert cli("eval", "--split", "test", "--json").json["val_tokens"] == 6


def test_sample_gives_the_continuation_alone_and_a_seed_fixes_it(trained, cli):
    def text(*options):
        return cli("sample", "--prompt", "the ", "--tokens", 40, *options, "--json").json["text"]

    assert len(text()) == 40
    assert text("--seed", 1) == trainkit.load(trained).sample("the ", 40, seed=1) != text("--seed", 2)
    assert text("--temperature", 0, "--seed", 1) == text("--temperature", 0, "--seed", 2) == text("--top-k", 1)
    assert cli("sample", "--prompt", "the ", "--tokens", 40).out == f"the {text()}\n"


def test_an_empty_prompt_works_and_an_unknown_character_is_named(trained, cli):
    assert len(cli("sample", "--prompt", "", "--tokens", 300, "--temperature", 9, "--json").json["text"]) == 300
    outcome = cli("sample", "--prompt", "the Ж", status=2)
    assert ("'Ж' (U+0416)" in outcome.err, outcome.out) == (True, "")


def test_a_model_of_documents_starts_and_ends_one(tiny):
    Path("docs.jsonl").write_text(f"{json.dumps({'text': 'hey you'})}\n" * 200)
    result = trainkit.train(
        tiny, ["data.path=docs.jsonl", "train.steps=80", "train.save_every=0", "train.eval_every=0"]
    )
    assert trainkit.load(result).sample(temperature=0) == "hey you"


def test_other_text_at_the_same_path_does_not_reach_a_trained_run(trained, tiny, cli):
    before = cli("sample", "--tokens", 50).out
    Path("input.txt").write_text(prose().upper(), "utf-8")
    cli("prepare", tiny)
    assert cli("sample", "--tokens", 50).out == before
    outcome = cli("eval", "--json")
    assert outcome.json["val_loss"] == trained.val_loss
    assert "input.txt is not what the run was started on. Using the run's own copy" in outcome.err


def test_a_checkpoint_from_another_run_is_refused(trained, tiny, cli):
    other = trainkit.train(tiny, ["data.tokenizer=byte", "train.keep=all"])
    (trained.run_dir / "checkpoints").rename("mine")
    (other.run_dir / "checkpoints").rename(trained.run_dir / "checkpoints")
    assert "another tokenizer" in cli("sample", trained.run_dir, status=1).err
