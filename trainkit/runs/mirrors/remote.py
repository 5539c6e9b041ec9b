"""The places that a run can be mirrored to: any fsspec address, and the Hugging Face Hub with its commits."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from trainkit.base import files
from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.permissions import OWNER, restrict, restrict_like

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "sftp": "paramiko"}

Upload = Mapping[str, Path | bytes]  # by name in the remote folder, in the order in which they must arrive
Check = Callable[[], None]  # called before each change, which it prevents by raising


class Remote:
    """One folder at an fsspec address."""

    min_interval = 0.0  # seconds between uploads

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        try:
            if urlsplit(url).password or masked_urls(url) != url:
                raise InputError(
                    "A mirror's address is stored, so it cannot hold a password or a token. Use the environment."
                )
            self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError:
            protocol = url.partition(":")[0]
            package = _PACKAGES.get(protocol, "the fsspec package for it")
            raise InputError(
                f"{protocol}:// addresses need one more package. Install it: pip install {package}"
            ) from None
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{url} is not an address that fsspec knows ({error}).") from None
        self._is_local = "file" in self._fs.protocol

    @staticmethod
    def at(url: str) -> "Remote":
        return HubRemote(url) if url.startswith("hf://") else Remote(url)

    def prepare(self) -> None:
        """Make the place ready for a first upload."""

    def restrict_like(self, run_dir: Path) -> None:
        """If this is a local folder, make it, and close it to those who may not open the run."""
        if self._is_local:
            files.make_folder(Path(self._root))
            restrict_like(Path(self._root), [run_dir])

    def restrict_download(self, folder: Path) -> None:
        """Close `folder` to those who may not read this one. An address takes credentials, so that is everyone else."""
        if self._is_local:
            restrict_like(folder, [Path(self._root)])
        else:
            restrict(folder, OWNER)

    def names(self) -> list[str]:
        """Every file under the folder."""
        self._fs.invalidate_cache()
        try:
            return [path[len(self._root) :].lstrip("/") for path in self._fs.find(self._root)]
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(f"{self._root}/{name}"))

    def download(self, name: str, target: Path) -> None:
        self._fs.get_file(f"{self._root}/{name}", str(target))

    def send(self, upload: Upload, delete: Sequence[str], message: str, check: Check = lambda: None) -> None:
        """Write the files in order, each atomically, and then remove those in `delete`."""
        for name, content in upload.items():
            check()
            target = f"{self._root}/{name}"
            if self._is_local:
                files.copy(content, Path(target))
                continue
            if "sftp" in self._fs.protocol:  # object stores have no folders to make
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._fs.put_file(str(content), target) if isinstance(content, Path) else self._fs.pipe_file(
                target, content
            )
        for name in delete:
            check()
            with suppress(FileNotFoundError):
                self._fs.rm_file(f"{self._root}/{name}")
            if self._is_local:
                with suppress(OSError):  # fails until the folder is empty
                    Path(self._root, name).parent.rmdir()


class HubRemote(Remote):
    """One commit per upload. Through fsspec every file would be a commit, and the Hub limits commits per hour."""

    min_interval = 300.0  # the default of huggingface_hub's CommitScheduler

    def __init__(self, url: str) -> None:
        named = re.fullmatch(r"hf://(?:(dataset)s/)?([\w.-]+/[\w.-]+)/?(.*)", url.rstrip("/"))
        if named is None or named[2].startswith(("spaces/", "buckets/")):
            raise InputError(f"{url} should be hf://USER/REPO or hf://datasets/USER/REPO.")
        super().__init__(url)
        from huggingface_hub import HfApi

        self._api, self._type, self._repo, self._folder = HfApi(), named[1] or "model", named[2], named[3]

    def prepare(self) -> None:
        self._api.create_repo(self._repo, repo_type=self._type, private=True, exist_ok=True)
        self._require_private()

    def _require_private(self) -> None:
        """It may have existed as a public repository, or have been made public since the last upload."""
        if not self._api.repo_info(self._repo, repo_type=self._type).private:
            raise TrainkitError(
                f"{self._repo} is public, and a run holds a copy of its data. Make it private on the Hub."
            )

    def send(self, upload: Upload, delete: Sequence[str], message: str, check: Check = lambda: None) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        check()
        self._require_private()
        added = [CommitOperationAdd(f"{self._folder}/{name}", content) for name, content in upload.items()]
        deleted = [CommitOperationDelete(f"{self._folder}/{name}") for name in delete]
        self._api.create_commit(self._repo, [*added, *deleted], commit_message=message, repo_type=self._type)
