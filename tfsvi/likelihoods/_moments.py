"""The mean and spread of targets that arrive in chunks."""

import numpy as np

from tfsvi._arguments import Array
from tfsvi.likelihoods._base import WeightedChunks

SPREAD_RANGE = (1e-15, 1e15)  # variances, and small fractions of them, must fit float32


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


def mean_and_spread(chunks: WeightedChunks) -> tuple[Array, Array]:
    """The weighted mean and standard deviation of each column."""
    return Tally().add(chunks).mean_and_spread()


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
