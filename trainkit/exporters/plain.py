"""Any model, as safetensors with what `trainkit.load` needs to build it: its settings, its assets and its code."""

import shutil
from pathlib import Path

from trainkit.base import files
from trainkit.experiment import plain_export, run_code
from trainkit.exporters.source import ExportFormat, Source, check_written
from trainkit.hub.weights import Weights
from trainkit.runs.checkpoint import WEIGHTS
from trainkit.training.tensor_files import write_tensors


def _write(source: Source, folder: Path) -> None:
    checkpoint = source.checkpoint
    if source.config.model.is_partial:
        write_tensors(folder / WEIGHTS, weights := source.model.weights)
    else:
        shutil.copyfile(checkpoint.path / WEIGHTS, folder / WEIGHTS)
        weights = Weights.in_files(checkpoint.path / WEIGHTS)
    settings = files.json_bytes(plain_export.plain_config(source.config, checkpoint.info()))
    for name, content in (source.assets | {plain_export.FILE: settings}).items():
        (folder / name).write_bytes(content)
    for name in source.run.manifest["copies"]:
        if name.startswith(f"{run_code.FOLDER}/"):
            files.copy(source.run.path / name, folder / name)
    check_written(Weights.in_files(folder / WEIGHTS), weights, weights)


FORMAT = ExportFormat(
    _write,
    refusal=lambda _: None,
    usage=lambda _: (
        """import trainkit

model = trainkit.load(folder)  # if the folder has code/, read that first, and add trust_code=True"""
    ),
)
