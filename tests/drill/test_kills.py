"""kill -9 at random moments."""

import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import torch

import trainkit
from tests.federated.conftest import SITES, plants  # noqa: F401 (a fixture)
from tests.helpers import REPOSITORY, announced, copy_examples, newest_run, prose, strict_json, wait_for
from tests.pretrained import write_chats
from tests.serving.conftest import TOKEN, Head
from tests.tasks.language.test_preference import PAIRS
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs
from trainkit.runs.rounds import all_rounds

# Saves take most of the time, so that is where most kills land.
SAVING = [
    "train.steps=100000",
    "train.save_every=2",
    "train.eval_every=10",
    "train.eval_examples=4",
    "train.sample_tokens=0",
]


def newest_saved():
    """For each run, the sequence number of its current checkpoint."""
    return {run.id: current.sequence for run in list_runs() if (current := run.store.current())}


def strike(process, draws, victim=lambda process: process):
    """One time in six while it starts, and otherwise soon after it has saved."""
    before = newest_saved()
    if draws.random() < 1 / 6:
        time.sleep(draws.uniform(0, 3))
    else:
        wait_for(lambda: process.poll() is not None or newest_saved() != before)
        time.sleep(draws.uniform(0, 0.12))
    assert process.poll() is None, process.communicate()
    family, acknowledged = psutil.Process(process.pid).children(recursive=True), newest_saved()
    victim(psutil.Process(process.pid)).kill()
    process.communicate(timeout=120)
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))
    assert all(newest_saved()[name] >= sequence for name, sequence in acknowledged.items())


@pytest.mark.parametrize(
    ("kills", "nproc", "overrides"),
    [
        (30, 1, []),
        (15, 1, ["optim.kind=muon", "mirror=backup"]),
        (20, 1, ["federated.rounds=9000", "federated.local_steps=2", "federated.compress=int8"]),
        (8, 2, []),
        (7, 2, ["train.parallel=fsdp"]),
    ],
    ids=["trainer", "mirrored", "local job", "ddp", "fsdp"],
)
def test_a_trainer_ends_at_its_unbroken_hash(tiny, spawn, cli, draws, kills, nproc, overrides):
    for _ in range(kills):
        command = ["resume"] if newest_run() else ["run", tiny, *SAVING, *overrides]
        strike(spawn(*command, "--nproc", nproc), draws, lambda leader: draws.choice([leader, *leader.children()]))
    end = newest_run().store.current().step + 5
    broken = trainkit.resume(stop_at=end, nproc=nproc)
    cli("verify")
    whole = trainkit.train(tiny, [*SAVING, *overrides, "mirror=null"], stop_at=end, nproc=nproc, runs="unbroken")
    assert broken.weights_sha256 == whole.weights_sha256
    losses = [[(row["step"], row.get("loss")) for row in RunFolder(one.run_dir).metrics()] for one in (broken, whole)]
    assert losses[0] == losses[1]
    if "mirror=backup" in overrides:
        assert trainkit.resume("backup", runs="restored", stop_at=end + 1).step == end + 1


