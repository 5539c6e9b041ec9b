"""Any model, as safetensors with what `trainkit.load` needs to build it: its settings, its assets and its code."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainkit.base import files
from trainkit.config.section import OWN
from trainkit.experiment import plain_export, run_code
from trainkit.exporters.source import ExportFormat, Source, check_written
from trainkit.hub.weights import Weights
from trainkit.runs.checkpoints.checkpoint import WEIGHTS
from trainkit.training.tensor_files import stored_tensors, write_tensors


def _write(source: Source, folder: Path) -> None:
    checkpoint = source.checkpoint
    config = source.config
    weights: Mapping[str, Tensor]
    if config.model.is_partial:
        weights = stored_tensors(source.loaded.model, False) if config.has_own_model else source.model.weights
        write_tensors(folder / WEIGHTS, weights)
    else:
        shutil.copyfile(checkpoint.path / WEIGHTS, folder / WEIGHTS)
        weights = Weights.in_files(checkpoint.path / WEIGHTS)
    settings = files.json_bytes(plain_export.plain_config(config, checkpoint.info()))
    for name, content in (source.assets | {plain_export.FILE: settings}).items():
        (folder / name).write_bytes(content)
    code = [run_code.function_folder(config, spec) for spec in config.model.parts.values()]
    code += [run_code.FOLDER] if config.family == OWN else []
    for name in source.run.manifest["copies"]:
        if name.startswith(tuple(f"{own}/" for own in code)):
            files.copy(source.run.path / name, folder / name)
    check_written(Weights.in_files(folder / WEIGHTS), weights, weights)


FORMAT = ExportFormat(
    _write,
    refusal=lambda _: None,
    usage=lambda _: (
        """import trainkit

model = trainkit.load(folder)  # if the folder has code/ or functions/, read those first, and add trust_code=True"""
    ),
)
