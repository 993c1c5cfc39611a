"""Two ways to keep rows from training, which leave batches their shapes and epochs their length."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import are_among
from tfsvi._utils.arguments import Array


class Mask:
    """Rows with the `chosen` identities weigh 0, and the others `factor` times more."""

    def __init__(self, chosen: Array, factor: float = 1.0) -> None:
        self._chosen, self._factor = chosen, np.float32(factor)
        self.rows = self.hits = 0  # that it has met, and left out

    def __call__(self, batch: Batch, found: Array) -> Batch:
        is_held = are_among(found, self._chosen)
        self.rows, self.hits = self.rows + batch.size, self.hits + int(is_held.sum())
        return self._without(batch, is_held)

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        return batch.scaled(np.where(is_held, 0, self._factor))


class StandIns(Mask):
    """Copies of other rows take their places: of the same batch, or else of the last with any."""

    def __init__(self, chosen: Array, spare: Iterable[Batch]) -> None:
        super().__init__(chosen)
        self._spare = {_shapes(batch): batch for batch in spare}

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        if len(others := np.flatnonzero(~is_held)):
            index = np.arange(batch.size)
            index[is_held] = others[_spread(batch.size - len(others), len(others))]
            self._spare[_shapes(batch)] = filled = batch.map(operator.itemgetter(index))
            return filled
        if (spare := self._spare.get(_shapes(batch))) is None:
            return super()._without(batch, is_held)
        return spare.map(operator.itemgetter(_spread(batch.size, spare.size)))


def _spread(count: int, among: int) -> Array:
    return np.arange(count) * among // max(count, 1)


def _shapes(batch: Batch) -> tuple[Any, ...]:
    return tuple(each.shape[1:] for each in batch.flat())
