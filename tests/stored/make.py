"""Makes one tiny run of each kind in the folder given: python tests/stored/make.py tests/stored/N [NAME]...

Run it once for each new version of a stored format, with the names of the runs that it affects. What an earlier
release made is never made again.
"""

import itertools
import json
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import trainkit
from trainkit.base import machine
from trainkit.cli.main import execute
from trainkit.federated.sites.state import SiteState
from trainkit.runs.sites import RDP_ORDERS

TASK = """import torch

import trainkit


class Line(trainkit.Task):
    train_size = val_size = 8

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        x = torch.tensor(indices)[:, None] / 8
        return x, 2 * x

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])
"""
PARTS = """import torch


def mlp(width):
    return torch.nn.Linear(width, width)


def schedule(step):
    return 1 / (1 + step)
"""
LANGUAGE_TASK = """import torch

import trainkit


class Echo(trainkit.LanguageTask):
    train_size = val_size = 4

    def __init__(self, tokenizer):
        self.tokens = torch.tensor([tokenizer.encode(f"the cat {number}").ids for number in range(4)])

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        return (self.tokens[indices],)

    def loss(self, model, batch):
        logits = model(batch[0]).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch[0].flatten(), reduction="sum"), len(logits)
"""


def tiny_bert():
    """It is kept beside the runs, as `.bert`, since a resume needs the pretrained model."""
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"rgb"]
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    folder = Path("experiments/runs/.bert").absolute()
    transformers.BertModel(transformers.BertConfig(vocab_size=8, max_position_embeddings=16, **sizes)).save_pretrained(
        folder
    )
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


