"""A LiteRT file that infers, trains, saves and restores on a device."""

from pathlib import Path

from trainkit.base.extras import require_extra
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.exporters.source import ExportFormat, Source, Written


def _write(source: Source, folder: Path) -> Written:
    require_extra("litert", "A LiteRT export")
    from trainkit.exporters.litert.folder import write_litert

    return write_litert(source, folder)


def _refusal(config: Config) -> str | None:
    if OBJECTIVES[config.task_kind].head:
        return None
    return (
        "A LiteRT export is for classifiers and regressors with model.kind mlp or cnn. "
        "Leave out --format for safetensors, or for a language model use --format gguf."
    )


FORMAT = ExportFormat(_write, _refusal, learns=True)
