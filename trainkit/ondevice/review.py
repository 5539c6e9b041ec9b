"""A person's reviews of an inbox, and learning from them. No network code.

Reviews go into the learner's run, as the file of samples that `trainkit learn` reads. The run is locked only while
it learns, so other commands can use it in between.
"""

import io
import json
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import torch

from trainkit.base import files, machine
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes
from trainkit.base.permissions import restrict_like
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.data.image import image_files
from trainkit.data.image.preprocessor import PixelPreprocessor
from trainkit.experiment.load import load
from trainkit.ondevice import outcome, replay
from trainkit.ondevice.finetune import LearnOptions, learn
from trainkit.ondevice.inbox import Inbox, Item
from trainkit.ondevice.promotion import EVAL_BATCH
from trainkit.ondevice.reviewers import Reviewers
from trainkit.ondevice.samples import no_samples
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics_log import MetricsWriter
from trainkit.runs.rollback import rollback
from trainkit.tasks.predictor import Predictor

SCHEMA = 1
FOLDER = "reviews"
REVIEWS = "reviews.jsonl"
OUTCOME = "outcome.json"
QUEUE_SHOWN = 24  # items of the queue that the page gets
PAGE = 12  # past reviews at a time
PROBLEMS_SHOWN = 5
LABELS_SHOWN = 36  # the likeliest of each item: the page has a key for each digit and letter
SCAN_EVERY = 2.0  # seconds between scans of the inbox, or ten times the last scan's duration
_GONE = "That item is no longer in the inbox."
_RERUN = "stop the server in its terminal, and start `trainkit serve review` again with"


class ReviewChanged(InputError):
    """The review that was to be replaced has been changed by another reviewer."""


