"""Entities: from a file to scores, predictions and exports."""

from pathlib import Path

import numpy as np
import pytest
import transformers
from seqeval.metrics import classification_report

import trainkit
from tests.encoders import TEXTS, meeting, write_lines
from tests.helpers import newest_run, wait_for_checkpoint

LEARNT = {"train.steps": 60, "optim.lr": 0.005}
SENTENCE = "7 we met Bob Cy in Oslo."


def spans(prediction):
    return [(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]]


def arguments(finetune, **keys):
    config, usual = finetune.setup("entities")
    return [config, *(f"{name}={value}" for name, value in (usual | keys).items())]


def test_it_finds_entities_in_files_and_lists_of_any_length(finetune, cli):
    records = []
    for numbers in (
        np.random.default_rng(0).integers(60, size=(60, 5)).tolist()
    ):  # an entity can be anywhere in a window
        text, entities = "", []
        for part in map(meeting, numbers):
            entities += [e | {"start": e["start"] + len(text), "end": e["end"] + len(text)} for e in part["entities"]]
            text += f"{part['text']} "
        records.append({"text": text, "entities": entities})
    keys = {"data.path": write_lines("long.jsonl", records), "model.context": 12, "train.steps": 200}
    result = finetune("entities", LEARNT | keys | {"train.batch": 16})
    assert result.figures["val_f1"] == 1 and result.before["val_f1"] == 0
    model = trainkit.load(result.run_dir)
    short, empty, long = model.predict([SENTENCE, "", " ".join([SENTENCE] * 40)])
    assert [(e["start"], e["end"], e["label"], e["text"]) for e in short["entities"]] == [
        (9, 15, "name", "Bob Cy"),
        (19, 23, "place", "Oslo"),
    ]
    assert all(0.5 < entity["score"] <= 1 for entity in short["entities"]) and empty["entities"] == []
    assert spans(long) == [
        (start + 25 * n, end + 25 * n, label) for n in range(40) for start, end, label in spans(short)
    ]

    Path("new.txt").write_text(f"{SENTENCE}\n\n{SENTENCE}\n\n")
    assert list(map(spans, cli("predict", "new.txt", "--json").json["predictions"])) == [spans(short), [], spans(short)]
    Path("new.csv").write_text(f"id,body\n=a7,{SENTENCE}\n")
    assert "data.text=FIELD" in cli("predict", "new.csv", status=2).err
    rows = cli("predict", "new.csv", "data.text=body", "--csv").out.splitlines()
    assert rows[0] == "input,id,start,end,label,text,score" and rows[1].startswith("new.csv:2,'=a7,9,15,name,Bob Cy,")


def test_its_scores_are_seqevals(finetune, cli):
    run = finetune("entities", LEARNT).run_dir
    draws = np.random.default_rng(0)
    known = {"Ada": "B-name", "Bob": "B-name", "Cy": "I-name", "Oslo": "B-place", "Rome.x": "B-place", "9": "B-count"}
    sentences = [list(draws.choice([*known, "we", "met", "in"], 7)) for _ in range(50)]
    true = [[known.get(word, "O") for word in words] for words in sentences]
    Path("test.conll").write_text(
        "\n\n".join("\n".join(f"{w} {known.get(w, 'O')}" for w in words) for words in sentences)
    )
    said = []
    for prediction in trainkit.load(run).predict("test.conll"):
        said.append(tags := ["O"] * 7)
        for start, end, label in spans(prediction):
            first, last = (prediction["text"][:position].count(" ") for position in (start, end))
            tags[first : last + 1] = [f"B-{label}", *[f"I-{label}"] * (last - first)]
    expected = classification_report(true, said, output_dict=True, zero_division=0)
    report = cli("eval", run, "--data", "test.conll", "--json").json
    assert 0.1 < report["val_f1"] < 0.9 and "no entity of 'count'" in str(report["warnings"])
    for ours, theirs in (("f1", "f1-score"), ("precision", "precision"), ("recall", "recall")):
        assert report[f"val_{ours}"] == pytest.approx(expected["micro avg"][theirs])
        for label in ("name", "place", "count"):
            assert (report["per_class"][label][ours] or 0) == pytest.approx(expected[label][theirs])


def test_spans_that_overlap_or_split_a_token_are_named_and_count_as_missed(finetune, cli):
    run = finetune("entities", LEARNT).run_dir
    inner, part = {"start": 9, "end": 12, "label": "name"}, {"start": 2, "end": 3, "label": "name"}
    write_lines("odd.jsonl", [meeting(4) | {"entities": [*meeting(4)["entities"], odd]} for odd in (inner, part)])
    outcome = cli("eval", run, "--data", "odd.jsonl", "--json", "--report", "report.html")
    assert "overlap a longer one" in outcome.err and "'Bob' (name) at odd.jsonl:1" in outcome.err
    assert "inside a token" in outcome.err and "'w' (name) at odd.jsonl:2" in outcome.err
    assert (outcome.json["val_precision"], outcome.json["val_recall"]) == (1, 4 / 6)
    page = Path("report.html").read_text()
    assert '<mark class="wrong">Bob <small>name</small></mark>' in page and "<mark>Oslo <small>place" in page


