"""Likelihoods for positive amounts."""

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi.likelihoods._log_link import LogLink


@keras.saving.register_keras_serializable(package="tfsvi")
class Gamma(LogLink):
    """Amounts above 0 whose noise is a learned share of their mean, such as waiting times.

    The network outputs the logarithm of each target's mean. The argument is as for `Poisson`.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gamma())
        ```
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        shape = 1 / self._dispersion(outputs.dtype)
        return tfd.Gamma(shape, shape * tf.exp(-self._log_mean(outputs)))

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """In float64, since the terms cancel where the noise is small."""
        shape, log_y = 1 / self._dispersion(tf.float64), tf.math.log(tf.cast(y, tf.float64))
        log_ratio = log_y - self._log_mean(tf.cast(outputs, tf.float64))
        constant = tf.math.lgamma(shape) - shape * tf.math.log(shape)
        return tf.cast(shape * (tf.exp(log_ratio) - log_ratio) + constant + log_y, outputs.dtype)


@keras.saving.register_keras_serializable(package="tfsvi")
class LogNormal(LogLink):
    """Amounts above 0 whose logarithm has normal noise of a learned size, such as prices.

    Its upper tail is heavier than that of `Gamma`. The outputs and the argument are as for that.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.LogNormal())
        ```
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        variance = 1 / self.information(outputs)
        return tfd.LogNormal(self._log_mean(outputs) - variance / 2, tf.sqrt(variance))

    def information(self, outputs: tf.Tensor) -> tf.Tensor:
        return 1 / tf.math.log1p(self._dispersion(outputs.dtype))
