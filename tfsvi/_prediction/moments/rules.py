"""What each kind of layer does to an uncertain tensor.

A rule takes the layer and its call's arguments. It returns None for a case that it cannot handle.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi._compat import private_keras
from tfsvi._prediction import activations
from tfsvi._prediction.moments.uncertain import Pull, Uncertain
from tfsvi._utils.numerics import safe_sqrt

Value: TypeAlias = Uncertain | tf.Tensor


def dense(layer: Any, x: Value, kernel: tf.Tensor, output_variance: Any = None) -> Uncertain | None:
    """A plain layer on an uncertain tensor or, given its posterior's method, a variational one."""
    inputs = _mean(x)
    mean = tf.matmul(inputs, kernel, name="mean")
    mean = mean if layer.bias is None else mean + tf.cast(layer.bias, tf.float32)
    if not isinstance(x, Uncertain):
        variance = output_variance(tf.square(inputs))
        return activate(
            layer.activation, Uncertain(mean, variance, variance, has_independent_units=True)
        )
    variance = tf.matmul(x.variance, tf.square(kernel), name="squared_mean")
    fresh = output_variance(tf.square(inputs) + x.variance) if output_variance else None
    variance = variance if fresh is None else variance + fresh

    def pull(slopes: tf.Tensor) -> tf.Tensor:
        return tf.tensordot(slopes, tf.transpose(kernel), 1, name=f"{layer.name}_backward")

    return activate(layer.activation, Uncertain(mean, variance, fresh, [(x, pull)]))


def _plain_dense(layer: Any, x: Uncertain) -> Uncertain | None:
    return None if layer.quantization_mode else dense(layer, x, tf.cast(layer.kernel, tf.float32))


def activate(function: Any, x: Uncertain) -> Uncertain | None:
    """An elementwise function of a normal variable, as its best linear fit and a remainder."""
    if function is keras.activations.linear:
        return x
    if function is keras.activations.relu:
        units = activations.rectified(x.mean, x.variance)
    elif activations.is_integrable(function):
        # The nodes lie evenly about 0, where a wide normal sees a step in tanh and its like.
        grid = activations.even_nodes(48)[:, None, None]
        spacing = float(grid[1, 0, 0] - grid[0, 0, 0])
        cells = tf.clip_by_value(-x.mean / safe_sqrt(x.variance), -5.0, 5.0) / spacing
        nodes = grid + spacing * tf.stop_gradient(cells - tf.floor(cells + 0.5))
        units = activations.by_quadrature(function, x.mean, x.variance, nodes)
    else:
        return None
    remainder = tf.nn.relu(units.variance - tf.square(units.slope) * x.variance)
    return x.scaled(units.mean, units.slope, remainder)


def _affine(layer: Any, x: Uncertain) -> Uncertain | None:
    """A layer that scales and shifts each unit, once it is not training."""
    if layer.compute_dtype != "float32":
        return None
    far = tf.fill((1, x.mean.shape[-1]), 2.0**40)  # where the shift is lost in rounding
    slope = (layer(far, training=False) - layer(-far, training=False)) / (2 * far)
    return x.scaled(layer(x.mean, training=False), slope, None)


def _layer_normalization(layer: Any, x: Uncertain) -> Uncertain | None:
    if layer.rms_scaling or layer.axis not in ([1], [-1]):
        return None
    return _normalize(x, layer.epsilon, layer.gamma, layer.beta, centres=True)


def _rms_normalization(layer: Any, x: Uncertain) -> Uncertain | None:
    if np.ravel(layer.axis).tolist() not in ([1], [-1]):
        return None
    return _normalize(x, layer.epsilon, layer.scale, None, centres=False)


