"""finetune.yaml and grpo.yaml as they are shipped, by the scores of their replies."""

import json
from typing import Any

from bench import TRAINKIT, Setting, timed, train

from trainkit.launch.result import Result

FURTHER_REQUESTS = 300


def instructions(setting: Setting) -> dict[str, Any]:
    """It trains on bookings.json, and is scored on other requests of the same set, from entities.jsonl."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    given = json.loads((path := setting.data / "bookings.json").read_text("utf-8"))
    seen = {record["input"] for record in given}
    requests = map(json.loads, (setting.data / "entities.jsonl").read_text("utf-8").splitlines())
    further = [
        {"instruction": given[0]["instruction"], "input": request["text"], "output": _slots(request)}
        for request in requests
        if request["entities"] and request["text"] not in seen
    ]
    (held := setting.scratch / "further.json").write_text(json.dumps(further[:FURTHER_REQUESTS]))
    seconds, run = train(setting.scratch, "finetune", f"data.path={path}")
    scores = json.loads(timed([*TRAINKIT, "eval", str(run), "--data", str(held), "--json"])[1])
    return {
        "exact_match": scores["val_exact_match"],
        "interval": scores["intervals"]["val_exact_match"],
        "seconds": seconds,
    }


def rewards(setting: Setting) -> dict[str, Any]:
    seconds, run = train(setting.scratch, "grpo")
    result = Result.of(run)
    return {name: [result.before[name], result.after[name]] for name in ("val_reward", "val_exact_match")} | {
        "seconds": seconds
    }


def _slots(request: dict[str, Any]) -> str:
    return json.dumps({span["label"]: request["text"][span["start"] : span["end"]] for span in request["entities"]})
