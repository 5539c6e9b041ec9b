import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainkit
from tests.helpers import table_rows, table_text


def read_idx(folder, kind):
    content = next(folder.glob(f"t10k-{kind}*")).read_bytes()
    content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    return (
        np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)
        if kind == "images"
        else np.array(list(content[8:]))
    )


def rotated(images):
    return np.stack([np.asarray(Image.fromarray(one).rotate(30, Image.Resampling.BILINEAR)) for one in images])


def write_samples(name, images, labels):
    Path(name).mkdir()
    with Path(f"{name}.jsonl").open("w") as file:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(f"{name}/{number}.png")
            print(json.dumps({"input": f"{name}/{number}.png", "label": int(label), "reviewed": True}), file=file)
    return f"{name}.jsonl"


@pytest.fixture(scope="session")
def _trained(digits, tmp_path_factory):
    """A model of all digits but the last 2,000, which it meets only once it is deployed."""
    images, labels, folder = (
        read_idx(digits, "images"),
        read_idx(digits, "labels"),
        tmp_path_factory.mktemp("deployed"),
    )
    np.savez(folder / "digits.npz", x=images[:-2000], y=labels[:-2000])
    config = {"name": "digits", "data": {"kind": "images", "path": str(folder / "digits.npz")}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINKIT_DATA", str(folder))
        result = trainkit.train(
            config | {"train": {"steps": 800, "batch": 64}}, ["optim.lr=2e-3"], runs=folder / "runs"
        )
    return result.run_dir, images[-2000:], labels[-2000:]


@pytest.fixture
def deployed(_trained):
    """The run, and the digits that it has never seen, with their labels."""
    return shutil.copytree(_trained[0], Path("experiments/runs", _trained[0].name).absolute()), *_trained[1:]


def rows_inbox(count=10):
    """Plants that the model of `plants` has never seen."""
    Path("inbox.csv").write_text(table_text([row[:3] for row in table_rows(1)[:1] + table_rows(60 + count)[61:]]))
    return Path("inbox.csv").absolute()


@pytest.fixture
def plants_model(plants):
    return trainkit.load(plants)


@pytest.fixture
def plants():
    Path("plants.csv").write_text(table_text())
    data = {"kind": "table", "path": "plants.csv", "label": "species"}
    return trainkit.train(
        {"name": "plants", "data": data, "model": {"kind": "mlp", "hidden": [8]}, "train": {"steps": 60}},
        ["optim.lr=0.03"],
    ).run_dir
