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

from tfsvi import _private_keras
from tfsvi._prediction.activated import ELEMENTWISE, is_plain_relu
from tfsvi._prediction.moments import activations
from tfsvi._prediction.moments.uncertain import Pull, Uncertain
from tfsvi.layers import DenseFlipout, DenseLocalReparameterization, DenseReparameterization

Value: TypeAlias = Uncertain | tf.Tensor

VARIATIONAL_DENSE = (DenseFlipout, DenseLocalReparameterization, DenseReparameterization)


def dense(
    layer: Any, x: Value, kernel: tf.Tensor, kernel_variance: tf.Tensor | None = None
) -> Uncertain | None:
    """A plain layer on an uncertain tensor, or a variational one on any."""
    inputs, kernel = _mean(x), tf.cast(kernel, tf.float32)
    kernel_variance = None if kernel_variance is None else tf.cast(kernel_variance, tf.float32)
    mean = tf.matmul(inputs, kernel, name="mean")
    mean = mean if layer.bias is None else mean + tf.cast(layer.bias, tf.float32)
    if not isinstance(x, Uncertain):
        variance = tf.matmul(tf.square(inputs), kernel_variance, name="variance")
        return _activate(layer.activation, Uncertain(mean, variance, variance, [], True))
    variance, fresh = tf.matmul(x.variance, tf.square(kernel), name="squared_mean"), None
    if kernel_variance is not None:
        fresh = tf.matmul(tf.square(inputs) + x.variance, kernel_variance, name="variance")
        variance += fresh

    def pull(slopes: tf.Tensor) -> tf.Tensor:
        return tf.tensordot(slopes, tf.transpose(kernel), 1, name=f"{layer.name}_backward")

    return _activate(layer.activation, Uncertain(mean, variance, fresh, [(x, pull)], False))


def _plain_dense(layer: Any, x: Uncertain) -> Uncertain | None:
    if layer.quantization_mode:
        return None
    return dense(layer, x, layer.kernel)


def _activate(function: Any, x: Uncertain) -> Uncertain | None:
    if function is keras.activations.linear:
        return x
    if function is keras.activations.relu:
        return activations.relu(x)
    return activations.by_quadrature(function, x) if function in ELEMENTWISE else None


def _relu(layer: Any, x: Uncertain) -> Uncertain | None:
    if layer.threshold:  # a jump
        return None
    return activations.relu(x) if is_plain_relu(layer) else _elementwise(layer, x)


def _elementwise(layer: Any, x: Uncertain) -> Uncertain:
    return activations.by_quadrature(layer.call, x)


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


def _normalize(x: Uncertain, epsilon: float, gamma: Any, beta: Any, centres: bool) -> Uncertain:
    """To first order, about the expected square of the norm."""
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
    return Uncertain(mean, x.variance * tf.square(factor * gamma), None, [(x, pull)], False)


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
    return Uncertain(mean, variance, None, parents, is_independent)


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
    return Uncertain(tf.concat(means, -1), tf.concat(variances, -1), None, parents, False)


def _columns(start: int, stop: int, slopes: tf.Tensor) -> tf.Tensor:
    return slopes[..., start:stop]


def _mean(x: Any) -> tf.Tensor:
    return x.mean if isinstance(x, Uncertain) else tf.cast(x, tf.float32)


_INERT = [layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise]
_INERT += [layers.Identity, layers.ActivityRegularization, layers.Flatten, layers.Reshape]

# By exact type, since a subclass may compute anything.
RULES: dict[type, Callable[..., Uncertain | None]] = {
    layers.Dense: _plain_dense,
    layers.Activation: lambda layer, x: _activate(layer.activation, x),
    layers.ReLU: _relu,
    **dict.fromkeys([layers.LeakyReLU, layers.PReLU, layers.ELU], _elementwise),
    **dict.fromkeys([layers.BatchNormalization, layers.Normalization, layers.Rescaling], _affine),
    layers.LayerNormalization: _layer_normalization,
    layers.RMSNormalization: _rms_normalization,
    layers.Add: lambda _, terms: _weighted_sum(terms, [1.0] * len(terms)),
    layers.Average: lambda _, terms: _weighted_sum(terms, [1 / len(terms)] * len(terms)),
    layers.Subtract: lambda _, terms: _weighted_sum(terms, [1.0, -1.0]),
    layers.Concatenate: _concatenate,
    _private_keras.Plus: lambda _, *terms: _weighted_sum(terms, [1.0, 1.0]),
    _private_keras.Minus: lambda _, *terms: _weighted_sum(terms, [1.0, -1.0]),
    **dict.fromkeys(_INERT, lambda _, x: x),
}
