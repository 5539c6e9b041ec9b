import json
from pathlib import Path

import pytest

import trainkit
from tests.helpers import table_rows, table_text
from tests.ondevice.conftest import rows_inbox, write_samples
from trainkit.config.data import DataConfig
from trainkit.ondevice.app import review_app
from trainkit.ondevice.finetune import LearnOptions
from trainkit.ondevice.inbox import Inbox
from trainkit.ondevice.inbox_rows import read_rows
from trainkit.ondevice.review import Review
from trainkit.runs.folder import RunFolder


def test_rows_are_reviewed_and_the_reviews_are_samples_for_learn(plants, host, cli):
    Path("inbox.csv").write_text(table_text([row[:3] for row in table_rows(70)[:1] + table_rows(70)[61:]], ";"))
    with Review(RunFolder(plants), Path("inbox.csv").absolute(), LearnOptions()) as review:
        client = host(lambda address: review_app(review, address, None))
        item = client.get("/api/state").json()["queue"][0]
        assert list(item["row"]) == ["height", "leaves", "soil"]
        assert client.post("/api/review", json={"key": item["key"], "label": "elm"}).status_code == 400
        assert client.post("/api/review", json={"key": "../x", "label": "oak"}).status_code == 400
        assert client.post("/api/rollback", json={"generation": "000001-step0"}).status_code == 400
        client.post("/api/review", json={"key": item["key"], "label": item["probabilities"][0][0]})
        state = client.get("/api/state").json()
        assert (state["waiting"], state["unlearnt"]) == (9, 1)
        reviews = review.run_dir / "reviews/reviews.jsonl"
        assert json.loads(reviews.read_text())["input"] == item["row"]
        assert (
            "Another review page" in cli("serve", "review", plants, "--inbox", "inbox.csv", "--port", 0, status=2).err
        )
        cli("learn", plants, reviews)
        assert client.get("/api/state").json()["unlearnt"] == 0


def test_a_tables_decimal_mark_is_settled_in_the_inbox_and_never_guessed(plants, cli):
    Path("inbox.csv").write_bytes("height;leaves;soil\n1.234;3;löss\n".encode("cp1252"))
    serving = ["serve", "review", plants, "--inbox", "inbox.csv", "--port", 0]
    assert "data.encoding" in cli(*serving, status=2).err
    assert "data.decimal" in cli(*serving, "data.encoding=cp1252", status=2).err
    with Review(
        RunFolder(plants), Path("inbox.csv"), LearnOptions(), ["data.encoding=cp1252", "data.decimal=comma"]
    ) as review:
        assert review.state()["queue"][0]["row"] == {"height": "1234", "leaves": "3", "soil": "löss"}


def test_an_image_that_was_replaced_since_it_was_shown_takes_no_label(deployed, monkeypatch):
    run, images, labels = deployed
    write_samples("inbox", images[:2], labels[:2])
    monkeypatch.setattr("trainkit.ondevice.review.SCAN_EVERY", 3600)
    with Review(RunFolder(run), Path("inbox"), LearnOptions()) as review:
        shown, other = review.state()["queue"]
        Path("inbox", shown["name"]).write_bytes(Path("inbox", other["name"]).read_bytes())
        assert review.image_bytes(shown["key"]) is None
        with pytest.raises(trainkit.InputError, match="no longer in the inbox"):
            review.record(shown["key"], "1")


def test_only_the_review_that_a_reviewer_saw_is_replaced_and_a_repeat_is_harmless(plants, host):
    with Review(RunFolder(plants), rows_inbox(), LearnOptions()) as review:
        client, key = host(lambda address: review_app(review, address, None)), review.state()["queue"][0]["key"]

        def send(label, review_id, replaces):
            body = {"key": key, "label": label, "id": review_id, "replaces": replaces}
            return client.post("/api/review", json=body).status_code

        assert [send("oak", "a", None), send("oak", "a", None), send("moss", "b", None)] == [200, 200, 409]
        assert [send("moss", "b", "a"), send(None, None, "a")] == [200, 409]
        assert [send("oak", "a", "b"), send(None, None, "a")] == [200, 200]  # each undoes their own
        lines = (review.run_dir / "reviews/reviews.jsonl").read_text().splitlines()
        assert [json.loads(line)["label"] for line in lines] == ["oak", "moss", "oak", None]


@pytest.mark.parametrize(
    ("appended", "said"),
    [
        (b"1200,3\n", "has 2 cells"),
        (b"1200,3,clay,4\n", "has 4 cells"),
        (b"tall,3,clay\n", "'tall' in height"),
        (b'1200,"12,34,5",clay\n', "'12,34,5' in leaves"),
        (b'1200,3,"clay\n', "quote"),
        (b"1200,3,l\xf6ss\n", "not text"),
        (b"\0\0\0\n", "not text"),
        (b"1200,3,cl", "half written"),
        (b"1200,3,l\xc3", "not text"),
        (b"12", "has 1 cells"),
    ],
)
def test_a_bad_row_is_named_and_hides_no_other(plants_model, appended, said):
    Path("inbox.csv").write_bytes(start := b"height,leaves,soil\n1001,1,clay\n1002,2,clay\n")
    inbox = Inbox(Path("inbox.csv"), plants_model, DataConfig())
    later = b"1003,3,clay\n" if appended.endswith(b"\n") else b""
    Path("inbox.csv").write_bytes(start + appended + later)
    items, [problem] = inbox.scan()
    assert [item.name for item in items.values()] == ["inbox.csv:2", "inbox.csv:3", *(["inbox.csv:5"] if later else [])]
    assert problem.startswith("inbox.csv:4 ") and said in problem


def test_an_inbox_may_start_with_a_header_alone_or_lack_a_last_line_break(plants_model):
    for rows, count in [("\n", 0), ('\n1001,1,"two\nlines"\n1002,2,clay', 2)]:
        Path("inbox.csv").write_text(f"height,leaves,soil{rows}")
        items, problems = (inbox := Inbox(Path("inbox.csv"), plants_model, DataConfig())).scan()
        assert (len(items), problems) == (count, [])
    Path("inbox.csv").unlink()
    assert "no longer there" in inbox.scan()[1][0]


def test_an_inboxs_dates_and_units_are_rewritten_so_that_each_row_can_be_read_alone():
    rows = "".join(f"{1 + n % 28}/{1 + n % 12}/2024;{n},5%;{'ab'[n % 2]}\n" for n in range(60))
    Path("a.csv").write_text("sown;share;y\n" + rows)
    config = {"data": {"kind": "table", "path": "a.csv", "label": "y"}, "train": {"steps": 1}}
    model = trainkit.load(trainkit.train(config).run_dir)
    Path("inbox.csv").write_text("sown;share\n4/3/2024;1,125%\nsoon;2%\n5/3/2024;0,2\n")
    found, problems = read_rows(Path("inbox.csv"), model.preprocessor, DataConfig(), None)
    assert found == {"inbox.csv:2": {"sown": "2024-03-04", "share": "1.1250%"}}
    assert sorted(problem.split()[0] for problem in problems) == ["inbox.csv:3", "inbox.csv:4"]
