"""What a release stored opens in every later one; and every command works on every kind of run, or says why not."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import trainkit
from tests.helpers import REPOSITORY
from trainkit.dashboard.app import dashboard
from trainkit.dashboard.machine import Machine
from trainkit.federated.sites.state import opened_state
from trainkit.runs.folder import RunFolder
from trainkit.serving.loading import Options, opened

STORED = sorted((REPOSITORY / "tests/stored").glob("[0-9]*/[a-z]*"))
every_run = pytest.mark.parametrize(
    "stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name.partition('_')[0]}"
)

WRITERS = {"text", "ranks", "job", "tuned", "sparse", "preference", "reward", "parts", "language-task"}
CLASSIFIERS = {"table", "learner-table", "tabular", "private", "encoder", "ensemble"}
REGRESSORS = {"regressor", "finished"}
LEARNERS = {*CLASSIFIERS, *REGRESSORS, "tagger"}
ENCODERS = {"entities", "embedding"}
MODELS = {*WRITERS, *LEARNERS, *ENCODERS, "own"}
# A command, the kinds that it applies to, and words of its refusal for the others.
COMMANDS = [
    ("show", {*MODELS, "script"}, ""),
    ("compare", {*MODELS, "script"}, ""),
    ("pause", set(), "nothing to pause"),
    ("eval", MODELS, "script of your own"),
    ("sample --tokens 3", WRITERS, "Use `trainkit|script of your own"),
    ("predict rows.csv", LEARNERS, "Use `trainkit|script of your own"),
    ("export --out out", MODELS, "script of your own"),
    ("aggregate --round 1", {"job", "sparse", "private"}, "not a federated job"),
    ("learn samples.jsonl", LEARNERS, "Use `trainkit|script of your own"),
    ("rollback --to current", MODELS, "script of your own"),
    ("rm --yes", {*MODELS, "script"}, ""),
]


def copied(stored):
    return shutil.copytree(stored, Path("experiments/runs", stored.name).absolute()), stored.name.partition("_")[0]


@every_run
def test_it_verifies_scores_as_it_did_and_resumes(stored, cli):
    run, kind = copied(stored)
    cli("verify", run)
    if kind == "script":
        assert trainkit.load_checkpoint(run / "last", torch.nn.Linear(1, 1))["config"] == {"lr": 0.1}
        with trainkit.Run("script", {}, resume_id=run.name) as again:
            again.log(loss=1.0)
        assert [row["loss"] for row in RunFolder(run).metrics()] == [1.5, 1.0]
        return
    was = RunFolder(run).store.current().result()
    assert cli("eval", run, "--json").json["val_loss"] == pytest.approx(was["val_loss"], abs=1e-4)
    if kind.startswith("learner"):
        with trainkit.Learner(run) as learner:
            assert learner.reviewed_samples_seen == 6
            learner.train(learner.encode([{"size": 1, "colour": "g"}]), ["a"], reviewed=True)
            learner.save()
    else:
        moved = [f"model.pretrained={stored.parent / '.bert'}"] if kind in {"encoder", *ENCODERS} else []
        further = ["train.steps=8"] if kind == "finished" else []
        assert cli("resume", run, *moved, *further, "--json").json["state"] == "completed"
    assert RunFolder(run).store.current().step > was["step"]
    cli("verify", run)


@every_run
@pytest.mark.lengthy
def test_every_command_works_or_says_why_it_does_not_apply(stored, cli, host):
    run, kind = copied(stored)
    row = {"size": 3, "colour": "b", "kind": "a"}
    Path("rows.csv").write_text("size,colour,kind\n3,r,a\n")
    label = row.pop("size" if kind in REGRESSORS else "kind")
    label = [label] if kind == "tagger" else label
    Path("samples.jsonl").write_text(json.dumps({"input": row, "label": label, "reviewed": True}))
    with Machine() as machine:
        page = host(lambda address: dashboard(run.parent, machine, address, None))
        assert page.get(f"/api/run/{run.name}").json()["log"]["step"]
    if kind in MODELS - {"own"}:
        with opened([str(run)], Options(10**9)) as served:
            assert served.name == run.name
    else:
        assert "of your own" in cli("serve", "model", run, "--port", 0, status=2).err
    for command, kinds, refusal in COMMANDS:
        verb, *rest = command.split()
        if verb == "predict" and kind in WRITERS:
            Path("prompts.txt").write_text("the\n")
            rest, kinds = ["prompts.txt", "train.max_reply_tokens=3"], WRITERS
        if verb == "predict" and kind in ENCODERS:
            Path("texts.txt").write_text("r g b\n")
            rest, kinds = ["texts.txt"], ENCODERS
        outcome = cli(verb, run, *rest, "--json", status=0 if kind in kinds else 2)
        assert ("error" not in outcome.json or verb == "show") if kind in kinds else re.search(refusal, outcome.err), (
            outcome
        )


@pytest.mark.parametrize(
    "stored", sorted((REPOSITORY / "tests/stored").glob("*/.site")), ids=lambda one: one.parent.name
)
def test_a_site_keeps_its_key_its_budget_and_its_last_update(stored):
    stored_format = json.loads((stored / "site.json").read_text())["schema"]
    with opened_state(shutil.copytree(stored, Path("site"))) as state:
        assert (state.private_key, state.history) == ("01" * 32, [[1.5, 0.25, 4]])
        assert state.terms["federated.privacy.epsilon"] == 8
        # Format 1 stored a packed message under masks that are never used again.
        assert state.last_update() == (None if stored_format == 1 else b"an update")
