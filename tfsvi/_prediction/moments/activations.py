"""The moments of an elementwise function of a normal variable."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi._utils.numerics import constant, safe_sqrt
from tfsvi.layers._activations import sharp_silu

Function = Callable[[tf.Tensor], tf.Tensor]

_ACROSS_UNITS = {"softmax", "log_softmax", "sparsemax", "glu"}
# The first has its variance far out in the tail, and the others jump, which quadrature misses.
_NOT_INTEGRABLE = {"exponential", "hard_shrink", "threshold"}
LAYERS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU)
_FUNCTIONS = [sharp_silu] + [
    function
    for name, function in vars(keras.activations).items()
    if name not in _ACROSS_UNITS | _NOT_INTEGRABLE and not name.startswith("_")
]
NODES, _QUADRATURE_WIDTH = 48, 9.6  # and the standard deviations that they span
_FARTHEST = 9.0  # standard deviations from the kink; past that, float32 sees a straight line


class Activated(NamedTuple):
    mean: tf.Tensor
    variance: tf.Tensor
    slope: tf.Tensor  # on average, which for a ReLU is the chance of firing


def function_of(layer: Any) -> Any:
    """What one of `LAYERS`, or a dense layer after its product, does to each unit."""
    if type(layer) is keras.layers.ReLU and layer.max_value is None:
        is_plain = not (layer.negative_slope or layer.threshold)
        return keras.activations.relu if is_plain else layer.call
    return getattr(layer, "activation", layer.call)


def is_integrable(function: Any) -> bool:
    """Whether it acts on each unit alone, and quadrature finds its moments."""
    owner = getattr(function, "__self__", None)
    return function in _FUNCTIONS or (type(owner) in LAYERS and not getattr(owner, "threshold", 0))


def rectified(mean: tf.Tensor, variance: tf.Tensor) -> Activated:
    """A ReLU's moments, within 0.1% even for a unit that fires once in ten thousand draws.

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
    return Activated(
        mean=stddev * (positive + first),
        variance=variance * (first * (second_by_first - first) + between_tails),
        slope=mass + between_tails,
    )


def by_quadrature(function: Function, mean: tf.Tensor, variance: tf.Tensor) -> Activated:
    """Any function's moments, from `[batch, units]`, by a sum over evenly spaced nodes.

    Those resolve a kink better than Gauss-Hermite's. They are shifted to lie evenly about the
    function's 0, where a wide normal sees a step in tanh and its like.
    """
    stddev, spacing = safe_sqrt(variance), _QUADRATURE_WIDTH / NODES
    grid = spacing * (np.arange(NODES) - (NODES - 1) / 2)
    cells = tf.clip_by_value(-mean / stddev, -5.0, 5.0) / spacing
    shift = spacing * tf.stop_gradient(cells - _rounded(cells))
    nodes = constant(grid[:, None, None], mean.dtype) + shift
    density = tf.exp(-0.5 * tf.square(nodes))
    weights = density / tf.reduce_sum(density, axis=0)
    values = function(mean + stddev * nodes)
    average = tf.reduce_sum(weights * values, axis=0)
    deviations = values - average
    linear = tf.reduce_sum(weights * nodes * deviations, axis=0)
    return Activated(
        mean=average,
        variance=tf.reduce_sum(weights * tf.square(deviations), axis=0),
        slope=linear / (stddev + 1e-6 * tf.abs(average)),  # less than that is only rounding
    )


def _rounded(x: tf.Tensor) -> tf.Tensor:
    """To a whole number, by a sum that leaves no bits for a fraction. Not every GPU has a floor."""
    large = 1.5 / float(np.finfo(x.dtype.as_numpy_dtype).eps)
    return tf.nn.relu(x + large) - large  # the ReLU keeps an optimiser from cancelling the two
