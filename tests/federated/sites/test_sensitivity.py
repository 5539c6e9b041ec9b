"""The bound that DP-SGD rests on: files that differ in one record give clipped sums that differ by `clip` at most.

Each case is a shipped config with its dropout, split and template, as a real site builds it from the job's recipe.
"""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from tests.encoders import overrides_for, write_photos
from tests.federated.conftest import join
from tests.helpers import REPOSITORY, prose, table_rows, table_text
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.simulation.sites import read_sites
from trainkit.federated.sites.dp_sgd import PrivateTrainer
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model

CLIP = 1e-3  # below every record's norm, so that a record whose gradient changes cannot hide under the bound
PRIVATE = {"local_data": True, "sites": ["a", "b", "c"], "rounds": 2, "privacy": {"epsilon": 50, "clip": CLIP}}
# It shows only the last exchange, so every reply of a conversation becomes an example of its own.
FORGETFUL = """{% set start = -1 if add_generation_prompt else -2 %}
{%- for m in messages[start:] %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ':' }}{% endfor %}"""
OWN_MODEL = """import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, input_shape, classes):
        super().__init__()
        self.linear = nn.Linear(input_shape[0], classes)
        self.register_buffer("seen", torch.zeros(input_shape[0]))

    def forward(self, x):
        self.seen += x.sum(0)
        return self.linear(x + self.seen + torch.randn_like(x))
"""


def clipped_sum(trainer):
    sums, _ = trainer.clipped_sum(list(range(trainer.task.train_size)), step=3)
    return torch.cat([part.flatten() for part in sums])


def without_line(path, number):
    """A copy of a file, or of a folder of clips, without one line."""
    path, copy = Path(path), Path(f"less{number}-{Path(path).name}")
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    table = copy / "metadata.csv" if path.is_dir() else copy
    lines = table.read_text("utf-8").splitlines(keepends=True)
    table.write_text("".join(lines[:number] + lines[number + 1 :]), "utf-8")
    return copy


def without_photo(path, number):
    copy = shutil.copytree(path, f"less{number}")
    Path(copy, "green", f"{number}.png").unlink()
    return copy


def json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def case(kind, pretrained, tiny_model):
    """A shipped config, and the keys for its data and a small model."""
    if kind in ("table", "own model"):
        rows = [[*row, prose(6, n).strip() if n else "note"] for n, row in enumerate(table_rows(80))]
        Path("rows.csv").write_text(table_text(rows), "utf-8")
        Path("net.py").write_text(OWN_MODEL)
        model = {"model.kind": "net.py:Net"} if kind == "own model" else {}
        return "private", {"data.path": "rows.csv", "data.label": "species", **model}
    if kind == "regression":
        return "regression", {"data.path": REPOSITORY / "configs/fruit.csv"}
    if kind == "images":
        return "mnist_mlp", {"data.path": write_photos(), "data.augment": True, "data.image_size": 8}
    if kind in ("text", "window mlp"):
        notes = json_lines(
            "notes.jsonl", [{"text": prose(20, n)[: 6 if kind != "text" else 20 + n]} for n in range(30)]
        )
        if kind == "text":
            return "federated", {"data.path": notes, "model.dropout": 0.1}
        return "smoke", {"data.path": notes, "model.kind": "mlp", "model.context": 6, "model.dropout": 0.1}
    if kind in ("chat", "preference"):
        turns = [
            [
                {"role": role, "content": prose(2 + n % 3, 9 * n + turn)}
                for turn, role in enumerate(["user", "assistant"] * 6)
            ]
            for n in range(12)
        ]
        pairs = [{"prompt": f"the cat {n // 2}", "chosen": prose(3, n), "rejected": prose(5, n)} for n in range(12)]
        keys = {"model.pretrained": pretrained("llama"), "model.context": 64, "model.dropout": 0.1}
        if kind == "preference":
            return "preference", keys | {"data.path": json_lines("pairs.jsonl", pairs)}
        Path("forgetful.jinja").write_text(FORGETFUL)
        chats = json_lines("chats.jsonl", [{"messages": messages} for messages in turns])
        return "finetune", keys | {"data.path": chats, "data.chat_template": "forgetful.jinja"}
    config, keys = overrides_for(kind, tiny_model(kind))
    return Path(config).stem, {key: keys[key] for key in ("data.path", "model.pretrained")}


