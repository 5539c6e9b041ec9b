"""A run's own copy of the user's code, and whether it may be run."""

from collections.abc import Mapping
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sha256_file
from trainkit.base.user_code import Code, load_code
from trainkit.config.schema import Config
from trainkit.data.transformers_files import TransformersFiles
from trainkit.runs.folder import UNTRUSTED, RunFolder

FOLDER = "code"  # in a run
FUNCTIONS = "functions"  # in a run, with a folder for each of `Config.functions`


def code_of(run: RunFolder, config: Config, spec: str) -> Code:
    """What `config` names as `spec`. It comes from the run's copy: editing the original changes no run."""
    if spec == config.code:
        return _from_copy(run, spec, FOLDER, run.manifest["code_sha256"])
    if spec in (kept := run.manifest.get("functions", {})):
        return _from_copy(run, spec, function_folder(config, spec), kept[spec])
    return _named_later(run, spec)


def all_code_of(run: RunFolder, config: Config) -> tuple[Code | None, dict[str, Code]]:
    """Its task or model, and its functions."""
    code = code_of(run, config, config.code) if config.code else None
    return code, {spec: code_of(run, config, spec) for spec in config.functions}


def function_folder(config: Config, spec: str) -> str:
    """It is named after a score's function, and after the key of any other."""
    keys = (key for key, named in config.own_parts.items() if named == spec)
    return f"{FUNCTIONS}/{next(keys, spec.rpartition(':')[2])}"


def _named_later(run: RunFolder, spec: str) -> Code:
    _refuse_untrusted(run, spec)
    return load_code(spec)


def _refuse_untrusted(run: RunFolder, spec: str, folder: str = "") -> None:
    if (run.path / UNTRUSTED).exists():
        raise InputError(
            f"{run.id} came from a mirror, and would run the code {spec} (see {run.path / folder}). "
            "If you trust where it came from, add --trust-code."
        )


def _from_copy(run: RunFolder, spec: str, folder: str, recorded_sha256: str | None) -> Code:
    _refuse_untrusted(run, spec, folder)
    kept = {name: sha256 for name, sha256 in run.manifest["copies"].items() if name.startswith(f"{folder}/")}
    for name, sha256 in kept.items():
        if not (run.path / name).is_file() or sha256_file(run.path / name) != sha256:
            raise TrainkitError(
                f"{run.path / name} is not the code that the run started with. Restore it, or start a new run."
            )
        original = _original(spec, name, folder)
        if original.is_file() and sha256_file(original) != sha256:
            say(f"{original} has changed since the run started. Using the run's own copy.")
    code = load_code(spec, run.path / folder)
    if code.sha256 != recorded_sha256:
        say(f"{spec} has changed since the run started, and a run keeps no copy of an installed module.")
    return code


def originals(spec: str | None, copies: Mapping[str, str], folder: str = FOLDER) -> list[Path]:
    """The user's files of which a run has a copy, unless they were edited since. `copies` are the manifest's."""
    if spec is None:
        return []
    hashes = {_original(spec, name, folder): sha256 for name, sha256 in copies.items() if name.startswith(f"{folder}/")}
    return [path for path, sha256 in hashes.items() if path.is_file() and sha256_file(path) == sha256]


def _original(spec: str, copy_name: str, folder: str) -> Path:
    return Path(spec.rpartition(":")[0]).parent / copy_name.removeprefix(f"{folder}/")


def register_code_of(run: RunFolder, assets: Mapping[str, bytes]) -> None:
    """The custom code of its pretrained model, if that has any. It was trusted when the run was started here."""
    if files := TransformersFiles.from_assets(assets):
        files.register_code(f"{run.id}, which came from a mirror,", not (run.path / UNTRUSTED).exists())


def trust(run: RunFolder) -> None:
    (run.path / UNTRUSTED).unlink(missing_ok=True)
