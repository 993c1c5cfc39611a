"""The noise that a regressor gives to skewed targets, and to exact ones."""

from typing import Any

import keras
import tensorflow as tf

from tfsvi._utils.arguments import Shape
from tfsvi.likelihoods._constant_noise import Gaussian
from tfsvi.likelihoods._varying_noise import HeteroscedasticGaussian


@keras.saving.register_keras_serializable(package="tfsvi")
class MeanSeekingGaussian(HeteroscedasticGaussian):
    """Fits the mean by plain squared error, so that quiet rows cannot pull it their way.

    For the same reason, its refinement keeps the residuals' average at 0.
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        # Not the rows' own scales: a few wide draws of those would take the data's weight away.
        targets = (input_shape[-1] or 0) // 2
        self._log_typical = self.add_weight([targets], "zeros", name="log_typical")

    def noisy_loss(self, y: tf.Tensor, outputs: tf.Tensor, noise_stddev: Any = None) -> tf.Tensor:
        mean, own = self._location_and_scale(outputs)
        typical, scale = (self._widened(x, noise_stddev) for x in (tf.exp(self._log_typical), own))
        of_mean = self._family(mean, typical).log_prob(y)
        return -of_mean - self._family(tf.stop_gradient(mean), scale).log_prob(y)


@keras.saving.register_keras_serializable(package="tfsvi")
class Exact(Gaussian):
    """For targets without noise, whose refinement keeps the rows and passes through each.

    `stddev` is only what rounding needs: 1e-4 of the targets' spread. A target with a larger one is
    smoothed by that noise instead.
    """
