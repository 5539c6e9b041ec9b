"""Several tags for one example, through every command. scikit-learn and transformers are the oracles."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from playwright.sync_api import expect
from sklearn import metrics

import trainkit
from tests.dashboard.conftest import root, server  # noqa: F401 (fixtures)
from tests.helpers import REPOSITORY, newest_run
from tests.serving.conftest import TOKEN, head  # noqa: F401 (a fixture)
from tests.studies.conftest import in_process  # noqa: F401 (a fixture)
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment

TABLE = REPOSITORY / "configs/table.yaml"
KEYS = ["data.path=tickets.csv", "data.label=tags", "device=cpu"]
TAGS = ["billing", "bug", "login"]


def tickets(count=200, seed=0, noise=0.0):
    """A ticket has `billing` if its amount is high, `bug` if it crashes, and `login` if it is locked."""
    draws = random.Random(seed)
    rows = []
    for _ in range(count):
        signs = [draws.random() < share for share in (0.5, 0.3, 0.2)]
        row = {
            "amount": f"{draws.uniform(0, 1) + 3 * signs[0]:.2f}",
            "app": "crashes" if signs[1] else "runs",
            "account": "locked" if signs[2] else "open",
        }
        rows.append(
            row | {"tags": [tag for tag, sign in zip(TAGS, signs, strict=True) if sign != (draws.random() < noise)]}
        )
    return rows


def write(rows, path="tickets.csv", cell=", ".join):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"tags": cell(row["tags"])} for row in rows)
    return path


def experiment(*keys):
    return new_experiment(load_config(TABLE, [*KEYS, *keys]))


@pytest.fixture
def tagger():
    write(tickets())
    return trainkit.train(TABLE, [*KEYS, "train.steps=40"])


@pytest.mark.parametrize(
    "cell",
    [
        ",".join,
        "; ".join,
        "|".join,
        json.dumps,
        repr,
        lambda tags: str(np.array(tags)),
        lambda tags: repr(list(np.array(tags))),
        lambda tags: repr(set(tags)),
        lambda tags: repr(tuple(tags)),
        lambda tags: "{" + ",".join(f'"{tag}"' if tag == "bug" else tag for tag in tags) + "}",
        lambda tags: " , ".join(tags[::-1]),
        lambda tags: ("; " if tags == ["bug", "login"] else ", ").join(tags),
    ],
    ids=[
        "commas",
        "semicolons",
        "bars",
        "JSON",
        "pandas",
        "NumPy",
        "scalars",
        "set",
        "tuple",
        "Postgres",
        "reversed",
        "mixed",
    ],
)
def test_tags_give_the_same_targets_however_they_are_written(cell):
    write(rows := tickets(), cell=cell)
    found = experiment()
    assert (found.config.objective, found.task.head.labels) == ("multilabel", TAGS)
    assert found.task.train.targets_by_row.tolist() == [[tag in row["tags"] for tag in TAGS] for row in rows]


@pytest.mark.parametrize(
    ("labels", "objective"),
    [
        (["Paris, France", "Lyon, France", "Oslo, Norway", "Monaco"], "classification"),
        (["Yes", "No", "Yes, sometimes", "No, never"], "classification"),
        (["[18, 25]", "[25, 40]", "[40, 65]"], "classification"),
        (["(18, 25)", "(25, 40)", "(40, 65)"], "classification"),
        (["(other)", "(none given)", "cat"], "classification"),
        (['{"animal": "cat"}', '{"animal": "dog"}'], "classification"),
        (["College", "College, no degree", "School", "School, no degree", "PhD"], "classification"),
        (["1", "2", "14", "1,2", "2,14", "1,2,14", ""], "multilabel"),
        (["1,5", "5,1", "1", "5", "2,5"], "regression"),
        ([f"{n % 13},{n % 17}" for n in range(200)], "regression"),
        (["cat", "dog", "cat, dog"], "multilabel"),
        (["Smith, J; Lee, K", "Smith, J", "Lee, K"], "multilabel"),
        (["[3]", "[3, 27]", "[]"], "multilabel"),
    ],
)
def test_a_comma_alone_does_not_make_tags(labels, objective):
    write([row | {"amount": "1", "tags": labels[n % len(labels)]} for n, row in enumerate(tickets())], cell=str)
    assert experiment().config.task_kind == objective


def test_a_tag_keeps_a_comma_that_parts_no_tags():
    labels = ["Smith, J; Lee, K", "Smith, J", "Lee, K", "Lee"]
    write([row | {"tags": labels[n % 4]} for n, row in enumerate(tickets())], cell=str)
    tags = experiment().task.head
    assert tags.labels == ["Lee", "Lee, K", "Smith, J"]
    assert tags.encode(["Lee|Smith, J", "Lee, K"], ["a", "b"]).tolist() == [[1, 0, 1], [0, 1, 0]]


def test_a_missing_value_among_tags_is_shown():
    write([row | {"tags": ["N/A"] if n == 7 else row["tags"]} for n, row in enumerate(tickets())])
    with pytest.raises(trainkit.InputError, match="tickets.csv:9 has the label 'N/A'. Leave it empty if"):
        experiment()


def test_the_config_overrules_the_guess():
    write([row for row in tickets() if row["tags"]])
    assert len(experiment("objective=classification").task.head.labels) == 7
    write([row | {"tags": [str(len(row["tags"])), "9"]} for row in tickets()], cell=",".join)
    assert experiment("objective=multilabel").task.head.labels == ["0", "1", "2", "3", "9"]


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (lambda n: [n % 2, n % 3 // 2, 1], "a 0 or a 1 for each tag"),
        (lambda n: [{"start": n % 3, "label": "a"}], "configs/entities.yaml"),
        (lambda n: [n / 7, 0.5, 0.25], "list of names"),
        (lambda n: [], "No example .* has a tag"),
    ],
)
def test_a_list_that_is_not_of_tags_is_refused(tags, message):
    Path("tickets.jsonl").write_text("".join(json.dumps({"x": n % 9, "tags": tags(n)}) + "\n" for n in range(50)))
    with pytest.raises(trainkit.InputError, match=message):
        experiment("data.path=tickets.jsonl")


def test_the_figures_are_scikit_learns_on_the_predictions(cli):
    write(tickets(noise=0.1))  # so that no probability rounds to 1
    trainkit.train(TABLE, [*KEYS, "train.steps=40"])
    write(rows := tickets(300, seed=1, noise=0.15), "new.csv")
    predictions = cli("predict", "new.csv", "--json").json["predictions"]
    probabilities = np.array([[prediction["probabilities"][tag] for tag in TAGS] for prediction in predictions])
    predicted = np.array([[tag in prediction["labels"] for tag in TAGS] for prediction in predictions])
    true = np.array([[tag in row["tags"] for tag in TAGS] for row in rows])
    assert (predicted == (probabilities > 0.5)).all()

    report = cli("eval", "--data", "new.csv", "--json").json
    assert 0.6 < report["val_micro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="micro"))
    assert report["val_macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert report["val_loss"] == pytest.approx(sum(map(metrics.log_loss, true.T, probabilities.T)), rel=1e-4)
    each = np.array([list(figures.values()) for figures in report["per_class"].values()])
    np.testing.assert_allclose(each.T, metrics.precision_recall_fscore_support(true, predicted))
    guesses = (np.tile(np.array(list(f"{bits:03b}"), int), (len(true), 1)) for bits in range(1, 8))
    best_guess = max(metrics.f1_score(true, guess, average="micro") for guess in guesses)
    assert report["val_baseline_micro_f1"] == pytest.approx(best_guess)

    shown = cli("eval", "--data", "new.csv").out
    assert f"micro F1 {report['val_micro_f1']:.4g}, macro F1 " in shown
    assert "; always guessing the commonest tags" in shown and "\nlogin " in shown
    assert cli("predict", "new.csv", "--csv").out.startswith("input,labels,p(billing),p(bug),p(login)")
    write([rows[0] | {"tags": ["bug", "logn"]}], "typo.csv")
    assert "Did you mean login" in cli("eval", "--data", "typo.csv", status=2).err


def test_it_resumes_exactly(tagger):
    paused = trainkit.train(TABLE, [*KEYS, "train.steps=40"], stop_at=13)
    assert trainkit.resume(paused).weights_sha256 == tagger.weights_sha256


@pytest.mark.usefixtures("in_process")
def test_a_sweep_ranks_by_micro_f1_over_folds(cli):
    write(tickets())
    keys = [*KEYS, "optim.lr=1e-6,0.01", "train.steps=20"]
    found = cli("sweep", TABLE, *keys, "--folds", 2, "--metric", "val_micro_f1", "--json").json
    assert found["best"]["settings"]["optim.lr"] == 0.01


@pytest.mark.parametrize(
    "job",
    [
        ["federated.volunteers=2", "federated.local_steps=10"],
        ["federated.volunteers=3", "federated.local_steps=10", "federated.local_data=true", "federated.label_skew=0.3"],
        # Its noise is not seeded, so it gets enough rounds to end well clear of the bound.
        pytest.param(
            ["federated.local_data=true", "federated.privacy.epsilon=50", "federated.rounds=8"],
            marks=pytest.mark.lengthy,
        ),
    ],
    ids=["shards", "sites", "private"],
)
def test_a_federated_job_learns_them(job):
    write(tickets(600))
    result = trainkit.train(TABLE, [*KEYS, "federated.rounds=4", *job])
    assert result.figures["val_micro_f1"] > 0.9
    assert not newest_run().manifest["job"]["layers"]  # a browser knows only the loss of classes
    if "federated.label_skew=0.3" in job:
        assert [row for row in newest_run().metrics() if "sites_micro_f1" in row][-1]["sites_micro_f1"] > 0.9


@pytest.mark.lengthy
def test_the_onnx_export_gives_predicts_probabilities(tagger):
    assert "3 tag names" in trainkit.export(tagger, "out", format="onnx")["holds"]
    rows = tickets()
    inputs = {name: np.array([row[name] for row in rows], object) for name in ("app", "account")}
    inputs["amount"] = np.array([row["amount"] for row in rows], np.float32)
    (found,) = onnxruntime.InferenceSession("out/model.onnx").run(None, inputs)
    expected = [
        list(prediction["probabilities"].values()) for prediction in trainkit.load(tagger).predict("tickets.csv")
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert Path("out/labels.txt").read_text().split() == TAGS


def test_a_learner_takes_lists_of_tags_or_a_matrix(tagger):
    row = {"amount": 0.5, "app": "runs", "account": "open"}
    with trainkit.Learner(tagger, lr=1e-6) as learner:
        inputs = learner.encode([row, row])
        by_name = learner.train(inputs, [["bug"], []], reviewed=True)
        learner.restore()
        assert learner.train(inputs, np.array([[0, 1, 0], [0, 0, 0]]), reviewed=True) == by_name > 0.5


def test_the_served_page_and_the_dashboard_show_the_tags(tagger, head, server, person):  # noqa: F811
    page = person.open(f"{head(tagger.run_dir).url}/?token={TOKEN}")
    for name, value in {"amount": "3.5", "app": "crashes", "account": "open"}.items():
        person.type(page.get_by_label(name), value)
    person.press(page.get_by_role("button", name="Predict"))
    expect(page.locator(".prediction")).to_have_text("billing, bug")
    expect(page.locator(".probability")).to_have_count(3)

    page = person.open(f"{server.url}/?run={tagger.run_dir.name}&tab=predictions")
    expect(page.locator(".output :is(.good, .bad)")).to_have_count(12)
    assert page.locator(".output .good").count() >= 10
    expect(page.locator("#items")).not_to_contain_text("[")


def test_a_text_encoder_is_exported_as_transformers_multi_label_model(tiny_model):
    import transformers

    words = {"lunch": "see you at lunch", "prize": "win a free prize"}
    tags = [[tag for bit, tag in enumerate(words) if n >> bit & 1] for n in range(40)]
    rows = [
        {"body": " ".join([*map(words.get, own), "now" + " today" * (n % 5)]), "tags": own}
        for n, own in enumerate(tags)
    ]
    keys = [f"data.path={write(rows)}", "data.label=tags", "data.text=body", f"model.pretrained={tiny_model('bert')}"]
    run = trainkit.train(REPOSITORY / "configs/text_classifier.yaml", [*keys, "train.steps=12", "optim.lr=0.01"])
    expected = trainkit.load(run).predict("tickets.csv")[3]["probabilities"]
    trainkit.export(run, "out")
    (theirs,) = transformers.pipeline("text-classification", "out", top_k=None)([rows[3]["body"]])
    assert {score["label"]: score["score"] for score in theirs} == pytest.approx(expected, abs=1e-5)

    Path("out/labels.json").unlink()  # as someone else's model on the Hub
    write([{"text": rows[3]["body"], "tags": []}], "new.csv")
    assert trainkit.load("out").predict("new.csv")[0]["probabilities"] == pytest.approx(expected, abs=1e-5)


def write_pictures(folder_of):
    """Each has the tags of the channels that are bright."""
    rows = []
    for number in range(40):
        tags = [tag for bit, tag in enumerate(["green", "red"]) if (number % 3 + 1) >> bit & 1]
        path = Path("pictures", folder_of(tags), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (200 * ("red" in tags) + number, 200 * ("green" in tags) + number, 0)).save(path)
        rows.append({"file_name": f"pictures/{number}.png", "tags": tags})
    return rows


@pytest.mark.parametrize("has_table", [False, True])
def test_images_take_tags_from_their_folders_names_or_from_a_table(has_table):
    rows = write_pictures((lambda _: "") if has_table else ", ".join)
    data = {"kind": "images", "path": "pictures"} | ({"labels": write(rows[::-1], "tags.csv")} if has_table else {})
    run = trainkit.train({"data": data, "model": {"kind": "cnn"}}, ["train.steps=40", "optim.lr=0.01"])
    predictions = {Path(found["input"]).name: found["labels"] for found in trainkit.load(run).predict("pictures")}
    assert predictions == {Path(row["file_name"]).name: row["tags"] for row in rows}


def test_a_table_of_labels_must_name_each_image_once():
    rows = write_pictures(lambda _: "")
    config = load_config({"data": {"kind": "images", "path": "pictures", "labels": "tags.csv"}})
    for edited, message in [
        (rows[1:], "no row for 1 image: 0.png"),
        ([*rows, rows[0] | {"file_name": "0"}], "tags.csv:2 and .*tags.csv:42 both name 0.png"),
        ([row | {"label": "x"} for row in rows], "Name the column .* as data.label"),
    ]:
        write(edited, "tags.csv")
        with pytest.raises(trainkit.InputError, match=message):
            new_experiment(config)


@pytest.mark.slow
def test_the_table_model_finds_the_tags_of_real_requests(shared_data):
    run = trainkit.train(TABLE, [f"data.path={shared_data / 'tags.jsonl'}", "data.label=tags"])
    assert run.figures["val_micro_f1"] > 0.8
