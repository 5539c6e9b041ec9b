"""The rules by which rows are sent, with a list in the tracker's place."""

import json
from pathlib import Path

import pytest

from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics_log import MetricsWriter
from trainkit.runs.trackers.history import History, Position


class Story:
    def __init__(self):
        self.log = MetricsWriter(Path("metrics.jsonl"))
        self.manifest = {"state": "running", "kind": "train", "attempts": []}
        self.points, self.position, self.replacements = [], None, 0

    def train(self, first, last, loss=1.0, reason="resume", **optim):
        config = {"optim": optim, "train": {}}
        self.manifest["attempts"].append({"started_at": str(len(self.manifest["attempts"])), "ranks": 1})
        self.manifest["attempts"][-1]["config"] = config
        self.log.rewind(first, 0, reason)
        speed = len(self.manifest["attempts"])
        self.log.append({"step": n, "t": 0, "loss": loss, "tokens_per_s": speed} for n in range(first + 1, last + 1))

    def send(self, is_ending=True):
        Path("manifest.json").write_text(json.dumps(self.manifest))
        history, sent = History(), Position.parse(self.position)
        history.read(RunFolder(Path()))
        if (start := history.continued(sent, is_ending)) is None:
            return
        if start.step < sent.step:
            self.points, self.position, self.replacements = [], None, self.replacements + 1
        for rows, position in history.batches(start, is_ending):
            self.points += [(name, row["step"], value) for row in rows for name, value in row.items()]
            self.position = str(position)

    def curve(self, name="loss"):
        return [(step, value) for own, step, value in self.points if own == name]


@pytest.mark.parametrize(
    ("again", "losses", "replacements"),
    [
        ({}, [1.0] * 8, 0),
        ({"lr": 2}, [1.0] * 8, 0),  # a change with no effect on the steps that were sent
        ({"loss": 1.0000001}, [1.0] * 6 + [1.0000001] * 2, 0),  # other hardware
        ({"loss": 2.0, "lr": 2}, [1.0] * 3 + [2.0] * 5, 1),
        ({"loss": 2.0, "reason": "rollback"}, [1.0] * 3 + [2.0] * 5, 1),
    ],
)
def test_steps_that_are_trained_again_are_there_once(again, losses, replacements):
    story = Story()
    story.train(0, 6)
    story.send()
    story.train(3, 8, **again)
    story.send()
    story.send()
    assert (story.curve(), story.replacements) == (list(enumerate(losses, 1)), replacements)


def test_a_run_that_ends_before_what_was_sent_is_replaced_only_once_it_is_complete():
    story = Story()
    story.train(0, 6)
    story.send()
    story.train(3, 4)
    story.send()
    assert story.replacements == 0
    story.manifest["state"] = "completed"
    story.send()
    assert [step for step, _ in story.curve()] == [1, 2, 3, 4]


def test_a_step_waits_for_its_last_value_and_may_gain_one_after_a_pause():
    story = Story()
    story.train(0, 2)
    story.send()
    story.train(2, 2)
    story.log.append([{"step": 2, "val_loss": 5.0}, {"step": 3, "loss": None}, {"step": 3, "val_loss": 4.0}])
    story.send(is_ending=False)
    story.log.append([{"step": 3, "val_loss": 4.5}])
    story.send()
    assert (story.curve(), story.curve("val_loss")) == ([(1, 1.0), (2, 1.0)], [(2, 5.0), (3, 4.5)])
    assert story.replacements == 0
