"""Token bins: ids as little-endian integers with no header, read through a memory map.

`train.bin.json` beside `train.bin` records the dtype. A bin without one is uint16, as nanoGPT writes them.
"""

import itertools
import mmap
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError, explain
from trainkit.base.files import check_schema, json_bytes, read_json
from trainkit.base.seeding import derive_seed
from trainkit.data.order import Indices
from trainkit.data.text.tokenizer import Ids

if TYPE_CHECKING:
    import torch

SCHEMA = 1
DTYPES = {"uint16": "<u2", "uint32": "<u4"}
RESIDENT = 8 << 20  # bytes; a larger bin releases its pages after each read, so memory does not grow with it
PADDING = -1


def sidecar(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def write_bin(path: Path, pieces: Iterable[Ids], vocab_size: int) -> None:
    """Write a bin in the smallest dtype that fits the vocabulary. The caller syncs it to disk."""
    dtype = "uint16" if vocab_size <= 2**16 else "uint32"
    count = 0
    with path.open("wb") as file:
        for ids in pieces:
            file.write(ids.astype(DTYPES[dtype]).tobytes())
            count += len(ids)
    sidecar(path).write_bytes(json_bytes({"schema": SCHEMA, "dtype": dtype, "tokens": count, "vocab_size": vocab_size}))


class Tokens:
    """The tokens of a bin, or those from `start` up to `stop`."""

    def __init__(self, path: str | Path, start: int = 0, stop: int | None = None) -> None:
        self.path = Path(path)
        dtype = np.dtype(_dtype_of(self.path))
        self._map: mmap.mmap | None = None
        if self.path.stat().st_size:
            with self.path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._ids: NDArray[Any] = np.frombuffer(self._map or b"", dtype)[start:stop]

    def __len__(self) -> int:
        return len(self._ids)

    def take(self, positions: Ids) -> NDArray[np.int64]:
        """The ids at an array of positions, gathered in one operation."""
        ids = self._ids[positions].astype(np.int64)
        self._release()
        return ids

    def pieces(self) -> Iterator[Ids]:
        for start in range(0, len(self), 1 << 20):
            yield self._ids[start : start + (1 << 20)]
            self._release()

    def _release(self) -> None:
        if sys.platform != "win32" and self._map and len(self._map) > RESIDENT:
            self._map.madvise(mmap.MADV_DONTNEED)


class TokenBin(Tokens):
    """Windows of `seq_len` tokens from a bin. Batches are int64 (inputs, targets), the targets one token ahead."""

    def __init__(self, path: str | Path, seq_len: int) -> None:
        super().__init__(path)
        if seq_len < 1:
            raise InputError(f"seq_len should be at least 1, not {seq_len}.")
        require_window(self, seq_len, str(path))
        self.seq_len = seq_len

    def batches(
        self, batch_size: int, seed: int, device: "str | torch.device", start_step: int = 0
    ) -> "Iterator[tuple[torch.Tensor, torch.Tensor]]":
        """Endless random windows. A batch depends only on `seed` and its step, so `start_step` resumes the stream."""
        for step in itertools.count(start_step):
            random_bits = np.random.PCG64(derive_seed(seed, "batch", step)).random_raw(batch_size)
            yield self._batch((random_bits % np.uint64(len(self) - self.seq_len)).astype(np.int64), device)

    def sequential_batches(
        self, batch_size: int, device: "str | torch.device", max_batches: int | None = None
    ) -> "Iterator[tuple[torch.Tensor, torch.Tensor]]":
        """Every whole window, in order and without overlap. The last batch may be smaller."""
        windows = (len(self) - 1) // self.seq_len
        for first in range(0, windows, batch_size)[:max_batches]:
            yield self._batch(np.arange(first, min(first + batch_size, windows)) * self.seq_len, device)

    def _batch(self, starts: Ids, device: "str | torch.device") -> "tuple[torch.Tensor, torch.Tensor]":
        import torch

        from trainkit.base.devices import to_device

        windows = self.take(starts[:, None] + np.arange(self.seq_len + 1))
        rows = to_device(torch.from_numpy(windows), torch.device(device))
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def require_window(tokens: Tokens, context: int, what: str, advice: str = "") -> None:
    short = context + 1 - len(tokens)
    if short > 0:
        raise InputError(
            f"{what} has {len(tokens):,} tokens, {short:,} too few: one window of {context:,} needs {context + 1:,}. "
            f"{advice or 'Use more text or a shorter window.'}"
        )


def _dtype_of(path: Path) -> str:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {explain(error)}") from None
    record = read_json(sidecar(path)) if sidecar(path).exists() else {"dtype": "uint16"}
    check_schema(record, SCHEMA, sidecar(path))
    if record.get("dtype") not in DTYPES:
        raise InputError(f'{sidecar(path)} should give the dtype of {path.name}, as in {{"dtype": "uint16"}}.')
    dtype = DTYPES[record["dtype"]]
    count, extra = divmod(size, np.dtype(dtype).itemsize)
    if extra or record.get("tokens", count) != count:
        expected = f"{record['tokens']:,}" if "tokens" in record else "a whole number of"
        raise InputError(
            f"{path} has {size:,} bytes, which is not {expected} {record['dtype']} tokens. Is it cut short?"
        )
    return dtype


@dataclass(frozen=True)
class Windows:
    """A text as separate records: windows that share no token, and that start anew with each document."""

    tokens: Tokens
    spans: Indices  # (windows, 2): where each starts and ends
    length: int  # of a whole window. The last one of a document may be shorter.
    end_of_text: int | None  # the token between documents, if the tokenizer has one

    @staticmethod
    def of(tokens: Tokens, length: int, shortest: int, end_of_text: int | None) -> "Windows":
        """Windows of fewer than `shortest` tokens have no target, and are left out."""
        ends = []
        offset = 0
        for ids in tokens.pieces():
            ends += (offset + np.flatnonzero(ids == end_of_text) + 1).tolist()
            offset += len(ids)
        ends.append(len(tokens) + (end_of_text is not None))  # so the last document ends as the others do
        spans = [
            (start, min(start + length, end))
            for first, end in zip([0, *ends], ends, strict=False)
            for start in range(first, end - shortest + 1, length)
        ]
        return Windows(tokens, np.array(spans, np.int64).reshape(-1, 2), length, end_of_text)

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, indices: Indices) -> Indices:
        """(windows, length), padded at the end."""
        positions = self.spans[indices, :1] + np.arange(self.length)
        ids = self.tokens.take(np.minimum(positions, len(self.tokens) - 1))
        ids[positions >= len(self.tokens)] = self.end_of_text or 0
        return np.where(positions < self.spans[indices, 1:], ids, PADDING)
