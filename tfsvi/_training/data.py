"""Checked rows, and the blocks of batches in which they reach the compiled loop."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature, require_same_length

_BLOCK_BYTES = 2**22
_BLOCK_BATCHES = 256

# The inputs, then the targets, then the weights.
Rows = list[Array]


class Block(NamedTuple):
    """Rows as `[capacity, batch, ...]`. The capacity never changes, so one compilation serves."""

    arrays: Rows
    batches: int  # those in use; the rest is padding
    is_regular: bool  # whether most of the data's batches have this shape


class Pace:
    """How many batches go into one call: as many as run between two updates of a progress bar."""

    _SECONDS = 0.25

    def __init__(self, most: int = _BLOCK_BATCHES) -> None:
        self._most = most
        self.count = min(most, 4)

    def capacity(self, batch: Rows) -> int:
        return max(1, min(self._most, _BLOCK_BYTES // sum(array.nbytes for array in batch)))

    def took(self, count: int, seconds: float) -> None:
        if count > 1 or self.count == 1:  # a lone last batch is mostly overhead
            self.count = max(1, min(self._most, int(count * self._SECONDS / max(seconds, 1e-9))))


class Cleaner:
    """Turns users' (x, y, sample_weight) into `Rows`, or says what is wrong with them."""

    def __init__(
        self,
        inspector: Inspector,
        signature: Signature,
        names: tuple[str, str, str],
        class_weight: dict[int, float] | None = None,
        columns: Any = None,
    ) -> None:
        self.signature = dataclasses.replace(signature, columns=columns or signature.columns)
        self.columns: dict[str, list[str]] = {}
        self._likelihood = inspector.likelihood
        self._output_shape = inspector.survey(signature).output_shape
        self._names = names
        self._class_weight = None if class_weight is None else dict(class_weight)

    def __call__(self, x: Any, y: Any, sample_weight: Any) -> Rows:
        x_name, y_name, _ = self._names
        if y is None:
            raise ValueError(
                f"`{y_name}` is missing. Pass targets, or a data set of (x, y) batches."
            )
        if not self.columns:  # later batches follow the first one's order
            self.columns = self.signature.columns_of(x_name, x, y) | self.signature.columns
            self.signature = dataclasses.replace(self.signature, columns=self.columns)
        inputs = self.signature.arrays(x_name, x)
        y = self.signature.targets_in_order(y_name, y)
        targets = self._likelihood._clean_targets(y_name, y, self._output_shape)
        require_same_length(y_name, targets, x_name, inputs[0])
        return [*inputs, targets, self._weights(sample_weight, targets)]

    def with_class_weights(self, rows: Rows) -> Rows:
        if self._class_weight is None:
            return rows
        *inputs, targets, weights = rows
        by_class = self._likelihood._class_weights(targets, self._class_weight)
        return [*inputs, targets, by_class * spread_over(weights, by_class.ndim)]

    def _weights(self, sample_weight: Any, targets: Array) -> Array:
        """One for each row, or for each position of a sequence."""
        if sample_weight is None:
            return np.ones(len(targets), np.float32)
        name = self._names[2]
        weights = _arguments.rows(name, sample_weight, np.float32)
        require_same_length(name, weights, self._names[1], targets)
        by_row = weights.size == len(weights)
        shape = targets.shape[: 1 if by_row else len(self._output_shape) - 1]
        weights = _arguments.with_shape(name, weights, shape, "Pass one weight for each row.")
        _arguments.refuse_rows(
            name, weights, weights < 0, "is negative", "Use 0 to leave a row out."
        )
        return weights


def spread_over(weights: Any, rank: int) -> Any:
    """Weights of rows, with the axes that they need to apply to each position of a row."""
    return weights[(..., *[None] * (rank - len(weights.shape)))]


def blocks_by_index(rows: Rows, order: Array, batch_size: int, pace: Pace) -> Iterator[Block]:
    """The rows in this order. A last, smaller batch is a block of its own."""
    full = len(order) // batch_size
    batches = order[: full * batch_size].reshape(full, batch_size)
    capacity = pace.capacity([np.broadcast_to(a[:1], (batch_size, *a.shape[1:])) for a in rows])
    start = 0
    while start < full:
        chosen = batches[start : start + min(pace.count, capacity)]
        yield Block([_padded(a.take(chosen, axis=0), capacity) for a in rows], len(chosen), True)
        start += len(chosen)
    if len(rest := order[full * batch_size :]):
        yield Block([array.take(rest, axis=0)[None] for array in rows], 1, False)


def blocks_of_batches(batches: Iterable[Rows], regular: Rows, pace: Pace) -> Iterator[Block]:
    """Gathers consecutive batches of one shape."""
    for shapes, alike in itertools.groupby(batches, key=_shapes):
        for first in alike:
            capacity = pace.capacity(first)
            arrays = [_padded(array[None], capacity) for array in first]
            count = 1
            for batch in itertools.islice(alike, min(pace.count, capacity) - 1):
                for block, array in zip(arrays, batch, strict=True):
                    block[count] = array
                count += 1
            yield Block(arrays, count, shapes == _shapes(regular))


def _shapes(rows: Rows) -> list[tuple[int, ...]]:
    return [array.shape for array in rows]


def _padded(batches: Array, capacity: int) -> Array:
    padded = np.zeros((capacity, *batches.shape[1:]), batches.dtype)
    if batches.dtype.kind == "O":
        padded[:] = ""
    padded[: len(batches)] = batches
    return padded
