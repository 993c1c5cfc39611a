"""Two ways to keep rows from training, which leave batches their shapes and epochs their length."""

from collections.abc import Iterable

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.identities import are_among
from tfsvi._utils.arguments import Array


class Mask:
    """Rows with the `chosen` identities weigh 0, and the others `factor` times more."""

    def __init__(self, chosen: Array, factor: float = 1.0) -> None:
        self._chosen, self._factor = chosen, np.float32(factor)
        self.rows_met = self.rows_masked = 0

    def __call__(self, batch: Batch, ids: Array) -> Batch:
        is_held = are_among(ids, self._chosen)
        self.rows_met += batch.size
        self.rows_masked += int(is_held.sum())
        return self._without(batch, is_held)

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        return batch.scaled(np.where(is_held, 0, self._factor))


class StandIns(Mask):
    """Copies of other rows take their places: of the same batch, or else of the last with any.

    This serves a step that ignores weights, and batches that a held-out group would fill.
    """

    def __init__(self, chosen: Array, spare: Iterable[Batch]) -> None:
        super().__init__(chosen)
        self._spare = {batch.row_shapes: batch for batch in spare}

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        if len(others := np.flatnonzero(~is_held)):
            index = np.arange(batch.size)
            index[is_held] = others[_evenly(batch.size - len(others), among=len(others))]
            self._spare[batch.row_shapes] = filled = batch.take(index)
            return filled
        if (spare := self._spare.get(batch.row_shapes)) is None:
            return super()._without(batch, is_held)
        return spare.take(_evenly(batch.size, among=spare.size))


def _evenly(count: int, among: int) -> Array:
    return np.arange(count) * among // max(count, 1)
