"""The distribution of a layer's kernel: all that training, prediction and export know of it."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import NDArray

from tfsvi._utils.numerics import constant
from tfsvi.priors import Prior

__all__ = ["MeanField"]


@dataclasses.dataclass(frozen=True, eq=False)
class MeanField:
    """An independent normal for each weight of a kernel, as `layer.posterior()` returns it.

    Attributes:
        mean: The means, in the kernel's shape, `[..., inputs, units]`.
        stddev: The standard deviations, likewise.
        prior: The prior of each weight's distance from `center`.
        center: A tensor in the kernel's shape, or None for 0.

    Example:
        ```python
        posterior = network.layers[0].posterior()
        print(posterior.kl_divergence(), posterior.draw(keras.random.normal(posterior.mean.shape)))
        ```
    """

    mean: tf.Tensor
    stddev: tf.Tensor
    prior: Prior
    center: tf.Tensor | None = None

    def draw(self, noise: tf.Tensor) -> tf.Tensor:
        """Kernels from standard normal `noise`, `[..., *kernel shape]`."""
        return self.mean + self.perturbation(noise)

    def perturbation(self, noise: tf.Tensor) -> tf.Tensor:
        """A draw less the mean. Flipping the signs of its rows or columns gives another."""
        return self.stddev * tf.cast(noise, self.stddev.dtype)

    def output_mean(self, inputs: tf.Tensor) -> tf.Tensor:
        """The mean of `inputs @ kernel`, from `[rows, inputs]` to `[rows, units]`."""
        # An export's report knows the constants by these ops' names.
        return tf.matmul(inputs, tf.cast(self.mean_matrix, inputs.dtype), name="mean")

    def output_variance(self, squares: tf.Tensor) -> tf.Tensor:
        """The variance that the kernel gives `inputs @ kernel`, from the inputs' mean squares."""
        return tf.matmul(squares, self.variance_matrix, name="variance")

    def kl_divergence(self) -> tf.Tensor:
        """KL(posterior || prior), a scalar."""
        return self.prior.kl_divergence(self._offset, self.stddev)

    def distribution(self, dtype: tf.DType | None = None) -> tfp.distributions.Distribution:
        """The posterior as a TFP distribution, of which one event is a whole kernel."""
        dtype = dtype or self.mean.dtype
        each = tfp.distributions.Normal(tf.cast(self.mean, dtype), tf.cast(self.stddev, dtype))
        return tfp.distributions.Independent(each, self.mean.shape.rank)

    def prior_distribution(self) -> tfp.distributions.Distribution:
        """The prior likewise, with any scale that it has learned."""
        each = self.prior.distribution(self._offset, self.stddev)
        each = tfp.distributions.BatchBroadcast(each, self.mean.shape)
        if self.center is not None:
            each = tfp.bijectors.Shift(self.center)(each)
        return tfp.distributions.Independent(each, self.mean.shape.rank)

    def importance(self) -> NDArray[np.float64]:
        """Each weight's share of the epistemic variance, up to a factor, without seeing any data.

        At the ELBO's optimum 1 / stddev^2 = 1 / prior variance + h, where h sums the outputs'
        squared slopes along the weight over the training rows. The share is stddev^2 * h.
        """
        with tf.init_scope():
            prior_variance = self.prior.distribution(self._offset, self.stddev).variance().numpy()
        return np.fmax(1 - np.square(self.stddev.numpy(), dtype=float) / prior_variance, 0.01)

    def without_spread(self) -> "MeanField":
        """A copy whose every draw is the mean."""
        return dataclasses.replace(self, stddev=tf.zeros_like(self.stddev)).frozen()

    def frozen(self, dtype: tf.DType | None = None) -> "MeanField":
        """A copy whose products hold only constants, even when they are traced.

        TFLite would otherwise compute the scales itself, and round small ones to zero.
        """
        copy = dataclasses.replace(
            self, mean=constant(self.mean, dtype), stddev=constant(self.stddev, dtype)
        )
        with tf.init_scope():
            _ = copy.mean_matrix, copy.variance_matrix
        return copy

    @functools.cached_property
    def mean_matrix(self) -> tf.Tensor:
        """The means as `[inputs, units]`."""
        return tf.reshape(self.mean, [-1, self.mean.shape[-1]])

    @functools.cached_property
    def variance_matrix(self) -> tf.Tensor:
        """The variances as `[inputs, units]`."""
        return tf.reshape(tf.square(self.stddev), self.mean_matrix.shape)

    @property
    def _offset(self) -> tf.Tensor:
        return self.mean if self.center is None else self.mean - self.center