def _normalize(x: Uncertain, epsilon: float, gamma: Any, beta: Any, *, centres: bool) -> Uncertain:
    """Normalises each row, to first order about the expected square of the norm."""
    average = functools.partial(tf.reduce_mean, axis=-1, keepdims=True)
    centre = (lambda values: values - average(values)) if centres else tf.identity
    kept = 1 - centres / x.mean.shape[-1]
    factor = tf.math.rsqrt(average(tf.square(centre(x.mean)) + kept * x.variance) + epsilon)
    unit = centre(x.mean) * factor
    gamma = 1.0 if gamma is None else tf.convert_to_tensor(gamma)

    def pull(slopes: tf.Tensor) -> tf.Tensor:
        scaled = slopes * gamma * factor
        return centre(scaled) - unit * average(scaled * unit)

    mean = unit * gamma if beta is None else unit * gamma + beta
    return Uncertain(mean, x.variance * tf.square(factor * gamma), None, [(x, pull)])


def _weighted_sum(terms: Sequence[Any], factors: Sequence[float]) -> Uncertain | None:
    mean = sum(factor * _mean(term) for term, factor in zip(terms, factors, strict=True))
    uncertain = [
        pair for pair in zip(terms, factors, strict=True) if isinstance(pair[0], Uncertain)
    ]
    if any(term.mean.shape[1:] != tf.convert_to_tensor(mean).shape[1:] for term, _ in uncertain):
        return None
    variance = sum(factor**2 * term.variance for term, factor in uncertain)
    parents = [(term, functools.partial(tf.multiply, factor)) for term, factor in uncertain]
    is_independent = len(parents) == 1 and parents[0][0].has_independent_units
    return Uncertain(mean, variance, None, parents, has_independent_units=is_independent)


def _concatenate(layer: Any, parts: Sequence[Value]) -> Uncertain | None:
    if layer.axis not in (1, -1):
        return None
    means = [_mean(part) for part in parts]
    edges = np.cumsum([0, *(mean.shape[-1] for mean in means)]).tolist()
    parents: list[tuple[Uncertain, Pull]] = []
    variances = []
    for part, mean, start, stop in zip(parts, means, edges[:-1], edges[1:], strict=True):
        if isinstance(part, Uncertain):
            parents.append((part, functools.partial(_columns, start, stop)))
        # Not `0.0 * mean`, from which TFLite's converter makes a file that fails on an open batch.
        variances.append(part.variance if isinstance(part, Uncertain) else tf.zeros_like(mean))
    return Uncertain(tf.concat(means, -1), tf.concat(variances, -1), None, parents)


def _columns(start: int, stop: int, slopes: tf.Tensor) -> tf.Tensor:
    return slopes[..., start:stop]


def _mean(x: Any) -> tf.Tensor:
    return x.mean if isinstance(x, Uncertain) else tf.cast(x, tf.float32)


_INERT = [layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise]
_INERT += [layers.Identity, layers.ActivityRegularization, layers.Flatten, layers.Reshape]

# By exact type, since a subclass may compute anything.
RULES: dict[type, Callable[..., Uncertain | None]] = {
    layers.Dense: _plain_dense,
    **dict.fromkeys(
        activations.LAYERS, lambda layer, x: activate(activations.function_of(layer), x)
    ),
    **dict.fromkeys([layers.BatchNormalization, layers.Normalization, layers.Rescaling], _affine),
    layers.LayerNormalization: _layer_normalization,
    layers.RMSNormalization: _rms_normalization,
    layers.Add: lambda _, terms: _weighted_sum(terms, [1.0] * len(terms)),
    layers.Average: lambda _, terms: _weighted_sum(terms, [1 / len(terms)] * len(terms)),
    layers.Subtract: lambda _, terms: _weighted_sum(terms, [1.0, -1.0]),
    layers.Concatenate: _concatenate,
    private_keras.Plus: lambda _, *terms: _weighted_sum(terms, [1.0, 1.0]),
    private_keras.Minus: lambda _, *terms: _weighted_sum(terms, [1.0, -1.0]),
    **dict.fromkeys(_INERT, lambda _, x: x),
}
