"""Input beyond a limit of docs/limits.md is refused by a process that has little memory and little CPU time."""

import gzip
import json
import random
import resource
import struct
import zipfile
import zlib
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
import soundfile

from tests.encoders import tone, write_clips, write_photos
from tests.federated.outsider import SECRET, Outsider
from tests.helpers import REPOSITORY, announced, prose, run_process, strict_json

MEMORY, SECONDS = 1_000_000_000, 15  # of data, with the imports; of CPU time
TABLE = next((REPOSITORY / "tests/stored/1").glob("table_*"))


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))


def endless(start, piece):
    """Two gigabytes in a small gzip file."""
    return gzip.compress(start) + gzip.compress(piece * (2**22 // len(piece))) * 500


def vast_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", 50_000, 50_000, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


def vast_npz():
    with zipfile.ZipFile("vast.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(
                name,
                b"\x93NUMPY\1\0\x50\0"
                + b"{'descr': '|u1', 'fortran_order': False, 'shape': (999999, 999, 999)}".ljust(80),
            )
    return Path("vast.npz").read_bytes()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25))
CHAT = {"messages": [{"role": "user", "content": "a"}] * 1001}
AXES = "seed optim.lr optim.warmup optim.clip train.steps train.batch train.keep model.layers model.context"
CASES = {
    "config size": ("c.yaml", lambda: b"notes: " + b"x" * 30_000_000, "run c.yaml", "1,000,000"),
    "config nesting": ("c.yaml", lambda: b"notes: " + b"[" * 200_000, "run c.yaml", "32"),
    "config aliases": ("c.yaml", LAUGHS.encode, "run c.yaml", "100,000"),
    "model": ("c.yaml", lambda: b"model: {width: 65536, layers: 1024}", "run c.yaml", "needs"),
    "classifier": ("c.yaml", lambda: b"model: {kind: mlp, hidden: [" + b"16384," * 64 + b"]}", "run c.yaml", "needs"),
    "batch": ("c.yaml", lambda: b"train: {batch: 16000000}", "run c.yaml", "micro_batch"),
    "grid": (
        "c.yaml",
        bytes,
        "sweep c.yaml " + " ".join(f"{key}=1,2,3,4,5,6,7,8,9,10" for key in AXES.split()),
        "10,000",
    ),
    "seeds": ("c.yaml", bytes, "sweep c.yaml seed=0..999999999", "10,000"),
    "search": ("c.yaml", bytes, "sweep c.yaml optim.lr=1e-4..1 --trials 5000", "500"),
    "folds": ("c.yaml", bytes, "sweep c.yaml --folds 1000", "100"),
    "sites": ("c.yaml", lambda: b"federated: {sites: %b}" % str(list(range(2560))).encode(), "run c.yaml", "256"),
    "classes": (
        "a.csv",
        lambda: ("x,y\n" + "".join(f"{n % 7},c{n // 2}\n" for n in range(200_000))).encode(),
        "run e.yaml data={kind:%table,path:%a.csv,label:%y}",
        "10,000",
    ),
    "JSON line": ("a.jsonl.gz", lambda: endless(b'{"text": "', b"a"), "run e.yaml data.path=a.jsonl.gz", "20,000,000"),
    "messages": ("a.jsonl", lambda: json.dumps(CHAT).encode(), "run e.yaml data={kind:%chat,path:%a.jsonl}", "1,000"),
    "CSV line": ("a.csv.gz", lambda: endless(b"size,colour\n", b"a"), f"predict {TABLE} a.csv.gz", "20,000,000"),
    "picture": ("p/a/1.png", vast_png, "run e.yaml data={kind:%images,path:%p}", "120,000,000"),
    "array": ("a.npz", vast_npz, "run e.yaml data={kind:%images,path:%a.npz}", "8 GB"),
    "IDX": (
        "a-idx3",
        lambda: struct.pack(">4I", 0x803, 10**6, 999, 999),
        "run e.yaml data={kind:%images,path:%a-idx3}",
        "8 GB",
    ),
    "sample": ("s.jsonl", lambda: endless(b'{"input": "', b"a"), f"learn {TABLE} s.jsonl --runs r", "20,000,000"),
    "model's config": ("m/config.json", lambda: endless(b'{"a": "', b"a"), "sample ./m", "20 MB"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_beyond_its_limit(case):
    name, make, command, said = CASES[case]
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(make())
    if case == "picture":  # a single one could not be split
        Path(name).with_stem("2").hardlink_to(name)
    Path("e.yaml").touch()
    done = run_process(*(word.replace("%", " ") for word in command.split()), preexec_fn=capped)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr[-1500:]


def large_table():
    """Ten times Adult's rows."""
    draws = random.Random(0)
    with Path("a.csv").open("w") as file:
        file.write(",".join([*"abcdefghijklmn", "label"]) + "\n")
        for _ in range(325_000):
            cells = [
                *(str(draws.randrange(10**n)) for n in range(1, 7)),
                *(f"k{draws.randrange(5 * n)}" for n in range(1, 9)),
            ]
            file.write(",".join([*cells, draws.choice(["yes", "no"])]) + "\n")
    return "table", "data.path=a.csv", "data.label=label"


def large_alpaca():
    records = [{"instruction": prose(12, n), "input": "", "output": prose(30, -n)} for n in range(100_000)]
    Path("a.json").write_text(json.dumps(records))
    return "finetune", "data.path=a.json"


@pytest.mark.parametrize(
    ("model", "make"),
    [
        (None, large_table),
        ("llama", large_alpaca),
        ("dinov2", lambda: ("photos", f"data.path={write_photos(count=1250)}")),
        ("whisper", lambda: ("speech", f"data.path={write_clips(count=3000)}")),
    ],
    ids=["325,000 rows", "100,000 instructions", "2,500 photos", "3,000 clips"],
)
def test_ten_times_the_usual_data_trains_in_2_gb(model, make, pretrained, tiny_model):
    config, *keys = make()
    keys += [f"model.pretrained={(pretrained if model == 'llama' else tiny_model)(model)}"] if model else []
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (2 * MEMORY, 2 * MEMORY))
    done = run_process(
        "run", REPOSITORY / f"configs/{config}.yaml", *keys, "train.steps=9", "--stop-at", 3, "--json", preexec_fn=limit
    )
    assert (done.returncode, strict_json(done.stdout).get("step")) == (0, 3), done.stderr[-1500:]


def test_a_clip_of_ten_times_the_limit(finetune):
    config, keys = finetune.setup("wav2vec2")
    soundfile.write("clips/0.wav", tone(0, seconds=600), 16_000)
    done = run_process("run", config, *(f"{key}={value}" for key, value in keys.items()))
    assert (done.returncode, "0.wav" in done.stderr, "60" in done.stderr) == (2, True, True), done.stderr[-1500:]


def test_a_request_beyond_its_limit(tiny, spawn, monkeypatch):
    def flood(http, path, **headers):
        """Two gigabytes, with no length declared."""
        try:
            return http.post(path, headers=headers, content=(bytes(1 << 20) for _ in range(2000))).status_code
        except (httpx.WriteError, httpx.ReadError):  # it has hung up after its answer
            return 413

    def start(*arguments):
        process = spawn("serve", *arguments, "--port", 0, "--no-browser", preexec_fn=capped)
        return process, httpx.Client(base_url=announced(process).partition("/?")[0], timeout=120)

    for variable in ("TRAINKIT_SECRET", "SECRET_TOKEN"):
        monkeypatch.setenv(variable, SECRET)
    process, http = start("coordinator", "--data", "char_lm=input.txt", "--public-data")
    (outsider := Outsider(http)).create()
    task, before = outsider.task(), psutil.Process(process.pid).memory_info().rss
    assert flood(http, "/jobs/j/submit", **{"x-ticket": json.dumps(task["ticket"]), "x-sig": task["sig"]}) == 413
    assert psutil.Process(process.pid).memory_info().rss - before < 30_000_000
    assert outsider.create(job="big", hidden=[10**6]).status_code == outsider.create(job="j" * 300).status_code == 400
    _, http = start("model", next(TABLE.parent.glob("tuned_*")))
    assert flood(http, "/v1/completions") == flood(http, "/api/store_shard", authorization=f"Bearer {SECRET}") == 413
    for route, body in [("completions", {"prompt": "a" * 4_000_000}), ("chat/completions", CHAT)]:
        assert http.post(f"/v1/{route}", json=body).status_code == 400
    assert http.get("/healthz").is_success
