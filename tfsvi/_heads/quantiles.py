"""Quantiles of a mixture of draws, by bisection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.cdf import cdf
from tfsvi._heads.support import Support
from tfsvi._utils import arguments
from tfsvi._utils.numerics import average, spread_over

LEAST_LEVEL = 0.001  # which the distribution functions still resolve
_HALVINGS = 16  # and then a straight line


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
    wanted = spread_over(np.array(levels), mean.shape.rank + 1).astype(mean.dtype.as_numpy_dtype)
    # By Cantelli's inequality, with room to spare.
    stddev = 1.1 * tf.sqrt(variance)
    low = support.to_line(mean - stddev * np.sqrt((1 - wanted) / wanted))
    high = mean + stddev * np.sqrt(wanted / (1 - wanted))
    high = support.to_line(high + 1 if support.is_discrete else high)

    def halve(step: tf.Tensor, low: Any, high: Any, at_low: Any, at_high: Any) -> tuple[Any, ...]:
        middle = (low + high) / 2
        y = tf.expand_dims(support.from_line(middle), 1)
        at_middle = average([tf.reduce_mean(cdf(each, y), axis=1) for each in members])
        is_short = at_middle < wanted
        at_middle = tf.ensure_shape(at_middle, at_low.shape)
        return (
            step + 1,
            tf.where(is_short, middle, low),
            tf.where(is_short, high, middle),
            tf.where(is_short, at_middle, at_low),
            tf.where(is_short, at_high, at_middle),
        )

    start = tf.constant(0), low, high, tf.zeros_like(low), tf.ones_like(low)
    _, low, high, at_low, at_high = tf.while_loop(lambda step, *_: step < _HALVINGS, halve, start)
    return low + (high - low) * (wanted - at_low) / (at_high - at_low)
