"""What an export reveals of the data that its model was trained on."""

from trainkit.base import units
from trainkit.data import labelled
from trainkit.data.labelled import Processor
from trainkit.data.table.columns import Column, common_shares
from trainkit.experiment.run_data import has_protected_data
from trainkit.exporters.source import ExportFormat, Source
from trainkit.runs.folder import BASE, RunFolder

_TOKENIZERS = {"char": "the characters that occur in the text", "bpe": "a tokenizer learnt from the text"}


def data_held(source: Source, export_format: ExportFormat) -> str:
    """One sentence, for the terminal and the model card."""
    config = source.config
    assets = source.checkpoint.assets()
    parts = ["the trained weights, which can memorise examples"]
    if labelled.FILE in assets:
        parts += _of_processor(Processor.from_assets(assets), export_format.has_labels_file)
    elif config.data.tokenizer in _TOKENIZERS and not config.task:
        parts.append(_TOKENIZERS[config.data.tokenizer])
    elif config.data.tokenizer and (source.run.path / BASE).exists():
        parts.append("the base run's tokenizer, which may be learnt from that run's text")
    parts.append(f"in its card, {_in_card(source.run)}")
    return f"Of the data, this export holds: {'; '.join(parts)}."


def _in_card(run: RunFolder) -> str:
    if has_protected_data(run):
        return "the validation metrics and the data files' names"
    if not run.manifest["data"]["sources"]:
        return "the validation metrics and a hash of the data"
    return "the validation metrics and the data files' names and hashes"


def _of_processor(processor: Processor, has_labels_file: bool) -> list[str]:
    how = processor.preprocessing
    parts = []
    if processor.labels:
        parts.append(units.plural(len(processor.labels), "class name"))
    if "target" in how:
        parts.append("the target's mean and deviation")
    if processor.columns:
        parts += _of_columns(processor.columns, has_labels_file)
    elif not processor.pretrained and any(how["mean"]):
        parts.append("the pixels' mean and deviation")
    if how.get("ranges") and has_labels_file:
        parts.append("the pixels' range")
    return parts


def _of_columns(columns: list[Column], has_labels_file: bool) -> list[str]:
    parts = ["the column names"]
    if categories := sum(bool(name) for column in columns for name in column.get("categories", [])):
        shares = ", and the shares of the common ones" if has_labels_file and any(map(common_shares, columns)) else ""
        parts.append(f"every category's name, however rare ({categories:,} in all){shares}")
    date_parts = [part for column in columns for part in column.get("parts", {}).values()]
    if numbers := [column for column in columns if "mean" in column] + date_parts:
        figures = ["mean", "deviation"]
        if has_labels_file and any("range" in number for number in numbers):
            figures.append("lowest and highest value")
        if any("edges" in number for number in numbers):
            figures.append("bin edges, which can be single rows' values")
        parts.append(f"each {'number and date' if date_parts else 'number'} column's {', '.join(figures)}")
    return parts
