"""Likelihoods for counts."""

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi.likelihoods._log_link import LogLink


class _Counts(LogLink):
    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """In float64, since the terms of a large count's probability cancel."""
        y, wide = (tf.cast(each, tf.float64) for each in (y, outputs))
        return tf.cast(-self.distribution(wide).log_prob(y), outputs.dtype)


@keras.saving.register_keras_serializable(package="tfsvi")
class Poisson(_Counts):
    """Counts whose variance is their mean. The network outputs a log rate for each target.

    Most real counts vary more, and then its intervals are too narrow: prefer `NegativeBinomial`.

    Args:
        standardize: Adds a constant to the outputs, with which the first `fit` starts at the
            targets' mean. Turn it off for a network that already gives the true log rate.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Poisson())
        ```
    """

    _has_dispersion = False

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Poisson(log_rate=self._log_mean(outputs))

    def _variance(self, mean: tf.Tensor) -> tf.Tensor:
        return mean


@keras.saving.register_keras_serializable(package="tfsvi")
class NegativeBinomial(_Counts):
    """Counts of variance `mean + dispersion * mean**2`, with a learned dispersion for each target.

    The network's outputs and the argument are as for `Poisson`.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.NegativeBinomial())
        ```
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        dispersion = self._dispersion(outputs.dtype)
        logits = self._log_mean(outputs) + tf.math.log(dispersion)
        return tfd.NegativeBinomial(1 / dispersion, logits, require_integer_total_count=False)

    def _variance(self, mean: tf.Tensor) -> tf.Tensor:
        return mean + super()._variance(mean)