@pytest.mark.parametrize(
    "task",
    [
        *("table", "regression", "tags", "finetune", "preference", "grpo", "my_parts", "my_language_task"),
        *("resnet", "bert", "whisper", "wav2vec2", "entities", "embedding"),
    ],
)
def test_each_task_ends_at_its_unbroken_hash(task, pretrained, finetune, spawn, cli, draws):
    config = REPOSITORY / f"configs/{task}.yaml"
    if task == "tags":
        Path("tags.csv").write_text(
            "size,tags\n" + "".join(f"{n * 7 % 11 / 2},{('a', 'b', 'a|b')[n % 3]}\n" for n in range(60))
        )
        config, keys = config.with_stem("table"), {"data.path": "tags.csv", "data.label": "tags"}
    elif task.startswith("my_"):
        copy_examples("my_*")
        for seed, name in enumerate(("books.txt", "notes.txt")):
            Path(name).write_text(prose(seed=seed), "utf-8")
        config, keys = config.name, {} if task == "my_parts" else {"model.pretrained": pretrained("llama")}
    elif task == "grpo":
        keys = {"model.pretrained": pretrained("qwen3"), "data.path": write_chats(Path("chats.jsonl"))}
        keys |= {"train.reward": "chrf", "train.max_reply_tokens": 4}
    elif task in ("entities", "embedding") or not config.exists():
        config, keys = finetune.setup(task)
        keys = (
            keys
            | {"model.freeze_encoder": "false", "optim.lr": 1e-4}
            | ({"data.augment": "true"} if task == "resnet" else {})
        )
    elif task in ("finetune", "preference"):
        Path("preference.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
        write_chats(Path("finetune.jsonl"))
        keys = {"model.pretrained": pretrained("qwen3"), "data.path": f"{task}.jsonl"}
    else:
        keys = {}
    overrides = [
        *(f"{key}={value}" for key, value in keys.items()),
        *SAVING,
        "device=cpu",
        "train.stop_past_best=false",
    ]
    for _ in range(4):
        strike(spawn(*(["resume"] if newest_run() else ["run", config, *overrides])), draws)
    end = newest_run().store.current().step + 3
    broken = trainkit.resume(stop_at=end)
    cli("verify")
    assert broken.weights_sha256 == trainkit.train(config, overrides, stop_at=end, runs="unbroken").weights_sha256


def test_a_search_ends_with_the_trials_of_an_unbroken_one(tiny, spawn, cli, draws):
    command = ["sweep", tiny, *SAVING[1:], "train.steps=200", "optim.lr=1e-4..1e-1", "train.batch=2..8", "--trials", 8]
    for _ in range(10):
        strike(spawn(*command), draws)
    broken, whole = (cli(*command, "--runs", runs, "--json").json for runs in ("experiments/runs", "unbroken"))
    assert len(list_runs()) == 8
    assert [(one["point"], one["outcome"]) for one in broken["points"]] == [
        (one["point"], one["outcome"]) for one in whole["points"]
    ]
    assert len({RunFolder(Path(one["best"]["run_dir"])).manifest["weights_sha256"] for one in (broken, whole)}) == 1


def test_a_private_job_counts_each_site_once_a_round_and_forgets_no_budget(plants, spawn, cli, draws):  # noqa: F811
    job = [plants, "federated.secure_aggregation=true", "federated.privacy.epsilon=8", "federated.rounds=2000"]
    log = Path("nodes.log").open("w")  # noqa: SIM115
    port = httpx.URL(
        announced(server := spawn("serve", "coordinator", *job, "--port", 0, "--no-browser", stderr=log))
    ).port
    url = f"http://127.0.0.1:{port}"
    commands = {
        name: ["volunteer", cli("job", "invite", "--name", name, "--url", url).out.strip(), "--data", f"{name}.csv"]
        for name in SITES
    }
    processes = {"coordinator": server} | {name: spawn(*command, stderr=log) for name, command in commands.items()}
    commands["coordinator"] = ["serve", "coordinator", *job, "--port", port, "--no-browser"]
    for name in draws.sample(list(commands) * 3, 12):
        before = newest_saved()
        wait_for(lambda before=before: newest_saved() != before)
        time.sleep(draws.uniform(0, 0.3))
        processes[name].kill()
        processes[name].wait()
        processes[name] = spawn(*commands[name], stderr=log)
    before = newest_saved()
    wait_for(lambda: newest_saved() != before)
    cli("job", "cancel", "--url", url)
    assert [processes[name].wait(60) for name in SITES] == [0, 0, 0]
    log.close()
    closed = newest_run().store.current().step
    for number in range(closed):
        report = cli("aggregate", "--round", number, "--json").json
        assert sorted(update["user"] for update in report["updates"]) == sorted(SITES)
    states = [json.loads(path.read_text()) for path in Path("user-config").rglob("site.json")]
    assert [sum(steps for *_, steps in state["history"]) // 5 - closed in (0, 1) for state in states] == [True] * 3
    assert "Traceback" not in Path("nodes.log").read_text()


def test_a_sweep_ends_with_each_trial_once_at_its_unbroken_hash(tiny, spawn, cli, draws):
    arguments = [*SAVING[1:], "train.steps=600"]
    for _ in range(10):
        strike(spawn("sweep", tiny, *arguments, "seed=0,1"), draws)
    cli("sweep", tiny, *arguments, "seed=0,1")
    expected = [trainkit.train(tiny, [*arguments, f"seed={seed}"], runs="unbroken").weights_sha256 for seed in (0, 1)]
    assert [run.manifest["weights_sha256"] for run in list_runs()] == expected


def test_a_live_job_loses_no_receipt_and_every_round_recomputes(tiny, spawn, cli, draws, bad_line):
    job = [tiny, "federated={k: 2, rounds: 9000, local_steps: 2, deadline: 1, compress: int8}", "train.eval_examples=4"]
    link = announced(process := spawn("serve", "coordinator", *job, "--port", 0, "--no-browser"))
    line = bad_line(port := httpx.URL(link).port)
    with Path("volunteers.log").open("w") as log:
        volunteers = [
            spawn("volunteer", link.replace(str(port), str(line.port), 1), "--json", stderr=log) for _ in range(2)
        ]
    for _ in range(40):
        if draws.random() < 0.3:
            time.sleep(0.2)
            line.drop()
        strike(process, draws)
        process = spawn("serve", "coordinator", *job, "--port", port, "--no-browser")
    announced(process)
    cli("job", "cancel", "--url", f"http://127.0.0.1:{port}")
    receipts = [
        one["receipt"]
        for volunteer in volunteers
        for one in strict_json(volunteer.communicate(timeout=60)[0])["receipts"]
    ]
    [run] = list_runs()
    kept = [
        (entry["task_id"], folder.number)
        for folder in all_rounds(run.path)
        for entry in folder.entries()
        if "file" in entry
    ]
    assert len(receipts) > 40
    assert {(one["task_id"], one["round"]) for one in receipts} <= set(kept)
    assert len({task for task, _ in kept}) == len(kept)
    for number in range(run.store.current().step):
        counted = {update["task_id"] for update in cli("aggregate", "--round", number, "--json").json["updates"]}
        assert counted == {task for task, at in kept if at == number}
    cli("verify")


FINE_TUNING = """
import sys, torch, trainkit
with trainkit.Learner(sys.argv[1], runs=sys.argv[2]) as learner:
    while learner.step < int(sys.argv[3]):
        draws = torch.Generator().manual_seed(learner.step)
        learner.train(torch.randn(4, 4, generator=draws), torch.randint(2, (4,), generator=draws), reviewed=True)
        if learner.step % 2 == 0:
            learner.save()
"""


def test_a_learner_ends_at_its_unbroken_hash(spawn, cli, draws):
    source = shutil.copytree(next((REPOSITORY / "tests/stored/1").glob("table_*")), "source")

    def teach(runs, until):
        return spawn(source, runs, until, command=[sys.executable, "-c", FINE_TUNING])

    for _ in range(40):
        strike(teach("experiments/runs", 10**6), draws)
    end = newest_run().store.current().step + 4
    assert [teach(runs, end).wait() for runs in ("experiments/runs", "unbroken")] == [0, 0]
    [broken], [whole] = list_runs(), list_runs("unbroken")
    assert broken.manifest["weights_sha256"] == whole.manifest["weights_sha256"]
    assert [one.step for one in broken.store.lineage()] == [one.step for one in whole.store.lineage()]
    cli("verify")


@pytest.mark.parametrize(
    ("dtype", "streams", "count"), [(torch.float32, 3, 40), (torch.bfloat16, 12, 10)], ids=["alone", "batched"]
)
def test_replies_stay_the_same_while_workers_die_freeze_and_lose_their_connection(
    pretrained, spawn, draws, bad_line, monkeypatch, dtype, streams, count
):
    monkeypatch.setenv("SECRET_TOKEN", TOKEN)
    with Path("nodes.log").open("w") as log:
        process = spawn(
            "serve", "model", pretrained("qwen3", dtype), "--port", 0, "--timeout", 2, "--no-browser", stderr=log
        )
    head = Head(httpx.Client(base_url=announced(process).partition("/?")[0], timeout=60))
    line, asked = bad_line(head.http.base_url.port), {"max_tokens": 40, "temperature": 1, "logit_bias": {"1": -100}}
    expected, is_over = [head.text(seed=seed, **asked) for seed in range(streams)], []

    def keep_asking(seed):
        replies = 0
        while not is_over:
            assert (
                "".join(one.choices[0].text for one in head.complete(stream=True, seed=seed, **asked)) == expected[seed]
            )
            replies += 1
        return replies

    def start(name):
        with Path("nodes.log").open("a") as log:
            return spawn("serve", "worker", "--head", f"http://127.0.0.1:{line.port}", "--name", name, stderr=log)

    workers, kills = {name: start(name) for name in "abc"}, 0
    with ThreadPoolExecutor(streams) as pool:
        while kills < count:
            holding = wait_for(lambda: sorted(head.spans().keys() - {"head"}))
            clients = [pool.submit(keep_asking, seed) for seed in range(streams)]
            try:
                time.sleep(draws.uniform(0.05, 0.4))
                name, luck = draws.choice(holding), draws.random()
                if luck < 0.1:
                    line.drop()
                elif luck < 0.2:
                    os.kill(workers[name].pid, signal.SIGSTOP)
                    wait_for(lambda name=name: name not in [one["name"] for one in head.cluster()["workers"]])
                    os.kill(workers[name].pid, signal.SIGCONT)
                else:
                    workers[name].kill()
                    workers[name].wait()
                    workers[name], kills = start(name), kills + 1
            finally:
                is_over.append(True)
            assert all(client.result() for client in clients)
            is_over.clear()
    assert "Traceback" not in Path("nodes.log").read_text()
