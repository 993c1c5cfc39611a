"""The rows on which `refine` makes its choices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfsvi._refinement.readings import Stage, View
from tfsvi._training.data.identities import without_copies
from tfsvi._training.refining.rows import Reader, Rows
from tfsvi._utils.arguments import Array
from tfsvi._utils.streams import joined

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 4096, 128, 2**22


class Sample(NamedTuple):
    """In a random order, and without copies: a row that is left out must take its twins along."""

    rows: Rows
    views: list[View]
    is_everything: bool


def sample_of(reader: Reader, stages: Sequence[Stage], held_out: Array) -> Sample:
    """Rows from all over the data, and all those that training left out."""
    size = np.clip(_MOST_VALUES // reader.values_per_row(stages), _FEWEST_ROWS, _MOST_ROWS)
    random, parts, is_everything = np.random.default_rng(0), [], reader.count <= size
    chosen = np.sort(random.choice(reader.count, min(reader.count, size), replace=False))
    for rows, views, identities in reader.chunks(stages, chosen, held_out):
        most = len(identities) * math.ceil(size / reader.count)  # of a sequence's positions
        is_everything &= len(rows.weights) <= most
        kept = np.sort(random.permutation(len(rows.weights))[:most])
        parts.append((rows.take(kept), [view.values for view in views], identities))
    if sum(len(identities) for *_, identities in parts) < 2:
        raise ValueError(
            "`refine` needs at least 2 rows of weight above 0. Pass more, and leave out any long "
            "run of rows whose `sample_weight` is 0."
        )
    rows, values, identities = joined(parts)
    order = _shuffled(without_copies(identities))
    views = [view._replace(values=x[order]) for view, x in zip(views, values, strict=True)]
    rows = _with_copies_merged(rows)
    return Sample(rows.take(_shuffled(np.arange(len(rows.weights)))), views, is_everything)


def _with_copies_merged(rows: Rows) -> Rows:
    """Rows with equal inputs are copies if all their targets are equal too, and else repeats."""
    _, firsts, group = np.unique(rows.identities, return_index=True, return_inverse=True)
    values = np.hstack([rows.targets.reshape(len(group), -1), rows.shares])
    differs = np.bincount(group, (values != values[firsts[group]]).any(axis=1)) > 0
    keepers = np.where(differs[group] | (len(firsts) < 2), np.arange(len(group)), firsts[group])
    merged = rows._replace(weights=np.bincount(keepers, rows.weights, len(group)))
    return merged.take(np.unique(keepers))


def _shuffled(index: Array) -> Array:
    return np.random.default_rng(1).permutation(index)
