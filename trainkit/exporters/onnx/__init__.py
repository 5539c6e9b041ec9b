"""A classifier or a regressor as one ONNX graph, with its preprocessing inside."""

from pathlib import Path

from trainkit.base.extras import require_extra
from trainkit.config.schema import Config
from trainkit.exporters.source import ExportFormat, Source, Written
from trainkit.tasks import task_kind
from trainkit.tasks.supervised import Predictor


def _write(source: Source, folder: Path) -> Written:
    require_extra("onnx", "An ONNX export")
    from trainkit.exporters.onnx.model import write_onnx

    assert isinstance(source.loaded, Predictor)
    return write_onnx(source.loaded, folder)


def _refusal(config: Config) -> str | None:
    if issubclass(task_kind(config.task_kind).MODEL, Predictor):
        return None
    return (
        "An ONNX export is for classifiers and regressors. "
        "Leave out --format for safetensors, or for a language model use --format gguf."
    )


FORMAT = ExportFormat(_write, _refusal, has_labels_file=False)
