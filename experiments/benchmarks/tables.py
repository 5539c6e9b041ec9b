"""Tables: configs/table.yaml beside scikit-learn on the same rows, and the memory that many categories take."""

import csv
import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from bench import CONFIGS, TRAINKIT, Setting, timed, train
from sklearn import datasets, metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler
from sklearn.svm import LinearSVC

import trainkit
from trainkit.tasks.predictor import Predictor

Rows = list[dict[str, str]]


def accuracy(setting: Setting) -> dict[str, Any]:
    """No held-out row is seen in training, in validation or in choosing the defaults."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    adult, sms, diabetes = (read_rows(setting.data / name) for name in ("adult.csv.gz", "sms.csv", "diabetes.csv"))
    return {
        "adult_accuracy": _compare(setting, *every_fifth(adult), "income", _boosting, metrics.accuracy_score),
        "sms_spam_f1": _compare(setting, *every_fifth(sms), "label", tfidf, spam_f1),
        "diabetes_mae": _compare(setting, diabetes, _other_patients(diabetes), "target", _ridge, _mean_error),
    }


def tags(setting: Setting) -> dict[str, Any]:
    """Micro F1 on every fifth request of tags.jsonl, beside a linear SVM for each tag."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    records = map(json.loads, (setting.data / "tags.jsonl").read_text("utf-8").splitlines())
    rows, held = every_fifth([{"text": record["text"], "tags": json.dumps(record["tags"])} for record in records])
    write_rows(path := setting.scratch / "train.csv", rows)
    write_rows(held_path := setting.scratch / "held.csv", held)
    binarizer = MultiLabelBinarizer()
    targets = binarizer.fit_transform(json.loads(row["tags"]) for row in rows)
    true = binarizer.transform(json.loads(row["tags"]) for row in held)
    scores = []
    for seed in range(setting.seeds):
        _, run = train(setting.scratch, "table", f"data.path={path}", "data.label=tags", f"seed={seed}")
        predicted = binarizer.transform(prediction["labels"] for prediction in trainkit.load(run).predict(held_path))
        scores.append(metrics.f1_score(true, predicted, average="micro"))
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    svm = make_pipeline(make_union(words, characters), OneVsRestClassifier(LinearSVC()))
    theirs = svm.fit([row["text"] for row in rows], targets).predict([row["text"] for row in held])
    return {"each_seed": scores, "scikit_learn": metrics.f1_score(true, theirs, average="micro"), "held_out": len(held)}


def many_categories(setting: Setting) -> dict[str, float]:
    """The peak memory of a run on 200,000 rows with 5,000 categories."""
    rng, path = np.random.default_rng(0), setting.scratch / "shops.csv"
    shops = rng.integers(5000, size=200_000)
    is_sold = rng.random(len(shops)) < rng.random(5000)[shops]
    write_rows(path, [{"shop": f"s{shop}", "sold": str(int(sold))} for shop, sold in zip(shops, is_sold, strict=True)])
    keys = [f"data.path={path}", "data.label=sold", "device=cpu"]
    return _cost("run", str(CONFIGS / "table.yaml"), *keys, "--runs", str(setting.scratch))


def predicting(setting: Setting) -> dict[str, Any]:
    """`predict --csv` on rows of an id, four numbers, two categories and a date. One row shows the cost of starting."""
    rng = np.random.default_rng(0)
    for count in (1, 3000, 20_000, 200_000):
        columns: dict[str, Any] = {"id": np.arange(count), **{name: rng.normal(size=count).round(3) for name in "abcd"}}
        columns |= {name: rng.choice(["north", "south", "west"], count) for name in ("from", "to", "y")}
        columns["day"] = np.datetime64("2024-01-01") + rng.integers(365, size=count)
        cells = zip(*(column.astype(str) for column in columns.values()), strict=True)
        write_rows(setting.scratch / f"{count}.csv", [dict(zip(columns, row, strict=True)) for row in cells])
    found = {}
    for kind in ("tabular", "ensemble"):
        keys = [f"data.path={setting.scratch / '3000.csv'}", "data.label=y", f"model.kind={kind}", "train.steps=20"]
        _, run = train(setting.scratch, "table", *keys)
        files = {count: str(setting.scratch / f"{count}.csv") for count in (1, 20_000, 200_000)}
        found[kind] = {count: _cost("predict", str(run), path, "--csv") for count, path in files.items()}
    return found


