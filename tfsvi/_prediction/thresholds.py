"""The conformal threshold of held-out scores, which a new score stays within at a given level.

A new row's score is as likely to take any of the n + 1 places among those of n rows like it. So it
is at most the ceil((n + 1) * level)-th smallest with a probability of at least `level`.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array


class Scores(NamedTuple):
    """Of one batch. Each is `[rows, positions, columns]`."""

    values: Array
    counts: Array  # or else the target is missing, or padding
    targets: Array


def by_rank(values: Array, level: Fraction) -> Array:
    """Along the first axis."""
    require_rows(len(values), level)
    return np.asarray(np.sort(values, axis=0)[math.ceil((len(values) + 1) * level) - 1])


def joint(batches: Sequence[Scores], level: Fraction) -> Array:
    """One that holds all of a row's targets at once, from each row's worst score."""
    worst = [np.max(x.values, (1, 2), where=x.counts, initial=-np.inf) for x in batches]
    values = np.concatenate(worst)
    return by_rank(values[values > -np.inf], level)


def pooled(batches: Sequence[Scores], column: int, level: Fraction) -> tuple[float, int]:
    """One for all positions, and the rows behind it. A row's positions share one vote."""
    values = np.concatenate([x.values[..., column][x.counts[..., column]] for x in batches])
    sizes = np.concatenate([x.counts[..., column].sum(axis=1) for x in batches])
    sizes = sizes[sizes > 0]
    if len(sizes) < fewest_rows(level):
        return math.inf, len(sizes)
    order, votes = np.argsort(values), np.repeat(1 / sizes, sizes)
    place = np.searchsorted(np.cumsum(votes[order]), float((len(sizes) + 1) * level) - 1e-6)
    return float(values[order[min(int(place), len(order) - 1)]]), len(sizes)


def by_class(batches: Sequence[Scores], classes: int, level: Fraction) -> tuple[Array, list[int]]:
    """`[columns, classes]`, each from the rows of its class, and the classes that have too few."""
    found = np.zeros((batches[0].values.shape[-1], classes))  # which every probability passes
    rare = set()
    for column, label in np.ndindex(found.shape):
        own = [x._replace(counts=x.counts & (x.targets == label)) for x in batches]
        value, rows = pooled(own, column, level)
        if rows < fewest_rows(level):
            rare.add(label)
        else:
            found[column, label] = value
    return found, sorted(rare)


def fewest_rows(level: Fraction) -> int:
    return math.ceil(level / (1 - level))


def require_rows(rows: int, level: Fraction, asked: float | None = None) -> None:
    if rows < fewest_rows(level):
        raise ValueError(
            f"`level={asked or float(level):g}` needs at least {fewest_rows(level)} rows, but `x` "
            f"has {rows}. Pass more held-out rows, or a lower level."
        )
