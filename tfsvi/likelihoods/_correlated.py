"""A likelihood for targets whose noise is related."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils.arguments import Array, Shape
from tfsvi.likelihoods._constant_noise import ConstantNoise


@keras.saving.register_keras_serializable(package="tfsvi")
class CorrelatedGaussian(ConstantNoise):
    """Normal noise with a learned covariance between a row's k targets, such as a forecast's steps.

    A sample of `Predictor.distribution` is then a whole path, and sums over it have the right
    spread. A row may lack its last targets, but none before one that it has.

    Args:
        standardize: As for `Gaussian`, as are the shapes.

    Example:
        ```python
        steps = keras.Sequential([keras.Input((24,)), tfsvi.layers.DenseFlipout(12)])
        model = tfsvi.BayesianModel(steps, tfsvi.likelihoods.CorrelatedGaussian())
        ```
    """

    def __init__(self, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(None, standardize=standardize, **kwargs)

    @property
    def correlation(self) -> Array:
        """Of the noise, `[k, k]`."""
        root = self._root(tf.float64).numpy()
        return root @ root.T

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self._mixing = self.add_weight((self._targets,) * 2, "zeros", name="mixing")

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Of each target given those before it, so that a row's add up to its joint loss."""
        deviation, scale, offset = self._in_target_units(outputs)
        root = scale[:, None] * self._root(outputs.dtype)
        whitening = tf.linalg.triangular_solve(root, tf.eye(self._targets, dtype=root.dtype))
        surprises = tf.einsum("ij,...j->...i", whitening, y - offset - deviation)
        log_scales = tf.math.log(math.sqrt(2 * math.pi) * tf.linalg.diag_part(root))
        return tf.square(surprises) / 2 + log_scales

    def _family(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        root = tf.expand_dims(scale, -1) * self._root(loc.dtype)
        return tfd.MultivariateNormalTriL(loc, root)

    def _root(self, dtype: tf.DType) -> tf.Tensor:
        """The Cholesky factor of the correlation."""
        mixing, size = tf.cast(self._mixing, dtype), self._targets
        root = mixing * np.tri(size, k=-1) + tf.exp(mixing * np.eye(size)) * np.eye(size)
        return root * tf.math.rsqrt(tf.reduce_sum(tf.square(root), axis=1, keepdims=True))
