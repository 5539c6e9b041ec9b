"""A run's record of each LiteRT file made from it. With it, what a device saves can be checked and read."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from trainkit.base import files
from trainkit.base.hashing import sha256_bytes, sha256_json

SCHEMA = 1
FOLDER = "exports"


@dataclass(frozen=True)
class DeviceExport:
    """A device's state is one float32 vector: the `tensors`, Adam's two moments of them, and its count of steps."""

    checkpoint: str
    trainable: list[str] | None  # the patterns
    tensors: dict[str, list[int]]  # the shapes of those that may change, in the state's order
    frozen_sha256: str  # of all the others
    label_schema_sha256: str

    def write(self, run_dir: Path, model_sha256: str) -> None:
        files.make_folder(run_dir / FOLDER)
        record = {"schema": SCHEMA, **asdict(self), "tensors": list(self.tensors.items())}
        files.write_bytes(run_dir / FOLDER / f"{model_sha256}.json", files.json_bytes(record))

    @staticmethod
    def find(run_dir: Path, model_sha256: str) -> "DeviceExport | None":
        if not (record := files.read_json(path := run_dir / FOLDER / f"{model_sha256}.json")):
            return None
        files.check_schema(record, SCHEMA, path)
        del record["schema"]
        record["tensors"] = dict(record["tensors"])
        return DeviceExport(**record)


def frozen_sha256(contents: Mapping[str, bytes]) -> str:
    return sha256_json({name: sha256_bytes(contents[name]) for name in sorted(contents)})