def _cost(*arguments: str) -> dict[str, float]:
    """Of a whole command. It is started by a small process, since a child's peak memory starts at its parent's."""
    code = (
        "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "_, status, usage = os.wait4(child.pid, 0); print(status, usage.ru_maxrss, usage.ru_utime + usage.ru_stime)"
    )
    seconds, printed = timed([sys.executable, "-c", code, *TRAINKIT, *arguments])
    status, peak_kb, cpu_seconds = map(float, printed.split())
    if status:
        sys.exit(f"trainkit {' '.join(arguments)} failed.")
    return {"peak_mb": peak_kb * 1024 / 1e6, "seconds": seconds, "cpu_seconds": cpu_seconds}


def _compare(
    setting: Setting, rows: Rows, held: Rows, label: str, peer: Callable[..., Any], score: Callable[..., float]
) -> dict[str, Any]:
    path, held_path, true = setting.scratch / "train.csv", setting.scratch / "held.csv", [row[label] for row in held]
    write_rows(path, rows)
    write_rows(held_path, held)
    scores, times = [], []
    for seed in range(setting.seeds):
        seconds, run = train(setting.scratch, "table", f"data.path={path}", f"data.label={label}", f"seed={seed}")
        model = trainkit.load(run)
        assert isinstance(model, Predictor)
        scores.append(score(true, [one.get("label", one.get("value")) for one in model.predict(held_path)]))
        times.append(seconds)
    start, labels = time.perf_counter(), [row[label] for row in rows]
    predicted = peer([[cell for name, cell in row.items() if name != label] for row in rows + held], labels)
    theirs = {"scikit_learn": score(true, predicted), "scikit_learn_seconds": time.perf_counter() - start}
    ours = {"trainkit": statistics.fmean(scores), "each_seed": scores, "seconds": statistics.median(times)}
    return ours | theirs | {"held_out": len(held)}


# Each peer takes the cells of all rows, of which the first have labels, and predicts the others.


def _boosting(cells: list[list[str]], labels: list[str]) -> Any:
    is_category = [not cell.strip().isdigit() for cell in cells[0]]
    columns = zip(np.array(cells).T, is_category, strict=True)
    x = np.array([np.unique(one, return_inverse=True)[1] if coded else one.astype(float) for one, coded in columns]).T
    model = HistGradientBoostingClassifier(categorical_features=is_category, random_state=0)
    return model.fit(x[: len(labels)], labels).predict(x[len(labels) :])


def tfidf(cells: list[list[str]], labels: list[str]) -> Any:
    texts = [row[0] for row in cells]
    ngrams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(ngrams, LogisticRegression(C=100, max_iter=1000))
    return model.fit(texts[: len(labels)], labels).predict(texts[len(labels) :])


def _ridge(cells: list[list[str]], labels: list[str]) -> Any:
    x, model = np.array(cells, float), make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 3, 20)))
    return model.fit(x[: len(labels)], np.array(labels, float)).predict(x[len(labels) :])


def spam_f1(true: list[str], predicted: Any) -> float:
    return float(metrics.f1_score(true, predicted, pos_label="spam"))


def _mean_error(true: list[str], predicted: Any) -> float:
    return float(metrics.mean_absolute_error(np.array(true, float), predicted))


def every_fifth(rows: Rows) -> tuple[Rows, Rows]:
    return [row for number, row in enumerate(rows) if number % 5], rows[::5]


def _other_patients(rows: Rows) -> Rows:
    """Those of scikit-learn's copy that the file lacks."""
    known = {tuple(round(float(cell), 2) for cell in row.values()) for row in rows}
    everyone = np.column_stack(datasets.load_diabetes(return_X_y=True, scaled=False)).tolist()
    others = [one for one in everyone if tuple(round(value, 2) for value in one) not in known]
    assert len(others) + len(rows) == len(everyone), "diabetes.csv should hold rows of scikit-learn's copy, unscaled"
    return [dict(zip(rows[0], map(str, one), strict=True)) for one in others]


def read_rows(path: Path) -> Rows:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return [{name: cell.strip() for name, cell in row.items()} for row in csv.DictReader(file)]


def write_rows(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
