"""The mean and spread of targets that arrive in chunks."""

import numpy as np

from tfsvi._arguments import Array
from tfsvi.likelihoods._base import WeightedChunks

SPREAD_RANGE = (1e-15, 1e15)  # variances, and small fractions of them, must fit float32


def mean_and_spread(chunks: WeightedChunks) -> tuple[Array, Array]:
    """The weighted mean and standard deviation of each column, in float64."""
    total, origin, first, second = 0.0, np.zeros(()), np.zeros(()), np.zeros(())
    for chunk, chunk_weights in chunks:
        values = chunk.reshape(-1, chunk.shape[-1]).astype(np.float64)
        weights = chunk_weights.reshape(-1).astype(np.float64)
        if total == 0:
            # Sums about one of the values do not cancel, and are 0 for a constant column.
            origin = values[np.argmax(weights)]
        total += weights.sum()
        first = first + weights @ (values - origin)
        second = second + weights @ (values - origin) ** 2
    shift = first / total
    mean, spread = origin + shift, np.sqrt(np.maximum(second / total - shift**2, 0.0))
    return mean, np.where(spread > 4 * np.spacing(np.abs(mean)), spread, 0.0)  # else rounding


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
