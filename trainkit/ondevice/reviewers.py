"""Sharing one queue among the people who are reviewing now, so that no two get the same item."""

import heapq
import time
import zlib
from collections.abc import Callable, Set
from typing import NamedTuple

PRESENT_FOR = 10.0  # seconds after a page's last request. It asks every two, unless it is hidden.


class _Reviewer(NamedTuple):
    seen_at: float
    current: str | None  # an item's key
    upcoming: str | None


class Reviewers:
    def __init__(self) -> None:
        self._present: dict[str, _Reviewer] = {}  # in the order in which they came

    @property
    def count(self) -> int:
        return len(self._present)

    def queue(
        self,
        name: str,
        current: str | None,
        upcoming: str | None,
        waiting: Set[str],
        order: Callable[[str], tuple[float, float, str]],
        count: int,
    ) -> list[str]:
        """A reviewer's next items. `order` gives when an item was skipped, the model's confidence, and its key.

        A page moves on without asking, so each has a share of the keys. Once that is done, it takes the others' from
        their far end. A caller with no name holds nothing.
        """
        now = time.monotonic()
        self._present = {other: own for other, own in self._present.items() if now - own.seen_at < PRESENT_FOR}
        if not name:
            return heapq.nsmallest(count, waiting, key=order)
        names = list(dict.fromkeys([*self._present, name]))
        others = [own for other, own in self._present.items() if other != name]
        coming = {own.upcoming for own in others}

        def own_order(key: str) -> tuple[object, ...]:
            skipped_at, confidence, _ = order(key)
            is_own = names[zlib.crc32(key.encode()) % len(names)] == name
            return key in coming, skipped_at, not is_own, confidence if is_own else -confidence, key

        keys = heapq.nsmallest(count, waiting - {own.current for own in others}, key=own_order)
        shown = current or next(iter(keys), None)
        self._present[name] = _Reviewer(now, shown, upcoming or next((key for key in keys if key != shown), None))
        return keys
