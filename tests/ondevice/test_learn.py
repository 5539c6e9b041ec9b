import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import trainkit
from tests.helpers import table_rows
from tests.ondevice.conftest import rotated, write_samples
from trainkit.config.load import load_config
from trainkit.data.fitted import Fitted
from trainkit.ondevice.outcome import explanation, score_table
from trainkit.ondevice.promotion import rejection_reasons
from trainkit.tasks.heads.classes import Classes

ACCURACY = Classes(Fitted(None, ["a", "b"]), load_config({})).main_metric()


def accuracy(cli, run, images, labels):
    np.savez("scored.npz", x=images, y=labels)
    return cli("eval", run, "--data", "scored.npz", "--json").json["val_acc"]


@pytest.mark.lengthy
def test_it_learns_rotated_digits_keeps_the_old_ones_and_can_be_undone(deployed, cli):
    run, images, labels = deployed
    samples, turned = write_samples("turned", rotated(images[:500]), labels[:500]), rotated(images[500:])
    old, lost = (accuracy(cli, run, shown, labels[500:]) for shown in (images[500:], turned))
    report = cli("learn", run, samples, "--json").json
    kept, won = (accuracy(cli, report["run_dir"], shown, labels[500:]) for shown in (images[500:], turned))
    assert report["promoted"]
    assert old - lost > 0.15
    assert (won - lost) / (old - lost) >= 0.65
    assert old - kept <= 0.02
    assert (
        cli("eval", report["run_dir"], "--json").json["val_acc"] == report["val_acc"] == report["after"]["old"]["acc"]
    )

    again = cli("learn", run, samples, "--json").json
    assert (again["samples"]["new"], again["samples"]["already_learnt"]) == (0, 500)
    assert again["weights_sha256"] == report["weights_sha256"]
    cli("rollback", report["run_dir"], "--to", report["parent"])
    assert accuracy(cli, report["run_dir"], turned, labels[500:]) == lost
    assert "Promoted" in cli("learn", run, samples).out
    assert trainkit.load(report["run_dir"]).info["weights_sha256"] == report["weights_sha256"]


@pytest.mark.parametrize(
    ("wrong", "turn", "count"), [("shifted", rotated, 500), ("random", rotated, 40), ("shifted", np.array, 9)]
)
@pytest.mark.lengthy
def test_wrong_labels_are_not_promoted(deployed, cli, wrong, turn, count):
    run, images, labels = deployed
    shift = 1 if wrong == "shifted" else np.random.default_rng(0).integers(1, 10, count)
    report = cli(
        "learn", run, write_samples("wrong", turn(images[:count]), (labels[:count] + shift) % 10), "--json"
    ).json
    assert not report["promoted"]
    assert report["reasons"]
    assert report["weights_sha256"] == trainkit.load(run).info["weights_sha256"]


def test_small_losses_cannot_add_up():
    def score(acc):
        return {"acc": acc, "loss": 0.2}

    before, after = {"old": score(0.935)}, {"old": score(0.92)}
    assert rejection_reasons(before, after, score(0.935), 0.02, ACCURACY) == []
    assert rejection_reasons(before, after, score(0.95), 0.02, ACCURACY) == [
        "its accuracy on the original data is 92.0%, against 95.0% for the deployed model"
    ]


def outcome_of(before, after, deployed=None):
    """From (right answers, examples, loss) for each part of the held-out data."""
    before, after, first = (
        {name: {"acc": right / count, "examples": count, "loss": loss} for name, (right, count, loss) in one.items()}
        for one in (before, after, deployed or before)
    )
    reasons = rejection_reasons(before, after, first["old"], 0.02, ACCURACY)
    scores = {"before": before, "after": after, "deployed": first["old"]}
    return {"promoted": not reasons, "reasons": reasons, "tolerance": 0.02, **scores}