@pytest.mark.parametrize(
    "kind",
    [
        *["table", "own model", "regression", "images", "text", "window mlp", "chat", "preference"],
        *(pytest.param(name, marks=pytest.mark.lengthy) for name in ("dinov2", "bert", "whisper", "wav2vec2")),
    ],
)
@pytest.mark.lengthy
def test_one_record_moves_a_sites_clipped_sum_by_the_clip_at_most(hub, pretrained, tiny_model, kind):
    config, keys = case(kind, pretrained, tiny_model)
    job = {"extends": REPOSITORY / f"configs/{config}.yaml", "device": "cpu", "federated": PRIVATE}
    Path("job.yaml").write_text(json.dumps(job | keys, default=str))
    hub.start("job.yaml")

    def size_and_sum(path):
        with join(hub, "a", str(path), trust_code=True) as (remote, _):
            if kind == "chat":
                assert len(remote.site.task.train_batch([0], [0])[0]) == 6
            return remote.site.task.train_size, clipped_sum(remote.site.trainer)

    size, whole = size_and_sum(keys["data.path"])
    remove = without_photo if kind in ("images", "dinov2") else without_line
    for number in range(1, 8):
        smaller_size, smaller = size_and_sum(remove(keys["data.path"], number))
        assert (whole - smaller).norm() == pytest.approx(CLIP * (size - smaller_size), abs=CLIP / 100)
        if size == smaller_size + 1:
            return
    pytest.fail("no record that was removed had been a training record")


def test_one_row_of_a_simulation_changes_one_site_by_one_record():
    draws = random.Random(0)
    rows = [[f"{draws.gauss(0, 1):.4f}", draws.choice("xyz"), draws.choice(["no", "yes"])] for _ in range(400)]
    Path("rows.csv").write_text(table_text([["size", "group", "label"], *rows]))

    def experiment_on(path):
        keys = {"data.path": path, "data.label": "label", "federated.privacy.clip": CLIP}
        return new_experiment(load_config(REPOSITORY / "configs/private.yaml", keys))

    def sums_of(experiment):
        runtime = Runtime.choose(experiment.config, Ranks())
        tasks = read_sites(experiment).tasks.values()
        return [clipped_sum(PrivateTrainer(task, fresh_model(task, 0), experiment.config, runtime)) for task in tasks]

    whole = experiment_on("rows.csv")
    moved = []
    for number in range(1, 6):
        smaller = experiment_on(without_line("rows.csv", number))
        if smaller.task.val_size == whole.task.val_size:  # the row was not one of the public sample
            assert smaller.prepared.assets == whole.prepared.assets
            moved.append(sum((a - b).norm() for a, b in zip(sums_of(whole), sums_of(smaller), strict=True)))
    assert max(moved) == pytest.approx(CLIP, rel=0.01)


def test_a_record_whose_gradient_is_not_finite_counts_as_absent(plants, monkeypatch):
    experiment = new_experiment(load_config(plants, {"federated.privacy.clip": CLIP}))
    task = experiment.task
    trainer = PrivateTrainer(task, fresh_model(task, 0), experiment.config, Runtime.choose(experiment.config, Ranks()))
    others, train_batch = trainer.clipped_sum([1, 2, 3], 0)[0], task.train_batch

    def with_nan(indices, epochs):
        inputs, targets = train_batch(indices, epochs)
        inputs[0, 0] *= torch.nan if indices == [0] else 1
        return inputs, targets

    monkeypatch.setattr(task, "train_batch", with_nan)
    torch.testing.assert_close(trainer.clipped_sum([0, 1, 2, 3], 0)[0], others, atol=1e-9, rtol=1e-4)
