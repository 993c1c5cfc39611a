"""Values that stand in for a row's predictive distribution, where it has no closed form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfsvi._utils.arguments import Array

POINTS = 4096
SEED = 0x7F5F1C0DE  # not 0, whose numbers a user's simulated data may be made of


def points_of(members: Sequence[Any]) -> Array:
    """Equally likely values of each target, in rising order along a new last axis.

    Each member is a distribution of batch shape `[rows, draws, ...]`.
    """
    parts = [_points(each, POINTS // len(members)) for each in members]
    return np.sort(np.concatenate(parts, axis=-1))


def values_between(bounds: Array, points: Array, random: np.random.Generator) -> Array:
    """For each censored target one of the points within its bounds, or else the nearest bound."""
    low, high = bounds[..., :1], bounds[..., 1:]
    first, stop = (np.sum(x, axis=-1, keepdims=True) for x in (points < low, points <= high))
    chosen = first + (random.random(first.shape) * (stop - first)).astype(int)
    values = np.take_along_axis(points, np.minimum(chosen, points.shape[-1] - 1), axis=-1)
    return np.clip(values, low, high)[..., 0]


def _points(distribution: Any, count: int) -> Array:
    """Evenly spaced quantiles, dealt out to the draws in turn, or else random values."""
    _, draws, *targets = distribution.batch_shape
    rounds = -(-count // draws)
    levels = (np.arange(rounds * draws) + 0.5) / (rounds * draws)
    levels = levels.reshape(rounds, 1, draws, *[1] * len(targets))
    try:
        values = distribution.quantile(levels.astype(distribution.dtype.as_numpy_dtype))
    except NotImplementedError:
        values = distribution.sample(rounds, seed=(0, 0))
    values = np.moveaxis(np.asarray(values, float), [0, 2], [-2, -1])
    return values.reshape(*values.shape[:-2], -1)
