"""What the built-in likelihoods for real-valued targets share."""

import math
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._compat.twin import twins_of
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardized import Standardized

SMALLEST_SCALE = 1e-6  # keeps the loss finite on noiseless data


def positive_scale(raw: tf.Tensor) -> tf.Tensor:
    """exp(raw) below 0 and 1 + raw above. TFLite's softplus rounds small scales, and overflows."""
    return tf.exp(tf.minimum(raw, 0.0)) + tf.nn.relu(raw) + SMALLEST_SCALE


class LocationScale(Standardized):
    """y = target_mean + target_scale * (location + noise_scale * noise).

    The network works in the standardised units inside the bracket. The noise is a standard normal,
    or Student's t if it has `df` degrees of freedom.
    """

    accepts_float64 = True
    has_location_and_scale = True
    noise_is_free = True  # or the user has fixed it

    def __init__(self, *, standardize: bool, df: float = math.inf, **kwargs: Any) -> None:
        super().__init__(standardize=standardize, **kwargs)
        self.df = df if df == math.inf else arguments.number("df", df, minimum=2, inclusive=False)
        self._noise_variance = 1 / (1 - 2 / self.df)  # at a scale of 1
        self.noise_factors: Array | None = None

    def with_noise_scaled(self, factors: Array) -> Self:
        """A copy with the same weights, whose noise has `factors` times each target's variance.

        It is what a refined predictor uses. Its outputs may end with one more column for each
        target, which is a further factor on that row's scale.
        """
        scaled = twins_of(self)[self]
        scaled.noise_factors = factors
        return scaled

    def distribution(self, outputs: tf.Tensor, noise_stddev: Any = None) -> tfd.Distribution:
        """Of targets that have a known noise too, if `noise_stddev` gives one for each."""
        deviation, scale, offset = self._in_target_units(outputs)
        return self._family(offset + deviation, self._widened(scale, noise_stddev))

    def pooled(self, draws: tf.Tensor, axis: int) -> tfd.Distribution:
        """One distribution with the mean and the variance of all the draws along `axis`.

        Where draws spread far wider than the noise, their mixture would be a comb.
        """
        deviations, scales, offset = self._in_target_units(draws)
        deviation, spread = tf.nn.moments(deviations, [axis], keepdims=True)
        squares = tf.square(scales)
        if squares.shape.rank == deviations.shape.rank:
            squares = tf.reduce_mean(squares, axis=axis, keepdims=True)
        return self._family(offset + deviation, tf.sqrt(squares + spread / self._noise_variance))

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return self.noisy_loss(y, outputs)

    def noisy_loss(self, y: tf.Tensor, outputs: tf.Tensor, noise_stddev: Any = None) -> tf.Tensor:
        """`data_loss` with any known noise. A subclass that replaces that one takes none."""
        standardized = (y - self._target_mean) / self._target_scale
        location, scale = self._location_and_scale(outputs)
        family = self._family(location, self._widened(scale, noise_stddev, self._target_scale))
        return tf.math.log(self._target_scale) - family.log_prob(standardized)

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        deviation, scale, offset = self._in_target_units(outputs)
        return deviation, tf.square(scale) * self._noise_variance, offset

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """In standardised units. The scale broadcasts to the location."""
        raise NotImplementedError

    def _in_target_units(self, outputs: tf.Tensor) -> list[tf.Tensor]:
        """The location less the targets' mean, the scale, and that mean."""
        factors = None
        if self.noise_factors is not None:
            factors = tf.constant(np.sqrt(self.noise_factors), outputs.dtype)
            if outputs.shape[-1] > self.outputs_per_target * len(self.noise_factors):
                outputs, by_row = tf.split(outputs, 2, axis=-1)
                factors *= by_row
        parts = *self._location_and_scale(outputs), self._target_scale, self._target_mean
        location, scale, unit, mean = (tf.cast(each, outputs.dtype) for each in parts)
        if factors is not None:
            scale *= factors
        return [location * unit, scale * unit, mean]

    def _widened(self, scale: tf.Tensor, stddev: Any, unit: Any = 1.0) -> tf.Tensor:
        """A `scale` in this `unit`, after the variance of any further noise has been added."""
        if stddev is None:
            return scale
        return tf.sqrt(tf.square(scale) + tf.square(stddev / unit) / self._noise_variance)

    def _family(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(loc, scale) if self.df == math.inf else tfd.StudentT(self.df, loc, scale)
