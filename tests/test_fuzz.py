"""Whatever is done to a user's file, reading it works or is refused in words. `make drill` tries many more."""

import io
import json
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
import soundfile
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import trainkit
from tests.encoders import tone
from tests.helpers import REPOSITORY, prose, table_rows, table_text
from tests.pretrained import write_chats
from trainkit.config.data import DataConfig
from trainkit.config.load import load_config
from trainkit.data.audio.audio_files import read_audio, resampled
from trainkit.data.audio.clips import gather_clips, read_clips
from trainkit.data.image.image_files import read_image
from trainkit.experiment.prepare import prepare
from trainkit.federated.protocol.sparse import sparsified
from trainkit.federated.protocol.updates import applied, decoded, encoded
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.hub.stored import read_folder
from trainkit.ondevice.samples import read_samples
from trainkit.serving.cluster import messages
from trainkit.studies import grid
from trainkit.studies.ranges import ranges_in
from trainkit.web import framing

SCRAPS = [b"", b"\0", b"\n", b"\r", b'"', b",", b";", b"{", b"}", b"[", b"]", b":", b"- ", b"&a ", b"*a", b"!!binary "]
SCRAPS += [
    b"\xff\xfe",
    b"\xff\xff\xff\x7f",
    b"null",
    b"NaN",
    b"1e999",
    b"-1",
    b"9" * 5000,
    b"\\ud800",
    b"\\u0000",
    b"[" * 3000,
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(SCRAPS) | st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 7, 2**40, 0.5, "", "x", "yarn", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor", "content"]), inner),
    max_leaves=3,
)


def edited(content, edits):
    for where, removed, scrap in edits:
        at = int(where * len(content))
        content = content[:at] + scrap + content[at + removed :]
    return content


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def preparing(**data):
    return lambda path: prepare(
        {
            "data": {"path": str(path)} | data,
            "model": {}
            if "label" in data or data["kind"] == "images"
            else {"context": 128 if data["kind"] == "chat" else 32},
        }
    )


