"""Mixed precision: training may compute in 16 bits, and prediction never does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from tfsvi import _private_keras
from tfsvi.layers._base import variational_layers

_HALF = ("float16", "bfloat16")
_SMALLEST_LOSS_SCALE = 2.0**-24


@contextlib.contextmanager
def in_float32(*networks: keras.Layer) -> Iterator[None]:
    """Draws often differ by less than 16 bits resolve, so their spread would be mostly rounding."""
    mixed = [
        (layer, layer.dtype_policy)
        for network in networks
        for layer in _private_keras.all_layers(network)
        if layer.dtype_policy.name.startswith("mixed_") and not layer.quantization_mode
    ]
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype.name in _HALF else tensor


def require_full_posteriors(network: keras.Layer) -> None:
    for layer in variational_layers(network):
        if (dtype := layer.variable_dtype) in _HALF:
            raise ValueError(
                f"Layer '{layer.name}' has `dtype='{dtype}'`, which is too coarse for a posterior "
                f"and its KL. Use 'mixed_{dtype}', which keeps the variables in float32."
            )


def with_loss_scaling(optimizer: Any, network: keras.Layer) -> Any:
    """Keras would ask the model's own policy, which says nothing about its network's layers."""
    optimizer = keras.optimizers.get(optimizer)
    if optimizer is None or isinstance(optimizer, LossScaleOptimizer):
        return optimizer
    if any(layer.compute_dtype == "float16" for layer in _private_keras.all_layers(network)):
        return LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
    return optimizer


def unless_stalled(loss: tf.Tensor, optimizer: keras.Optimizer) -> tf.Tensor:
    """NaN once no loss scale helps, since every step would then be skipped in silence."""
    if not isinstance(optimizer, LossScaleOptimizer):
        return loss
    return tf.where(optimizer.scale_loss(tf.constant(1.0)) < _SMALLEST_LOSS_SCALE, np.nan, loss)
