"""Checks on a new run's folder of images: that no class or photo is lost, and that each folder is meant as a class."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

from trainkit.base import units
from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.data.io.sources import SourceFile, is_image_file, split_key
from trainkit.data.relations import names_person

_UNREADABLE = re.compile(r"\.(cr[23]|nef|arw|dng|raf|orf|rw2|pef|srw|raw|dcm|dicom|nii|svg|psd|xcf|jxl|exr|eps)")
_NO_PICTURE = {".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".md", ".yaml", ".yml", ".py", ".ipynb", ".mat"}
_NO_CLASS = re.compile(
    r"(jpeg)?images|imgs?|annotations|thumb(nail)?s|@eadir|un(labell?ed|sorted|classified)|dcim|\d{3}(apple|canon|_?pana)"
    r"|(new|untitled) folder.*",
    re.IGNORECASE,
)


def refuse_lost_images(files: list[SourceFile], origin: str, has_class_folders: bool) -> None:
    """A camera's raw file beside its JPEG is no loss."""
    paths = [PurePosixPath(file.name) for file in files]
    read = {path.with_suffix("") for path in paths if is_image_file(path.name)}
    skipped = [path for path in paths if path.with_suffix("") not in read]
    lost = [path for path in skipped if _UNREADABLE.fullmatch(path.suffix.lower())]
    if has_class_folders:
        classes = {path.parts[0] for path in read}
        in_folders = (path for path in skipped if len(path.parts) > 1 and path.suffix.lower() not in _NO_PICTURE)
        lost += [path for path in in_folders if path.parts[0] not in classes and path not in lost[:1]]
    if read and lost:
        raise InputError(
            f"{origin} has {units.plural(len(set(lost)), 'file')} in no image format that can be read, such as "
            f"{lost[0]}. Training would go without them. Convert them to JPEG or PNG, or move them away."
        )


def refuse_doubtful_classes(files: list[SourceFile], origin: str) -> None:
    inner: dict[str, set[str]] = defaultdict(set)  # the folders in each top folder
    for parts in (PurePosixPath(file.name).parts for file in files if is_image_file(file.name) and "/" in file.name):
        inner[parts[0]].update(parts[1:-1][:1])
    odd = [name for name in inner if _NO_CLASS.fullmatch(name) or (split_key(name) and len(inner[name]) > 1)]
    if odd and not all(map(split_key, inner)):
        raise InputError(
            f"The folder {odd[0]!r} in {origin} does not look like a class. Move it away, name the folder that holds "
            "the classes as data.path, or give a table as data.labels. If it is a class, set data.class_level=1."
        )
    if len(inner) < 2:
        return
    shared = sorted(name for name in set.intersection(*inner.values()) if not (split_key(name) or is_person(name)))
    if len(shared) > 1 and 2 * len(shared) > len(set.union(*inner.values())):
        raise InputError(
            f"Each folder in {origin} holds the same folders, so either may be the classes. Set data.class_level=1 "
            f"for {join_names(list(inner), 4)}, or data.class_level=2 for {join_names(shared, 4)}."
        )


def is_person(folder: str) -> bool:
    """Such as patient_7."""
    return names_person(re.sub(r"\d+$", " id", folder), ())
