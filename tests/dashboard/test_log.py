import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit.dashboard.curves import View, curve, listed, means
from trainkit.dashboard.log import Log
from trainkit.runs.metrics_log import read_metrics


def table_of(log):
    log.catch_up()
    return {name: listed(values) for name, values in log.table().items()}


def log_of(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Log(Path(name))


NUMBERS = st.one_of(st.none(), st.booleans(), st.integers(-5, 5), st.floats(-10, 10))
VALUES = st.one_of(NUMBERS, st.tuples(NUMBERS), st.fixed_dictionaries({"a": NUMBERS}))
ROWS = st.one_of(
    st.fixed_dictionaries({"step": st.integers(0, 12)}, optional={"loss": VALUES, "mine": VALUES}),
    st.fixed_dictionaries({"step": st.integers(0, 12), "rewind": st.just("resume")}),
)


@given(st.lists(ROWS, max_size=30), st.integers(1, 200))
def test_read_in_any_pieces_it_equals_the_plain_reader(rows, piece):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "metrics.jsonl")
        log = Log(path)
        for start in range(0, len(content), piece):
            with path.open("ab") as file:
                file.write(content[start : start + piece])
            log.catch_up()
        expected = read_metrics(path)
        names = {"step"} | {name for row in expected for name in row}
        assert table_of(log) == {name: [row.get(name) for row in expected] for name in names}


def test_a_resume_in_a_csv_drops_the_earlier_rows_from_its_step_on():
    log = log_of("log.csv", "step,loss,val\n1,5,\n2,4,9\n3,3,8\n2,2,\n3,nan,\n4,inf,1\n5,0.")
    assert table_of(log) == {"step": [1, 2, 3, 4], "loss": [5, 2, None, None], "val": [None, None, None, 1]}
    assert log.rewinds == [(2, "resume")]
    assert curve(log, "loss", View())["not_finite"] == [3, 4]
    assert curve(log, "val", View())["not_finite"] == []  # an empty cell is no fault


CLEAN = "step,loss,note\n1,2.5,\n2,-0.5,n/a\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("step", "Step"),
        'My run\n\n"step","loss","note, if any",\n"1","2.5","",\n\n,,,\n"2","-0.5","",\n',
        "step,loss\n1,tensor(2.5)\nloss,step\n-0.5,2\n",
        'step,loss\n1,[2.5]\n2,"tensor([-0.5], grad_fn=<MeanBackward0>)"\n',
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(content):
    log = log_of("log.csv", content)
    assert (table_of(log), log.notes()) == ({"step": [1, 2], "loss": [2.5, -0.5]}, [])


def test_lines_that_are_no_rows_are_counted_and_the_rest_are_kept():
    lines = ['{"step":1,"loss":1}', '{"step":2,"lo', "[]", '{"step":"x"}', '{"step":NaN}', "[" * 9999]
    log = log_of("metrics.jsonl", "\n".join([*lines, '{"step":3,"loss":NaN,"big":1e999}\n']))
    assert table_of(log) == {"step": [1, 3], "loss": [1, None], "big": [None, None]}
    assert log.notes() == ["5 of the lines in metrics.jsonl could not be read, and are left out."]


def test_in_a_csv_bools_are_charted_and_cells_that_are_no_numbers_are_named():
    log = log_of("log.csv", "step;loss;note;best\n1.000;1.234,5;a;True\n2.000;(1,5);b;false\n")
    assert table_of(log) == {"step": [1000, 2000], "loss": [1234.5, None], "best": [1, 0]}
    assert log.notes() == [
        'Values in log.csv that are not single numbers are not charted: note (such as "a"), loss (such as "(1,5)").'
    ]


def test_only_what_was_appended_is_read_unless_the_file_was_rewritten():
    log = log_of("log.csv", "step,loss\n" + "".join(f"{step},1\n" for step in range(1000)))
    log.catch_up()
    with Path("log.csv").open("r+b") as file:
        file.write(b"step,loss\n0,7")  # an edit far back goes unseen, which shows that it is not read again
        file.seek(0, 2)
        file.write(b"1000,2\n")
    assert table_of(log)["loss"] == [1] * 1000 + [2]
    Path("log.csv").write_text("step,loss\n" + "".join(f"{step},3\n" for step in range(2000)))
    assert table_of(log)["loss"] == [3] * 2000


def test_thinning_keeps_spikes_both_ways_and_zooming_gives_every_point():
    values = np.sin(np.arange(100_000) / 5000)
    spikes = {1: 50, 4321: -40, 50_000: 30, 99_998: -20}
    values[list(spikes)], values[777] = list(spikes.values()), math.nan
    log = log_of("log.csv", "step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values)))
    log.catch_up()
    overview = curve(log, "loss", View(buckets=300))
    assert len(overview["x"]) <= 602 and overview["not_finite"] == [777]
    assert {x: y for x, y in zip(overview["x"], overview["y"], strict=True) if abs(y) > 1} == spikes
    assert curve(log, "loss", View(start=4300, end=4400))["x"] == list(range(4299, 4402))


def test_smoothing_is_a_centred_mean_that_a_huge_spike_does_not_spoil():
    values = np.array([1e30, 1, 2, 3, 7, 5, 6])
    assert means(values, np.array([0, 3, 4, 6]), 1).tolist() == [1e30, 4, 5, 6]


def test_a_smoothed_straight_line_stays_straight_at_the_edges_of_a_zoom():
    log = log_of("log.csv", "step,loss\n" + "".join(f"{step},{step}\n" for step in range(2000)))
    log.catch_up()
    smooth = curve(log, "loss", View(start=800, end=1200, smoothing=0.2))["smooth"]
    assert smooth["y"] == pytest.approx(smooth["x"])


def test_a_clock_that_starts_again_is_laid_end_to_end():
    log = log_of("log.csv", "step,elapsed,loss\n1,10,1\n2,20,1\n3,5,1\n4,15,1\n")
    log.catch_up()
    assert (log.metrics, curve(log, "loss", View(by_time=True))["x"]) == (["loss"], [10, 20, 25, 35])
