"""Small parts of the data, in memory: an even sample, a random one, and chosen rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from tfsvi._data.base import Data
from tfsvi._data.batch import Batch, Chunk, joined
from tfsvi._data.identities import are_among, scrambled
from tfsvi._utils.arguments import Array

MOST_ROWS, _FEWEST_ROWS, _MOST_BYTES = 512, 32, 2**26
_EXTRA_ROWS = 3  # by which the last held-out input's copies may pass `most_rows`

Subset = Sequence[Batch]  # one for each shape of row


def size_of(subset: Subset) -> int:
    return sum(batch.size for batch in subset)


def most_rows(data: Data) -> int:
    """How many a subset may have."""
    return min(_MOST_BYTES // _row_bytes(data.first), MOST_ROWS)


def even_sample(data: Data, most: int, total: int) -> Subset:
    """Up to `most` rows of weight above 0, spread over the first `total`."""
    places = np.linspace(0, total - 1, min(most, total)).round().astype(int)
    parts, start = [], 0
    for batch in data.chunks(total):
        at = places[slice(*np.searchsorted(places, [start, start + batch.size]))] - start
        start += batch.size
        if len(at := at[batch.counts()[at]]):
            parts.append(batch.take(at))
    return joined_by_shape(parts)[0]


def rows_with(data: Data, chosen: Array) -> tuple[Subset, int]:
    """As many rows with the `chosen` identities as a subset may have, and how many there are."""
    reservoir, count = Reservoir(most_rows(data) + _EXTRA_ROWS), 0
    for chunk in data.identified():
        is_wanted = are_among(chunk.ids, chosen) & chunk.batch.counts()
        reservoir.add(chunk, is_wanted)
        count += int(is_wanted.sum())
    return joined_by_shape([each.batch for each in reservoir.chunks()])[0], count


def joined_by_shape(batches: Sequence[Batch]) -> tuple[Subset, Array]:
    """Joins batches whose rows have the same shapes. Also gives each row's place among them all."""
    shapes = [batch.row_shapes for batch in batches]
    kinds = np.array([shapes.index(each) for each in shapes], int)
    subset = [joined([*itertools.compress(batches, kinds == kind)]) for kind in np.unique(kinds)]
    return subset, np.argsort(kinds.repeat([batch.size for batch in batches]), stable=True)


class Reservoir:
    """A random sample that is bounded in rows and in bytes, and does not depend on the batching.

    This is bottom-k sampling: it keeps the rows whose numbers have the lowest hashes.
    """

    def __init__(self, most: int) -> None:
        self._least_bytes = _MOST_BYTES // most  # that a row counts as, so one bound is both
        self._chunks: list[Chunk] = []
        self._bytes = 0
        self._bar = np.uint64(2**64 - 1)  # the lowest hash that found no room

    def add(self, chunk: Chunk, is_wanted: Array) -> None:
        at, size = np.flatnonzero(is_wanted), self._row_bytes(chunk)
        keys, room = _keys(chunk.numbers[at]), _MOST_BYTES // size
        if len(at) > room:
            self._bar = min(self._bar, np.partition(keys, room)[room])
        if len(at := at[keys < self._bar]):
            self._chunks.append(chunk.take(at))
            self._bytes += len(at) * size
        if self._bytes > 2 * _MOST_BYTES:
            self._prune()

    def chunks(self) -> list[Chunk]:
        """Copies of the rows that it has kept, in the order of the data."""
        if self._bytes > _MOST_BYTES:
            self._prune()
        return self._chunks

    def _row_bytes(self, chunk: Chunk) -> int:
        return max(_row_bytes(chunk.batch), self._least_bytes)

    def _prune(self) -> None:
        keys = np.concatenate([_keys(each.numbers) for each in self._chunks])
        sizes = np.concatenate([np.full(len(x.ids), self._row_bytes(x)) for x in self._chunks])
        order = np.argsort(keys)
        kept = np.searchsorted(np.cumsum(sizes[order]), _MOST_BYTES, side="right")
        self._bar, self._bytes = keys[order[kept]], int(sizes[order[:kept]].sum())
        pruned = (x.take(np.flatnonzero(_keys(x.numbers) < self._bar)) for x in self._chunks)
        self._chunks = [each for each in pruned if len(each.ids)]


def _keys(numbers: Array) -> Array:
    return scrambled(numbers.astype(np.uint64))


def _row_bytes(batch: Batch) -> int:
    """Capped, so that a few rows fit however large they are."""
    return min(sum(each[:1].nbytes for each in batch.flat()), _MOST_BYTES // _FEWEST_ROWS)
