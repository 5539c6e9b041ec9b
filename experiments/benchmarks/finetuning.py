"""The configs for photos and texts, with only their data's path, scored on examples that the run never saw."""

import json
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

from bench import Setting, train
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from tables import every_fifth, read_rows, spam_f1, tfidf, write_rows

import trainkit


def photos(setting: Setting) -> dict[str, Any]:
    """Five-fold cross-validation, since a fifth of 245 photos is too few to tell 92% from 96%."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    shutil.unpack_archive(setting.data / "insects.zip", setting.scratch)
    files, right, times = sorted(setting.scratch.glob("insects/*/*")), 0, []
    for fold in range(5):
        folder = setting.scratch / f"fold{fold}"
        for number, file in enumerate(files):
            (place := folder / ("held" if number % 5 == fold else "given") / file.parent.name).mkdir(0o777, True, True)
            shutil.copy(file, place)
        seconds, run = train(folder, "photos", f"data.path={folder / 'given'}")
        right += sum(one["label"] == Path(one["input"]).parent.name for one in _predict(run, folder / "held"))
        times.append(seconds)
    return {"accuracy": right / len(files), "held_out": len(files), "seconds": times}


def texts(setting: Setting) -> dict[str, Any]:
    """Five-fold cross-validation beside TF-IDF, since one error in a fold moves its F1 by 0.005."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    rows, times = read_rows(setting.data / "sms.csv"), []
    true, folds = list[list[str]](), dict[str, list[list[str]]]({"trainkit": [], "TF-IDF": []})
    for fold in range(5):
        given, held = [row for number, row in enumerate(rows) if number % 5 != fold], rows[fold::5]
        write_rows(given_path := setting.scratch / f"given{fold}.csv", given)
        write_rows(held_path := setting.scratch / f"held{fold}.csv", held)
        seconds, run = train(setting.scratch, "text_classifier", f"data.path={given_path}")
        true.append([row["label"] for row in held])
        folds["trainkit"].append([one["label"] for one in _predict(run, held_path)])
        folds["TF-IDF"].append(tfidf([[row["text"]] for row in given + held], [row["label"] for row in given]))
        times.append(seconds)
    scores = {
        name: {"all": spam_f1([*chain(*true)], [*chain(*found)]), "folds": list(map(spam_f1, true, found))}
        for name, found in folds.items()
    }
    return {"spam_f1": scores, "held_out": len(rows), "seconds": times}


def requests(setting: Setting) -> dict[str, Any]:
    """Intents and tags of customers' requests. Every fifth is held out."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    given, held = every_fifth(read_rows(setting.data / "banking.csv"))
    write_rows(path := setting.scratch / "given.csv", given)
    seconds, run = train(setting.scratch, "text_classifier", f"data.path={path}", "data.label=category")
    predicted = [one["label"] for one in _predict(run, held)]
    found = {"banking": {"accuracy": accuracy_score([row["category"] for row in held], predicted), "seconds": seconds}}

    given, held = every_fifth(list(map(json.loads, (setting.data / "tags.jsonl").read_text("utf-8").splitlines())))
    (path := setting.scratch / "given.jsonl").write_text("\n".join(map(json.dumps, given)))
    seconds, run = train(setting.scratch, "text_classifier", f"data.path={path}", "data.label=tags")
    tags = MultiLabelBinarizer().fit(row["tags"] for row in given + held)
    true, predicted = (
        tags.transform(row[key] for row in rows) for rows, key in ((held, "tags"), (_predict(run, held), "labels"))
    )
    return found | {"tags": {"micro_f1": f1_score(true, predicted, average="micro"), "seconds": seconds}}


def _predict(model: str | Path, source: Any) -> Any:
    loaded: Any = trainkit.load(model, device="cpu")
    return loaded.predict(source)
