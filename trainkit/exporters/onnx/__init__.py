"""A model as one ONNX graph, with its preprocessing inside, or with its tokenizer beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainkit.base.extras import require_extra
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.exporters.source import ExportFormat, Source, Written


def _write(source: Source, folder: Path) -> Written:
    require_extra("onnx", "An ONNX export")
    from trainkit.exporters.onnx.encoders import write_embedding, write_entities
    from trainkit.exporters.onnx.model import write_onnx

    writers: dict[str, Callable[[Any, Path], Written]] = {"entities": write_entities, "embedding": write_embedding}
    return writers.get(source.config.task_kind, write_onnx)(source.loaded, folder)


def _refusal(config: Config) -> str | None:
    if OBJECTIVES[config.task_kind].head or config.task_kind in ("entities", "embedding"):
        return None
    return (
        "An ONNX export is for classifiers and regressors, entities and embeddings. "
        "Leave out --format for safetensors, or for a language model use --format gguf."
    )


FORMAT = ExportFormat(_write, _refusal, has_labels_file=False)
