"""An export's model card: how to load the model, where it came from, and what it reveals of its data."""

import html
import re
from collections.abc import Mapping
from typing import Any

from trainkit.base import units
from trainkit.base.console import escape_controls
from trainkit.config.load import load_config
from trainkit.config.published import published, without_paths
from trainkit.config.yaml_text import dump_yaml
from trainkit.data import fitted
from trainkit.data.encoder import tagging
from trainkit.experiment.run_data import has_protected_data
from trainkit.exporters.base_licence import Base, is_hub_name
from trainkit.exporters.source import ExportFormat, Source
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import BASE, RunFolder
from trainkit.tasks.heads.base import head_class

_TOKENIZERS = {"char": "the characters that occur in the text", "bpe": "a tokenizer learnt from the text"}


def model_card(
    run: RunFolder, checkpoint: Checkpoint, export_format: ExportFormat, usage: str, notes: str, origin: Base | None
) -> str:
    """It is made to be published, so it holds names and hashes, and no path, host, note or password.

    `origin` is looked up only for an upload, since that may need the network.
    """
    manifest = run.manifest
    info = checkpoint.info()
    receipt = checkpoint.receipt()
    config = info["config"]
    metrics = info["figures"]
    model = config.get("model", {})
    base = model.get("pretrained")
    head: dict[str, Any] = {"tags": ["trainkit"], **export_format.card_header(load_config(config))}
    if base and is_hub_name(base):
        head["base_model"] = base
    if origin:
        head |= ({"base_model": origin.hub_name} if origin.hub_name else {}) | origin.licence
        notes = f"{as_text(licence_note(origin))}\n\n{notes}"
    source: Mapping[str, Any] = manifest["learner"]["source"] if "learner" in manifest else {}
    data_hashes = {f"SHA-256 of data.{key}": files["sha256"] for key, files in manifest["data"]["sources"].items()}
    data_hashes["Dataset revision"] = receipt["datasetRevision"]
    if has_protected_data(run):
        data_hashes.clear()
        config.get("data", {}).pop("sha256", None)
    provenance = {
        "Run": f"{manifest['run_id']} ({manifest['kind']})",
        "Round" if manifest["kind"] == "federated" else "Step": info["step"],
        "Saved": info["saved_at"],
        "SHA-256 of the checkpoint": info["weights_sha256"],
        "Deployed run": source.get("run_id"),
        "SHA-256 of the deployed weights": source.get("weights_sha256"),
        "Base model": without_paths(base),
        "Base revision": model.get("revision"),
        "SHA-256 of the base": model.get("sha256"),
        **data_hashes,
        "Reviewed samples seen": receipt["reviewedSamplesSeen"] or None,
        "Code commit": manifest["code_commit"] + (" with changes" if manifest["code_dirty"] else ""),
        "Versions": f"trainkit {manifest['trainkit']}, torch {manifest['torch']}",
        **{name: f"{value:.6g}" for name, value in metrics.items() if value is not None},
    }
    if parent := manifest.get("parent"):  # this run was trained on the validation set too
        own = parent["figures"].items()
        provenance["Refit of"] = parent["run_id"]
        provenance |= {f"{name} of that run": f"{value:.6g}" for name, value in own if value is not None}
    rows = "".join(
        f"| {as_text(name)} | {as_code(value)} |\n" for name, value in provenance.items() if value is not None
    )
    shown = dump_yaml(published(config))
    made = f"fine-tuned from {as_text(without_paths(base))}" if base else "trained from scratch"
    if source:
        made += " and then updated from reviewed samples"
    config_fence = _backticks_for(shown, 3)
    usage_fence = _backticks_for(usage, 3)
    return (
        f"---\n{dump_yaml(head)}---\n\n# {as_text(without_paths(config['name']))}\n\n"
        f"A model of {units.count(manifest['parameters'])} parameters, {made} with trainkit.\n\n"
        f"With this folder's path as `folder`:\n\n{usage_fence}python\n{usage}\n{usage_fence}\n\n{notes}"
        f"## Provenance\n\n| | |\n|---|---|\n{rows}\n## Config\n\n{config_fence}yaml\n{shown}{config_fence}\n"
    )


def licence_note(base: Base) -> str:
    name = f"The base model, {base.hub_name}," if base.hub_name else "The base model"
    if base.licence_name:
        return f"{name} has the licence {base.licence_name}."
    return f"{name} has no known licence. Check its terms before you use or share this model."


def as_text(text: str) -> str:
    """Escaped, so that Markdown shows it as it is. An underscore within a word marks nothing."""
    escaped = html.escape(escape_controls(text), quote=False)
    return re.sub(r"[\\`*\[\]#|~$:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escaped)


def as_code(value: object) -> str:
    """Inline code, for a table cell."""
    text = escape_controls(str(value)).replace("|", r"\|")
    ticks = _backticks_for(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _backticks_for(text: str, fewest: int) -> str:
    """A fence of more backticks than the text has in a row."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def data_held(source: Source, export_format: ExportFormat) -> str:
    """What the export reveals of the data that its model was trained on, for the terminal and the card."""
    config = source.config
    assets = source.checkpoint.assets()
    parts = ["the trained weights, which can memorise examples"]
    if fitted.FILE in assets:
        stored = fitted.Fitted.from_assets(assets)
        parts += head_class(config.task_kind)(stored, config).learnt_from_data()
        parts += stored.preprocessor.learnt_from_data(export_format.has_labels_file)
    elif tagging.FILE in assets:
        parts.append(units.plural(len(tagging.Tagging.from_assets(assets).labels), "label name"))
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
