"""An elementwise function of a normal variable, as its best linear fit and a remainder."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfsvi._prediction.moments.uncertain import Uncertain

_TINY_VARIANCE = 1e-20


def relu(x: Uncertain) -> Uncertain:
    stddev = tf.sqrt(x.variance + _TINY_VARIANCE)
    ratio = tf.clip_by_value(x.mean / stddev, -6.0, 6.0)  # beyond, rounding would swamp the rest
    square = tf.square(ratio)
    # TFLite has no erf. This cubic gives the normal CDF within 0.00015 (Page, 1977).
    cdf = tf.sigmoid(ratio * (1.5976 + 0.070566 * square))
    pdf = tf.exp(-0.5 * square - 0.5 * math.log(2 * math.pi))
    unit_mean = ratio * cdf + pdf
    unit_variance = cdf - unit_mean * (unit_mean - ratio)
    remainder = tf.nn.relu(unit_variance - tf.square(cdf)) * x.variance
    return x.scaled(x.mean * cdf + stddev * pdf, cdf, remainder)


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
