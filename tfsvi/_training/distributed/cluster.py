"""Keeps the processes of a multi-worker job in step, between the calls of the compiled loop.

Every worker reads the same batches and computes on its share of their rows. So N and the targets'
mean are global as they stand, and what is left to do is to prove that the batches are the same.
"""

import functools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.blocks import Block, BlockSizer
from tfsvi._training.progress import Position
from tfsvi._utils.arguments import Array
from tfsvi._utils.strategies import outside_scope

_BLOCK_BATCHES = 32


class Solo:
    """One process, which has nobody to agree with."""

    is_chief = True

    def sizer(self, most: int | None) -> BlockSizer:
        return BlockSizer() if most is None else BlockSizer(most)

    def follow_chief(self, variables: Sequence[keras.Variable], position: Position) -> Position:
        return position

    def from_chief(self, vector: Array) -> Array:
        return vector

    def checked(self, blocks: Iterator[Block], settings: Callable[[], Any]) -> Iterator[Block]:
        return blocks

    def any(self, flag: bool) -> bool:
        return flag


class Cluster(Solo):
    """Each method waits for the other workers, so all must call it at the same point."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        number = operator.attrgetter("replica_id_in_sync_group")
        numbered = strategy.experimental_distribute_values_from_function(number)
        numbers = strategy.experimental_local_results(numbered)
        self._local_replicas = len(numbers)
        self._index = int(numbers[0]) // len(numbers)
        self._size = strategy.num_replicas_in_sync // len(numbers)
        self.is_chief = self._index == 0

    def sizer(self, most: int | None) -> BlockSizer:
        """It keeps one size: clocks differ, and the workers must undo the same steps."""
        return BlockSizer(int(self._gather(most or _BLOCK_BATCHES).min()), is_steady=True)

    def follow_chief(self, variables: Sequence[keras.Variable], position: Position) -> Position:
        """Copies the chief's state. Only it reads a backup, so no folder need be shared."""
        values = [np.array(position), *(variable.numpy() for variable in variables)]
        flat = np.concatenate([np.ravel(each).astype(np.float64) for each in values])
        ends = np.cumsum([np.size(each) for each in values])
        first, *rest = np.split(self.from_chief(flat), ends[:-1])
        for variable, old, new in zip(variables, values[1:], rest, strict=True):
            variable.assign(new.reshape(old.shape).astype(old.dtype))
        return Position(*map(int, first))

    def from_chief(self, vector: Array) -> Array:
        return self._sum(vector if self.is_chief else np.zeros_like(vector))

    def checked(self, blocks: Iterator[Block], settings: Callable[[], Any]) -> Iterator[Block]:
        """Refuses to go on where the workers' blocks or settings differ."""
        for block in blocks:
            self._require_same(_checksum(block))
            own = settings()
            if np.ptp(self._gather(zlib.crc32(repr(own).encode()))):
                raise ValueError(
                    f"The workers' settings differ. This one has {own}. Give every worker the "
                    "same data and arguments, and any callback that changes the model."
                )
            yield block
        self._require_same(-1)  # another worker may have batches left

    def any(self, flag: bool) -> bool:
        return bool(self._gather(flag).any())

    def _require_same(self, checksum: int) -> None:
        if np.ptp(self._gather(checksum)):
            raise ValueError(
                "The workers read different batches, so neither N nor a row's weight would be "
                "right. Pass all the rows and the same `batch_size` to every worker, not a shard: "
                "each takes its own share. Give a data set's `shuffle` a `seed`."
            )

    def _gather(self, number: float) -> Array:
        """Every worker's number."""
        return self._sum(np.where(np.arange(self._size) == self._index, float(number), 0.0))

    def _sum(self, vector: Array) -> Array:
        return self._sum_of_replicas(tf.constant(vector)).numpy() / self._local_replicas

    @functools.cached_property
    def _sum_of_replicas(self) -> Callable[[tf.Tensor], tf.Tensor]:
        def total(vector: tf.Tensor) -> tf.Tensor:
            return self._strategy.reduce("SUM", self._strategy.run(tf.identity, (vector,)), None)

        function = tf.function(total, autograph=False)
        spec = tf.TensorSpec([None], tf.float64)
        return outside_scope(lambda: function.get_concrete_function(spec))


def cluster_of(strategy: tf.distribute.Strategy | None) -> Solo:
    if strategy and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
        return Cluster(strategy)
    return Solo()


def _checksum(block: Block) -> int:
    checksum = 0
    for array in block.arrays:
        used = array[: block.batches]
        data = repr(used.tolist()).encode() if used.dtype.kind == "O" else used.tobytes()
        checksum = zlib.crc32(data, zlib.crc32(repr(used.shape).encode(), checksum))
    return checksum
