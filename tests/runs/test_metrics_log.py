from pathlib import Path

from tests.helpers import strict_json
from trainkit.runs.metrics_log import MetricsWriter, read_metrics

FILE = Path("metrics.jsonl")


def test_a_resume_supersedes_the_rows_beyond_it():
    writer = MetricsWriter(FILE)
    writer.append({"step": step, "loss": 1} for step in range(151))
    writer.rewind(100, 0, "resume")
    assert read_metrics(FILE)[-1] == {"step": 100, "loss": 1}
    writer.append({"step": step, "loss": 2} for step in range(101, 121))
    assert [(row["step"], row["loss"]) for row in read_metrics(FILE)] == [(n, 1 + (n > 100)) for n in range(121)]


def test_rows_of_one_step_are_merged():
    MetricsWriter(FILE).append([{"step": 1, "loss": 3}, {"step": 1, "val_loss": 4}])
    assert read_metrics(FILE) == [{"step": 1, "loss": 3, "val_loss": 4}]


def test_a_torn_last_line_is_dropped_by_readers_and_by_the_next_writer():
    FILE.write_text('{"step":1}\n{"step":2,"note":"' + "x" * 10_000)
    assert read_metrics(FILE) == [{"step": 1}]
    MetricsWriter(FILE).append([{"step": 2}])
    assert FILE.read_text() == '{"step":1}\n{"step":2}\n'


def test_values_that_are_not_finite_stay_strict_json():
    MetricsWriter(FILE).append([{"step": 1, "loss": float("nan"), "norm": float("inf")}])
    assert strict_json(FILE.read_text()) == {"step": 1, "loss": None, "norm": None}
