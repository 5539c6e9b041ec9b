"""Whatever is done to a user's file, reading it works or is refused in words. `make drill` tries many more."""

import io
import json
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import trainkit
from tests.helpers import REPOSITORY, prose, table_text
from tests.pretrained import write_chats
from trainkit.config.load import load_config
from trainkit.data.image_files import read_image
from trainkit.experiment.prepare import prepare
from trainkit.hub.stored import read_folder
from trainkit.ondevice.samples import read_samples
from trainkit.serving import messages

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
            "model": {} if "label" in data or data["kind"] == "images" else {"context": 32},
        }
    )


def idx_reader(path):
    Path("labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes([0, 1] * 3))
    preparing(kind="images", labels="labels-idx1-ubyte")(path)


def image_reader(path):
    read_image(path, (3, 4, 4), {})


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
