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
_BLOCK_SECONDS = 0.25  # between two updates of a progress bar

# The arrays of `Batch.flat` for consecutive batches of one size, each `[batches, batch, ...]`.
Stack = list[Array]


class Block(NamedTuple):
    """A stack that is padded to a capacity which never changes, so that one compilation serves."""

    arrays: Stack
    batches: int  # those in use; the rest is padding
    is_regular: bool  # whether most of the data's batches have this shape


class BlockSizer:
    """Chooses how many batches go into one call, from the time that the last call took."""

    until = _BLOCK_BATCHES  # the next block must end within this many

    def __init__(self, most: int = _BLOCK_BATCHES, *, is_steady: bool = False) -> None:
        self._most, self._least = most, most if is_steady else 1
        self.count = most if is_steady else min(most, 4)

    def capacity(self, batch_bytes: int) -> int:
        return max(1, min(self._most, _BLOCK_BYTES // batch_bytes))

    def next_size(self, capacity: int) -> int:
        return min(self.count, self.until, capacity)

    def took(self, count: int, seconds: float) -> None:
        if count > 1 or self.count == 1:  # a lone last batch is mostly overhead
            wanted = int(count * _BLOCK_SECONDS / max(seconds, 1e-9))
            self.count = max(self._least, min(self._most, wanted))


class StackReader:
    """Reads any number of batches from stacks of them, and never reads ahead."""

    def __init__(self, stacks: Iterable[Stack]) -> None:
        self._stacks = iter(stacks)
        self._rest: Stack | None = None

    def take(self, batches: int | None = None) -> Iterator[Stack]:
        left = sys.maxsize if batches is None else batches
        while left > 0 and (stack := self._rest or next(self._stacks, None)):
            self._rest = [array[left:] for array in stack] if len(stack[0]) > left else None
            yield [array[:left] for array in stack]
            left -= len(stack[0])

    def after(self, batches: int) -> Iterator[Stack]:
        collections.deque(self.take(batches), maxlen=0)
        yield from self.take()


def blocks_by_index(
    arrays: list[Array], order: Array, batch_size: int, sizer: BlockSizer
) -> Iterator[Block]:
    """The rows in this order. A last, smaller batch is a block of its own."""
    full = len(order) // batch_size
    batches = order[: full * batch_size].reshape(full, batch_size)
    capacity = sizer.capacity(batch_size * sum(array[:1].nbytes for array in arrays))
    start = 0
    while start < full:
        chosen = batches[start : start + sizer.next_size(capacity)]
        yield Block([_padded(x.take(chosen, axis=0), capacity) for x in arrays], len(chosen), True)
        start += len(chosen)
    if len(rest := order[full * batch_size :]):
        yield Block([array.take(rest, axis=0)[None] for array in arrays], 1, False)


def blocks_of_stacks(
    stacks: Iterable[Stack], regular: list[Array], sizer: BlockSizer
) -> Iterator[Block]:
    """Gathers consecutive batches of one shape. `regular` is a batch of the commonest."""
    regular_shapes = _batch_shapes([array[None] for array in regular])
    for shapes, group in itertools.groupby(stacks, key=_batch_shapes):
        alike = StackReader(group)
        while first := next(alike.take(1), None):
            capacity = sizer.capacity(sum(array.nbytes for array in first))
            arrays, count = [_padded(array, capacity) for array in first], 1
            for stack in alike.take(sizer.next_size(capacity) - 1):
                for block, array in zip(arrays, stack, strict=True):
                    block[count : count + len(array)] = array
                count += len(stack[0])
            yield Block(arrays, count, shapes == regular_shapes)


def _batch_shapes(stack: Stack) -> list[Any]:
    return [(array.shape[1:], array.dtype.kind) for array in stack]


def _padded(batches: Array, capacity: int) -> Array:
    padded = np.zeros((capacity, *batches.shape[1:]), batches.dtype)
    if batches.dtype.kind == "O":
        padded[:] = ""
    padded[: len(batches)] = batches
    return padded
