"""Exporting a run's checkpoint. The folder is written atomically, and so is an upload to the Hub."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.objectives import OBJECTIVES
from trainkit.experiment.reopen import open_trained
from trainkit.exporters import gguf, litert, onnx, peft, pipeline, plain, transformers
from trainkit.exporters.base_licence import base_model, is_hub_name
from trainkit.exporters.hub_upload import Upload, repository_in
from trainkit.exporters.model_card import as_text, data_held, licence_note, model_card
from trainkit.exporters.source import Source
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.locate import PathLike

# Default: the first format that supports the model.
FORMATS = {
    "transformers": transformers.FORMAT,
    "pipeline": pipeline.FORMAT,
    "plain": plain.FORMAT,
    "peft": peft.FORMAT,
    "onnx": onnx.FORMAT,
    "gguf": gguf.FORMAT,
    "litert": litert.FORMAT,
}
_DOWNLOAD = 'from huggingface_hub import snapshot_download\n\nfolder = snapshot_download("{}")\n\n'


def export(
    run: PathLike | None,
    out: PathLike,
    checkpoint: str | int = "default",
    *,
    adapter: bool = False,
    dtype: str | None = None,
    runs: PathLike | None = None,
    format: str | None = None,
    trainable: Sequence[str] | None = None,
    threshold: float | Mapping[str, float] | None = None,
    public: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """What `trainkit export` does. `adapter` writes LoRA adapters by themselves, as peft loads them.

    `format` may be "onnx", "gguf" or "litert". `trainable` has the patterns of what a LiteRT model may train.
    `threshold` is the probability above which a class or a tag is predicted.
    `out` may be hf://OWNER/NAME. That repository is private unless `public`, and has no files yet unless `replace`.
    """
    if not (repository := repository_in(out)):
        if public or replace:
            raise InputError("--public and --replace are for --out hf://OWNER/NAME. Leave them out.")
        target = _unused_folder(out)
    if format not in (None, *FORMATS):
        raise InputError(f"--format should be onnx, gguf or litert, not {format}. For safetensors, leave it out.")
    if adapter and format not in (None, "peft"):
        raise InputError(f"A {format} export has the adapters merged in. Leave out --adapter.")
    folder = open_trained(run, runs, trust_code=False)
    config = load_config(folder.config)
    name = format or ("peft" if adapter else next(name for name in FORMATS if not FORMATS[name].refusal(config)))
    if refusal := (chosen := FORMATS[name]).refusal(config):
        raise InputError(f"{folder.id}: {refusal}")
    if (dtype := dtype or chosen.dtypes[0]) not in chosen.dtypes:
        raise InputError(f"--dtype should be {' or '.join(chosen.dtypes)} for a {name} export, not {dtype}.")
    if trainable and not chosen.learns:
        raise InputError(f"--trainable is for --format litert. A {name} export does not train.")
    if threshold is not None and not OBJECTIVES[config.task_kind].head:
        raise InputError("A threshold is for a model with two classes or with tags. Leave it out.")
    patterns = [trainable] if isinstance(trainable, str) else list(trainable or []) or None
    if repository and name == "peft" and not is_hub_name(config.model.pretrained or ""):
        raise InputError("Adapters on the Hub need a base model that is there too. Leave out --adapter to merge them.")
    upload = Upload(repository, public, replace) if repository else None
    base = base_model(config.model.to_dict()) if upload else None

    def write(found: Checkpoint) -> dict[str, Any]:
        source = Source(folder, found, config, dtype, target, patterns, threshold)
        rule = source.head.decision_rule() if source.head else ""
        holds = data_held(source, chosen)
        files.make_folder(target.parent)
        files.remove_abandoned(target.parent)
        with files.replacing(target) as scratch:
            scratch.mkdir()
            written = chosen.write(source, scratch)
            usage, notes = (
                (written.usage, f"{written.notes}\n\n{written.check}\n\n") if written else (chosen.usage(config), "")
            )
            if repository:
                usage = _DOWNLOAD.format(repository) + usage
            notes += f"{as_text(rule)}\n\n" if rule else ""
            card = model_card(folder, found, chosen, usage, f"{notes}{holds}\n\n", base)
            (scratch / "README.md").write_bytes(card.encode())
            if target.exists():
                target.rmdir()  # Windows cannot rename a folder onto an existing one
        check = {"check": written.check, "difference": written.difference} if written else {}
        return found.result() | {"usage": usage, "holds": holds} | check | ({"decision": rule} if rule else {})

    with ExitStack() as stack:
        if upload:
            target = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trainkit-")), "export")
        result = folder.store.read(checkpoint, write) | {"out": str(target)}
        written = sorted(path.relative_to(target).as_posix() for path in target.rglob("*") if path.is_file())
        if upload:
            result |= upload.send(target, written, f"Export step {result['step']} of {folder.id}")
            result |= {"out": f"hf://{repository}"} | ({"licence": licence_note(base)} if base else {})
    origin = {"run_id": folder.id, "run_dir": str(folder.path), "state": folder.state}
    return origin | result | {"format": name, "files": written}


def _unused_folder(out: PathLike) -> Path:
    files.refuse_url(out, "--out", _upload_advice(out))
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target == Path.cwd()):
        raise InputError(f"{out} is in use, and an export overwrites nothing. Name a new or an empty folder.")
    return target


def _upload_advice(url: PathLike) -> str:
    on_hub = re.fullmatch(
        r"(?:hf:|https?:/+(?:huggingface|hf)\.co/)(?:models/)?([\w.-]+/[\w.-]+)/?", os.fspath(url).replace("\\", "/")
    )
    repository = on_hub[1] if on_hub else "OWNER/NAME"
    return f"Export to a folder with --out DIR, or to the Hub with --out hf://{repository}"
