"""The three pretrained configs, with only their data's path, scored on examples that the run never saw."""

import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import jiwer
from bench import Setting, train
from tables import every_fifth, read_rows, spam_f1, tfidf, write_rows

import trainkit
from trainkit.tasks.error_rates import normalised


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


def speech(setting: Setting) -> dict[str, Any]:
    """Each speaker said each digit five times. One of the five is held out."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    shutil.unpack_archive(setting.data / "spoken_digits.zip", setting.scratch)
    folder = setting.scratch / "spoken_digits"
    given, held = every_fifth(read_rows(folder / "metadata.csv"))
    write_rows(folder / "metadata.csv", given)
    (held_folder := setting.scratch / "held").mkdir()
    references = {shutil.move(folder / row["file_name"], held_folder): row["text"] for row in held}

    def word_error_rate(model: str | Path, *overrides: str) -> float:
        heard = {one["input"]: normalised(one["text"]) for one in _predict(model, held_folder, *overrides)}
        return float(jiwer.wer(list(references.values()), [heard[path] for path in references]))

    runs = [
        train(setting.scratch / str(seed), "speech", f"data.path={folder}", f"seed={seed}")
        for seed in range(setting.seeds)
    ]
    return {
        "wer_before": word_error_rate("openai/whisper-tiny", "data.language=en"),
        "wer_after": [word_error_rate(run) for _, run in runs],
        "held_out": len(held),
        "seconds": [seconds for seconds, _ in runs],
    }


def _predict(model: str | Path, source: Path, *overrides: str) -> Any:
    loaded: Any = trainkit.load(model, device="cpu")
    return loaded.predict(source, overrides)
