"""The units in which a network sees its targets."""

import numpy as np

from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._base import TrainingTargets, WeightedChunks

SPREAD_RANGE = (1e-15, 1e15)  # variances, and small fractions of them, must fit float32
FEWEST_ROWS = 8  # for a complaint about the targets
_MOST_OUTSIDE = 0.25  # of the targets; noise may take some past a bound


class Tally:
    """Weighted sums of each column, in float64."""

    def __init__(self) -> None:
        self.rows = 0
        self._total = 0.0
        self._origin = self._first = self._second = np.zeros(())

    def add(self, chunks: WeightedChunks) -> "Tally":
        for chunk, chunk_weights in chunks:
            values = chunk.reshape(-1, chunk.shape[-1]).astype(np.float64)
            weights = chunk_weights.reshape(-1).astype(np.float64)
            if self._total == 0:
                # Sums about one of the values do not cancel, and are 0 for a constant column.
                self._origin = values[np.argmax(weights)]
            self.rows += len(chunk)
            self._total += weights.sum()
            self._first = self._first + weights @ (values - self._origin)
            self._second = self._second + weights @ (values - self._origin) ** 2
        return self

    def mean_and_spread(self) -> tuple[Array, Array]:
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
    y, slack = targets.first()[0], 0.1 * spread + 1e-6 * np.abs(mean)
    outside = ((y < low - slack) | (y > high + slack)).reshape(-1, len(mean)).mean(axis=0)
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
