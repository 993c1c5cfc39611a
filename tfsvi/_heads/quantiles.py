"""Quantiles of a mixture of draws, in a graph without a loop."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.cdf import cdf
from tfsvi._heads.support import Support
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import average, spread_over

LEAST_LEVEL = 0.001  # which the distribution functions still resolve
_HALVINGS = 15  # of the bracket, by all the grids together
_HALVINGS_PER_GRID = 5, 3, 1  # the first whose grid fits in memory
_MOST_VALUES_PER_ROW = 2**21
GRID_POINTS = 2 ** _HALVINGS_PER_GRID[0] - 1  # at most, for each level
_LEAST_PROBABILITY = 1e-6  # that float32 still tells from 1


def checked_levels(name: str, levels: Any) -> tuple[float, ...]:
    array = arguments.numeric(name, levels).astype(float)
    if array.ndim > 1 or not (np.abs(array - 0.5) <= 0.5 - LEAST_LEVEL + 1e-12).all():
        raise ValueError(
            f"`{name}` must be levels from {LEAST_LEVEL} to {1 - LEAST_LEVEL}. Received: "
            f"{levels!r}. Pass, for example, (0.05, 0.5, 0.95)."
        )
    return tuple(array.reshape(-1).tolist())


def quantiles_on_line(
    members: Sequence[tfd.Distribution],
    levels: Sequence[float],
    mean: tf.Tensor,
    variance: tf.Tensor,
    support: Support,
) -> tf.Tensor:
    """`[levels, batch, ...]`, as places on the support's line.

    Each member has the batch shape `[draws, batch, ...]`, and the moments are their mixture's.
    """
    wanted = spread_over(np.array(levels), mean.shape.rank + 1)
    first, *others = members
    is_alone = not others and first.batch_shape[0] == 1
    if is_alone and (standard := _standard_quantiles(first, wanted)) is not None:
        return mean + tf.sqrt(variance) * tf.constant(standard, mean.dtype)

    # By Cantelli's inequality, with room to spare.
    wanted, stddev = wanted.astype(mean.dtype.as_numpy_dtype), 1.1 * tf.sqrt(variance)
    low = support.to_line(mean - stddev * np.sqrt((1 - wanted) / wanted))
    high = mean + stddev * np.sqrt(wanted / (1 - wanted))
    high = support.to_line(high + 1 if support.is_discrete else high)
    return _search(members, wanted, low, high - low, support)


def _standard_quantiles(distribution: tfd.Distribution, levels: Array) -> Array | None:
    """At a mean of 0 and a variance of 1, if they are the same constants for all rows."""
    if isinstance(distribution, tfd.Normal):
        return scipy.special.ndtri(levels)
    if isinstance(distribution, tfd.StudentT) and distribution.df.shape.rank == 0:
        df = tf.get_static_value(distribution.df)
        if df is not None and df > 2:
            return scipy.special.stdtrit(float(df), levels) * math.sqrt(1 - 2 / df)
    return None


def _search(
    members: Sequence[tfd.Distribution],
    wanted: Array,
    low: tf.Tensor,
    width: tf.Tensor,
    support: Support,
) -> tf.Tensor:
    """Lays a grid over the bracket, and then a finer one over the cell that holds the level."""
    halvings = _halvings_per_grid(members, len(wanted))
    # The rows and their targets share an axis, since a GPU broadcasts constants along only three.
    shape = keras.ops.shape(low)
    low, width = (tf.reshape(each, [len(wanted), -1]) for each in (low, width))
    wanted, steps = wanted.reshape(-1, 1), spread_over(np.arange(1, 2**halvings), 3)
    at_low = tf.constant(_LEAST_PROBABILITY, low.dtype)
    at_high = 1 - at_low
    for _ in range(_HALVINGS // halvings):
        width /= 2**halvings
        places = tf.reshape(low + width * steps, [len(steps) * len(wanted), 1, *shape[1:]])
        grid = support.from_line(places)
        below = average([tf.reduce_mean(cdf(each, grid), axis=1) for each in members])
        at_grid = tf.reshape(below, [len(steps), len(wanted), -1])
        is_short = tf.cast(at_grid < wanted, low.dtype)
        low += width * tf.reduce_sum(is_short, axis=0)
        at_low = tf.maximum(at_low, tf.reduce_max(at_grid * is_short, axis=0))
        at_high = tf.minimum(at_high, tf.reduce_min(at_grid + 2 * is_short, axis=0))

    # Within the last cell, the log-odds are nearly a straight line.
    under, over = _log_odds_ratio(wanted, at_low), _log_odds_ratio(at_high, wanted)
    return tf.reshape(low + width * under / tf.maximum(under + over, 1e-30), shape)


def _halvings_per_grid(members: Sequence[tfd.Distribution], levels: int) -> int:
    """A row of very many targets, such as an image, takes more grids of fewer points."""
    shapes = (each.batch_shape for each in members)
    values = levels * max(math.prod(n or 1 for n in (draws, *rest)) for draws, _, *rest in shapes)
    fitting = (n for n in _HALVINGS_PER_GRID if (2**n - 1) * values <= _MOST_VALUES_PER_ROW)
    return next(fitting, 1)


def _log_odds_ratio(p: Any, q: Any) -> tf.Tensor:
    return tf.math.log(p * (1 - q) / (q * (1 - p)))
