"""The blocks of batches in which rows reach the compiled loop."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array

_BLOCK_BYTES = 2**22
_BLOCK_BATCHES = 256

Rows = list[Array]  # as from `Batch.flat`


class Block(NamedTuple):
    """Rows as `[capacity, batch, ...]`. The capacity never changes, so one compilation serves."""

    arrays: Rows
    batches: int  # those in use; the rest is padding
    is_regular: bool  # whether most of the data's batches have this shape


class BlockSizer:
    """How many batches go into one call: as many as run between two updates of a progress bar."""

    _SECONDS = 0.25
    until = _BLOCK_BATCHES  # the next block must end within this many

    def __init__(self, most: int = _BLOCK_BATCHES) -> None:
        self._most = most
        self.count = min(most, 4)

    def capacity(self, batch: Rows) -> int:
        return max(1, min(self._most, _BLOCK_BYTES // sum(array.nbytes for array in batch)))

    def next_size(self, capacity: int) -> int:
        return min(self.count, self.until, capacity)

    def took(self, count: int, seconds: float) -> None:
        if count > 1 or self.count == 1:  # a lone last batch is mostly overhead
            self.count = max(1, min(self._most, int(count * self._SECONDS / max(seconds, 1e-9))))


def blocks_by_index(
    rows: Rows, order: Array, batch_size: int, sizer: BlockSizer
) -> Iterator[Block]:
    """The rows in this order. A last, smaller batch is a block of its own."""
    full = len(order) // batch_size
    batches = order[: full * batch_size].reshape(full, batch_size)
    capacity = sizer.capacity([np.broadcast_to(a[:1], (batch_size, *a.shape[1:])) for a in rows])
    start = 0
    while start < full:
        chosen = batches[start : start + sizer.next_size(capacity)]
        yield Block([_padded(a.take(chosen, axis=0), capacity) for a in rows], len(chosen), True)
        start += len(chosen)
    if len(rest := order[full * batch_size :]):
        yield Block([array.take(rest, axis=0)[None] for array in rows], 1, False)


def blocks_of_batches(batches: Iterable[Rows], regular: Rows, sizer: BlockSizer) -> Iterator[Block]:
    """Gathers consecutive batches of one shape."""
    for shapes, alike in itertools.groupby(batches, key=_shapes):
        for first in alike:
            capacity = sizer.capacity(first)
            arrays = [_padded(array[None], capacity) for array in first]
            count = 1
            for batch in itertools.islice(alike, sizer.next_size(capacity) - 1):
                for block, array in zip(arrays, batch, strict=True):
                    block[count] = array
                count += 1
            yield Block(arrays, count, shapes == _shapes(regular))


def _shapes(rows: Rows) -> list[Any]:
    return [(array.shape, array.dtype.kind) for array in rows]


def _padded(batches: Array, capacity: int) -> Array:
    padded = np.zeros((capacity, *batches.shape[1:]), batches.dtype)
    if batches.dtype.kind == "O":
        padded[:] = ""
    padded[: len(batches)] = batches
    return padded
