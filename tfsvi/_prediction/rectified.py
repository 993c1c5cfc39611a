"""The moments of a ReLU of a normal variable."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfsvi.layers._estimators import safe_sqrt

_FARTHEST = 9.0  # standard deviations from the kink; past that, float32 sees a straight line


class Rectified(NamedTuple):
    mean: tf.Tensor
    variance: tf.Tensor
    slope: tf.Tensor  # on average, which is the chance of firing


def rectified(mean: tf.Tensor, variance: tf.Tensor) -> Rectified:
    """Within 0.1%, even for a unit that fires once in ten thousand draws.

    TFLite has no erf, and the usual formulas cancel in the tail, where a trained posterior has most
    of its units. Here all follows from the ratio of the tail's second moment to its first.
    """
    stddev = safe_sqrt(variance)
    score = mean / stddev
    distance = tf.minimum(tf.abs(score), _FARTHEST)
    second_by_first = 1.79575 / (distance - 1.95372 + 22.2641 / (distance + 6.57328))  # a fit
    mass_by_first = distance + second_by_first
    density = tf.exp(-0.5 * tf.square(distance) - 0.5 * math.log(2 * math.pi))
    first = density / (1 + distance * mass_by_first)
    mass = first * mass_by_first
    # For a positive mean, relu(z) = z + relu(-z), and the tail is on the other side.
    positive = tf.nn.relu(score)
    between_tails = tf.minimum(positive, 1 - 2 * mass)
    return Rectified(
        mean=stddev * (positive + first),
        variance=variance * (first * (second_by_first - first) + between_tails),
        slope=mass + between_tails,
    )
