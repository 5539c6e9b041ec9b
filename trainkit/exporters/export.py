"""Exporting a run's checkpoint. The folder is written atomically."""

from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.experiment.reopen import open_trained
from trainkit.exporters import peft, pipeline, plain, transformers
from trainkit.exporters.model_card import model_card
from trainkit.exporters.source import Source
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.locate import PathLike

# Default: the first format that supports the model.
FORMATS = {"transformers": transformers.FORMAT, "pipeline": pipeline.FORMAT, "plain": plain.FORMAT, "peft": peft.FORMAT}


def export(
    run: PathLike | None,
    out: PathLike,
    checkpoint: str | int = "default",
    *,
    adapter: bool = False,
    dtype: str = "float32",
    runs: PathLike | None = None,
) -> dict[str, Any]:
    """What `trainkit export` does. `adapter` writes LoRA adapters by themselves, as peft loads them."""
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target == Path.cwd()):
        raise InputError(f"{out} is in use, and an export overwrites nothing. Name a new or an empty folder.")
    folder = open_trained(run, runs, trust_code=False)
    config = load_config(folder.config)
    name = "peft" if adapter else next(name for name, one in FORMATS.items() if not one.refusal(config))
    if refusal := (chosen := FORMATS[name]).refusal(config):
        raise InputError(f"{folder.id}: {refusal}")
    if dtype not in chosen.dtypes:
        raise InputError(f"--dtype should be {' or '.join(chosen.dtypes)} for a {name} export, not {dtype}.")

    def write(found: Checkpoint) -> dict[str, Any]:
        files.make_folder(target.parent)
        files.remove_abandoned(target.parent)
        with files.replacing(target) as scratch:
            scratch.mkdir()
            chosen.write(Source(folder, found, config, dtype, target), scratch)
            (scratch / "README.md").write_bytes(model_card(folder.manifest, found, chosen).encode())
            if target.exists():
                target.rmdir()  # Windows cannot rename a folder onto an existing one
        return found.result()

    result = folder.store.read(checkpoint, write)
    written = sorted(path.relative_to(target).as_posix() for path in target.rglob("*") if path.is_file())
    origin = {"run_id": folder.id, "run_dir": str(folder.path), "state": folder.state}
    return origin | result | {"out": str(target), "format": name, "files": written, "usage": chosen.usage(config)}
