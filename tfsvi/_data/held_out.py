"""Chooses rows to hold out that differ from the others as future rows will."""

import dataclasses
import functools
import math

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.groups import OrderProbe
from tfsvi._data.sources import Data
from tfsvi._data.subsets import MOST_COPIES, most_rows
from tfsvi._utils.arguments import Array

NO_ROWS = np.zeros(0, np.int64)
_RUNS = 5
_MOST_OF_A_CLASS = 1 / 3
_GROUPS_WITHIN = (8, 1 / 5), (2, 1 / 3), (1, 1 / 2)  # so many groups, within this share of the rows


def room_for(data: Data, rows: int) -> int:
    """How many to hold out: a fifth of a few rows, and a falling share of more."""
    return min(rows // 5, round(1.4 * rows ** (2 / 3)), most_rows(data))


def runs_of(data: Data, rows: int, places: Array) -> Array:
    """The run of neighbours that each of these places lies in, counted from the last row."""
    return (rows - 1 - places) // max(math.ceil(room_for(data, rows) / _RUNS), 1)


@dataclasses.dataclass
class Survey:
    """What one pass tells of the rows of weight above 0, in their order."""

    data: Data
    found: Array  # their identities
    labels: Array  # their classes, or 0
    groups: Array | None
    rows: int  # that were read, of any weight
    probe: OrderProbe

    @classmethod
    def of(cls, data: Data) -> "Survey":
        parts, probe, start = [], OrderProbe(data.size), 0
        for batch, found in data.identified():
            numbers = np.arange(start, start := start + batch.size)
            probe.add(batch, found, numbers)
            parts.append(np.stack([found, _labels(data, batch), numbers])[:, batch.counts()])
        found, labels, numbers = np.concatenate(parts, axis=1)
        return cls(data, found, labels, data.groups_of(found, numbers), start, probe)

    @functools.cached_property
    def checksum(self) -> int:
        """Of the rows and their groups, in any order."""
        return int((self.found if self.groups is None else self.found ^ self.groups).sum())

    def choose(self, is_eligible: Array | None = None) -> Array:
        """The identities to hold out: of whole groups, of runs, or else the lowest.

        Rows with equal inputs go together. `is_eligible` narrows the choice, row by row.
        """
        is_eligible = np.ones(len(self.found), bool) if is_eligible is None else is_eligible
        room = room_for(self.data, len(self.found))
        distinct, firsts, codes, copies = self._distinct
        if self.groups is not None:
            is_shared = np.bincount(codes, self.groups != self.groups[firsts[codes]]) > 0
            groups = self.groups[is_own := ~is_shared[codes]]
            if (is_held := self._whole(groups, is_own, np.zeros_like(is_own), room)).sum() > 1:
                if not is_eligible.all():
                    is_held = self._whole(groups, is_own, ~is_eligible, room)
                return np.unique(self.found[is_own][is_held])
        order = np.flatnonzero((copies <= MOST_COPIES) & is_eligible[firsts])
        if self._is_in_order:
            order = order[self._by_run(firsts[order])]
        chosen, spare = [], np.bincount(self.labels) * _MOST_OF_A_CLASS
        for at in order:
            if room <= 0:
                break
            if spare[label := self.labels[firsts[at]]] >= copies[at]:
                chosen.append(distinct[at])
                spare[label] -= copies[at]
                room -= copies[at]
        return np.sort(np.array(chosen, np.int64))

    @functools.cached_property
    def _distinct(self) -> tuple[Array, ...]:
        return np.unique(self.found, return_index=True, return_inverse=True, return_counts=True)

    @functools.cached_property
    def _is_in_order(self) -> bool:
        return self.probe.is_informative() and self.data.keeps_order

    def _by_run(self, places: Array) -> Array:
        """An order of these: evenly spaced runs from the last row back, then the oldest rows."""
        rows = len(self.found)
        runs, count = runs_of(self.data, rows, places), runs_of(self.data, rows, np.array(0)) + 1
        is_wanted = np.isin(runs, np.arange(_RUNS) * count // _RUNS)
        return np.argsort(np.where(is_wanted, -places - 1, places))

    def _whole(self, groups: Array, is_own: Array, is_barred: Array, room: int) -> Array:
        """Which rows lie in the lowest groups that fit. A class keeps a third of its rows."""
        _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        is_free = np.bincount(codes, is_barred[is_own], len(sizes)) == 0
        labels, ends = self.labels[is_own][np.argsort(codes)], np.cumsum(sizes)
        spare = np.bincount(self.labels) * (1 - _MOST_OF_A_CLASS)
        chosen, rows = list[int](), 0
        for index, (wanted, share) in enumerate(_GROUPS_WITHIN):
            for at in np.flatnonzero(is_free):
                if len(chosen) >= wanted and (index or rows >= room):
                    break
                if rows + sizes[at] <= share * len(self.found):
                    taken = np.bincount(labels[ends[at] - sizes[at] : ends[at]], None, len(spare))
                    if (taken <= spare).all():
                        chosen.append(int(at))
                        is_free[at], spare, rows = False, spare - taken, rows + sizes[at]
        return np.isin(codes, chosen)


def _labels(data: Data, batch: Batch) -> Array:
    if not (data.heads[0].classifies and set(data.heads[0].target_shape()[1:]) <= {1}):
        return np.zeros(batch.size, int)
    labels = batch.targets[0].reshape(batch.size, -1)
    if labels.dtype.kind == "f":
        labels = np.round(labels) if labels.shape[1] == 1 else labels.argmax(axis=1)
    return labels.ravel().astype(int)
