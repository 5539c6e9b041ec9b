"""A data set's files on the Hugging Face Hub: `hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB]`."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, TrainkitError, first_line

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
_DATA = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv|txt|gz|bin|npz|xlsx)$", re.IGNORECASE)
_SPLITS = {"path": "train(ing)?", "val_path": "val|valid|validation|dev", "test_path": "test(ing)?"}


def from_hub(location: str, key: str) -> dict[str, Path]:
    """The files in the Hub's cache, by name. `key` is the one under `data`, which says which split is wanted."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    if not (address := _ADDRESS.fullmatch(location)):
        raise InputError(f"data.{key} is {location}, and should be like hf://datasets/OWNER/NAME/data/train-*.parquet.")
    name, revision, path = address[1], address[2] and unquote(address[2]), (address[3] or "").strip("/")
    try:
        is_one_file = _DATA.search(path) and not re.search(r"[*?[]", path)
        files = (
            [path] if is_one_file else _chosen(list_repo_files(name, repo_type="dataset", revision=revision), path, key)
        )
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
    if re.search(r"[*?[]", path):
        files = [file for file in data if fnmatchcase(file, path) or fnmatchcase(file, path.replace("**/", ""))]
    else:
        files = [file for file in data if file.startswith(f"{path}/" if path else "")]
        if any(_is_of_split(file.removeprefix(path), words) for file in files for words in _SPLITS.values()):
            files = [file for file in files if _is_of_split(file.removeprefix(path), _SPLITS.get(key, ".*"))]
        if len({re.sub(r"\d{3,}", "", re.sub(r"-of-.*", "", file)) for file in files}) > 1:
            raise InputError(f"holds several sets of files: {join_names(files, 8)}. Add a file's name or a glob.")
    if not files:
        raise InputError(f"matches no data file of this split. The data set has: {join_names(data, 8) or 'none'}.")
    return files


def _is_of_split(file: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", file.lower()))
