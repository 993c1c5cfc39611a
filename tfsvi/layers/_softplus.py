"""The softplus that turns rho into a standard deviation, and its inverse."""

from typing import Any

import numpy as np
import tensorflow as tf

# A fit of log(1 + t) / t on (0, 1], closer than float32 can tell.
_NUMERATOR = [0.123764542, 0.867194321, 0.999999981]
_DENOMINATOR = [0.0310946076, 0.474059522, 1.36719237, 1.0]


def softplus(rho: tf.Tensor) -> tf.Tensor:
    """Under XLA on a CPU, TensorFlow's own costs as much as a layer's matrix product."""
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
