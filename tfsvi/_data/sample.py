"""The rows that refining works on: a bounded copy of a fit's data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.groups import OrderProbe
from tfsvi._data.held_out import NO_ROWS, runs_of
from tfsvi._data.identities import are_among
from tfsvi._data.sources import Data
from tfsvi._data.subsets import Reservoir, joined_by_shape
from tfsvi._utils.arguments import Array

_MOST_ROWS, _MOST_VALIDATION_ROWS = 8192, 1024
_ALONE = 2**62  # for the group of a row that has none


class Sample(NamedTuple):
    """Copies of rows of weight above 0. The arrays have a value for each, in the batches' order."""

    batches: Sequence[Batch]  # one for each shape of row, with the user's own weights
    is_fresh: Array  # training never saw it
    is_validation: Array  # these are fresh too
    groups: Array | None  # equal for rows of one group or run, if there are any such
    # The training rows of weight above 0, held out or not, that it was taken from.
    count: int  # type: ignore[assignment]


def sample_of(data: Data, held_out: Array, validation: Data | None = None) -> Sample:
    """The rows with `held_out` identities, and others and validation rows from all over.

    Each of the three kinds is bounded, which for the first matters only with large groups. A
    generator or an endless data set needs `data.count(N)` first.
    """
    batches = data.identified(uses_up=not data.batching.takes_steps)
    parts, count = _taken(data, batches, data.size, np.sort(held_out), _MOST_ROWS)
    marked = [(batch, is_fresh, np.zeros_like(is_fresh), x) for batch, is_fresh, x in parts]
    if validation:
        rows = validation.reach()
        parts, _ = _taken(
            validation, validation.identified(rows), rows, NO_ROWS, _MOST_VALIDATION_ROWS
        )
        for batch, _, groups in parts:
            is_fresh, own = np.ones(batch.size, bool), np.where(groups < 0, groups - 2**40, groups)
            marked.append((data.weighted_by_class(batch), is_fresh, is_fresh, own))
    if not count:
        raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
    joined, *marks = zip(*joined_by_shape(marked), strict=True)
    is_fresh, is_validation, groups = map(np.concatenate, marks)
    is_alone = (groups == _ALONE) & ~is_validation
    numbers = np.where(groups == _ALONE, 2**40 + np.arange(len(groups)), groups)
    numbers = np.unique(numbers, return_inverse=True)[1]
    return Sample(joined, is_fresh, is_validation, None if is_alone.any() else numbers, count)


def _taken(
    data: Data, batches: Iterable[tuple[Batch, Array]], rows: int, held_out: Array, most: int
) -> tuple[list[tuple[Batch, Array, Array]], int]:
    """Batches, with which rows are held out and their groups; and the rows of weight above 0."""
    fresh, others, probe = Reservoir(most), Reservoir(most), OrderProbe(rows)
    start = count = 0
    for batch, found in batches:
        numbers, counts = np.arange(start, start := start + batch.size), batch.counts()
        places, count = count + np.cumsum(counts) - 1, count + int(counts.sum())
        is_held = are_among(found, held_out)
        fresh.add(batch, counts & is_held, numbers, found, places, is_held)
        others.add(batch, counts & ~is_held, numbers, found, places, is_held)
        probe.add(batch, found, numbers)
    if not start:
        raise ValueError("`x` is a generator that has run out of rows. Make a new one.")
    parts, is_in_order = [], probe.is_informative()
    for batch, numbers, found, places, is_held in [*fresh.parts(), *others.parts()]:
        if (groups := data.groups_of(found, numbers)) is None:
            groups = -1 - runs_of(data, count, places) if is_in_order else 0 * found + _ALONE
        parts.append((batch, is_held, groups))
    is_part = not data.is_repeatable and data.batching.takes_steps  # of a generator, in `fit`
    return parts, round(count * max(rows / start, 1)) if is_part else count
