"""Uploading an export to the Hugging Face Hub, in one commit."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, TrainkitError
from trainkit.runs.folder import MIRROR_MARK
from trainkit.runs.locate import PathLike

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_ALWAYS_THERE = {".gitattributes"}  # the Hub puts it into every new repository
_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def repository_in(out: PathLike) -> str | None:
    """OWNER/NAME, if `out` is an hf:// address. A `Path` keeps only one of its slashes."""
    address = os.fspath(out).replace("\\", "/")
    if not address.startswith("hf:/"):
        return None
    named = re.fullmatch(rf"hf:/+(?:models/)?({_NAME}/{_NAME})/?", address, re.ASCII)
    if not named or re.search(r"^(datasets|spaces|buckets|models)/|--|\.\.|\.git$", named[1]):
        raise InputError("--out should be hf://OWNER/NAME: a model's repository, with no folder, revision or login.")
    return named[1]


class Upload:
    """The constructor checks the repository, so that a refusal comes before the work. It changes nothing."""

    def __init__(self, repository: str, public: bool, replace: bool) -> None:
        from huggingface_hub import HfApi, get_token

        self.repository = repository
        self._public = public
        self._replace = replace
        if not get_token():
            raise InputError("An upload needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        self._api = HfApi()
        with self._explained():
            if info := self._info():
                self._check(info)

    def send(self, folder: Path, names: list[str], message: str) -> dict[str, str | bool]:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with self._explained():
            if not (info := self._info()):
                self._api.create_repo(self.repository, private=not self._public, exist_ok=True)
                info = self._api.model_info(self.repository)
            self._check(info)  # it may have changed while the export was written
            added = [CommitOperationAdd(name, folder / name) for name in names]
            deleted = [CommitOperationDelete(name) for name in sorted(_files(info) - set(names))]
            commit = self._api.create_commit(
                self.repository, [*added, *deleted], commit_message=message, parent_commit=info.sha
            )
        return {"url": f"{self._api.endpoint}/{self.repository}", "commit": commit.oid, "private": not self._public}

    def _info(self) -> "ModelInfo | None":
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return self._api.model_info(self.repository)
        except RepositoryNotFoundError:
            return None

    def _check(self, info: "ModelInfo") -> None:
        name = self.repository
        files = _files(info)
        if not info.private and not self._public:
            raise InputError(f"{name} is public. Add --public to publish the model, or name another repository.")
        if info.private and self._public:  # its history would become public too
            raise InputError(f"{name} is private, and an export does not change that. Leave out --public.")
        if any(file.rpartition("/")[2] == MIRROR_MARK for file in files):
            raise InputError(f"{name} holds mirrored runs. Name another repository.")
        if ".gitignore" in files:
            raise InputError(f"{name} has a .gitignore, by which the Hub would leave files out. Delete it first.")
        if files and not self._replace:
            raise InputError(
                f"{name} already has files. Name another, or add --replace, which leaves them only in its history."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TrainkitError:
            raise
        except Exception as error:  # from the HTTP client, from Xet, or from the Hub's check of the card
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(
                    f"The Hub does not let this token write to {self.repository} ({status}). "
                    "Check the owner, and the token in HF_TOKEN or from `hf auth login`."
                ) from None
            cause = masked_urls(" ".join(str(error).split()))[:300]
            raise TrainkitError(
                f"The upload to {self.repository} failed ({cause}). It is one commit, so no part of it is there "
                "without the rest. Run the command again."
            ) from None


def _files(info: "ModelInfo") -> set[str]:
    return {file.rfilename for file in info.siblings or []} - _ALWAYS_THERE
