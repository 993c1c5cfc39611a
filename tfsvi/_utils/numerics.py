"""Small operations on tensors."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# A fit of log(1 + t) / t on (0, 1], closer than float32 can tell.
_NUMERATOR = [0.123764542, 0.867194321, 0.999999981]
_DENOMINATOR = [0.0310946076, 0.474059522, 1.36719237, 1.0]


def softplus(rho: tf.Tensor) -> tf.Tensor:
    """log(1 + exp(rho)). Under XLA on a CPU, TensorFlow's own costs a matrix product."""
    return _softplus(rho) if rho.dtype == tf.float32 else tf.nn.softplus(rho)


def inverse_softplus(stddev: Any) -> Any:
    return stddev + np.log(-np.expm1(-stddev))


@tf.custom_gradient
def _softplus(rho: tf.Tensor) -> Any:
    t = tf.exp(-tf.abs(rho))
    above, below = tf.math.polyval(_NUMERATOR, t), tf.math.polyval(_DENOMINATOR, t)
    # The division comes last because XLA repeats anything cheaper in every op that uses it.
    value = (tf.nn.relu(rho) * below + t * above) / below
    return value, lambda slope: slope * tf.where(rho < 0, t, 1.0) / (1 + t)


def safe_sqrt(variance: tf.Tensor) -> tf.Tensor:
    """A square root whose gradient is finite at 0, where a row of dead ReLUs puts it."""
    return tf.sqrt(variance + 1e-30)


def standardized(x: tf.Tensor, center: Any, factor: Any) -> tf.Tensor:
    """`(x - center) * factor`."""
    # Negated last, or TFLite's converter folds the factors into a kernel that may be quantised.
    return -((center - x) * factor)


def limited(x: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """Unlike `tf.clip_by_value`, it lets the limits broadcast `x`."""
    return tf.minimum(tf.maximum(x, low), high)


def blend(start: tf.Tensor, end: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """That share of the way. With shares of 0 and 1, it is a quicker `tf.where` in LiteRT."""
    return start + share * (end - start)


def softly_limited(x: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """`x` between the limits, and past them the logarithm of 1 plus its distance."""
    above, below = tf.nn.relu(x - high), tf.nn.relu(low - x)
    return tf.minimum(tf.maximum(x, low), high) + tf.math.log((1 + above) / (1 + below))


def constant(array: Any, dtype: tf.DType | None = None) -> tf.Tensor:
    """A tensor that outlives the trace that first asks for it."""
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():  # which is slow
        return tf.constant(np.asarray(array, dtype and dtype.as_numpy_dtype))


def spread_over(weights: Any, rank: int) -> Any:
    """Gives rows' weights the axes that they need to apply to each position of a row."""
    return weights[(..., *[None] * (rank - len(weights.shape)))]


def average(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """The mean of a few tensors, by ops that every device has."""
    return functools.reduce(tf.add, terms) / len(terms) if len(terms) > 1 else terms[0]


def squared_length(rows: tf.Tensor) -> tf.Tensor:
    """Along the last axis, which stays."""
    squares = tf.square(rows)
    return squares if rows.shape[-1] == 1 else tf.reduce_sum(squares, axis=-1, keepdims=True)
