import json
import platform
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import trainkit
from tests.federated.conftest import hub, job_config, secrets  # noqa: F401 (fixtures)
from tests.helpers import files_holding, newest_run
from trainkit.runs.folder import RunFolder

BLOCK = 32 * 1024


def offline_run(run_dir):
    """What `wandb sync` would upload: the records of a LevelDB log, by their kind; and its bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    content, at, pending, records = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(content):
        if (left := BLOCK - at % BLOCK) < 7:
            at += left
            continue
        _, length, part = struct.unpack_from("<IHB", content, at)
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):  # a whole record, or the last part of one
            record, pending = Record.FromString(pending), b""
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
    return records, content


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(records, name):
    rows = [(record.step.num, as_dict(record.item)) for record in records["history"]]
    return [(step, row[name]) for step, row in rows if name in row]


@pytest.mark.lengthy
def test_offline_it_holds_one_whole_run_and_nothing_of_the_machine(tiny, monkeypatch):
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setenv("WANDB_RUN_ID", "another-run")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    Path("config-defaults.yaml").write_text("stray: {value: 1}\n")
    keys = ["train.wandb=offline", "train.tracker_project=team/plants", "tags=a,b", "mirror=backup"]
    paused = trainkit.train(tiny, keys, stop_at=7)
    first = offline_run(paused.run_dir)[0]["run"][0]
    result = trainkit.resume("backup", ["optim.lr=0.1"], runs="elsewhere")
    records, content = offline_run(result.run_dir)
    run = records["run"][-1]
    assert run.run_id == first.run_id != "another-run"
    assert (run.entity, run.project, run.run_group, run.tags) == ("team", "plants", "tiny", ["a", "b"])
    rows = RunFolder(result.run_dir).metrics()
    for name in ("loss", "val_loss"):
        assert history(records, name) == [(row["step"], row[name]) for row in rows if name in row]
    config = as_dict(item for record in records["config"] for item in record.update)
    assert config["optim"]["lr"] == 0.1
    assert as_dict(item for record in records["summary"] for item in record.update)["final/val_loss"] == result.val_loss
    assert not {"stats", "output", "output_raw", "environment", "files", "artifact"} & records.keys()
    private = (str(Path.cwd()), platform.node(), sys.executable, "k" * 40, "stray")
    assert not [text for text in private if len(text) > 3 and text.encode() in content]
    assert not list(Path().glob("*wandb")) and not list(Path("backup").glob("*/wandb"))


@pytest.mark.lengthy
def test_a_coordinator_sends_its_rounds(hub, job_config, cli):  # noqa: F811
    hub.start(job_config, ["train.wandb=offline", "federated.rounds=2", "federated.volunteers=1"])
    cli("volunteer", hub.link)
    hub.stop()
    run = newest_run()
    assert history(offline_run(run.path)[0], "val_loss") == [(row["step"], row["val_loss"]) for row in run.metrics()]
    assert len(run.metrics()) == 3


class StandIn(BaseHTTPRequestHandler):
    """The routes of W&B's server by which the client makes, resumes and fills a run."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = {"data": self.query(asked["query"], asked.get("variables") or {})} if "query" in asked else {}
        for name, chunk in asked.get("files", {}).items():
            lines = self.server.runs[self.path.split("/")[-2]].setdefault(name, [])
            lines[chunk["offset"] :] = chunk["content"]
        self.send_response(200)
        self.send_header("Content-Length", len(body := json.dumps(reply).encode()))
        self.end_headers()
        self.wfile.write(body)

    def query(self, text, variables):
        project = {"name": "trainkit", "entity": {"name": "team"}}
        if "upsertBucket" in text:
            name = variables.get("name") or variables["id"]
            self.server.runs.setdefault(name, {})
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in text:
            self.server.uploads.update(variables["files"])
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in text:
            if (run := self.server.runs.get(variables["name"])) is None:
                return {"model": None}
            rows = run.get("wandb-history.jsonl", [])
            bucket = {"name": variables["name"], "historyLineCount": len(rows), "historyTail": json.dumps(rows[-1:])}
            bucket |= {"summaryMetrics": run["wandb-summary.json"][-1], "config": "{}", "wandbConfig": '{"t": {}}'}
            return {"model": {"bucket": bucket | {"eventsTail": "[]", "eventsLineCount": 0, "logLineCount": 0}}}
        return {"viewer": {"id": "me", "entity": "team", "username": "me", "teams": {"edges": []}}}

    def log_message(self, *_):
        pass


@pytest.mark.lengthy
def test_online_a_resume_continues_the_run_and_a_rollback_replaces_it(tiny, cli, monkeypatch):
    def curves():
        histories = ([json.loads(line) for line in run["wandb-history.jsonl"]] for run in server.runs.values())
        return [[(row["_step"], row["loss"]) for row in rows] for rows in histories]

    def logged():
        return [(row["step"], row["loss"]) for row in newest_run().metrics()]

    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.runs, server.uploads = {}, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        trainkit.train(tiny, ["train.wandb=true"], stop_at=7)
        trainkit.resume(stop_at=14)
        assert curves() == [first := logged()]
        cli("rollback", "--to", 10)
        trainkit.resume(None, ["optim.lr=0.1"])
        assert curves() == [first, logged()]
        server.shutdown()
    assert server.uploads <= {"config.yaml", "wandb-summary.json"}
    assert not files_holding("k" * 40, ".")
