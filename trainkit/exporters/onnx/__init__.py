"""A classifier or a regressor as one ONNX graph, with its preprocessing inside."""

from pathlib import Path

from trainkit.base.extras import require_extra
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.exporters.source import ExportFormat, Source, Written
from trainkit.tasks.predictor import Predictor


def _write(source: Source, folder: Path) -> Written:
    require_extra("onnx", "An ONNX export")
    from trainkit.exporters.onnx.model import write_onnx

    assert isinstance(source.loaded, Predictor)
    return write_onnx(source.loaded, folder)


def _refusal(config: Config) -> str | None:
    if OBJECTIVES[config.task_kind].head:
        return None
    return (
        "An ONNX export is for classifiers and regressors. "
        "Leave out --format for safetensors, or for a language model use --format gguf."
    )


FORMAT = ExportFormat(_write, _refusal, has_labels_file=False)
