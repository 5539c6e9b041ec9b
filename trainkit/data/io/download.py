"""Fetching data: a URL whose content is pinned by a hash, or a data set's files on the Hugging Face Hub.

The Hub's addresses are `hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB]`.
"""

import hashlib
import re
import time
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.data.io.cache import cached

RETRY_DELAYS = (0.5, 1.0, 2.0)  # seconds
TIMEOUT = 20.0  # seconds without data
_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
_DATA = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv|txt|gz|bin|npz|xlsx)$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
_SPLITS = {"path": "train(ing)?", "val_path": "val|valid|validation|dev", "test_path": "test(ing)?"}


def download(location: str, key: str, sha256: str | None) -> Path:
    """The local copy of a URL. The hash is `sha256`, or ends the URL as `#sha256=...` or `#md5=...`."""
    url, _, fragment = location.partition("#")
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"data.{key} is {url}, but only http, https and hf://datasets addresses can be downloaded.")
    pin = re.fullmatch(r"(sha256|md5)=([0-9a-f]{32,64})", f"sha256={sha256}" if sha256 else fragment.lower())
    if pin is None:
        where = "Set data.sha256" if key == "path" else "End it with #sha256=HASH"
        raise InputError(f"data.{key} is a URL, so its content must be pinned. {where}, or give a local file.")
    algorithm, expected = pin.groups()
    last_part = unquote(urlsplit(url).path).rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", last_part).strip(".")[-100:] or "download"

    def build(folder: Path) -> dict[str, Any]:
        _fetch_with_retries(url, folder / name, key)
        with (folder / name).open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
        if found != expected:
            raise InputError(
                f"{url} has the {algorithm} {found}, not {expected}. The file has changed, or the network answered "
                f"with another page. Check the address and the hash, or give a local file: data.{key}=FILE"
            )
        return {"name": name}

    folder, metadata = cached("downloads", pin[0], build, is_private=masked_urls(url) != url)
    return folder / str(metadata["name"])


def _fetch_with_retries(url: str, target: Path, key: str) -> None:
    import httpx

    for delay in (*RETRY_DELAYS, None):
        try:
            return _fetch(url, target)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            cause = f"the server answered {status} {error.response.reason_phrase}"
            is_transient = status in (408, 429) or status >= 500
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error) or type(error).__name__
            is_transient = isinstance(error, httpx.TransportError)
        if delay is None or not is_transient:
            break
        say(f"The download failed ({cause}). Trying again in {delay:g} s.")
        time.sleep(delay)
    raise TrainkitError(
        f"Cannot download {url}: {cause}.\n"
        f"With no network, fetch the file elsewhere and add this to the command: data.{key}=PATH/TO/{target.name}"
    )


def _fetch(url: str, target: Path) -> None:
    import httpx

    headers = {"Accept-Encoding": "identity"}  # the hash is of the file as it is stored
    with httpx.stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as response:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        say(f"Downloading {masked_urls(url)}" + (f" ({units.size(total)})" if total else ""))
        with target.open("wb") as file, Progress("download", total, unit=units.size) as progress:
            for chunk in response.iter_raw():
                progress.advance(file.write(chunk))


def from_hub(location: str, key: str) -> dict[str, Path]:
    """The files in the Hub's cache, by name. `key` is the one under `data`, which says which split is wanted."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    address = _ADDRESS.fullmatch(location)
    if not address:
        raise InputError(f"data.{key} is {location}, and should be like hf://datasets/OWNER/NAME/data/train-*.parquet.")
    name = address[1]
    revision = address[2] and unquote(address[2])
    path = (address[3] or "").strip("/")
    try:
        if _DATA.search(path) and not _WILDCARD.search(path):
            files = [path]
        else:
            files = _chosen(list_repo_files(name, repo_type="dataset", revision=revision), path, key)
        say(f"Fetching {join_names(files, 3)} of {name} from the Hugging Face Hub.")
        with disable_progress_bars():
            found = {file: Path(hf_hub_download(name, file, repo_type="dataset", revision=revision)) for file in files}
    except InputError as error:
        raise InputError(f"data.{key}: {location} {error}") from None
    except errors.GatedRepoError:
        raise InputError(f"The data set {name} is gated. Accept its terms on the Hub, then set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
        raise InputError(f"data.{key}: the Hub has no {location}. For a private data set, set HF_TOKEN.") from None
    except Exception as error:  # a broken transfer raises from the HTTP client, from Xet, or from a size check
        raise TrainkitError(
            f"Cannot fetch {location} ({first_line(error.__cause__ or error)}). "
            f"Run the command again, or download the files and give their path in data.{key}."
        ) from None
    return {PurePosixPath(file).name if len(found) == 1 else file: path for file, path in found.items()}


def _chosen(listed: list[str], path: str, key: str) -> list[str]:
    """Those that a glob matches. Of a folder, the files of one split."""
    data = [file for file in sorted(listed) if _DATA.search(file) and not re.search(r"dataset_infos?\.json$", file)]
    if _WILDCARD.search(path):
        files = [file for file in data if fnmatchcase(file, path) or fnmatchcase(file, path.replace("**/", ""))]
    else:
        files = [file for file in data if file.startswith(f"{path}/" if path else "")]
        if any(_is_of_split(file.removeprefix(path), words) for file in files for words in _SPLITS.values()):
            files = [file for file in files if _is_of_split(file.removeprefix(path), _SPLITS.get(key, ".*"))]
        without_shard_numbers = {re.sub(r"\d{3,}", "", re.sub(r"-of-.*", "", file)) for file in files}
        if len(without_shard_numbers) > 1:
            raise InputError(f"holds several sets of files: {join_names(files, 8)}. Add a file's name or a glob.")
    if not files:
        raise InputError(f"matches no data file of this split. The data set has: {join_names(data, 8) or 'none'}.")
    return files


def _is_of_split(file: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", file.lower()))