class Review:
    def __init__(self, source: RunFolder, inbox: Path, options: LearnOptions, overrides: Sequence[str] = ()) -> None:
        data_config = config_for_other_data(source.config, overrides).data
        predictor = load(source.path, options.checkpoint, device="cpu")
        self._inbox = Inbox(inbox, predictor, data_config)
        self._ranges = predictor.preprocessor.ranges if isinstance(predictor.preprocessor, PixelPreprocessor) else {}
        with options.open(source) as run:
            restrict_like(run.dir, [inbox, *filter(Path.exists, inbox.rglob("[!.]*"))])
            # So that missing data shows now, and not after an hour of reviewing.
            replay.original(run.writer, run.candidate.predictor, overrides)
        self.run_dir = run.dir
        self._options = options.for_learner_run()
        self._folder = self.run_dir / FOLDER
        self._lock = threading.RLock()
        self._learning = threading.Lock()
        self._checkpoint = ""  # the name of the one that made the predictions
        self._next_scan = 0.0
        self._skipped: dict[str, float] = {}  # when each item was skipped
        self._reviewers = Reviewers()
        files.make_folder(self._folder)
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self._folder / ".lock", timeout=0, thread_local=False))
            except filelock.Timeout:
                raise InputError(f"Another review page is open on {self.run_dir.name}. Use it, or stop it.") from None
            self._log = MetricsWriter(self._folder / REVIEWS)
            files.fsync(self._folder)
            self._reviews: dict[str, dict[str, Any]] = {}  # each item's last line, in the order of reviewing
            for number, line in enumerate(_lines(self._log.path), start=1):
                self._index({"id": f"line-{number}" if line["reviewed"] else None} | line)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def state(self, current: str | None = None, reviewer: str = "", upcoming: str | None = None) -> dict[str, Any]:
        """`current` is the key of the item that the reviewer's page displays, and `upcoming` that of its next."""
        with self._lock:
            self._refresh()
            reviewed = {key: line for key, line in self._reviews.items() if line["reviewed"]}
            waiting = self._items.keys() - reviewed.keys()
            queue = self._reviewers.queue(reviewer, current, upcoming, waiting, self._queue_order, QUEUE_SHOWN)
            withdrawn = [line for key, line in self._reviews.items() if key in self._learnt and key not in reviewed]
            return {
                "run": self.run_dir.name,
                "generation": self._checkpoint,
                "parent": self._classifier.info["parent"],
                "figures": self._classifier.info["figures"],
                "labels": self._classifier.labels,
                "waiting": len(waiting),
                "reviewed": len(reviewed),
                "unlearnt": sum(self._learnt.get(key) != line["label"] for key, line in reviewed.items()),
                "learnt_but_withdrawn": len(withdrawn),
                "queue": [self._queue_entry(self._items[key]) for key in queue],
                "reviewers": self._reviewers.count,
                "current": self._status(current) if current else None,
                "problems": self._problems[:PROBLEMS_SHOWN],
                "problem_count": len(self._problems),
                "is_learning": self._learning.locked(),
                "outcome": self._outcome(),
            }

    def history(self, end: int | None = None, search: str = "") -> dict[str, Any]:
        """A page of past reviews, newest first. `end` counts from the oldest, so new reviews do not move a page."""
        with self._lock:
            self._refresh()
            lines = [line for line in self._reviews.values() if line["reviewed"] and _matches(line, search)]
            end = len(lines) if end is None else min(max(end, PAGE), len(lines))
            reviews = [
                {name: line[name] for name in ("key", "name", "predicted")}
                | {"row": line["input"] if isinstance(line["input"], dict) else None}
                | self._status(line["key"])
                for line in reversed(lines[max(0, end - PAGE) : end])
            ]
            return {"reviews": reviews, "end": end, "total": len(lines), "page_size": PAGE}

    def record(
        self,
        key: str,
        label: str | None,
        review_id: str | None = None,
        replaces: str | None = None,
        predicted: str | None = None,
    ) -> dict[str, Any]:
        """Save a review, or with no label remove one. Returns the item's status once it is on disk.

        `replaces` is the id of the review that the caller believes the item to have. An undo passes the id of the
        review that it restores. `predicted` is the prediction that the reviewer saw.
        """
        with self._lock:
            self._refresh()
            for given in (label, predicted):
                if given is not None and given not in self._classifier.labels:
                    raise InputError(f"The model has no label {given[:80]!r}.")
            review = {"id": None if label is None else review_id or secrets.token_hex(8), "label": label}
            if (status := self._status(key))["review"] == review:
                return status
            if status["review"]["id"] != replaces:
                theirs = status["review"]["label"]
                change = "took its review back" if theirs is None else f"labelled it “{theirs}”"
                raise ReviewChanged(f"Another reviewer {change} in the meantime, and that stands.")
            line = (self._reviews.get(key) or self._first_line(key)) | review
            line |= {"predicted": predicted or line["predicted"], "reviewed": label is not None, "at": machine.now()}
            MetricsWriter(self._log.path).append([line])  # reopened, to drop a line torn by a full disk
            self._log.sync()
            self._index(line)
            return self._status(key)

    def skip(self, key: str, is_skipped: bool = True) -> None:
        """Move an item to the end of the queue until the server stops, or undo that."""
        with self._lock:
            self._refresh()
            if not is_skipped:
                self._skipped.pop(key, None)
            elif key in self._probabilities:
                self._skipped[key] = time.time()

    def image_bytes(self, key: str) -> bytes | None:
        """As a PNG: the copy that was stored with its review, or else the inbox's file."""
        with self._lock:
            self._refresh()
            item = self._items.get(key)
            stored = self._reviews.get(key, {}).get("input")
        if isinstance(stored, str) and (self._folder / stored).is_file():
            image = image_files.open_image(self._folder / stored, self._ranges)
        elif content := item and item.image_bytes():
            image = image_files.open_image(io.BytesIO(content), self._ranges)
        else:
            return None
        image.thumbnail((640, 640))
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def learn(self) -> dict[str, Any]:
        """Reviewing can continue meanwhile."""
        with self._learning:
            copy = self._folder / ".learning.jsonl"  # the next review may be half written when the log is read
            with self._lock:
                files.copy(self._log.path, copy)
            report = learn(RunFolder(self.run_dir), copy, self._options)
            if report["samples"]["new"]:
                files.write_json(self._folder / OUTCOME, {"schema": SCHEMA, **report})
            return report

    def roll_back(self, checkpoint: str) -> dict[str, Any]:
        """Undo the promotion that made `checkpoint`. Naming it keeps a double click from undoing two."""
        with self._learning:
            run = RunFolder(self.run_dir)
            if (current := run.store.find("current")).name != checkpoint:
                raise InputError(f"The model is at {current.name} by now, so nothing was rolled back.")
            if (parent := current.info()["parent"]) is None:
                raise InputError("This is the model as it was deployed. There is nothing to roll back.")
            return rollback(run, parent)

    def _refresh(self) -> None:
        run = RunFolder(self.run_dir)
        if (current := run.store.find("current")).name != self._checkpoint:
            self._classifier: Predictor = load(self.run_dir, current.name, device="cpu")
            known = replay.learnt(run, no_samples(self._classifier)).all
            labels = self._classifier.labels
            self._learnt = {key: labels[target] for key, target in zip(known.hashes(), known.targets, strict=True)}
            self._checkpoint = current.name
            self._probabilities: dict[str, Any] = {}
        if (start := time.monotonic()) >= self._next_scan:
            self._items, self._problems = self._inbox.scan()
            self._next_scan = start + max(SCAN_EVERY, min(60, 10 * (time.monotonic() - start)))
        new = [item for key, item in self._items.items() if key not in self._probabilities]
        for first in range(0, len(new), EVAL_BATCH):
            part = new[first : first + EVAL_BATCH]
            inputs = torch.from_numpy(np.stack([item.inputs for item in part]))
            with torch.no_grad():
                rows = self._classifier.head.activation()(self._classifier.model(inputs))
            self._probabilities |= {item.key: row for item, row in zip(part, rows.nan_to_num().numpy(), strict=True)}

    def _index(self, line: dict[str, Any]) -> None:
        """A correction keeps its place among the past reviews."""
        if not self._reviews.get(line["key"], {}).get("reviewed"):
            self._reviews.pop(line["key"], None)
        self._reviews[line["key"]] = line

    def _status(self, key: str) -> dict[str, Any]:
        line = self._reviews.get(key, {})
        return {
            "key": key,
            "review": {"id": line.get("id"), "label": line.get("label")},
            "learnt": self._learnt.get(key),
            "in_inbox": key in self._items,
            "is_stored": bool(line),
        }

    def _outcome(self) -> dict[str, Any] | None:
        """The result of the last Learn, unless the model has changed since."""
        report = files.read_json(self._folder / OUTCOME)
        if report.get("generation") != self._checkpoint:
            return None
        metric = self._classifier.head.main_metric()
        heading, *rows = outcome.score_table(report, metric)
        explanation = outcome.explanation(report, metric, _RERUN)
        return {"promoted": report["promoted"], "explanation": explanation, "heading": heading, "rows": rows}

    def _first_line(self, key: str) -> dict[str, Any]:
        if (item := self._items.get(key)) is None:
            raise InputError(_GONE)
        return {
            "schema": SCHEMA,
            "key": key,
            "name": item.name,
            "input": self._stored_input(item),
            "predicted": self._predicted(key),
        }

    def _predicted(self, key: str) -> str:
        return str(self._classifier.head.predictions(torch.from_numpy(self._probabilities[key][None]))[0]["label"])

    def _queue_order(self, key: str) -> tuple[float, float, str]:
        return self._skipped.get(key, 0), self._probabilities[key].max(), key

    def _queue_entry(self, item: Item) -> dict[str, Any]:
        probabilities = self._probabilities[item.key]
        predicted = self._classifier.labels.index(self._predicted(item.key))  # with class weights, not the likeliest
        indices = list(dict.fromkeys([predicted, *np.argsort(-probabilities).tolist()]))[:LABELS_SHOWN]
        likeliest = [[self._classifier.labels[index], float(probabilities[index])] for index in indices]
        row = item.source if isinstance(item.source, dict) else None
        return {"key": item.key, "name": item.name, "row": row, "probabilities": likeliest}

    def _stored_input(self, item: Item) -> Any:
        """An image is copied, so that the review outlives the inbox."""
        if isinstance(item.source, dict):
            return item.source
        if (content := item.image_bytes()) is None:
            raise InputError(_GONE)
        name = f"pictures/{sha256_bytes(content)[:24]}{item.source.suffix.lower()}"
        restrict_like(self.run_dir, [item.source])  # it may have come after the page was opened
        files.copy(content, self._folder / name)
        return name


def _matches(line: dict[str, Any], search: str) -> bool:
    """Whether `search` is the review's label, or a part of its name."""
    return search.casefold() in str(line["name"]).casefold() or search.casefold() == str(line["label"]).casefold()


def _lines(path: Path) -> list[dict[str, Any]]:
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines()]
        for line in lines:
            files.check_schema(line, SCHEMA, path)
        return [line for line in lines if {"key", "name", "input", "predicted", "label", "reviewed"} <= line.keys()]
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} has a line that is not a JSON object ({error}). Fix or remove it.") from None
