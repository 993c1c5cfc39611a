"""What each level of a category with many says about the targets, by empirical Bayes."""

import numpy as np

from tfsvi._utils.arguments import Array

_FOLDS = 10
_MOST_DIRECTIONS = 4
_RIDGE = 1.0
_GUESSED_ROWS = 10  # what the guess that the levels do not differ is worth


def unexplained(features: Array, targets: Array) -> Array:
    """The largest directions of what a linear fit leaves of the standardised targets."""
    x, y = ((a - a.mean(axis=0)) / (a.std(axis=0) + 1e-30) for a in (features, targets))
    residuals = y - x @ np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T @ y)
    sizes, axes = np.linalg.eigh(residuals.T @ residuals)
    # The indicators of classes sum to 1, so one direction holds nothing but rounding.
    return residuals @ (axes * (sizes > 1e-12 * sizes[-1]))[:, ::-1][:, :_MOST_DIRECTIONS]


def level_effects(codes: Array, residuals: Array) -> tuple[Array, Array, float]:
    """Each level's shrunken mean of `residuals`, and last the share of its spread that is left.

    Returns:
        Those of an unseen level and of each, those of each row as the rows of other folds tell
        them, and the root mean square of the true effects.
    """
    counts, sums = _totals(codes, residuals, codes.max() + 1)
    total = residuals.var(axis=0) + 1e-30
    spare = len(codes) - np.count_nonzero(counts)  # rows that repeat a level
    squares = np.sum((residuals - sums[codes] / counts[codes]) ** 2, axis=0)
    between = np.maximum(spare * total - squares, 0) / (spare + _GUESSED_ROWS)
    within = total - between

    def shrunken(counts: Array, sums: Array) -> Array:
        shares = between / (within + counts * between)  # of the effect, for each row
        return np.hstack([sums * shares, np.sqrt(1 - counts * shares[:, :1])])

    by_row, folds = np.empty((len(codes), len(total) + 1)), np.arange(len(codes)) % _FOLDS
    for fold in range(_FOLDS):
        own = folds == fold
        its_counts, its_sums = _totals(codes[own], residuals[own], len(counts))
        by_row[own] = shrunken(counts - its_counts, sums - its_sums)[codes[own]]
    effects = shrunken(*(np.pad(each, [(1, 0), (0, 0)]) for each in (counts, sums)))
    effects[0, -1] = by_row[:, -1].max()  # the network knows nothing of more
    return effects, by_row, float(np.sqrt(between.max()))


def _totals(codes: Array, values: Array, levels: int) -> tuple[Array, Array]:
    sums = [np.bincount(codes, each, levels) for each in values.T]
    return np.bincount(codes, minlength=levels)[:, None], np.transpose(sums)
