"""Validation imitates the model's use: new people, later dates, no copies, and every file of a corpus."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import trainkit
from tests.encoders import write_clips
from tests.helpers import REPOSITORY, flip_byte, table_text
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.data.image import copies
from trainkit.data.splits import CannotSplit, GroupSplit, Share, TimeSplit, Unsplit
from trainkit.data.text.documents import BREAK, within
from trainkit.experiment.build import prepare_task
from trainkit.experiment.inputs import new_inputs
from trainkit.runs.folder import RunFolder

TABLE = REPOSITORY / "configs/table.yaml"


def prepared(data, **keys):
    return prepare_task(new_inputs(load_config({"data": {"val_fraction": 0.2} | data} | keys)))[1]


def table(columns, count=200, **keys):
    """The split of a table with these further columns, each a function of the row's number; and the two sides' rows."""
    draws = random.Random(0)
    columns = {"x": lambda n: f"{draws.random():.4f}", "y": lambda n: draws.choice("ab")} | columns
    rows = [[str(cell(n)) for cell in columns.values()] for n in range(count)]
    Path("a.csv").write_text(table_text([list(columns), *rows]))
    found = prepared({"kind": "table", "path": "a.csv", "label": "y"} | keys, model={"kind": "tabular"})
    return found, found.task.train.rows, found.task.val.rows


def day(number):
    return date(2020, 1, 1) + timedelta(number)


@pytest.mark.parametrize(
    ("name", "cell", "keys"),
    [
        ("patient_id", lambda n: f"P{n // 20}", {}),
        ("CustomerID", lambda n: n % 11, {}),
        ("subject#", lambda n: n // 10, {}),
        ("speaker", lambda n: f"person {'abcdefghijkl'[n % 12]}", {}),
        ("order_id", lambda n: n // 4, {}),
        ("case", lambda n: f"C{n // 5:04}", {}),
        ("patient_id", lambda n: f"P{n // 20}", {"ignore": ["patient_id"]}),
        ("ward", lambda n: "abcdefgh"[n % 8], {"group": "ward"}),
        ("patient_id", lambda n: f"P{n // 20}", {"folds": 4, "fold": 2}),
    ],
)
def test_a_group_stays_on_one_side_and_its_id_is_no_input(name, cell, keys):
    found, train, val = table({name: cell}, **keys)
    assert found.split.kind == "group" and name in found.split.description
    assert not set(map(cell, train)) & set(map(cell, val)) and len(train) + len(val) == 200 and 20 <= len(val) <= 60
    assert found.task.head.fitted.preprocessor.keys == ["x"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("customer", lambda n: ["new", "returning"][n % 2]),
        ("customer_age", lambda n: 20 + n % 40),
        ("store_id", lambda n: n % 4),
        ("subject", lambda n: f"art{'abcdefghijkl'[n % 12]}"),
        ("date_of_birth", day),
        ("Geburtsdatum", lambda n: day(n * 37 % 200)),
        ("signup_date", lambda n: day(n * 37 % 200)),
        ("d", lambda n: day(n * 37 % 200 * -100)),
    ],
)
def test_other_columns_are_inputs_and_leave_the_split_random(name, cell):
    found, _, val = table({name: cell})
    assert found.split.kind == "random" and len(found.task.head.fitted.preprocessor.keys) == 2
    assert val.tolist() == table({name: cell}, split="random")[2].tolist()


@pytest.mark.parametrize(
    ("name", "form"), [("engine_id", "{}"), ("contact", "a{}@b.org"), ("name", "Ann {}"), ("c", "S1-{}")]
)
def test_an_id_whose_rows_all_have_one_label_is_a_group_however_many_they_are(name, form):
    found, train, val = table({name: lambda n: form.format(n // 10), "y": lambda n: "ab"[n // 10 % 2]}, 300)
    assert found.split.kind == "group" and not set(train // 10) & set(val // 10)


@pytest.mark.parametrize(
    ("name", "cell", "keys"),
    [
        ("date", lambda n: day(n // 3), {}),
        ("sold", lambda n: day(n * 37 % 200), {}),
        ("signup_date", lambda n: day(-n), {}),
        ("timestamp", lambda n: 1_700_000_000 + 977 * (n * 37 % 200), {}),
        ("date", day, {"ignore": ["date"]}),
        ("cycle", lambda n: n * 37 % 200 / 2, {"time": "cycle"}),
        ("nothing", lambda n: n // 50, {"split": "time"}),
    ],
)
def test_the_latest_events_are_held_out(name, cell, keys):
    found, train, val = table({name: cell}, **keys)
    order = cell if name != "nothing" else int
    assert found.split.kind == "time" and 38 <= len(val) <= 42 and len(train) + len(val) == 200
    assert max(map(order, train.tolist())) < min(map(order, val.tolist()))


def test_folds_in_time_train_only_on_the_past():
    sides = [table({"date": day}, folds=4, fold=fold)[1:] for fold in range(4)]
    assert [(len(train), train.max(), val.min()) for train, val in sides] == [
        (n, n - 1, n) for n in range(100, 200, 25)
    ]


@pytest.mark.parametrize("person", [lambda n: n // 5, lambda n: n % 20, lambda n: n * n % 97])
def test_with_people_and_dates_validation_is_later_and_of_other_people(person):
    columns = {"patient_id": person, "date": lambda n: day(n // 2)}
    found, train, val = table(columns)
    assert train.max() < val.min() and not set(map(person, train)) & set(map(person, val))
    assert len(train) >= 120 and len(val) >= 10 and f"(from {day(80)})" in found.split.description
    assert [len(side) for side in table(columns, split="time")[1:]] == [160, 40]


def test_a_date_may_be_in_columns_for_its_year_and_its_month():
    found, _, val = table({"year": lambda n: 2021 + n // 120, "month": lambda n: 1 + n // 10 % 12})
    assert found.split.kind == "time" and val.tolist() == list(range(160, 200))


def test_a_file_in_the_order_of_its_labels_is_not_split_by_time():
    found, *_ = table({"date": day, "y": lambda n: "ab"[n // 100]})
    assert found.split.kind == "random" and "same classes" in found.split.description


def test_copies_stay_on_one_side_unless_rows_recur_by_chance():
    texts = [f"message number {n} about {n * n} things to do" for n in range(60)]
    found, train, val = table({"x": lambda n: texts[n % 60].upper() if n % 7 else texts[n % 60]})
    assert found.split.kind == "group" and not set(train % 60) & set(val % 60)
    assert table({"x": lambda n: n % 7, "z": lambda n: n % 3})[0].split.kind == "random"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"group": "nurse"}, "data.group: .* has no column 'nurse'"),
        ({"time": "ward"}, "should hold dates or numbers"),
        ({"split": "group"}, "no id repeats"),
        ({"group": "ward", "folds": 5}, "only 2 groups"),
        ({"split": "end"}, "should be one of"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        table({"ward": lambda n: ["east", "west"][n % 2]}, **keys)


@given(st.lists(st.tuples(st.integers(0, 15), st.sampled_from("abc")), min_size=4, max_size=80), st.integers(2, 4))
def test_group_splits_lose_no_row_and_no_class(rows, folds):
    groups, labels = np.array([group for group, _ in rows]), Unsplit([label for _, label in rows])
    try:
        train, val = GroupSplit(Share(0.25), groups, "id").divide(labels)
        parts = [GroupSplit(Share(1 / folds, folds, fold), groups, "id").divide(labels)[1] for fold in range(folds)]
    except CannotSplit:
        return
    assert len(val) and not set(groups[train]) & set(groups[val])
    assert {labels.strata[row] for row in train} == set(labels.strata)
    assert sorted(np.concatenate(parts)) == sorted([*train, *val]) == list(range(len(rows))) and all(map(len, parts))


def test_a_row_with_no_date_trains():
    times = np.array([*range(18), np.nan, np.nan])
    assert TimeSplit(Share(0.2), times, "date").divide(Unsplit([""] * 20))[1].tolist() == [
        14,
        15,
        16,
        17,
    ]


def test_coin_toss_labels_of_patients_are_not_learnt_and_the_run_keeps_its_split(cli, monkeypatch):
    draws = np.random.default_rng(0)
    people, ill = draws.normal(size=(80, 6)), draws.integers(2, size=80)
    rows = [
        [f"P{n // 12}", *map(str, people[n // 12] + draws.normal(0, 0.05, 6)), str(ill[n // 12])] for n in range(960)
    ]
    Path("visits.csv").write_text(table_text([["patient_id", *"abcdef", "ill"], *rows]))
    own = ["data.path=visits.csv", "data.label=ill", "train.steps=60"]
    assert cli("run", TABLE, *own, "data.split=random", "--json").json["val_acc"] > 0.8
    ran = cli("run", TABLE, *own, "--json")
    low, high = ran.json["intervals"]["val_acc"]
    assert low < 0.5 < high and high - low > 0.15 and "split  into 5 folds, by patient_id" in ran.err

    monkeypatch.setattr("trainkit.data.choose_split.choose", None)  # as if a later release chose in another way
    assert cli("eval", "--json").json["val_acc"] == ran.json["val_acc"]
    flip_byte(Path(ran.json["run_dir"], "data/split.json"))
    assert "split.json does not match" in cli("eval", status=1).err


def drawing(seed):
    draws, image = random.Random(seed), Image.new("RGB", (120, 90), "grey")
    for _ in range(8):
        points = [(draws.randrange(120), draws.randrange(90)) for _ in range(3)]
        ImageDraw.Draw(image).polygon(points, tuple(draws.randrange(256) for _ in range(3)))
    return image


CHANGES = [
    lambda image: image,
    lambda image: image.resize((80, 60)),
    ImageOps.mirror,
    lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    lambda image: image.crop((6, 4, 114, 86)),
]


def test_near_copies_of_a_photo_stay_on_one_side_and_other_photos_are_not_joined():
    for seed in range(20):
        Path(f"photos/{'ab'[seed % 2]}").mkdir(parents=True, exist_ok=True)
        for number, change in enumerate(CHANGES):
            change(drawing(seed)).save(f"photos/{'ab'[seed % 2]}/{seed}_{number}.jpg", quality=60)
    task = prepared({"kind": "images", "path": "photos"}).task
    originals = np.array([Path(place).name.partition("_")[0] for place in task.val_raw.places])
    assert not set(originals[task.train.rows]) & set(originals[task.val.rows]) and task.val_size == 20
    assert len(set(task.val_raw.relations.copies)) == 20


def test_near_copies_are_found_in_a_set_too_large_to_compare_in_full(monkeypatch):
    monkeypatch.setattr(copies, "BUCKET", 64)
    images = [change(drawing(seed)) for seed in range(100) for change in CHANGES[:3:2]]
    pairs = copies.near_copies(np.stack(list(map(copies.signature, images))), np.zeros(200, bool))
    assert (pairs[:, 0] // 2 == pairs[:, 1] // 2).all() and len(set(pairs[:, 0] // 2)) >= 95


@pytest.mark.parametrize(("folder", "keys"), [("patient_{}", {}), ("roll{}", {"group": "folder"}), (None, {})])
def test_images_are_grouped_by_their_folder_or_by_a_column_of_their_table(folder, keys):
    rows = [["file_name", "label", "patient"]]
    for number in range(40):
        path = Path("photos", "ab"[number // 4 % 2], (folder or "all").format(number // 4), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        drawing(number).save(path)
        rows.append([path.name, "ab"[number // 4 % 2], f"p{number // 4}"])
    Path("labels.csv").write_text(table_text(rows))
    keys = keys if folder else {"labels": "labels.csv", "label": "label"}
    task = prepared({"kind": "images", "path": "photos"} | keys).task
    people = np.array([int(Path(place).stem) // 4 for place in task.val_raw.places])
    assert not set(people[task.train.rows]) & set(people[task.val.rows]) and task.val_size == 8


def test_speakers_stay_on_one_side(tiny_model):
    task = prepared(
        {"kind": "audio", "path": write_clips(), "language": "en"}, model={"pretrained": str(tiny_model("whisper"))}
    ).task
    train, val = ({task.clips[row].group for row in side.rows} for side in (task.train, task.val))
    assert len(train) == len(val) == 1 and train != val


@pytest.mark.parametrize(("field", "keys"), [("user_id", {}), ("source", {"group": "source"})])
def test_a_users_conversations_stay_on_one_side(field, keys):
    records = [{field: n % 10, "instruction": f"{n % 10} asks {n}", "output": "yes"} for n in range(50)]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = prepared({"kind": "chat", "path": "a.jsonl"} | keys).task
    texts = (
        [task.tokenizer.decode(side.example(n)[0].tolist()) for n in range(len(side))]
        for side in (task.train, task.val)
    )
    train, val = ({text[text.index(" asks") - 1] for text in side} for side in texts)
    assert (len(train), len(val), task.val_size) == (8, 2, 10) and not train & val


def texts_of(data):
    corpus = prepared(data, model={"context": 4}).task.corpus
    splits = (corpus.train, corpus.val)
    return [
        corpus.tokenizer.decode(next(split.tokens.pieces()).tolist()).replace("<|endoftext|>", "|") for split in splits
    ]


def test_a_corpus_is_validated_on_the_end_of_every_file():
    Path("corpus").mkdir()
    for name, text in {"1": "a" * 80 + "A" * 20, "2": "", "3": "b" * 39 + "B" * 10}.items():
        Path(f"corpus/{name}.txt").write_text(text)
    assert texts_of({"path": "corpus"}) == [f"{'a' * 80}|{'b' * 39}", f"{'A' * 20}|{'B' * 10}"]
    assert texts_of({"path": "corpus", "split": "end"})[1] == "b" * 20 + "B" * 10


def test_documents_of_one_group_stay_on_one_side():
    records = [{"text": "abcde"[n % 5] * 10, "author": n % 5} for n in range(20)]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    train, val = (
        [text for text in side.split("|") if text] for side in texts_of({"path": "a.jsonl", "group": "author"})
    )
    assert (len(train), len(val)) == (16, 4) and not set(train) & set(val)


@given(st.lists(st.integers(0, 26), min_size=2, max_size=8, unique=True), st.integers(1, 9))
def test_spans_of_a_stream_do_not_depend_on_its_pieces(edges, size):
    text, edges = "abcdefghijklmnopqrstuvwxyz", sorted(edges)
    spans = list(zip(edges[::2], edges[1::2], strict=False))
    pieces = [text[start : start + size] for start in range(0, 26, size)]
    assert "".join(within(pieces, spans)) == BREAK.join(text[start:stop] for start, stop in spans)


def test_files_named_train_val_and_test_are_those_splits():
    Path("data").mkdir()
    for name, count in {"train": 40, "valid": 10, "test": 6}.items():
        Path(f"data/{name}.csv").write_text("x,y\n" + "".join(f"{n / count},{'ab'[n % 2]}\n" for n in range(count)))
    result = trainkit.train(TABLE, {"data.path": "data", "data.label": "y", "train.steps": 2})
    sizes = RunFolder(result.run_dir).manifest["data"]
    assert (sizes["train_examples"], sizes["val_examples"], result.test["test_examples"]) == (40, 10, 6)
