"""The conversations of several sources, as one data set."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import Config
from trainkit.data.chat.dataset import ChatData, Chats, read_chat_data
from trainkit.data.choose_split import KeptSplit
from trainkit.data.io.records import Record
from trainkit.data.io.sources import Sources, of_source
from trainkit.data.mixture import Mixture


def read_mixed_chats(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> ChatData:
    """With one source, it is `read_chat_data`."""
    if not config.data.sources:
        return read_chat_data(config, sources, assets, is_new)
    kept = KeptSplit.from_assets(assets)
    parts = {}
    for name, data in config.data.sources.items():
        own = config.model_copy(update={"data": data})
        parts[name] = read_chat_data(own, of_source(sources, name), assets, is_new, kept and kept.of_source(name))
    if not config.is_refit:
        parts = _with_copies_held_out(parts)
    sizes = [part.sizes() for part in parts.values()]
    train_sizes, val_sizes = ([own[f"{side}_examples"] for own in sizes] for side in ("train", "val"))
    return replace(
        next(iter(parts.values())),
        train=_joined([part.train for part in parts.values()]),
        val=_joined([part.val for part in parts.values()]),
        split=KeptSplit.of_sources({name: part.split for name, part in parts.items()}),
        mixture=Mixture(list(parts), train_sizes, val_sizes, config.data.weights),
    )


def _with_copies_held_out(parts: dict[str, ChatData]) -> dict[str, ChatData]:
    """A conversation that one source holds out is trained on in none."""
    found = {}
    for name, part in parts.items():
        elsewhere = np.concatenate([other.val.rows[:, 2] for other in parts.values() if other is not part])
        is_copy = np.isin(part.train.rows[:, 2], elsewhere)
        if is_copy.all():
            raise InputError(f"All that {name} would train on is held out in another source. Leave one of them out.")
        if is_copy.any():
            val = _joined([part.val, replace(part.train, rows=part.train.rows[is_copy])])
            part = replace(part, train=replace(part.train, rows=part.train.rows[~is_copy]), val=val)
        found[name] = part
    return found


def _joined(parts: Sequence[Chats]) -> Chats:
    counts = [int(part.rows[:, 3].max()) for part in parts]  # of records
    tokens = [0, *itertools.accumulate(len(part.stored) for part in parts)]
    records = [0, *itertools.accumulate(counts)]
    offsets = ([start, start, 0, before] for start, before in zip(tokens, records, strict=True))

    def read_records() -> Iterator[tuple[str, Record]]:
        for part, count in zip(parts, counts, strict=True):
            yield from itertools.islice(part.read_records(), count)

    return Chats(
        np.concatenate([part.stored for part in parts]),
        np.concatenate([part.rows + offset for part, offset in zip(parts, offsets, strict=False)]),
        sha256_json([part.revision for part in parts]),
        read_records,
        max(part.longest for part in parts),
    )
