"""Learning on the device: the accuracy that 500 reviewed digits recover after all digits are rotated by 30 degrees."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from bench import CONFIGS, TRAINKIT, Setting, timed
from numpy.typing import NDArray
from PIL import Image

import trainkit
from trainkit.config.load import load_config
from trainkit.data.datasets import gather_all
from trainkit.data.image.arrays import read_arrays

UNSEEN, REVIEWED = 2000, 500


def rotated(setting: Setting) -> list[dict[str, Any]]:
    """MNIST's test set, if it lies beside --text, and otherwise its training set. Each seed holds out other digits."""
    paths = [setting.text.with_name(f"t10k-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]
    if not paths[0].exists():
        paths = [files[0].path for files in gather_all(load_config(CONFIGS / "mnist_mlp.yaml").data).values()]
    pixels, labels = read_arrays(paths[0], paths[1], "train")
    orders = (np.random.default_rng(seed).permutation(len(pixels)) for seed in range(setting.seeds))
    return [
        _repeat(setting.scratch / str(n), pixels[order, 0], np.array(labels)[order]) for n, order in enumerate(orders)
    ]


def _repeat(folder: Path, pixels: NDArray[Any], labels: NDArray[Any]) -> dict[str, Any]:
    folder.mkdir()
    turned = np.array([Image.fromarray(one).rotate(30, Image.Resampling.BILINEAR) for one in pixels[:UNSEEN]])
    np.savez(folder / "train.npz", x=pixels[UNSEEN:], y=labels[UNSEEN:])
    run = trainkit.train(CONFIGS / "mnist_mlp.yaml", {"data.path": folder / "train.npz"}, runs=folder).run_dir
    with (folder / "samples.jsonl").open("w") as file:
        for number in range(REVIEWED):
            Image.fromarray(turned[number]).save(folder / f"{number}.png")
            print(json.dumps({"input": f"{number}.png", "label": labels[number], "reviewed": True}), file=file)
    seconds, printed = timed([*TRAINKIT, "learn", str(run), str(folder / "samples.jsonl"), "--json"])

    def accuracy(model: Path, shown: NDArray[Any]) -> float:
        np.savez(folder / "scored.npz", x=shown[REVIEWED:UNSEEN])
        predicted = [one["label"] for one in trainkit.load(model).predict(folder / "scored.npz")]
        return float(np.mean(predicted == labels[REVIEWED:UNSEEN]))

    models = run, Path(json.loads(printed)["run_dir"])
    old, lost, kept, won = (accuracy(model, shown) for model in models for shown in (pixels, turned))
    return {"upright": [old, kept], "turned": [lost, won], "won back": (won - lost) / (old - lost), "seconds": seconds}
