"""Rounds or groups what is stored, to hide each row. `docs/privacy.md` says what files reveal."""

import decimal
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.cluster import vq

from tfsvi._utils.arguments import Array

FEWEST_ROWS = 5  # that must share whatever is stored
_REACH = 0.25  # that an end may move outward, as a share of its distance from the median
_MANY_TIMES = 10  # as many rows as those few
_MIDDLE = 0.05  # the share of the rows on each side of the median that count as typical
_CONVERGED = 0.003  # the gain in the mean distance at which k-means stops, for a spread of 1


class Range(NamedTuple):
    min: float
    typical: float
    max: float


def rounded_range(values: Array) -> Range:
    """Round numbers just outside the values, and one near their median.

    An end that is a whole number stays if enough rows share it.
    """
    ordered = np.sort(np.ravel(values).astype(float))
    low, median, high = ordered[0], np.median(ordered), ordered[-1]

    def outward(end: float) -> float:
        is_shared = end.is_integer() and np.sum(ordered == end) >= FEWEST_ROWS
        return float(end) if is_shared else roundest(end, end + _REACH * (end - median))

    return Range(outward(low), rounded_quantile(ordered, 0.5), outward(high))


def rounded_quantile(values: Array, level: float) -> float:
    """The roundest number among the values that are near this quantile."""
    reach = max(2 * _MIDDLE * min(level, 1 - level), FEWEST_ROWS / 2 / len(values))
    return roundest(*np.quantile(values, np.clip([level - reach, level + reach], 0, 1)))


def roundest(one: float, other: float) -> float:
    """The number between two that is a multiple of the largest step of 1, 2 or 5 times 10**n."""
    low, high = sorted(decimal.Decimal(str(float(each))) for each in (one, other))
    if low <= 0 <= high:
        return 0.0
    powers = itertools.count(max(-low, high).adjusted(), -1)
    steps = (decimal.Decimal(digit).scaleb(power) for power in powers for digit in (5, 2, 1))
    multiples = (step * math.ceil(low / step) for step in steps)
    return float(next(each for each in multiples if each <= high))


def with_lone_values_rounded(values: Array) -> Array:
    """A column's mean gives away the few rows that alone differ from the rest, or have a value."""
    known = values[~np.isnan(values)]
    usual = np.median(known) if len(known) >= FEWEST_ROWS else 0.0
    is_lone = np.abs(values - usual) > 0
    if not _are_few(is_lone):
        return values
    rounded, reach = values.copy(), _REACH * (values - usual)
    rounded[is_lone] = list(map(roundest, (values - reach)[is_lone], (values + reach)[is_lone]))
    return rounded


def differ_in_few_rows(rows: Array) -> Array:
    """For each column, whether all but a few rows have one value in it."""
    usual = np.median(rows[: 2 * FEWEST_ROWS - 1], axis=0)  # of which those few are under half
    return _are_few(rows != usual)


def on_grid(rows: Array, step: float | Array) -> Array:
    """The middle of the cell that each row lies in."""
    return (np.floor(rows / step) + 0.5) * step


def _are_few(is_marked: Array) -> Array:
    counts = is_marked.sum(axis=0)
    return (counts > 0) & (counts < min(FEWEST_ROWS, len(is_marked) / _MANY_TIMES))


def group_means(rows: Array, most: int) -> Array:
    """Of up to `most` groups of neighbours (microaggregation). Copies of a row count once."""
    _, firsts = np.unique(rows.round(9), axis=0, return_index=True)
    groups = neighbour_groups(distinct := rows[np.sort(firsts)], most)
    return np.array([distinct[groups == each].mean(axis=0) for each in np.unique(groups)])


def neighbour_groups(rows: Array, most: int) -> Array:
    """Each row's group, by k-means from the first rows.

    Then the smallest is shared out among the others, until each has `FEWEST_ROWS` or one is left.
    """
    if most == 1 or len(rows) < 2 * FEWEST_ROWS:
        return np.zeros(len(rows), int)
    centers, _ = vq.kmeans(rows, rows[:most], thresh=_CONVERGED)
    groups, _ = vq.vq(rows, centers)
    while True:
        found, sizes = np.unique(groups, return_counts=True)
        if sizes.min() >= FEWEST_ROWS:
            return groups
        others, is_moving = np.delete(found, sizes.argmin()), groups == found[sizes.argmin()]
        groups[is_moving] = others[vq.vq(rows[is_moving], centers[others])[0]]
