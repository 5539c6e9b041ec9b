"""Fetching a model from the Hugging Face Hub into its cache. The config is checked before any weights are fetched."""

import fnmatch
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.hub.stored import CONFIG, SMALL_FILES, WEIGHTS, StoredModel, read_folder, small_files, weight_files


def from_hub(name: str, revision: str | None) -> StoredModel:
    """Files are asked for by name, as transformers does, since some mirrors of the Hub cannot list a repository."""
    with disable_progress_bars():
        with _explained(name, revision):
            folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
        is_pinned = re.fullmatch(r"[0-9a-f]{40}", revision or "")
        if not (is_pinned and _has_weights(folder)):  # a commit never changes, so a cached one needs no network
            _download(name, folder, SMALL_FILES)
            _download(name, folder, [file for file in small_files(folder, name) if file not in SMALL_FILES])
    if missing := [file for file in weight_files(folder, name) if not (folder / file).exists()]:
        say(f"Downloading {name} from the Hugging Face Hub.")
        _download(name, folder, missing)
    return read_folder(folder, name, folder.name)  # the cache names a snapshot by its commit


def _has_weights(folder: Path) -> bool:
    return any(folder.glob(f"{WEIGHTS}*"))


def _download(name: str, folder: Path, patterns: list[str]) -> None:
    """Those of the files that the snapshot's commit has. Offline, a snapshot with weights is taken as it is."""
    commit = folder.name
    may_be_offline = _has_weights(folder) and not any(pattern.endswith(".safetensors") for pattern in patterns)

    def one(file: str) -> None:
        try:
            if try_to_load_from_cache(name, file, revision=commit) is None:  # the cache also remembers what is absent
                hf_hub_download(name, file, revision=commit)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if _status(error) != 404 and not (may_be_offline and _status(error) is None):
                raise

    with _explained(name, commit, is_known=True), ThreadPoolExecutor(8) as threads:
        files = [pattern for pattern in patterns if "*" not in pattern]
        for pattern in set(patterns) - set(files):
            files += [
                file for file in fnmatch.filter(list_repo_files(name, revision=commit), pattern) if "/" not in file
            ]
        list(threads.map(one, files))


@contextmanager
def _explained(name: str, revision: str | None, is_known: bool = False) -> Iterator[None]:
    """`is_known` says that the Hub has already answered for this model."""
    try:
        yield
    except errors.RemoteEntryNotFoundError:
        raise InputError(
            f"There is no run or folder {name}, and the Hub has no {CONFIG} for it. Check the name. "
            "A peft adapter must first be merged into its base model."
        ) from None
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"There is no run or folder {name}, and the Hub has no such model{f' at {revision}' if revision else ''}. "
            "For a private one, set HF_TOKEN."
        ) from None
    except Exception as error:  # a broken transfer raises from the HTTP client, from Xet, or from a size check
        status = _status(error)
        problem = first_line(error.__cause__ or error)
        if is_known or not isinstance(error, errors.LocalEntryNotFoundError | errors.HfHubHTTPError):
            raise TrainkitError(
                f"The download of {name} from the Hugging Face Hub broke off ({problem}). "
                "Check the network and the free disk space, and run the command again."
            ) from None
        if status:
            raise (InputError if status < 429 else TrainkitError)(
                f"There is no run or folder {name}, and the Hub answers {status} for it. Check the name, and HF_TOKEN."
            ) from None
        raise TrainkitError(
            f"There is no run or folder {name}, and it cannot be fetched from the Hugging Face Hub "
            f"({problem}). With no network, give a folder that holds it."
        ) from None


def _status(error: BaseException) -> int | None:
    failed = error if hasattr(error, "response") else error.__cause__
    return getattr(getattr(failed, "response", None), "status_code", None)
