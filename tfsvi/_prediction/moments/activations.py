"""An elementwise function of a normal variable, as its best linear fit and a remainder."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfsvi._prediction.moments.uncertain import Uncertain
from tfsvi._prediction.rectified import rectified

_TINY_VARIANCE = 1e-20


def relu(x: Uncertain) -> Uncertain:
    mean, variance, slope = rectified(x.mean, x.variance)
    remainder = tf.nn.relu(variance - tf.square(slope) * x.variance)
    return x.scaled(mean, slope, remainder)


def by_quadrature(function: Callable[[tf.Tensor], tf.Tensor], x: Uncertain) -> Uncertain:
    # Even nodes resolve a kink or a steep step far better than Gauss-Hermite's do.
    nodes = np.linspace(-4.65, 4.65, 32, dtype=np.float32)[:, None, None]
    weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
    stddev = tf.sqrt(x.variance + _TINY_VARIANCE)
    values = function(x.mean + stddev * nodes)
    mean = tf.reduce_sum(weights * values, axis=0)
    deviations = values - mean
    linear = tf.reduce_sum(weights * nodes * deviations, axis=0)
    remainder = tf.reduce_sum(weights * tf.square(deviations - linear * nodes), axis=0)
    return x.scaled(mean, linear / stddev, remainder)