def test_a_promotion_names_the_allowance_that_each_fall_needed():
    outcome = outcome_of({"old": (95, 100, 0.2), "new": (6, 9, 1)}, {"old": (94, 100, 0.2), "new": (5, 9, 1)})
    assert explanation(outcome, ACCURACY, "") == [
        "Accuracy on the original data fell from 95.0% to 94.0%, which is within the tolerance of 2 points.",
        "Accuracy on the new samples fell from 66.7% to 55.6%, which is one example of 9, and one is allowed.",
    ]


def test_the_table_has_every_score_that_a_refusal_cites():
    outcome = outcome_of({"old": (93, 100, 0.25)}, {"old": (92, 100, 0.33)}, {"old": (95, 100, 0.21)})
    words = " ".join(explanation(outcome, ACCURACY, "start again with"))
    assert re.findall(r"\d+\.\d%|\d\.\d{3}", words) == ["92.0%", "95.0%", "0.330", "0.210"]
    assert [row[2:] for row in score_table(outcome, ACCURACY)[1:]] == [
        ["93.0%", "92.0%", "0.250", "0.330"],
        ["95.0%", "92.0%", "0.210", "0.330"],
    ]
    assert "start again with a --tolerance above 0.02" in words and "--trust-labels" not in words


def lines_of(rows):
    names = table_rows()[0][:3]
    return [{"input": dict(zip(names, row[:3], strict=True)), "label": row[3], "reviewed": True} for row in rows]


def write(lines):
    Path("samples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "samples.jsonl"


def test_rows_are_counted_skipped_and_corrected_and_the_source_data_is_needed_only_once(plants, cli):
    lines = lines_of(table_rows(90)[61:])
    unreviewed = [lines[20] | {"reviewed": False}, {"input": lines[21]["input"]}]
    first = cli("learn", plants, write(lines[:10] + unreviewed), "--json").json
    assert (first["samples"], first["promoted"]) == ({"new": 10, "unreviewed": 2, "already_learnt": 0}, True)
    Path("plants.csv").unlink()
    shutil.rmtree(Path(first["run_dir"], "data/path"))
    lines[0]["input"] = {
        name.upper(): float(cell) if cell[0].isdigit() else cell for name, cell in lines[0]["input"].items()
    }
    second = cli("learn", plants, write(lines[:20]), "--json").json
    assert (second["samples"], list(second["after"])) == (
        {"new": 10, "unreviewed": 0, "already_learnt": 10},
        ["old", "earlier", "new"],
    )
    receipt = json.loads(Path(second["run_dir"], "checkpoints", second["generation"], "receipt.json").read_text())
    assert receipt["reviewedSamplesSeen"] == 20
    assert cli("learn", plants, write([lines[0] | {"label": "oak"}]), "--json").json["samples"]["new"] == 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"label": "oaks"}, "Did you mean oak"),
        ({"label": None}, "no label"),
        ({"reviewed": "yes"}, "true or false"),
        ({"input": "photo.png"}, "reads rows"),
        ({"input": {"heigth": 1, "leaves": 2, "soil": "clay"}}, "Is it heigth"),
        ({"input": {"height": "tall", "leaves": 2, "soil": "clay"}}, "'tall'"),
    ],
)
def test_a_bad_line_is_named_and_starts_no_run(plants, cli, change, said):
    lines = lines_of(table_rows()[1:3])
    error = cli("learn", plants, write([lines[0], lines[1] | change]), status=2).err
    assert "samples.jsonl:2" in error
    assert said in error
    assert len(list(plants.parent.iterdir())) == 1


def test_learn_refuses_a_language_model(tiny, cli):
    assert "`learn` does not apply" in cli("learn", trainkit.train(tiny).run_dir, "samples.jsonl", status=2).err


def test_a_file_of_corrections_alone_is_promoted(shared_data, deployed, cli):
    run, images, labels = deployed
    write_samples("all", turned := rotated(images[:400]), labels[:400])
    said = {int(Path(one["input"]).stem): int(one["label"]) for one in trainkit.load(run).predict("all")}
    errors = [number for number in range(400) if said[number] != labels[number]]
    report = cli("learn", run, write_samples("errors", turned[errors], labels[errors]), "--json").json
    assert report["promoted"]


