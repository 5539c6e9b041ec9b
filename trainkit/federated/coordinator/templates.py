"""The two templates of jobs made by ticket, as ordinary configs."""

import glob
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError, suggestion
from trainkit.config.examples import examples_folder
from trainkit.config.load import absolute, load_config
from trainkit.config.schema import Config
from trainkit.federated.protocol.tickets import CreateJob

VAL_SIZE = 2000  # validation examples
CONTEXT = 8
_EXAMPLE_CONFIGS = {"mnist_mlp": "mnist_mlp.yaml", "char_lm": "shakespeare.yaml"}
# The SHA-256 of the templates' own data, which anyone can download.
PUBLISHED = {
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",  # Tiny Shakespeare
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",  # train-images-idx3-ubyte.gz
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",  # train-labels-idx1-ubyte.gz
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",  # t10k-images-idx3-ubyte.gz
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",  # t10k-labels-idx1-ubyte.gz
}

TemplateData = dict[str, dict[str, str]]  # by template: the `data` keys that replace its download


def config_of(ticket: CreateJob, template_data: TemplateData) -> Config:
    download = load_config(examples_folder() / _EXAMPLE_CONFIGS[ticket.template]).data.to_dict()
    published = {key: download[key] for key in ("path", "sha256", "labels") if key in download}
    source = template_data.get(ticket.template) or published
    model: dict[str, Any] = {"kind": "mlp", "hidden": ticket.hidden, "he_init": True}
    if ticket.template == "char_lm":
        data = {"kind": "text", "val_size": VAL_SIZE + CONTEXT}
        model |= {"context": CONTEXT}
    else:
        data = {"kind": "images", "val_size": VAL_SIZE, "standardise": False}
    rules = ticket.model_dump(
        include={"shards", "k", "local_steps", "aggregator", "outer_lr", "outer_momentum", "compress", "deadline"}
    )
    return load_config(
        {
            "name": ticket.job,
            "seed": ticket.seed or 0,
            "device": "cpu",
            "data": data | source,
            "model": model,
            "optim": {"kind": "sgd", "lr": ticket.lr, "schedule": "constant", "warmup": 0, "clip": 0},
            "train": {"batch": ticket.batch, "micro_batch": 1000, "eval_examples": VAL_SIZE},
            "federated": rules | {"rounds": ticket.target_rounds, "volunteers": ticket.k},
        }
    )


def template_data_of(options: list[str]) -> TemplateData:
    """From `--data TEMPLATE=PATH`."""
    found = {}
    for option in options:
        template, _, location = option.partition("=")
        if template not in _EXAMPLE_CONFIGS or not location:
            near = suggestion(template, _EXAMPLE_CONFIGS) if location else ""
            raise InputError(f"--data {option} should be char_lm=PATH or mnist_mlp=PATH.{near}")
        path = Path(absolute(location, Path.cwd()))
        if not path.exists():
            raise InputError(f"--data {option}: there is nothing at {path}.")
        found[template] = _mnist_paths(path) if template == "mnist_mlp" else {"path": str(path)}
    return found


def _mnist_paths(path: Path) -> dict[str, str]:
    """The `data` keys for MNIST's folder or its image file, with the labels beside it. Any other path is used as is."""
    candidates = (
        sorted(path.glob("*images*idx3*"), key=lambda file: "train" not in file.name) if path.is_dir() else [path]
    )
    if not candidates or "idx3" not in candidates[0].name:
        return {"path": str(path)}
    images = candidates[0]
    prefix = images.name.partition("images")[0]
    labels = sorted(images.parent.glob(f"{glob.escape(prefix)}labels*idx1*"))
    if not labels:
        raise InputError(f"There are no labels beside {images}. Put its labels-idx1 file into the same folder.")
    return {"path": str(images), "labels": str(labels[0])}
