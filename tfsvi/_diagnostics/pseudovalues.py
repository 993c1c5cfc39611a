"""Scores as a value for each row, whose mean is the score and whose spread gives its error.

For a score that is no plain mean, that value is the score plus the row's influence on it (the
infinitesimal jackknife). So every score has a standard error, and two models' can be paired by row.
"""

import math

import numpy as np
import scipy.ndimage
import scipy.stats

from tfsvi._utils.arguments import Array

_BINS = 15


def mean_and_error(values: Array, groups: Array | None = None) -> tuple[float, float]:
    """The error is NaN if it cannot be told. Rows of one group need not be independent."""
    if not np.isfinite(mean := float(np.mean(values))):
        return mean, math.nan
    sums: Array = values - mean
    if groups is not None:
        sums = np.bincount(np.unique(groups, return_inverse=True)[1], sums)
    if len(sums) < 2:
        return mean, math.nan
    return mean, math.sqrt(len(sums) * sums.var(ddof=1)) / len(values)


def root_mean(squares: Array) -> Array:
    root = math.sqrt(squares.mean())
    return (root + squares / (root or 1)) / 2


def auc(scores: Array, is_positive: Array) -> Array:
    """The area under the ROC curve, by the placements of DeLong et al. (1988)."""
    if is_positive.all() or not is_positive.any():
        return np.full(len(scores), math.nan)
    wins = scipy.stats.rankdata(scores)
    for own in (is_positive, ~is_positive):
        wins[own] = (wins[own] - scipy.stats.rankdata(scores[own])) / np.sum(~own)
    area, share = wins[is_positive].mean(), is_positive.mean()
    return area + np.where(is_positive, (wins - area) / share, (1 - wins - area) / (1 - share))


def calibration_error(loss: Array, uncertainty: Array) -> Array:
    bins = np.clip((1 - uncertainty) * _BINS, 0, _BINS - 1).astype(int)
    gaps = loss - uncertainty
    return gaps * np.sign(np.bincount(bins, gaps))[bins]


def risks(loss: Array, uncertainty: Array) -> dict[str, Array]:
    """Means of the loss, weighted by the rank of its uncertainty. Tied rows share their weights."""
    ranks = np.arange(1, len(loss) + 1)
    _, tie, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(tie, loss) / sizes, sizes)
    typical = scipy.ndimage.uniform_filter1d(ordered, 2 * math.isqrt(len(loss)) + 1)

    def by_row(by_rank: Array) -> Array:
        return (np.add.reduceat(by_rank, np.cumsum(sizes) - sizes) / sizes)[tie]

    def weighted(weights: Array) -> Array:
        # A row also counts by moving each less sure row one rank on.
        moves = by_row(_tail_sums(typical * np.diff(weights, append=weights[-1])))
        return loss * by_row(weights) + moves - moves.mean()

    surest = {percent: ranks <= math.ceil(len(loss) * percent / 100) for percent in (50, 80)}
    found = {f"risk_at_{percent}": weighted(x / x.mean()) for percent, x in surest.items()}
    return found | {"risk_area": weighted(_tail_sums(1 / ranks))}


def _tail_sums(values: Array) -> Array:
    return np.cumsum(values[::-1])[::-1]
