"""A network that transformers built, with its preprocessing, as `pipeline` or SentenceTransformer loads it."""

from pathlib import Path

import torch

from trainkit.base.devices import DTYPES
from trainkit.base.extras import quiet_transformers
from trainkit.config.schema import Config
from trainkit.experiment.pretrained import save_as_transformers
from trainkit.exporters.source import ExportFormat, Source, check_written
from trainkit.models.families import family_of
from trainkit.training.calibration import as_asset

# By data.kind. Any other kind is a language model's.
_PIPELINES = {
    "images": "image-classification",
    "table": "text-classification",
    "audio": "automatic-speech-recognition",
    "entities": "token-classification",
    "pairs": "sentence-similarity",
}


def _write(source: Source, folder: Path) -> None:
    model = save_as_transformers(source.run, source.checkpoint, folder, source.dtype)
    if source.head:  # its scale and its offsets are in the weights
        decisions = {name: value for name, value in source.head.calibration.items() if name not in ("scale", "offsets")}
        for name, content in as_asset(decisions).items():
            (folder / name).write_bytes(content)
    with quiet_transformers():
        written = type(model.network).from_pretrained(folder, dtype=getattr(torch, source.dtype)).state_dict()
    check_written(written, expected := model.network.state_dict(), expected)


def pipeline_of(config: Config) -> str:
    return _PIPELINES.get(config.data.kind, "text-generation")


def _usage(config: Config) -> str:
    if config.task_kind == "embedding":
        return "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder)"
    options = ""
    if config.task_kind == "entities":  # with a stride, a long text is read in windows and not cut
        options = f', aggregation_strategy="simple", stride={config.model.context // 4}'
    return f'from transformers import pipeline\n\nmodel = pipeline("{pipeline_of(config)}", folder{options})'


FORMAT = ExportFormat(
    _write,
    refusal=lambda config: None if family_of(config).from_pretrained else "transformers did not build this model.",
    usage=_usage,
    dtypes=DTYPES,
    card_header=lambda config: {
        "library_name": "sentence-transformers" if config.task_kind == "embedding" else "transformers",
        "pipeline_tag": pipeline_of(config),
    },
)
