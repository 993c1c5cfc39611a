"""What each kind of layer does to an uncertain tensor.

A rule takes the layer and its call's arguments. It returns None for a case that it cannot handle.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfsvi._compat import private_keras
from tfsvi._prediction.moments import activations
from tfsvi._prediction.moments.activations import Function
from tfsvi._prediction.moments.uncertain import Pull, Uncertain
from tfsvi.layers._inputs import InputUnits

Value: TypeAlias = Uncertain | tf.Tensor


def dense(
    layer: Any, x: Value, kernel: tf.Tensor, output_variance: Function | None = None
) -> Uncertain | None:
    """A plain layer on an uncertain tensor or, given its posterior's method, a variational one.

    For inputs of mean m and variance v, and a kernel of mean W and variance S, the product has
    the mean m W and the variance v W² + (m² + v) S, of which the second term is fresh noise.
    """
    inputs = _mean(x, kernel.dtype)
    mean = tf.matmul(inputs, kernel, name="mean")
    mean = mean if layer.bias is None else mean + tf.cast(layer.bias, mean.dtype)
    if not isinstance(x, Uncertain):
        fresh = output_variance and output_variance(tf.square(inputs))
        return activate(layer.activation, Uncertain(mean, fresh, fresh, has_independent_units=True))
    fresh = output_variance and output_variance(tf.square(inputs) + x.variance)
    variance = tf.matmul(x.variance, tf.square(kernel), name="squared_mean")
    variance = variance if fresh is None else variance + fresh

    def pull(slopes: tf.Tensor) -> tf.Tensor:
        name = f"{layer.name}_backward"
        if slopes.shape.rank == 2:
            return tf.matmul(slopes, kernel, transpose_b=True, name=name)
        rows = tf.reshape(slopes, [-1, kernel.shape[1]])
        rows = tf.matmul(rows, kernel, transpose_b=True, name=name)
        return tf.reshape(rows, [slopes.shape[0], -1, kernel.shape[0]])

    is_exact = x.has_independent_units
    product = Uncertain(mean, variance, fresh, [(x, pull)], has_exact_variance=is_exact)
    return activate(layer.activation, product)


def _plain_dense(layer: Any, x: Uncertain) -> Uncertain | None:
    return None if layer.quantization_mode else dense(layer, x, tf.cast(layer.kernel, x.mean.dtype))


def activate(function: Function, x: Uncertain) -> Uncertain | None:
    """An elementwise function of a normal variable, as its best linear fit and a remainder."""
    if function is keras.activations.linear:
        return x
    if function is keras.activations.relu:
        units = activations.rectified(x.mean, x.variance)
    elif activations.is_integrable(function):
        units = activations.by_quadrature(function, x.mean, x.variance)
    else:
        return None
    return x.elementwise(units.mean, units.slope, units.variance)


def _activation_layer(layer: Any, x: Uncertain) -> Uncertain | None:
    if layer.weights and layer.variable_dtype != x.mean.dtype.name:
        return None
    return activate(activations.function_of(layer), x)


def _affine(layer: Any, x: Uncertain) -> Uncertain | None:
    """A layer that scales and shifts each unit, once it is not training."""
    if layer.compute_dtype != x.mean.dtype.name:
        return None
    far = tf.fill((1, x.mean.shape[-1]), tf.constant(2.0**40, x.mean.dtype))  # dwarfs the shift
    slope = (layer(far, training=False) - layer(-far, training=False)) / (2 * far)
    return x.elementwise(layer(x.mean, training=False), slope)


def _input_units(units: InputUnits, x: Uncertain) -> Uncertain:
    return x.elementwise(units(x.mean), 1 / tf.constant([units.scale], x.mean.dtype))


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
    kept = 1 - 1 / x.mean.shape[-1] if centres else 1.0  # of each unit's variance
    factor = tf.math.rsqrt(average(tf.square(centre(x.mean)) + kept * x.variance) + epsilon)
    unit = centre(x.mean) * factor
    gamma = 1.0 if gamma is None else tf.cast(gamma, unit.dtype)

    def pull(slopes: tf.Tensor) -> tf.Tensor:
        scaled = slopes * gamma * factor
        return centre(scaled) - unit * average(scaled * unit)

    mean = unit * gamma if beta is None else unit * gamma + tf.cast(beta, unit.dtype)
    return Uncertain(mean, x.variance * tf.square(factor * gamma), None, [(x, pull)])


def _weighted_sum(terms: Sequence[Any], factors: Sequence[float]) -> Uncertain | None:
    mean = sum(factor * each for each, factor in zip(_means(terms), factors, strict=True))
    uncertain = [x for x in zip(terms, factors, strict=True) if isinstance(x[0], Uncertain)]
    if any(term.mean.shape[1:] != tf.convert_to_tensor(mean).shape[1:] for term, _ in uncertain):
        return None
    variance = sum(factor**2 * term.variance for term, factor in uncertain)
    parents = [(term, functools.partial(operator.mul, factor)) for term, factor in uncertain]
    is_independent = len(parents) == 1 and parents[0][0].has_independent_units
    return Uncertain(mean, variance, None, parents, has_independent_units=is_independent)


def _concatenate(layer: Any, parts: Sequence[Value]) -> Uncertain | None:
    if layer.axis not in (1, -1):
        return None
    means = _means(parts)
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


def _mean(x: Value, dtype: tf.DType) -> tf.Tensor:
    return x.mean if isinstance(x, Uncertain) else tf.cast(x, dtype)


def _means(values: Sequence[Value]) -> list[tf.Tensor]:
    """Of which some are uncertain, and give their type to the rest."""
    dtype = next(each.mean.dtype for each in values if isinstance(each, Uncertain))
    return [_mean(each, dtype) for each in values]


_INERT = [layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise]
_INERT += [layers.Identity, layers.ActivityRegularization, layers.Flatten, layers.Reshape]

# By exact type, since a subclass may compute anything.
RULES: dict[type, Callable[..., Uncertain | None]] = {
    layers.Dense: _plain_dense,
    **dict.fromkeys(activations.LAYERS, _activation_layer),
    **dict.fromkeys([layers.BatchNormalization, layers.Normalization, layers.Rescaling], _affine),
    InputUnits: _input_units,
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
