"""Kalman filters on the coefficients of a last layer, each of which forgets at its own rate."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import blend, constant, limited


class Rates(NamedTuple):
    """A filter's prior, in units of the noise. In a memory of outcomes, certainty falls to 1/e."""

    variance: float  # of the lasting offset, and of the slopes together
    memory: float
    passing_variance: float = 0.0  # of a second offset, for errors that come in runs
    passing_memory: float = math.inf
    noise_memory: float = math.inf  # of the factor on the noise, which stays as it is if endless


class Posterior(NamedTuple):
    means: tf.Tensor  # `[batch, filters, features]`
    covariances: tf.Tensor  # `[batch, filters, features, features]`

    def towards(self, other: "Posterior", shares: tf.Tensor) -> "Posterior":
        """`other` for the filters whose share is 1, and itself for those with 0."""
        shares = tf.expand_dims(shares, -1)
        return Posterior(
            blend(self.means, other.means, shares),
            blend(self.covariances, other.covariances, tf.expand_dims(shares, -1)),
        )


class Forecast(NamedTuple):
    """Of φ·w at a row's features φ."""

    mean: tf.Tensor  # `[batch, filters]`
    variance: tf.Tensor
    covariance: tf.Tensor  # with the coefficients w, `[batch, filters, features]`


class Observation(NamedTuple):
    """A target's log-likelihood around each filter's forecast, `[batch, filters]`."""

    gradient: tf.Tensor
    curvature: tf.Tensor
    trust: tf.Tensor  # 1 for an ordinary target, less for an outlier, and 0 for none
    reach: Array | float | None  # how far a forecast may move, where the link is not linear


@dataclasses.dataclass(frozen=True)
class Filters:
    """One for each of the `rates` and, within that, for each of a head's `columns`.

    The features are the passing offset, the lasting one, and then the slopes. Forgetting takes
    the covariance toward the prior, as in an Ornstein-Uhlenbeck process, and so never past it,
    whatever the rows leave untested. Of the means, only the passing offset fades.
    """

    rates: Sequence[Rates]
    columns: int
    features: int

    @property
    def prior(self) -> Array:
        """The covariances before any outcome."""
        variances = self._by_feature([(x.passing_variance, x.variance) for x in self.rates])
        return variances[..., None] * np.eye(self.features)

    def forecast(self, posterior: Posterior, features: tf.Tensor) -> Forecast:
        features = tf.expand_dims(features, 1)
        covariance = tf.reduce_sum(posterior.covariances * tf.expand_dims(features, 1), axis=-1)
        variance = tf.nn.relu(tf.reduce_sum(covariance * features, axis=-1))
        return Forecast(tf.reduce_sum(posterior.means * features, axis=-1), variance, covariance)

    def updated(self, posterior: Posterior, forecast: Forecast, seen: Observation) -> Posterior:
        """One Newton step, which is exact for a normal target."""
        gain = seen.trust / (1 + seen.curvature * forecast.variance)
        step = gain * seen.gradient
        if seen.reach is not None:
            limit = constant(seen.reach, step.dtype) / (forecast.variance + 1e-20)
            step = limited(step, -limit, limit)
        means = posterior.means + forecast.covariance * tf.expand_dims(step, -1)
        # An outer product of one vector stays symmetric, however it is rounded.
        root = forecast.covariance * tf.expand_dims(tf.sqrt(gain * seen.curvature), -1)
        explained = tf.expand_dims(root, -1) * tf.expand_dims(root, -2)
        return Posterior(means, posterior.covariances - explained)

    def aged(self, posterior: Posterior) -> Posterior:
        """One step later."""
        kept = np.exp(-1 / self._by_feature([(x.passing_memory, x.memory) for x in self.rates]))
        pairs = kept[..., None] * kept[:, None]
        renewed = constant(self.prior * (1 - pairs), tf.float32)
        covariances = posterior.covariances * constant(pairs, tf.float32) + renewed
        kept[:, 1:] = 1
        return Posterior(posterior.means * constant(kept, tf.float32), covariances)

    def _by_feature(self, pairs: list[tuple[float, float]]) -> Array:
        """`[filters, features]`, from each one's passing and lasting value."""
        return np.repeat(np.repeat(pairs, [1, self.features - 1], axis=1), self.columns, axis=0)
