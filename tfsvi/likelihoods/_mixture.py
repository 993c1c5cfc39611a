"""A likelihood for targets with several modes."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils import arguments
from tfsvi.likelihoods._regression import positive_scale
from tfsvi.likelihoods._standardized import Standardized


@keras.saving.register_keras_serializable(package="tfsvi")
class GaussianMixture(Standardized):
    """Several normal modes, whose places, widths and shares depend on the inputs.

    For k targets the network outputs `3 * components` blocks of k, with no activation: the first
    mode's place, each other's distance from it, the raw scales, and the logits of the shares.

    Args:
        components: The number of modes, at least 2. One that is not needed does little harm.
        standardize: As for `Gaussian`.

    Example:
        ```python
        nine = keras.Sequential([keras.Input((1,)), tfsvi.layers.DenseFlipout(9)])
        model = tfsvi.BayesianModel(nine, tfsvi.likelihoods.GaussianMixture(components=3))
        ```
    """

    accepts_float64 = True

    def __init__(self, components: int = 3, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(standardize=standardize, **kwargs)
        self.components = arguments.integer("components", components, minimum=2)
        self.outputs_per_target = 3 * self.components

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "components": self.components}

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        places, scales, logits = self._modes(outputs)
        offset = tf.cast(self._target_mean, outputs.dtype)[:, None]
        return tfd.MixtureSameFamily(tfd.Categorical(logits), tfd.Normal(offset + places, scales))

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        places, scales, logits = self._modes(outputs)
        shares = tf.nn.softmax(logits)
        mean = tf.reduce_sum(shares * places, axis=-1)
        squares = tf.square(scales) + tf.square(places - tf.expand_dims(mean, -1))
        offset = tf.cast(self._target_mean, outputs.dtype)
        return mean, tf.reduce_sum(shares * squares, axis=-1), offset

    def information(self, outputs: tf.Tensor) -> tf.Tensor:
        """As if each target's mode were known."""
        _, scales, logits = self._modes(outputs)
        relative = scales / tf.cast(self._target_scale, outputs.dtype)[:, None]
        return tf.reduce_sum(tf.nn.softmax(logits) / tf.square(relative), axis=-1)

    def _modes(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each `[..., k, components]`: the places less the targets' mean, scales and logits."""
        blocks = tf.stack(tf.split(outputs, self.outputs_per_target, axis=-1), axis=-1)
        distances, raw, logits = tf.split(blocks, 3, axis=-1)
        # One output moves all the modes, which `refine` needs. They start apart, and narrow.
        is_other = (np.arange(self.components) > 0).astype(outputs.dtype.as_numpy_dtype)
        places = blocks[..., :1] + distances * is_other + np.linspace(-1, 1, self.components)
        unit = tf.cast(self._target_scale, outputs.dtype)[:, None]
        return places * unit, positive_scale(raw - math.log(self.components)) * unit, logits
