"""A tiny config for each objective, each kind of data and each family of models. None needs the network."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tests.encoders import overrides_for, write_photos
from tests.helpers import REPOSITORY, copy_examples, prose, table_rows, table_text
from tests.pretrained import write_chats
from tests.tasks.language.test_chat import chatting
from tests.tasks.language.test_preference import preferring
from tests.tasks.language.test_reward import rewarding

# The objective and the kind of data of each.
TASKS = {
    "decoder": ("next_token", "text"),
    "gpt2": ("next_token", "tokens"),
    "lora": ("chat", "chat"),
    "gemma2": ("chat", "chat"),
    "dpo": ("preference", "chat"),
    "grpo": ("reward", "chat"),
    "ensemble": ("classification", "table"),
    "tabular": ("regression", "table"),
    "mlp": ("multilabel", "table"),
    "bert": ("classification", "table"),
    "cnn": ("classification", "images"),
    "dinov2": ("classification", "images"),
    "resnet": ("regression", "images"),
    "vit": ("multilabel", "images"),
    "whisper": ("transcription", "audio"),
    "wav2vec2": ("transcription", "audio"),
    "entities": ("entities", "entities"),
    "embedding": ("embedding", "pairs"),
    "own": ("custom", None),
    "parts": ("next_token", "text"),
    "own for chat": ("custom_language", None),
}
_ROW = {"id": "m1", "body": "win a prize now", "height": 1050, "leaves": 3, "soil": "clay"}
_SMALL = {"layers": 1, "heads": 2, "width": 32, "context": 16, "dropout": 0.1}


@dataclass
class Case:
    config: Any
    keys: dict
    request: tuple | None  # a route of its server, and a body for it

    @property
    def file(self):
        if isinstance(self.config, Path):
            return self.config
        Path("case.yaml").write_text(yaml.safe_dump(self.config))
        return Path("case.yaml")


def case(name, pretrained, tiny_model):
    """It writes the data to the working folder. Encoders train too, so that their backward pass runs."""
    objective, kind = TASKS[name]
    if name == "own":
        return Case(REPOSITORY / "experiments/examples/my_task.yaml", {}, None)
    if objective == "custom_language":
        keys = {"model.pretrained": pretrained("llama")}
        body = {"model": "any", "prompt": "the cat", "max_tokens": 4}
        return Case(REPOSITORY / "experiments/examples/my_language_task.yaml", keys, ("/v1/completions", body))
    if name == "parts":
        copy_examples("my_*")
        for seed, file in enumerate(("books.txt", "notes.txt")):
            Path(file).write_text(prose(seed=seed), "utf-8")
        return Case(Path("my_parts.yaml"), {}, ("/v1/completions", {"model": "any", "prompt": "the", "max_tokens": 4}))
    if kind in ("text", "tokens"):
        Path("input.txt").write_text(prose(), encoding="utf-8")
        np.random.default_rng(0).integers(0, 256, 4000).astype("<u2").tofile("input.bin")
        data = {"path": "input.txt"} if kind == "text" else {"kind": kind, "path": "input.bin", "tokenizer": "byte"}
        body = {"model": "any", "prompt": "the cat", "max_tokens": 4}
        return Case({"data": data, "model": _SMALL | {"kind": name}}, {}, ("/v1/completions", body))
    if kind == "chat":
        write_chats(Path("chats.jsonl"))
        base = tiny_model(name) if name == "gemma2" else pretrained("qwen3")
        config = {"chat": chatting, "preference": preferring, "reward": rewarding}[objective](base)
        keys = {"model.lora.rank": 4} if name == "lora" else {}
        keys |= {"train.eval_replies": 1, "train.max_reply_tokens": 4} if objective == "chat" else {}
        body = {"model": "any", "messages": [{"role": "user", "content": "the cat"}], "max_tokens": 4}
        return Case(config, keys | {"optim.lr": 1e-4}, ("/v1/chat/completions", body))
    if name in ("ensemble", "tabular", "mlp"):
        label = {"classification": "species", "regression": "price", "multilabel": "tags"}[objective]
        data = {"kind": "table", "path": _write_table(label), "label": label}
        config = {"objective": objective, "data": data, "model": {"kind": name}}
        return Case(config, {}, ("/predict", {"inputs": [_ROW]}))
    if name == "cnn":
        config = {"data": {"kind": "images", "path": write_photos(), "augment": True}, "model": {"kind": "cnn"}}
        return Case(config, {}, _file_request("photos/red/0.png"))
    return _encoder(name, tiny_model(name))


def _encoder(name, folder):
    objective, kind = TASKS[name]
    config, keys = overrides_for(name, folder)
    keys = {key: value for key, value in keys.items() if key not in ("device", "train.steps")}
    keys |= {"model.freeze_encoder": False, "optim.lr": 1e-4}
    if name == "dinov2":  # as in the real one, the positions are for another size, and so are interpolated
        settings = folder / "preprocessor_config.json"
        settings.write_text(settings.read_text().replace("16", "24").replace("20", "28"))
    if kind == "images" and objective != "classification":
        photos = sorted(Path("photos").glob("*/*.png"))
        labels = [f"{n * 1.7:.1f}" if objective == "regression" else _tags(n) for n in range(len(photos))]
        rows = [[path.relative_to("photos").as_posix(), label] for path, label in zip(photos, labels, strict=True)]
        Path("photos/metadata.csv").write_text(table_text([["file_name", "label"], *rows]))
        keys |= {"objective": objective, "data.labels": "photos/metadata.csv", "data.label": "label"}
    if kind in ("images", "audio"):
        return Case(config, keys, _file_request("photos/red/0.png" if kind == "images" else "clips/1.wav"))
    if kind == "pairs":
        return Case(config, keys, ("/v1/embeddings", {"model": "any", "input": "a b"}))
    return Case(config, keys, ("/predict", {"inputs": [_ROW if kind == "table" else "we met Ada in Oslo."]}))


def _write_table(label):
    """Numbers, a category and free text."""
    header, *rows = table_rows(120)
    labels = {
        "species": [row[3] for row in rows],
        "price": [f"{n * 7 % 31 + n / 100}" for n in range(len(rows))],
        "tags": list(map(_tags, range(len(rows)))),
    }[label]
    texts = [prose(7, seed).strip() for seed in range(len(rows))]
    own = [[*row[:3], text, value] for row, text, value in zip(rows, texts, labels, strict=True)]
    Path("table.csv").write_text(table_text([[*header[:3], "body", label], *own]), "utf-8")
    return "table.csv"


def _tags(number):
    return ["a", "b", "a;b", "b;c"][number % 4]


def _file_request(path):
    return "/predict", {"inputs": [base64.b64encode(Path(path).read_bytes()).decode()]}
