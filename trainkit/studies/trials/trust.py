"""A run from a mirror needs --trust-code. A sweep can do without, since it has the code that the run should hold."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.base.hashing import sha256_bytes, sha256_file
from trainkit.runs.folder import UNTRUSTED, RunFolder

if TYPE_CHECKING:
    from trainkit.experiment.build import Experiment

_IMPORTABLE = (".py", ".pyw", ".pyc", ".so", ".pyd")


def own_code(experiment: "Experiment") -> list[str]:
    """The hash of each file in the experiment's run that Python could run."""
    inputs = experiment.inputs
    contents = [
        content for code in (inputs.code, *inputs.functions.values()) if code for content in code.files.values()
    ]
    contents += [content for name, content in experiment.prepared.assets.items() if _may_run(name)]
    data = [file.sha256 for files in inputs.sources.values() for file in files if _may_run(file.name)]
    return [*map(sha256_bytes, contents), *data]


def trust_if_own(run: RunFolder, own: Collection[str]) -> None:
    """The files themselves are hashed: whoever can write to the mirror can also rewrite the manifest."""
    found = (sha256_file(path) for path in run.path.rglob("*") if _may_run(path.name) and path.is_file())
    if all(sha256 in own for sha256 in found):
        (run.path / UNTRUSTED).unlink(missing_ok=True)


def _may_run(name: str) -> bool:
    from trainkit.data import transformers_files  # that file holds a pretrained model's custom code

    return name == transformers_files.FILE or Path(name).suffix.lower() in _IMPORTABLE
