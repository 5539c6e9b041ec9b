"""Making an experiment's run folder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import cast

from trainkit.base.hashing import sha256_bytes
from trainkit.data import choose_split
from trainkit.experiment import run_data
from trainkit.experiment.build import Experiment
from trainkit.experiment.reopen import names_run
from trainkit.experiment.run_code import FOLDER, function_folder, originals
from trainkit.runs.create import create_run
from trainkit.runs.folder import BASE
from trainkit.runs.manifest import DataRecord, Manifest
from trainkit.runs.metrics import to_records
from trainkit.runs.mirrors.mirror import check_place


def create_run_folder(experiment: Experiment, root: Path, entries: Manifest, config_files: Sequence[Path] = ()) -> Path:
    """Make the run's folder, with its data and its code. `entries` go into the manifest."""
    config = experiment.config
    if config.mirror:
        check_place(config.mirror, root)
    sources = experiment.inputs.sources
    code = experiment.inputs.code
    contents = run_data.source_copies(sources)
    contents |= {f"data/{name}": content for name, content in experiment.prepared.assets.items()}
    split = experiment.prepared.split
    if split and config.data.split:
        contents[f"data/{choose_split.FILE}"] = split.to_bytes()
    contents |= {f"{FOLDER}/{name}": content for name, content in (code.files if code else {}).items()}
    functions = {function_folder(config, spec): function for spec, function in experiment.inputs.functions.items()}
    for folder, function in functions.items():
        contents |= {f"{folder}/{name}": content for name, content in function.files.items()}
    copies = {name: sha256_bytes(content) for name, content in contents.items() if isinstance(content, bytes)}
    data_paths = [file.path for files in sources.values() for file in files]
    if (base := experiment.inputs.base) and names_run(config.model.pretrained, None):
        contents[BASE] = base.files[0]
        copies[BASE] = base.sha256
        data_paths.append(base.files[0].parent)
    data = {"revision": experiment.prepared.revision, **experiment.prepared.sizes, "sources": run_data.summary(sources)}
    if split:
        data["split"] = {"kind": split.kind, "description": split.description, "has_folds": bool(split.folds)}
    manifest: Manifest = {
        "parameters": experiment.size.parameters,
        "data": cast(DataRecord, data),
        "code_sha256": code.sha256 if code else None,
        "binding": asdict(experiment.binding),
        "copies": copies,
        "attempts": [],
        "declared_metrics": to_records(experiment.task.declared_metrics),
    }
    used_files = [*config_files, *originals(config.code, copies)]
    if functions:
        manifest["functions"] = {function.spec: function.sha256 for function in functions.values()}
        used_files += [path for folder, own in functions.items() for path in originals(own.spec, copies, folder)]
    if config.data.chat_template:
        used_files.append(Path(config.data.chat_template))
    return create_run(
        root, config.name, config.seed, config.to_dict(), manifest | entries, contents, used_files, data_paths
    )
