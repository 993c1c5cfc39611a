"""Training in mixed precision."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from tfsvi._compat import private_keras
from tfsvi.layers._base import variational_layers

_HALF = ("float16", "bfloat16")
_SMALLEST_LOSS_SCALE = 2.0**-24


def require_full_posteriors(network: keras.Layer) -> None:
    for layer in variational_layers(network):
        if (dtype := layer.variable_dtype) in _HALF:
            raise ValueError(
                f"Layer '{layer.name}' has `dtype='{dtype}'`, which is too coarse for a posterior "
                f"and its KL. Use 'mixed_{dtype}', which keeps the variables in float32."
            )


def with_loss_scaling(optimizer: Any, network: keras.Layer) -> Any:
    """Wraps the optimizer if a layer computes in float16. Keras would ask only the model itself."""
    optimizer = keras.optimizers.get(optimizer)
    if optimizer is None or isinstance(optimizer, LossScaleOptimizer):
        return optimizer
    if any(layer.compute_dtype == "float16" for layer in private_keras.all_layers(network)):
        return LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
    return optimizer


def unless_stalled(loss: tf.Tensor, optimizer: keras.Optimizer) -> tf.Tensor:
    """The loss, or NaN once no loss scale helps: every step would then be skipped in silence."""
    if not isinstance(optimizer, LossScaleOptimizer):
        return loss
    return tf.where(optimizer.scale_loss(tf.constant(1.0)) < _SMALLEST_LOSS_SCALE, np.nan, loss)
