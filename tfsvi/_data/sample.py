"""The rows that refining works on: a bounded copy of a fit's data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfsvi._data.base import Data
from tfsvi._data.batch import Batch, Chunk
from tfsvi._data.held_out import NO_ROWS, OrderProbe, runs_of
from tfsvi._data.identities import Copies, are_among, identities
from tfsvi._data.subsets import Reservoir, joined_by_shape, most_rows
from tfsvi._utils.arguments import Array

_MOST_ROWS, _MOST_VALIDATION_ROWS = 8192, 1024
_APART = 2**40  # moves the numbers of validation rows' runs away from those of training rows


class Sample(NamedTuple):
    """Copies of rows of weight above 0. The arrays have a value for each, in the batches' order."""

    batches: Sequence[Batch]  # one for each shape of row, with the user's own weights
    is_fresh: Array  # training never saw it
    is_validation: Array  # these are fresh too
    groups: Array  # equal for rows of one group or run, or without any such for a row's copies
    # The training rows of weight above 0, held out or not, that it was taken from.
    count: int  # type: ignore[assignment]


def sample_of(data: Data, held_out: Array, validation: Data | None = None) -> Sample:
    """The rows with `held_out` identities, and others and validation rows from all over.

    Each of the three kinds is bounded, which for the first matters only with large groups. A
    generator or an endless data set needs `data.count(N)` first.
    """
    held_out = np.sort(held_out)
    chunks = data.identified(uses_up=not data.batching.takes_steps)
    batches, ids, groups, count = _draw(data, chunks, data.size, held_out, _MOST_ROWS)
    trained = len(ids)
    if validation:
        rows = validation.reach()
        chunks = validation.identified(rows)
        more, new_ids, own, _ = _draw(validation, chunks, rows, NO_ROWS, _MOST_VALIDATION_ROWS)
        batches += map(data.weighted_by_class, more)
        ids = np.r_[ids, new_ids]
        # A user's groups may be those of training rows too. A run, or a lone row, is its own.
        lone = _APART + np.arange(len(new_ids))
        own = lone if own is None else np.where(own < 0, own - _APART, own)
        groups = None if groups is None else np.r_[groups, own]
    if not count:
        raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
    joined, order = joined_by_shape(batches)
    ids, is_validation = ids[order], order >= trained
    if groups is None:
        groups = Copies(ids).sources(np.concatenate([identities(x.targets) for x in joined]))
    else:
        groups = np.unique(groups[order], return_inverse=True)[1]
    return Sample(joined, is_validation | are_among(ids, held_out), is_validation, groups, count)


def _draw(
    data: Data, chunks: Iterable[Chunk], rows: int, held_out: Array, most: int
) -> tuple[list[Batch], Array, Array | None, int]:
    """Up to `most` held-out rows and as many others, in one pass over about `rows` rows.

    Gives them, their identities, their groups (a run's is negative), and `Sample.count`.
    """
    fresh, others, probe = Reservoir(most), Reservoir(most), OrderProbe(rows)
    weightless, read = [], 0
    for chunk in chunks:
        counts, is_held = chunk.batch.counts(), are_among(chunk.ids, held_out)
        fresh.add(chunk, counts & is_held)
        others.add(chunk, counts & ~is_held)
        probe.add(chunk)
        weightless.append(chunk.numbers[~counts])
        read += chunk.batch.size
    if not read:
        raise ValueError("`x` is a generator that has run out of rows. Make a new one.")
    kept, skipped = [*fresh.chunks(), *others.chunks()], np.concatenate(weightless)
    ids = np.concatenate([NO_ROWS, *(each.ids for each in kept)])
    numbers = np.concatenate([NO_ROWS, *(each.numbers for each in kept)])
    groups, count = data.groups_of(ids, numbers), read - len(skipped)
    if groups is None and probe.is_informative():
        groups = -1 - runs_of(numbers - np.searchsorted(skipped, numbers), count, most_rows(data))
    if not data.is_repeatable and data.batching.takes_steps:  # `fit` shows a generator's start only
        count = round(count * max(rows / read, 1))
    return [each.batch for each in kept], ids, groups, count
