"""The head for targets that are known by a lower and an upper bound."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.cdf import cdf
from tfsvi._heads.regression import RegressionHead
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._point_mass import PointMass

_LEAST_PROBABILITY = 1e-3  # that the difference of two approximate cdfs still resolves


class CensoredHead(RegressionHead):
    """`y` has a last axis of 2."""

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        if isinstance(example, tfd.Categorical | tfd.Bernoulli | tfd.MultivariateNormalTriL):
            raise ValueError(
                f"Censored needs a likelihood of single values, but this one gives a "
                f"{self.family}. Choose another, such as `LogNormal`."
            )
        if isinstance(example, PointMass):
            raise ValueError(
                "Censored cannot take Beta, whose exact 0 and 1 have probabilities of their own. "
                "Use `Beta()` alone, or `Censored(Gaussian())` on the fractions' logits."
            )
        super().require_suitable(example, output_op)
        self.require_cdf("Censored")

    def has_error_bars(self, y: Any, outputs: Any = None) -> bool:
        return False

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        shape = *self.target_shape(keras.ops.shape(outputs)), 2
        return tf.reshape(tf.cast(y, tf.float32), shape)

    def target_spec(self, y: Any) -> tf.TensorSpec:
        return tf.TensorSpec((*self.target_shape(), 2))

    def for_metrics(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """The value between the bounds that is nearest to the prediction."""
        bounds = tf.unstack(self.targets(y, outputs), axis=-1)
        return tf.clip_by_value(self.expectation(tf.cast(outputs, tf.float32)), *bounds)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(outputs, tf.float64 if self.likelihood.accepts_float64 else tf.float32)
        return tf.cast(-self.log_likelihoods(self.targets(y, outputs), wide), tf.float32)

    def log_probabilities(self, distribution: tfd.Distribution, y: Any) -> tf.Tensor:
        """The density of an observed value, and else the probability between the bounds."""
        low, high = tf.unstack(tf.cast(y, distribution.dtype), axis=-1)
        mean, stddev = map(tf.stop_gradient, (distribution.mean(), distribution.stddev()))
        nearest = tf.round(mean) if self.support.is_discrete else mean
        nearest = tf.minimum(tf.maximum(nearest, low), high)
        end = high + 1 if self.support.is_discrete else high

        def below(bound: tf.Tensor, is_open: tf.Tensor, limit: float) -> tf.Tensor:
            harmless = tf.where(is_open, mean, bound)  # or the unused gradient would be NaN
            return tf.where(is_open, tf.cast(limit, bound.dtype), cdf(distribution, harmless))

        inside = below(end, high >= self.support.high, 1.0)
        inside -= below(low, low <= self.support.low, 0.0)
        # Far in a tail, or between close bounds, the density gives the way to go.
        reach = tf.minimum(end - low, stddev / tf.maximum(tf.abs(nearest - mean) / stddev, 1))
        is_exact, density = low == high, distribution.log_prob(nearest)
        estimate = density + tf.math.log(tf.where(is_exact, tf.ones_like(reach), reach))
        is_resolved = ~is_exact & (inside > _LEAST_PROBABILITY)
        return tf.where(is_resolved, tf.math.log(tf.maximum(inside, _LEAST_PROBABILITY)), estimate)

    def shaped(self, name: str, y: Array) -> Array:
        shape = *self.target_shape(), 2
        if shape[-2] == 1 and y.ndim == len(shape) - 1 and y.shape[-1] == 2:
            y = y[..., None, :]
        remedy = (
            "Censored takes a lower and an upper bound for each target: equal ones for a value "
            "that was observed, and `np.inf` or `-np.inf` on an open side."
        )
        return arguments.with_shape(name, y, shape, remedy)

    def says_nothing(self, y: Array) -> Array:
        return (y[..., 0] <= self.support.low) & (y[..., 1] >= self.support.high)

    def checked_targets(self, name: str, y: Array) -> Array:
        low, high = np.moveaxis(y.astype(np.float64), -1, 0)
        is_wrong = ~(low <= high) | (low == np.inf) | (high == -np.inf)
        problem = "does not start a range with the bound after it"
        remedy = "Put the lower bound first, and `np.inf`, not NaN, on an open side."
        arguments.refuse_rows(name, low, is_wrong, problem, remedy)
        low = np.where(low < high, np.maximum(low, self.support.low), low)
        for bound, end in ((low, self.support.low), (high, self.support.high)):
            is_open = (bound == end) & (low < high)
            super().checked_targets(name, np.where(is_open, self.support.inner_value, bound))
        return np.stack([low, high], axis=-1)

    def as_expectation(self, y: Array) -> Array:
        """The middle of the bounds that are finite."""
        return np.mean(y, axis=-1, where=np.isfinite(y))
