"""The blocks of batches in which rows reach the compiled loop."""

import collections
import itertools
import sys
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


class Runs:
    """Reads any number of batches from runs of them, `[batches, batch, ...]`, and never ahead."""

    def __init__(self, runs: Iterable[Rows]) -> None:
        self._runs = iter(runs)
        self._rest: Rows | None = None

    def take(self, batches: int | None = None) -> Iterator[Rows]:
        left = sys.maxsize if batches is None else batches
        while left > 0 and (run := self._rest or next(self._runs, None)):
            self._rest = [array[left:] for array in run] if len(run[0]) > left else None
            yield [array[:left] for array in run]
            left -= len(run[0])

    def after(self, batches: int) -> Iterator[Rows]:
        collections.deque(self.take(batches), maxlen=0)
        yield from self.take()


def blocks_of_runs(runs: Iterable[Rows], regular: Rows, sizer: BlockSizer) -> Iterator[Block]:
    """Gathers consecutive batches of one shape. `regular` is a batch of the commonest."""
    for shapes, group in itertools.groupby(runs, key=_batch_shapes):
        alike = Runs(group)
        while first := next(alike.take(1), None):
            capacity = sizer.capacity(first)
            arrays, count = [_padded(array, capacity) for array in first], 1
            for run in alike.take(sizer.next_size(capacity) - 1):
                for block, array in zip(arrays, run, strict=True):
                    block[count : count + len(array)] = array
                count += len(run[0])
            yield Block(arrays, count, shapes == _batch_shapes([array[None] for array in regular]))


def _batch_shapes(run: Rows) -> list[Any]:
    return [(array.shape[1:], array.dtype.kind) for array in run]


def _padded(batches: Array, capacity: int) -> Array:
    padded = np.zeros((capacity, *batches.shape[1:]), batches.dtype)
    if batches.dtype.kind == "O":
        padded[:] = ""
    padded[: len(batches)] = batches
    return padded
