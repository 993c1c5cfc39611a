"""Small parts of the data, in memory: an even sample, a random one, and chosen rows."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import are_among, scrambled
from tfsvi._data.sources import Data
from tfsvi._utils.arguments import Array

_MOST_ROWS, _FEWEST_ROWS, _MOST_BYTES = 512, 32, 2**26
MOST_COPIES = 3  # of a held-out input; a common one may be a category, which must be learned

Subset = Sequence[Batch]  # one for each shape of row


def size_of(subset: Subset) -> int:
    return sum(batch.size for batch in subset)


def most_rows(data: Data) -> int:
    """How many a subset may have."""
    return min(_MOST_BYTES // _row_bytes(data.first), _MOST_ROWS)


def even_sample(data: Data, most: int, total: int) -> Subset:
    """Up to `most` rows of weight above 0, spread over the first `total`."""
    places = np.linspace(0, total - 1, min(most, total)).round().astype(int)
    parts, start = [], 0
    for batch in data.chunks(total):
        at = places[slice(*np.searchsorted(places, [start, start + batch.size]))] - start
        start += batch.size
        if len(at := at[batch.counts()[at]]):
            parts.append(_taken((batch,), at))
    return [batch for (batch,) in joined_by_shape(parts)]


def rows_with(data: Data, chosen: Array) -> tuple[Subset, int]:
    """As many rows with the `chosen` identities as a subset may have, and how many there are."""
    rows, start, count = Reservoir(most_rows(data) + MOST_COPIES), 0, 0
    for batch, found in data.identified():
        is_wanted = are_among(found, chosen) & batch.counts()
        rows.add(batch, is_wanted, np.arange(start, start := start + batch.size))
        count += int(is_wanted.sum())
    return [batch for batch, _ in rows.parts()], count


class Reservoir:
    """A random sample of bounded size, which depends on the rows' numbers and not on the batching.

    It keeps the rows whose numbers have the lowest hashes.
    """

    def __init__(self, most: int) -> None:
        self._least_bytes = _MOST_BYTES // most  # that a row counts as, so one bound is both
        self._parts: list[tuple[Any, ...]] = []
        self._bytes = 0
        self._bar = np.uint64(2**64 - 1)  # the lowest hash that found no room

    def add(self, batch: Batch, is_wanted: Array, numbers: Array, *marks: Array) -> None:
        """`marks` are further arrays with a value for each row."""
        at, size = np.flatnonzero(is_wanted), self._size(batch)
        keys = _keys(numbers[at])
        if len(at) > (room := _MOST_BYTES // size):
            self._bar = min(self._bar, np.partition(keys, room)[room])
        if len(at := at[keys < self._bar]):
            self._parts.append(_taken((batch, numbers, *marks), at))
            self._bytes += len(at) * size
        if self._bytes > 2 * _MOST_BYTES:
            self._prune()

    def parts(self) -> list[tuple[Any, ...]]:
        """For each shape of row, a batch with its numbers and marks, in the order of the data."""
        if self._bytes > _MOST_BYTES:
            self._prune()
        return joined_by_shape(self._parts)

    def _size(self, batch: Batch) -> int:
        return max(_row_bytes(batch), self._least_bytes)

    def _prune(self) -> None:
        keys = [_keys(numbers) for _, numbers, *_ in self._parts]
        sizes = np.repeat([self._size(batch) for batch, *_ in self._parts], [*map(len, keys)])
        order = np.argsort(every := np.concatenate(keys))
        kept = np.searchsorted(np.cumsum(sizes[order]), _MOST_BYTES, side="right")
        self._bar, self._bytes = every[order[kept]], int(sizes[order[:kept]].sum())
        pairs = zip(self._parts, (each < self._bar for each in keys), strict=True)
        self._parts = [_taken(part, np.flatnonzero(keeps)) for part, keeps in pairs if keeps.any()]


def _keys(numbers: Array) -> Array:
    return scrambled(numbers.astype(np.uint64))


def _taken(part: tuple[Any, ...], index: Array) -> tuple[Any, ...]:
    batch, *marks = part
    return batch.map(lambda x: x.take(index, axis=0)), *(each[index] for each in marks)


def _row_bytes(batch: Batch) -> int:
    """Capped, so that a few rows fit however large they are."""
    return min(sum(each[:1].nbytes for each in batch.flat()), _MOST_BYTES // _FEWEST_ROWS)


def joined_by_shape(parts: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Joins batches whose rows have the same shapes. Each comes with any marks of its rows."""
    groups = collections.defaultdict(list)
    for part in parts:
        groups[tuple(each.shape[1:] for each in part[0].flat())].append(part)
    return list(map(_joined, groups.values()))


def _joined(parts: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    batches, *marks = zip(*parts, strict=True)
    fields = zip(*batches, strict=True)
    batch = Batch(*([*map(np.concatenate, zip(*each, strict=True))] for each in fields))
    return batch, *map(np.concatenate, marks)