def test_an_entity_is_part_of_a_word_only_if_the_data_has_such(finetune):
    def record(number):
        return {"text": f"we met {number}x", "entities": [[7, 7 + len(str(number)), "count"]]}

    run = finetune(
        "entities",
        LEARNT | {"data.path": write_lines("parts.jsonl", [record(n) | {"text": f"we met {n}xy"} for n in range(60)])},
    )
    assert spans(trainkit.load(run).predict(["we met 71xy"])[0]) == [(7, 9, "count")]


@pytest.mark.parametrize("keys", [{}, {"model.trainable": ["*"]}])
def test_the_table_of_words_trains_only_if_it_is_named(keys, finetune):
    base = transformers.AutoModel.from_pretrained(finetune.setup("entities")[1]["model.pretrained"])
    trained = trainkit.load(finetune("entities", LEARNT | {"train.steps": 2} | keys)).model.network
    assert trained.get_input_embeddings().weight.equal(base.get_input_embeddings().weight) == (not keys)


def test_a_perfect_run_is_not_told_to_train_longer(finetune, cli):
    out = cli("run", *arguments(finetune, **LEARNT)).out
    assert "F1 1," in out and "still improving" not in out


def test_inclusive_ends_are_refused(finetune, cli):
    records = [meeting(number) for number in range(20)]
    write_lines(
        "short.jsonl",
        [
            r
            | {
                "entities": [
                    e | {"end": e["end"] - 1} for e in r["entities"] if " " not in r["text"][e["start"] : e["end"]]
                ]
            }
            for r in records
        ],
    )
    assert "Add 1 to each" in cli("run", *arguments(finetune, **{"data.path": "short.jsonl"}), status=2).err


@pytest.mark.parametrize("label", ["entities", "tags"])
def test_a_text_classifier_points_to_the_config_for_entities(label, finetune, cli):
    base = finetune.setup("entities")[1]["model.pretrained"]
    records = [
        {"text": meeting(n)["text"], label: meeting(n).get(label) or ["O"] * (3 + n % 3) + ["B-name"]}
        for n in range(30)
    ]
    keys = [f"data.path={write_lines('a.jsonl', records)}", f"data.label={label}", f"model.pretrained={base}"]
    assert "configs/entities.yaml" in cli("run", TEXTS, *keys, status=2).err


def test_an_export_has_the_same_entities_in_the_pipeline_and_in_trainkit(finetune, cli):
    run = finetune("entities", LEARNT | {"model.lora.rank": 4, "optim.lr": 0.02, "train.steps": 100}).run_dir
    [own] = trainkit.load(run).predict([SENTENCE])
    report = trainkit.export(run, "out")
    exec(report["usage"], found := {"folder": "out"})
    assert [(e["start"], e["end"], e["entity_group"]) for e in found["model"](SENTENCE)] == spans(own) != []
    assert spans(trainkit.load("out").predict([SENTENCE])[0]) == spans(own)
    Path("out/entities.json").unlink()  # now it is like any model from the Hub
    assert spans(trainkit.load("out").predict([SENTENCE])[0]) == spans(own)
    again = finetune("entities", {"model.pretrained": run, "train.steps": 1})
    assert again.before["val_f1"] == cli("eval", run, "--json").json["val_f1"] > 0.5


@pytest.mark.lengthy
def test_its_onnx_export_tags_each_token_as_the_model_does(finetune):
    import onnxruntime

    run = finetune("entities", LEARNT).run_dir
    exec(trainkit.export(run, "onnx", format="onnx")["usage"], {"folder": "onnx"})
    trainkit.export(run, "out")
    inputs = transformers.AutoTokenizer.from_pretrained("out")(
        [SENTENCE], return_token_type_ids=False, return_tensors="np"
    )
    [[probabilities]] = onnxruntime.InferenceSession("onnx/model.onnx").run(None, dict(inputs))
    tags = np.array(Path("onnx/labels.txt").read_text().split())[probabilities.argmax(1)]
    assert list(tags[1:-1]) == ["O", "O", "O", "B-name", "I-name", "O", "B-place", "I-place", "I-place", "O"]


@pytest.mark.lengthy
def test_a_killed_run_resumes_to_the_same_weights(finetune, spawn):
    keys = {"train.steps": 300, "train.save_every": 20, "train.default_checkpoint": "current"}
    process = spawn("run", *arguments(finetune, **keys))
    wait_for_checkpoint(process)
    process.kill()
    process.wait()
    assert newest_run().state == "interrupted"
    assert trainkit.resume(newest_run().path).weights_sha256 == finetune("entities", keys).weights_sha256


@pytest.mark.lengthy
@pytest.mark.parametrize("privacy", [{}, {"federated.privacy.epsilon": 50, "data.val_fraction": 0.3}])
def test_sites_train_it(privacy, finetune):
    job = {"federated.local_data": True, "federated.rounds": 3, "federated.local_steps": 8, "federated.volunteers": 2}
    result = finetune("entities", job | privacy | {"train.steps": None})
    assert result.state == "completed" and result.val_loss < 1.2  # log(5) at the start
