"""Rows that are all in memory."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfsvi._data.base import Batching, Data
from tfsvi._data.batch import Batch, Chunk
from tfsvi._data.blocks import Block, BlockSizer, blocks_by_index
from tfsvi._heads import Head
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_ROUND_ROWS = 2**16  # passes over a small table are shuffled together, up to this many rows


class ArrayData(Data):
    def __init__(
        self, signature: Signature, heads: list[Head], batching: Batching, batch: Batch
    ) -> None:
        super().__init__(signature, heads, batching)
        self._unweighted, self.first = batch, self.weighted_by_class(batch)
        self.batch_size = int(batching.batch_size or 32)
        self.steps = batching.steps or math.ceil(self.size / self.batch_size)
        self._round = functools.lru_cache(1)(self._order)  # which many short epochs share

    @property
    def size(self) -> int:
        return self.first.size

    def split(self, fraction: Any, validation: Batching) -> list[Data]:
        """The first rows, and the last `fraction` of them for validation, as in Keras."""
        fraction = arguments.number("validation_split", fraction, minimum=0)
        if not 0 < (kept := math.floor(self.size * (1 - fraction))) < self.size:
            raise ValueError(
                f"`validation_split` of {fraction} leaves no rows on one side of the {self.size} "
                "that arrived. Pass a fraction between 0 and 1, or more rows."
            )
        return [self._part(slice(kept), self.batching), self._part(slice(kept, None), validation)]

    def preview(self) -> Iterator[Batch]:
        yield self.first

    def chunks(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Batch]:
        yield self.first.map(lambda each: each[:rows])

    def identified(self, rows: int | None = None, *, uses_up: bool = False) -> Iterator[Chunk]:
        ids = self._first_ids[:rows]
        yield Chunk(next(self.chunks(rows)), ids, np.arange(len(ids)))

    def training_blocks(
        self, seed: int, step: int, done: int, sizer: BlockSizer
    ) -> Iterator[Block]:
        if self.batching.steps is None:
            order = self._order(1, seed, step)
        else:
            order = self._stretch(seed, step * self.batch_size, self.batching.steps)
        order = order[done * self.batch_size :]
        return blocks_by_index(self.first.flat(), order, self.batch_size, sizer)

    def evaluation_blocks(self, sizer: BlockSizer) -> Iterator[Block]:
        order = np.arange(self.size)[: (self.steps or 0) * self.batch_size]
        return blocks_by_index(self.first.flat(), order, self.batch_size, sizer)

    def _part(self, rows: slice, batching: Batching) -> Data:
        batch = self._unweighted.map(lambda each: each[rows])
        part = ArrayData(self.signature, self.heads, batching, batch)
        part.groups = None if self.groups is None else self.groups[rows]
        return part

    def _stretch(self, seed: int, start: int, steps: int) -> Array:
        """The rows of these steps, from row `start` of an endless series of passes."""
        passes = math.ceil(_ROUND_ROWS / self.size)
        first, start = divmod(start, passes * self.size)
        stop = start + steps * self.batch_size
        numbers = range(first, first + math.ceil(stop / (passes * self.size)))
        rounds = [self._round(passes, seed, number, 1) for number in numbers]
        return (rounds[0] if len(rounds) == 1 else np.concatenate(rounds))[start:stop]

    def _order(self, passes: int, *seed: int) -> Array:
        order = np.arange(self.size)[None].repeat(passes, axis=0)
        if self.batching.shuffle:
            np.random.default_rng(seed).permuted(order, axis=1, out=order)
        return order.ravel()