def idx_reader(path):
    Path("labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes([0, 1] * 3))
    preparing(kind="images", labels="labels-idx1-ubyte")(path)


def image_reader(path):
    read_image(path, (3, 4, 4), {})


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def tool_template():
    Path("tools.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls | default('') | tojson }}{{ eos_token }}{% endfor %}"
    )
    return "tools.jinja"


def workbook(file):
    book = openpyxl.Workbook()
    for row in table_rows(9):
        book.active.append(row)
    book.save(file)


def clips_reader(path):
    if not Path("a.wav").exists():
        soundfile.write("a.wav", tone(0, 0.1), 16_000)
    data = DataConfig(kind="audio", path=str(path))
    read_clips(gather_clips(data, str(path), "path", None), data, 30)


def sparse_update():
    update = sparsified(np.linspace(-1, 1, SPEC.size, dtype=np.float32), np.empty(0, np.float32), [(0, SPEC.size, 0.2)])
    form, parts = encoded(update, "sparse")
    return framing.pack({"form": form}, *parts)


def update_reader(path):
    header, payload = framing.unpack(path.read_bytes())
    applied(decoded(SPEC, header.get("form"), payload, ("sparse", "int8")), np.zeros(SPEC.size, np.float32))


def axis_reader(path):
    ranges_in(grid.axes(path.read_text("latin-1").split(" ")), REPOSITORY / "configs/smoke.yaml")


SPEC = WeightSpec.of(torch.nn.Linear(30, 10), is_mlp=False)
ORDERS = "id;day;price;note;paid;kind\n" + "".join(
    f'A-{n};{13 + n}.02.2024;"1.2{n}0,50 €";{prose(6, n).strip()};{["yes", "no"][n % 2]};{"ab"[n % 2]}\n'
    for n in range(6)
)
TOOL_CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}],
}
REPLY = {"from": "gpt", "value": "sat", "weight": 1}
PIXELS = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
READERS = {
    "config.yaml": (
        lambda: (REPOSITORY / "configs/finetune.yaml").read_bytes().partition(b"\ndata:")[2].join([b"data:", b""]),
        load_config,
    ),
    "text.jsonl": (
        lambda: "".join(json.dumps({"text": prose(40, n)}) + "\n" for n in range(4)).encode(),
        preparing(kind="text"),
    ),
    "chats.jsonl": (lambda: write_chats(Path("clean.jsonl"), 3).read_bytes(), preparing(kind="chat")),
    "table.csv": (lambda: table_text()[:300].rpartition("\n")[0].encode(), preparing(kind="table", label="species")),
    "orders.csv": (ORDERS.encode, preparing(kind="table", label="kind")),
    "table.xlsx": (lambda: saved(workbook), preparing(kind="table", label="species")),
    "table.parquet": (
        lambda: saved(lambda file: parquet.write_table(pyarrow.table({"x": [1.5, 2, 3, 4], "y": [*"abab"]}), file)),
        preparing(kind="table", label="y"),
    ),
    "table.jsonl": (
        lambda: lines(*({"x": n / 2, "y": "ab"[n % 2]} for n in range(6))),
        preparing(kind="table", label="y"),
    ),
    "alpaca.json": (
        lambda: json.dumps([{"instruction": f"cat {n}", "input": "a", "output": "sat"} for n in range(3)]).encode(),
        preparing(kind="chat"),
    ),
    "sharegpt.jsonl": (
        lambda: lines(*({"conversations": [{"from": "human", "value": cat}, REPLY]} for cat in "abc")),
        preparing(kind="chat"),
    ),
    "tools.jsonl": (
        lambda: lines(*({"messages": [{"role": "user", "content": text}, TOOL_CALL]} for text in "abc")),
        lambda path: preparing(kind="chat", chat_template=tool_template())(path),
    ),
    "clip.wav": (
        lambda: saved(lambda file: soundfile.write(file, tone(0, 0.002), 16_000, format="WAV")),
        lambda path: resampled(*read_audio(path, path.name, 30), 16_000),
    ),
    "metadata.csv": (lambda: b"file_name,text,speaker\na.wav,zero,ann\n./a.wav,one,bo\n", clips_reader),
    "update": (sparse_update, update_reader),
    "axes": (lambda: b"optim.lr=1e-4..1e-1 train.batch=2..8 seed=0..2 optim.betas=[0,0.9],[0.5,0.9]", axis_reader),
    "images.npz": (lambda: saved(lambda file: np.savez(file, x=PIXELS, y=[0, 1] * 3)), preparing(kind="images")),
    "images-idx3-ubyte": (lambda: struct.pack(">4I", 0x803, 6, 2, 2) + PIXELS.tobytes(), idx_reader),
    "picture.png": (lambda: saved(lambda file: Image.fromarray(PIXELS[0]).save(file, "PNG")), image_reader),
    "picture.tiff": (lambda: saved(lambda file: Image.fromarray(PIXELS[0]).save(file, "TIFF")), image_reader),
    "message": (
        lambda: messages.pack({"id": 1}, messages.to_bytes(torch.ones(2))),
        lambda path: messages.to_tensor(messages.unpack(path.read_bytes())[1]),
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_an_edited_file_is_read_or_refused(name):
    (make, read), path = READERS[name], Path(name).absolute()
    path.write_bytes(clean := make())
    read(path)

    @given(EDITS)
    def check(edits):
        path.write_bytes(edited(clean, edits))
        with suppress(trainkit.TrainkitError):
            read(path)

    check()


def test_edited_samples_are_read_or_refused():
    classifier, path = trainkit.load(next((REPOSITORY / "tests/stored/1").glob("table_*"))), Path("samples.jsonl")
    intact = json.dumps({"input": {"size": 1.5, "colour": "g"}, "label": "b", "reviewed": True}).encode() + b"\n"
    clean = json.dumps({"input": {"size": 3.5, "colour": "b"}, "label": "a", "reviewed": True}).encode()
    outcomes = set()

    @given(EDITS)
    @example([(0.0, 0, b"\n")])
    @example([(0.0, 1, b"")])
    def check(edits):
        path.write_bytes(intact + edited(clean, edits))
        try:
            samples = read_samples(path, classifier)[0]
        except trainkit.InputError:
            outcomes.add("refused")
        else:
            assert classifier.labels[samples.targets[0]] == "b" and np.isfinite(samples.inputs).all()
            outcomes.add("read")

    check()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_a_models_settings_with_any_value_are_read_or_refused(pretrained, name):
    folder = pretrained("qwen2")
    clean = json.loads((folder / name).read_text())
    read_folder(folder, "tiny", None)

    @given(st.sampled_from([*clean, "rope_scaling", "chat_template", "head_dim", "suppress_tokens"]), VALUES)
    def check(key, value):
        (folder / name).write_text(json.dumps(clean | {key: value}))
        with suppress(trainkit.InputError):
            read_folder(folder, "tiny", None)

    check()
