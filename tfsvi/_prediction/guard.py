"""Makes sure that a row which the arithmetic cannot carry gets NaN, not an ordinary answer.

A NaN does not reach the outputs by itself: optimised ReLUs turn it into 0.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array

# The alarm's square overflows float32 past 1.8e19, well before the network's own sums would.
_INPUT_FACTOR = 1e-13  # so inputs end at about 1e32
_FEATURE_FACTOR = 1e-7  # and the values that a variational layer squares at about 1e13


class NoFiniteAnswerError(ValueError):
    """A row overflowed the network."""


def alarm(inputs: Sequence[tf.Tensor], features: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """`[batch, 1]`, which is 0 for a sound row and NaN for any other. None if no row can be bad.

    `features` are the inputs of the first variational dense layers, `[batch, width]`.
    """
    floats = [x for x in inputs if x.dtype.is_floating and not any(x is each for each in features)]
    sizes = [_INPUT_FACTOR * _row_means(tf.abs(tf.cast(x, tf.float32))) for x in floats]
    sizes += [_FEATURE_FACTOR * _row_means(tf.square(tf.cast(x, tf.float32))) for x in features]
    if not sizes:
        return None
    size = tf.square(tf.stop_gradient(functools.reduce(tf.add, sizes)))
    return size - tf.abs(size)  # TFLite's converter would take `size - size` for 0


def with_alarm(values: tf.Tensor, alarm: tf.Tensor | None, batch_axis: int = 0) -> tf.Tensor:
    if alarm is None:
        return values
    shape = [-1, *[1] * (values.shape.rank - batch_axis - 1)]
    return values + tf.cast(alarm if len(shape) == 2 else tf.reshape(alarm, shape), values.dtype)


def require_finite(outputs: Sequence[Array], batch_axis: int = 0) -> None:
    for values in outputs:
        if not (finite := np.isfinite(values)).all():
            rows = np.unique(np.nonzero(~finite)[batch_axis])
            raise NoFiniteAnswerError(
                f"`x` has values in row {rows[0]} that overflow the network, so it has no finite "
                f"answer ({len(rows)} of {values.shape[batch_axis]} rows are affected). Drop those "
                "rows, or scale the inputs to about unit size, as `Normalization` does."
            )


def _row_means(values: tf.Tensor) -> tf.Tensor:
    if values.shape.rank == 2:
        return tf.reduce_mean(values, axis=1, keepdims=True)
    return tf.reshape(tf.reduce_mean(values, axis=list(range(1, values.shape.rank))), [-1, 1])
