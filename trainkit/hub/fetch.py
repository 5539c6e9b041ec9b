"""Fetching a model from the Hugging Face Hub into its cache. The config is checked before any weights are fetched."""

import re
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.hub.stored import SMALL_FILES, WEIGHTS, StoredModel, read_folder, small_files, weight_files


def from_hub(name: str, revision: str | None) -> StoredModel:
    with disable_progress_bars():
        folder = (is_cached := _cached(name, revision)) or _download(name, revision, SMALL_FILES)
        if (small := small_files(folder, name)) != SMALL_FILES and not is_cached:
            folder = _download(name, revision, small)
    if missing := [file for file in weight_files(folder, name) if not (folder / file).exists()]:
        say(f"Downloading {name} from the Hugging Face Hub.")
        folder = _download(name, revision, [*small, *missing], is_known=True)
    return read_folder(folder, name, folder.name)  # the cache names a snapshot by its commit


def _cached(name: str, revision: str | None) -> Path | None:
    """A commit never changes, so one that is fully cached needs no network."""
    if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return None
    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES, local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
    return folder if any(folder.glob(f"{WEIGHTS}*")) else None


def _download(name: str, revision: str | None, files: list[str], is_known: bool = False) -> Path:
    """`is_known` says that the Hub has already answered for this model."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise InputError(
            f"There is no run or folder {name}, and the Hub has no such model{f' at {revision}' if revision else ''}. "
            "For a private one, set HF_TOKEN."
        ) from None
    except Exception as error:  # a broken transfer raises from the HTTP client, from Xet, or from a size check
        cause = error.__cause__ or error
        status, problem = getattr(getattr(cause, "response", None), "status_code", None), first_line(cause)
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
