"""Tests whether the order of the rows means anything, as that of a time series does."""

from collections.abc import Sequence

import numpy as np

from tfsvi._data.batch import Chunk
from tfsvi._data.identities import as_numbers, identities
from tfsvi._utils.arguments import Array

_ROWS, _STRETCH, _COLUMNS = 1024, 16, 32  # that are probed; the second are rows in a row
_CLEAR = 5  # standard errors, which chance passes in one of 3 million columns


class OrderProbe:
    """Keeps a few columns of short stretches of rows, from all over the data."""

    def __init__(self, rows: int) -> None:
        self._period = max(rows * _STRETCH // _ROWS, _STRETCH)
        self._parts: list[tuple[Array, ...]] = []

    def add(self, chunk: Chunk) -> None:
        batch, ids, numbers = chunk
        at = np.flatnonzero((numbers % self._period < _STRETCH) & batch.counts())
        if len(at):
            columns = _columns(batch.inputs, at), _columns(batch.targets, at)
            self._parts.append((*columns, ids[at], numbers[at] // self._period))

    def is_informative(self) -> bool:
        """Whether any column's side of its median has a clear autocorrelation at lag 1.

        With p the products of neighbours' centred sides, that is sum(p) > 5 sqrt(sum(p^2)). Rows
        that are sorted by a target are centred and paired only within one value of it.
        """
        parts = self._parts
        if not parts:
            return False
        if len({(x.shape[1], y.shape[1]) for x, y, *_ in parts}) > 1:  # sequences of many lengths
            parts = [(x[:, :1], y[:, :1], *rest) for x, y, *rest in parts]
        x, y, ids, stretches = map(np.concatenate, zip(*parts, strict=True))
        is_new = np.r_[True, ids[1:] != ids[:-1]]  # copies are held out together in any case
        values, y, stretches = np.hstack([x, y])[is_new], y[is_new], stretches[is_new]
        is_first = np.r_[True, _changes_if_sorted(y)]
        starts, strata = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        median = np.sort(values, axis=0)[len(values) // 2]
        sides = (values > median).astype(np.float32) - (values < median)
        sides -= (np.add.reduceat(sides, starts) / np.bincount(strata)[:, None])[strata]
        are_neighbours = ~is_first[1:] & ((np.diff(stretches) == 0) | (self._period == _STRETCH))
        products = (sides[1:] * sides[:-1])[are_neighbours]
        # Less the mean of all pairs, which the gaps between stretches can leave above 0.
        products -= np.square(sides[1:][are_neighbours].sum(axis=0) / max(len(products), 1))
        return bool((products.sum(axis=0) > _CLEAR * np.linalg.norm(products, axis=0)).any())


def _columns(arrays: Sequence[Array], at: Array) -> Array:
    """A few evenly spaced values of each of these rows, `[rows, columns]`."""
    parts = []
    for array in arrays:
        if width := array[:1].size:
            places = np.arange(0, width, -(-width * len(arrays) // _COLUMNS))
            index = np.unravel_index(places, array.shape[1:]) if array.ndim > 1 else ()
            parts.append(as_numbers(array[at[:, None], *index]))
    return np.hstack(parts)


def _changes_if_sorted(y: Array) -> Array:
    """Where the target that the rows are sorted by changes. Classes may come in any order."""
    changes = y[1:] != y[:-1]
    firsts = y[np.r_[True, changes.any(axis=1)]]
    if 2 * len(firsts) < len(y) and len(np.unique(identities([firsts]))) == len(firsts) > 1:
        return changes.any(axis=1)
    is_sorted = (y[1:] >= y[:-1]).all(axis=0) | (y[1:] <= y[:-1]).all(axis=0)
    return changes[:, is_sorted].any(axis=1)