def test_trust_labels_accepts_labels_that_the_model_finds_unlikely(deployed, cli):
    run, images, labels = deployed
    inverted = write_samples("inverted", 255 - images[:100], labels[:100])
    assert "--trust-labels" in cli("learn", run, inverted, "--epochs", 20).out
    assert "--trust-labels" not in cli("learn", run, inverted, "--epochs", 20, "--trust-labels").out


def test_the_validation_set_never_trains_and_a_review_corrects_it(plants, cli):
    rows = lines_of(table_rows()[1:])
    items = json.loads((plants / "predictions/items.json").read_text())["items"]
    [wrong, *_] = scored = [line for line in rows if line["input"] in [item["row"] for item in items]]
    assert "never trained on" in cli("learn", plants, write(scored), status=2).err
    corrected = wrong | {"label": "oak" if wrong["label"] != "oak" else "fern"}
    report = cli("learn", plants, write([*lines_of(table_rows(63)[61:]), corrected]), "--json").json
    assert report["promoted"]
    assert (report["after"]["old"]["examples"], report["after"]["old"]["acc"]) == (6, pytest.approx(5 / 6))


def test_weights_from_another_run_have_learnt_none_of_the_samples(plants, cli):
    cli("learn", plants, samples := write(lines_of(table_rows(63)[61:])))
    with trainkit.Learner(plants) as learner:
        learner.restore(next((plants / "checkpoints").glob("*-step60")))
    assert cli("learn", plants, samples, "--json").json["samples"]["new"] == 3


def test_a_second_learner_names_the_first_and_is_compared_apart(plants, cli, capsys):
    with trainkit.Learner(plants) as first:
        assert "note" not in capsys.readouterr().err
    trainkit.resume(plants, ["train.steps=500"])
    with trainkit.Learner(plants):
        assert f"note   {first.run_dir.name} began from other weights" in capsys.readouterr().err
    assert [group["count"] for group in cli("compare", "learner", "--json").json["groups"]] == [1, 1]


def test_keys_and_flags_that_would_be_ignored_are_refused(plants, cli):
    for command in (["eval", plants], ["predict", plants, "rows.csv"], ["learn", plants, "samples.jsonl"]):
        assert "optim.lr has no effect" in cli(*command, "optim.lr=1", status=2).err
    assert "not both" in cli("predict", "rows.csv", "--csv", "--json", status=2).err
    Path("one.png").write_bytes(b"\x89PNG")
    assert "reads rows" in cli("predict", "one.png", status=2).err


def test_a_model_of_tags_learns_from_lists_and_a_changed_list_counts_as_new(cli):
    tags = {"fern": ["green"], "moss": ["green", "low"], "oak": []}
    lines = [line | {"label": tags[line["label"]]} for line in lines_of(table_rows(90)[1:])]
    Path("tagged.jsonl").write_text(
        "".join(json.dumps(line["input"] | {"tags": line["label"]}) + "\n" for line in lines[:60])
    )
    config = {"data": {"kind": "table", "path": "tagged.jsonl", "label": "tags"}, "model": {"kind": "mlp"}}
    run = trainkit.train(config, ["train.steps=60", "optim.lr=0.03"]).run_dir
    printed = cli("learn", run, write(lines[60:]), "--tolerance", 0.1).out
    assert "Promoted" in printed
    assert "Micro F1" in printed
    lines[60]["label"] = ["low"]
    counts = cli("learn", run, write(lines[60:]), "--json").json["samples"]
    assert counts == {"new": 1, "unreviewed": 0, "already_learnt": 29}
    with trainkit.Learner(run) as learner:
        inputs = learner.encode([line["input"] for line in lines[:2]])
        learner.train(inputs, [["green"], []], reviewed=True)
        learner.train(inputs, np.array([[1, 0], [1, 1]], np.uint8), reviewed=[True, False])
        assert learner.infer(inputs).shape == (2, 2)
