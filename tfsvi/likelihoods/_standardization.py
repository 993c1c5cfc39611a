"""The units in which a network sees its targets."""

import numpy as np

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi.likelihoods._base import TrainingTargets, WeightedChunks

SPREAD_RANGE = (1e-15, 1e15)  # variances, and small fractions of them, must fit float32
FEWEST_ROWS = 8  # for a complaint about the targets
_MOST_OUTSIDE = 0.25  # of the targets; noise may take some past a bound


class Tally:
    """Weighted sums of each column, in float64."""

    def __init__(self) -> None:
        self.rows = 0
        self._total = self._origin = self._first = self._second = np.zeros(())

    def add(self, chunks: WeightedChunks) -> "Tally":
        for chunk, chunk_weights in chunks:
            values = chunk.reshape(-1, chunk.shape[-1]).astype(np.float64)
            weights = np.broadcast_to(spread_over(chunk_weights, chunk.ndim), chunk.shape)
            weights = weights.reshape(values.shape)
            # Sums about one of the values do not cancel, and are 0 for a constant column.
            heaviest = values[weights.argmax(axis=0), np.arange(values.shape[1])]
            self._origin = np.where(self._total > 0, self._origin, heaviest)
            self.rows += len(chunk)
            self._total = self._total + weights.sum(axis=0, dtype=float)
            values -= self._origin
            self._first = self._first + np.einsum("ij,ij->j", weights, values)
            self._second = self._second + np.einsum("ij,ij,ij->j", weights, values, values)
        return self

    def means(self) -> Array:
        """0 for a column without any weight."""
        return np.where(self._total > 0, self._origin + self._first / (self._total + 1e-300), 0)

    def mean_and_spread(self) -> tuple[Array, Array]:
        if not np.all(self._total):
            raise ValueError(
                f"Target {np.argmin(self._total)} is missing, or has a weight of 0, in every row. "
                "Pass rows that have it."
            )
        shift = self._first / self._total
        mean = self._origin + shift
        spread = np.sqrt(np.maximum(self._second / self._total - shift**2, 0.0))
        return mean, np.where(spread > 4 * np.spacing(np.abs(mean)), spread, 0.0)  # else rounding


def units_within(mean: Array, spread: Array, targets: TrainingTargets) -> tuple[Array, Array]:
    """A shift and a scale that leave an output's bounds where they are in the target's units."""
    (low, scales_low), (high, _) = (np.split(each, [len(mean)]) for each in targets.output_range())
    if np.isfinite(scales_low).any():
        raise ValueError(
            "The likelihood needs raw scales of any sign, but `network` keeps them above "
            f"{scales_low.max():.3g}. Remove the activation of its last layer."
        )
    (y, weights), slack = targets.first(), 0.1 * spread + 1e-6 * np.abs(mean)
    is_outside = ((y < low - slack) | (y > high + slack)) & (weights > 0)
    outside = is_outside.reshape(-1, len(mean)).mean(axis=0)
    if outside[worst := outside.argmax()] > _MOST_OUTSIDE and len(y) >= FEWEST_ROWS:
        raise ValueError(
            f"Output {worst} of `network` stays in [{low[worst]:.3g}, {high[worst]:.3g}], but "
            f"{outside[worst]:.0%} of `y` lies outside that. Remove the activation of its last "
            "layer or, if the bound is meant, give the likelihood `standardize=False`."
        )
    is_free = np.isinf(low) & np.isinf(high)
    end = np.where(np.isinf(high), low, -high)  # scaling moves a positive one among the targets
    ends_at_zero = (np.isinf(low) ^ np.isinf(high)) & (end > -0.5) & (end < 0.01)
    scale = np.select([is_free, ends_at_zero], [spread, np.hypot(mean, spread)], 1.0)
    return np.where(is_free, mean, 0.0), scale


def require_float32(name: str, mean: Array, spread: Array) -> None:
    """Refuses columns whose variation float32 would round away, or whose variance overflows."""
    smallest = np.maximum(SPREAD_RANGE[0], 10 * np.spacing(np.abs(mean).astype(np.float32)))
    lost = (spread > 0) & ((spread < smallest) | (spread > SPREAD_RANGE[1]))
    if lost.any():
        column = int(np.argmax(lost))
        raise ValueError(
            f"Column {column} of `{name}` has mean {mean[column]:.9g} and spread "
            f"{spread[column]:.3g}, which float32 cannot carry. Subtract the mean, or change the "
            "units, before `fit`."
        )
