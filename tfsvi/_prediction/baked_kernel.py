"""One layer's posterior as constants."""

import functools

import numpy as np
import tensorflow as tf

from tfsvi._arguments import Array
from tfsvi._prediction.baked_noise import baked_noise, importance, independent_noise, moment_matched
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._estimators import safe_sqrt


class BakedKernel:
    """One layer's posterior and noise. Every row shares the noise, so answers repeat."""

    def __init__(
        self, layer: VariationalLayer, samples: int, seed: list[int], balanced: bool
    ) -> None:
        # Computed here, not in the graph: TFLite's softplus rounds small scales to zero.
        self.mean, self._stddev = (each.numpy() for each in layer._posterior())
        self._prior, self._offset = (
            layer.prior,
            np.asarray(layer._from_center(self.mean)),
        )
        self._samples, self._seed, self._balanced = samples, seed, balanced
        self.shape = self.mean.shape

    @property
    def importance(self) -> Array:
        with tf.init_scope():
            prior = self._prior._distribution(tf.constant(self._offset), tf.constant(self._stddev))
            return importance(self._stddev, prior.variance().numpy())

    @functools.cached_property
    def draws(self) -> tf.Tensor:
        """`[samples, *kernel shape]`."""
        if self._balanced:
            (noise,) = baked_noise(self._samples, [self.importance], self._seed)
        else:
            noise = independent_noise(self._samples, self.mean.shape, self._seed)
        return constant(self.mean + self._stddev * noise)

    def draw_outputs(
        self, inputs: tf.Tensor, copies: int, noise: tf.Tensor, *, is_last: bool
    ) -> tf.Tensor:
        """Local reparameterization: `[copies * batch, features]` to `[samples * batch, units]`."""
        kernel_mean, kernel_variance = self.moments
        units = kernel_mean.shape[1]
        x = tf.cast(inputs, kernel_mean.dtype)
        # An export's report knows the constants by these ops' names.
        mean = tf.reshape(tf.matmul(x, kernel_mean, name="mean"), [copies, -1, units])
        variance = tf.matmul(tf.square(x), kernel_variance, name="variance")
        if is_last and copies > 1:  # one unit's noise would otherwise be much of the error
            outputs = moment_matched(mean, tf.reshape(variance, [copies, -1, units]), noise)
        else:
            stddev = tf.reshape(safe_sqrt(variance), [copies, -1, units])
            outputs = mean + tf.multiply(stddev, noise, name="noise")
        return tf.cast(tf.reshape(outputs, [-1, units]), inputs.dtype)

    @functools.cached_property
    def moments(self) -> list[tf.Tensor]:
        """The kernel's means and variances, as matrices."""
        return [constant(a.reshape(-1, self.shape[-1])) for a in (self.mean, self._stddev**2)]


def constant(array: Array) -> tf.Tensor:
    with tf.init_scope():  # it outlives the trace that first asks for it
        return tf.constant(array)
