"""The one rule by which rows are held out, so that they differ from the rest as new rows will.

It takes whole groups if the user names any, else runs of neighbours if the rows' order is
informative, and else the rows with the lowest identities: a random choice that no shuffle changes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tfsvi._data.base import Data
from tfsvi._data.batch import Batch, Chunk
from tfsvi._data.identities import Copies, are_among, as_numbers, identities
from tfsvi._data.subsets import MOST_ROWS, most_rows
from tfsvi._heads import CategoricalHead, Head
from tfsvi._utils.arguments import Array

NO_ROWS = np.zeros(0, np.int64)
_RUNS = 5
_MOST_COPIES = 3  # of a row that is held out
_MOST_OF_A_CLASS = 1 / 3  # in whole groups, twice as much may go
_GROUPS_WITHIN = (8, 1 / 5), (2, 1 / 3), (1, 1 / 2)  # so many groups, within this share of the rows
_PROBED_ROWS, _STRETCH, _PROBED_COLUMNS = 1024, 16, 32  # the second are rows in a row
_CLEAR = 5  # standard errors, which chance passes in one of 3 million columns


def held_out_rows(
    inputs: Sequence[Array],
    targets: Array,
    labels: Array | None = None,
    groups: Array | None = None,
    count: int | None = None,
) -> Array:
    """Which rows of plain arrays to hold out, as booleans. The last three are as in `Survey`."""
    ids, rows = identities(inputs), len(targets)
    probe = OrderProbe(rows)
    probe.add(Chunk(Batch(inputs, [targets], [np.ones(rows)]), ids, np.arange(rows)))
    labels = np.zeros(rows, int) if labels is None else labels
    survey = Survey(ids, labels, groups, count or _count(rows), probe.is_informative, rows)
    return are_among(ids, survey.choose())


def runs_of(places: Array, rows: int, most: int) -> Array:
    """The run of neighbours that each of these places among `rows` lies in, counted from the end.

    Five runs are as many rows as are held out, if `most` may be.
    """
    return _runs(places, rows, _count(rows, most))


@dataclasses.dataclass
class Survey:
    """What one pass over the data tells of its rows of weight above 0, in their order."""

    ids: Array
    labels: Array  # their classes, from 0. All are 0 in a regression
    groups: Array | None  # as from `read_groups`
    count: int  # how many to hold out
    is_in_order: Callable[[], bool]  # asked only if it matters, since it may read the data again
    rows: int  # that were read, of any weight

    @classmethod
    def of(cls, data: Data) -> "Survey":
        parts, probe, rows = [], OrderProbe(data.size), 0
        for chunk in data.identified():
            probe.add(chunk)
            rows += chunk.batch.size
            labels = _labels(data.heads[0], chunk.batch.targets[0])
            parts.append(np.stack([chunk.ids, labels, chunk.numbers])[:, chunk.batch.counts()])
        ids, labels, numbers = np.concatenate(parts, axis=1)
        count = _count(len(ids), most_rows(data))
        is_in_order = functools.cache(lambda: probe.is_informative() and data.keeps_order)
        return cls(ids, labels, data.groups_of(ids, numbers), count, is_in_order, rows)

    @functools.cached_property
    def checksum(self) -> int:
        """Of the rows and their groups, in any order."""
        return int((self.ids if self.groups is None else self.ids ^ self.groups).sum())

    def choose(self, is_eligible: Array | None = None) -> Array:
        """The sorted identities to hold out. `is_eligible` narrows the choice, row by row.

        Rows with equal inputs go together, and every class keeps rows to train on.
        """
        every = np.ones(len(self.ids), bool)
        if self.groups is not None and len(places := self._whole_groups(self.groups, every)) > 1:
            if is_eligible is not None:
                places = self._whole_groups(self.groups, is_eligible)
            return np.unique(self.ids[places])
        return self._single_rows(every if is_eligible is None else is_eligible)

    @functools.cached_property
    def _copies(self) -> Copies:
        return Copies(self.ids)

    def _single_rows(self, is_eligible: Array) -> Array:
        """A common input stays, since it may be a category that the model has to learn."""
        copies = self._copies
        candidates = np.flatnonzero((copies.counts <= _MOST_COPIES) & is_eligible[copies.firsts])
        if self.is_in_order():
            candidates = candidates[self._runs_first(copies.firsts[candidates])]
        chosen, room, spare = [], self.count, np.bincount(self.labels) * _MOST_OF_A_CLASS
        for at in candidates:
            if room <= 0:
                break
            label, size = self.labels[copies.firsts[at]], copies.counts[at]
            if size <= spare[label]:
                chosen.append(copies.ids[at])
                spare[label] -= size
                room -= size
        return np.sort(np.array(chosen, np.int64))

    def _runs_first(self, places: Array) -> Array:
        """An order of these: five evenly spaced runs from the last row back, then the oldest."""
        runs = functools.partial(_runs, rows=len(self.ids), count=self.count)
        wanted = np.arange(_RUNS) * (runs(np.array(0)) + 1) // _RUNS
        return np.argsort(np.where(np.isin(runs(places), wanted), -places - 1, places))

    def _whole_groups(self, groups: Array, is_eligible: Array) -> Array:
        """The places of the rows in the lowest groups that fit, but for inputs of several groups.

        It wants 8 groups and `count` rows, and settles for fewer groups where they are large.
        """
        places = np.flatnonzero(self._copies.agree_on(groups))
        _, numbers, sizes = np.unique(groups[places], return_inverse=True, return_counts=True)
        is_free = np.bincount(numbers, ~is_eligible[places], len(sizes)) == 0
        labels, ends = self.labels[places][np.argsort(numbers)], np.cumsum(sizes)
        spare = np.bincount(self.labels) * (1 - _MOST_OF_A_CLASS)
        chosen, rows = list[int](), 0
        for is_fallback, (wanted, share) in enumerate(_GROUPS_WITHIN):
            for at in np.flatnonzero(is_free):
                if len(chosen) >= wanted and (is_fallback or rows >= self.count):
                    break
                if rows + sizes[at] <= share * len(self.ids):
                    taken = np.bincount(labels[ends[at] - sizes[at] : ends[at]], None, len(spare))
                    if (taken <= spare).all():
                        chosen.append(int(at))
                        is_free[at], spare, rows = False, spare - taken, rows + sizes[at]
        return places[np.isin(numbers, chosen)]


def _count(rows: int, most: int = MOST_ROWS) -> int:
    """How many to hold out: a fifth of a few rows, and a falling share of more."""
    return min(rows // 5, round(1.4 * rows ** (2 / 3)), most)


def _runs(places: Array, rows: int, count: int) -> Array:
    return (rows - 1 - places) // max(math.ceil(count / _RUNS), 1)


def _labels(head: Head, y: Array) -> Array:
    """Each row's class if it has exactly one, where a soft label counts as its likeliest."""
    if not (isinstance(head, CategoricalHead) and set(head.target_shape()[1:]) <= {1}):
        return np.zeros(len(y), int)
    y = y.reshape(len(y), -1)
    return np.round(y[:, 0]).astype(int) if y.shape[1] == 1 else y.argmax(axis=1)


class OrderProbe:
    """Tests whether the rows' order means anything, on short stretches from all over the data."""

    def __init__(self, rows: int) -> None:
        self._period = max(rows * _STRETCH // _PROBED_ROWS, _STRETCH)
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
            places = np.arange(0, width, -(-width * len(arrays) // _PROBED_COLUMNS))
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
