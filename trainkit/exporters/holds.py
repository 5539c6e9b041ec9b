"""What an export reveals of the data that its model was trained on."""

from trainkit.data import fitted
from trainkit.experiment.run_data import has_protected_data
from trainkit.exporters.source import ExportFormat, Source
from trainkit.runs.folder import BASE, RunFolder
from trainkit.tasks.heads.base import head_class

_TOKENIZERS = {"char": "the characters that occur in the text", "bpe": "a tokenizer learnt from the text"}


def data_held(source: Source, export_format: ExportFormat) -> str:
    """For the terminal and the model card."""
    config = source.config
    assets = source.checkpoint.assets()
    parts = ["the trained weights, which can memorise examples"]
    if fitted.FILE in assets:
        stored = fitted.Fitted.from_assets(assets)
        parts += head_class(config.task_kind)(stored, config).learnt_from_data()
        parts += stored.preprocessor.learnt_from_data(export_format.has_labels_file)
    elif config.data.tokenizer in _TOKENIZERS and not config.task:
        parts.append(_TOKENIZERS[config.data.tokenizer])
    elif config.data.tokenizer and (source.run.path / BASE).exists():
        parts.append("the base run's tokenizer, which may be learnt from that run's text")
    parts.append(f"in its card, {_in_card(source.run)}")
    held = f"Of the data, this export holds: {'; '.join(parts)}."
    if config.splits_off_sample:
        held += " All but the weights come from the validation set, which epsilon does not protect."
    return held


def _in_card(run: RunFolder) -> str:
    if has_protected_data(run):
        return "the validation metrics and the data files' names"
    if not run.manifest["data"]["sources"]:
        return "the validation metrics and a hash of the data"
    return "the validation metrics and the data files' names and hashes"