def make():
    Path("text.txt").write_text("".join(f"the cat {n} sat on mat {n % 7}.\n" for n in range(24)))
    Path("table.csv").write_text(
        "size,colour,kind\n" + "".join(f"{n % 2 * 9 + n / 9:.1f},{'rgb'[n % 3]},{'ab'[n % 2]}\n" for n in range(30))
    )
    Path("line.py").write_text(TASK)
    chats = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "the cat"}] for n in range(6)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in chats))
    Path("template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ eos_token if loop.index is even else '.' }}{% endfor %}"
    )
    samples = [
        {"input": {"size": n % 2 * 9 + 0.25 * n, "colour": "r"}, "label": "ab"[n % 2], "reviewed": True}
        for n in range(6)
    ]
    Path("samples.jsonl").write_text("".join(json.dumps(one) + "\n" for one in samples))

    short = {"device": "cpu", "train": {"steps": 6, "batch": 4, "eval_every": 2, "keep": 1, "sample_tokens": 0}}
    text = short | {
        "data": {"path": "text.txt"},
        "model": {"layers": 1, "heads": 1, "width": 4, "mlp_width": 4, "context": 16},
    }
    first = trainkit.train(text | {"name": "text"}, stop_at=4)
    trainkit.train(text | {"name": "ranks"}, ["model.kind=gpt2", "optim.kind=muon"], stop_at=4, nproc=2)
    job = {"volunteers": 2, "rounds": 3, "local_steps": 2, "compress": "int8"}
    trainkit.train(text | {"name": "job", "federated": job}, stop_at=2)
    chat = {"kind": "chat", "path": "chats.jsonl", "chat_template": "template.jinja"}
    tuned = {"pretrained": str(first.run_dir), "lora": {"rank": 1}}
    trainkit.train(short | {"name": "tuned", "data": chat, "model": tuned}, stop_at=4)
    trainkit.train(short | {"name": "own", "task": "line.py:Line"}, stop_at=4)
    table = {"data": {"kind": "table", "path": "table.csv", "label": "kind"}}
    table["model"] = {"kind": "mlp", "hidden": [4]}
    trainkit.train(short | table | {"name": "table"}, ["optim.lr=0.1"], stop_at=4)
    assert execute(["learn", "table", "samples.jsonl", "--epochs", "1"]) == 0
    assert execute(["export", "table", "--format", "litert", "--out", "litert"]) == 0
    tabular = {"data": table["data"], "model": {"kind": "tabular", "hidden": [4]}}
    trainkit.train(short | tabular | {"name": "tabular"}, ["data.folds=3", "data.fold=1"], stop_at=4)
    trainkit.train(short | table | {"name": "regressor"}, ["data.label=size", "objective=regression"], stop_at=4)
    ensemble = {"name": "ensemble", "data": table["data"], "model": {"hidden": [4]}}
    trainkit.train(short | ensemble, ["train.default_checkpoint=current"], stop_at=4)
    trainkit.train(short | ensemble | {"name": "finished"}, ["data.label=size", "train.default_checkpoint=current"])
    sites = job | {"volunteers": 3, "compress": "none", "local_data": True, "secure_aggregation": True}
    trainkit.train(
        short | table | {"name": "private", "federated": sites},
        ["federated.privacy.epsilon=8", "data.val_fraction=0.5"],
        stop_at=2,
    )
    trainkit.train(text | {"name": "sparse", "federated": job | {"compress": "sparse"}}, stop_at=2)
    pairs = [{"prompt": f"{n}", "chosen": "the cat", "rejected": "mat"} for n in range(6)]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    preference = {"name": "preference", "objective": "preference", "data": chat | {"path": "pairs.jsonl"}}
    trainkit.train(short | preference | {"model": tuned}, stop_at=4)
    Path("notes.csv").write_text("colour,kind\n" + "".join(f"{'r g b ' * (n % 2)}g,{'ab'[n % 2]}\n" for n in range(12)))
    notes = {"data": table["data"] | {"path": "notes.csv", "text": "colour"}, "model": {"pretrained": tiny_bert()}}
    trainkit.train(short | notes | {"name": "encoder"}, stop_at=4)
    words = [" ".join(letters) for letters in itertools.product("rgb", repeat=3)]
    spans = [{"text": text, "entities": [{"start": 0, "end": 1, "label": text[0]}]} for text in words]
    for name, kind, records in [
        ("entities", "entities", spans),
        ("embedding", "pairs", [{"query": text, "document": f"{text} r"} for text in words]),
    ]:
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = {"kind": kind, "path": f"{name}.jsonl", "val_fraction": 0.2}
        trainkit.train(short | {"name": name, "data": data, "model": notes["model"]}, stop_at=4)
    Path("tags.csv").write_text(Path("table.csv").read_text().replace(",b\n", ",a|b\n").replace("g,a\n", "g,b\n"))
    trainkit.train(short | table | {"name": "tagger"}, ["data.path=tags.csv", "objective=multilabel"], stop_at=4)
    Path("reward.py").write_text("def length(reply):\n    return len(set(reply))\n")
    rewarded = {"name": "reward", "objective": "reward", "data": chat, "model": tuned}
    trainkit.train(short | rewarded, ["train.reward=reward.py:length", "train.max_reply_tokens=3"], stop_at=4)
    Path("parts.py").write_text(PARTS)
    Path("digits.txt").write_text("".join(str(number**2) for number in range(80)))
    parts = ["model.mlp=parts.py:mlp", "optim.kind=torch.optim:NAdam", "optim.schedule=parts.py:schedule"]
    trainkit.train(text | {"name": "parts"}, [*parts, "data.path=[text.txt,digits.txt]", "data.weights=1,3"], stop_at=4)
    Path("echo.py").write_text(LANGUAGE_TASK)
    trainkit.train(short | {"name": "language-task", "task": "echo.py:Echo", "model": tuned}, stop_at=4)
    with trainkit.Run("script", {"lr": 0.1}) as run:
        run.log(loss=1.5, val_loss=2.0)
        trainkit.save_checkpoint(run.dir / "last", torch.nn.Linear(1, 1), run.config)


def site_state(folder):
    """What a site keeps on its own disk. It is kept beside the runs, as `.site`."""
    folder.mkdir()
    terms = {"seed": 0, "federated.privacy.epsilon": 8.0, "federated.secure_aggregation": True}
    state = SiteState(
        folder, "north", terms, "01" * 32, {"south": "02" * 32}, [(1.5, 0.25, 4)], [0.0] * len(RDP_ORDERS)
    )
    state.save_update(b"an update", context="context", round=1, repeats=0)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    platform.node = lambda: "example"
    machine.packages = lambda: {"torch": torch.__version__}
    names = sys.argv[2:]
    sys.argv = ["make.py"]
    with tempfile.TemporaryDirectory(prefix="example-") as scratch:
        os.chdir(scratch)
        make()
        site_state(Path("experiments/runs/.site"))
        for path in Path("experiments/runs").iterdir():
            if names and path.name.partition("_")[0] not in names:
                shutil.rmtree(path)
        shutil.copytree("experiments/runs", target, ignore=shutil.ignore_patterns(".lock"))
