"""What a refinement does to one head: a Gaussian process, stacked with the network."""

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, squared_length

_KEPT_MARGIN = 0.01  # of the distance from the network's own output to its bound


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A linear map from a row's location to the coordinates z in which a kernel is isotropic."""

    stride: int  # of the location's columns that are kept, if it is too wide to store
    center: Array
    projection: Array  # `[kept columns, coordinates]`

    def coordinates(self, location: tf.Tensor) -> tf.Tensor:
        kept = location if self.stride == 1 else location[:, :: self.stride]
        centered = kept - constant(self.center, kept.dtype)
        return tf.matmul(centered, constant(self.projection, kept.dtype), name="metric")


@dataclasses.dataclass(frozen=True, eq=False)
class FourierFeatures(Metric):
    """φ(z) = [cos Ωz, sin Ωz, z]: random features of a Matérn kernel, and those of a linear one."""

    frequencies: Array  # Ω, `[coordinates, waves]`

    def __call__(self, coordinates: tf.Tensor) -> tf.Tensor:
        """`[rows, features]`, whose amplitudes are part of the slopes that multiply them."""
        frequencies = constant(self.frequencies, coordinates.dtype)
        angles = tf.matmul(coordinates, frequencies, name="frequencies")
        return tf.concat([tf.cos(angles), tf.sin(angles), coordinates], axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A function of the features."""

    slopes: Array  # `[features, columns]`
    intercepts: Array

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(features, constant(self.slopes, features.dtype), name="process")
        return product + constant(self.intercepts, features.dtype)


class Change(NamedTuple):
    """The refined outputs have this `mean`, and a variance of network_factor v + added_variance.

    v is the variance of the network's draws. Each is `[rows, columns]`, or broadcasts to it.
    """

    mean: tf.Tensor
    added_variance: tf.Tensor
    network_factor: tf.Tensor
    prior_variance: tf.Tensor  # that `update` gives a row, which no predictor's samples change
    noise_factor: tf.Tensor | None = None  # on the variance of the likelihood's noise


@dataclasses.dataclass(frozen=True, eq=False)
class Correction(abc.ABC):
    """Turns the moments of a head's draws into refined ones."""

    head: str
    columns: Array  # of the outputs, those that move a target's mean
    features: Metric
    most_variance: Array  # that it adds, far from the data
    bounds: Array | None  # of the network's outputs, `[2, columns]`, if it has any

    matches_moments: ClassVar[bool] = True  # or else the shape of the network's draws counts too
    takes_patches: ClassVar[bool] = True  # or else a patch of its head serves only `novelty`

    @abc.abstractmethod
    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        """Given the moments of the network's draws, and novelty's `closeness` to the data."""

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor | None:
        """`[rows, n]`: functions that correlate between rows as the added variance does."""
        return None

    def without_rows(self, rank: int) -> "Correction":
        """One that answers much alike, and holds no training row."""
        return self

    def within_bounds(self, values: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        """Inside the bounds of the network's outputs, strictly so wherever its `own` are."""
        if self.bounds is None:
            return values
        for ends, limit in zip(self.bounds, (tf.maximum, tf.minimum), strict=True):
            if np.isfinite(ends).any():
                ends = constant(np.clip(ends, -1e30, 1e30), own.dtype)
                values = limit(values, ends + _KEPT_MARGIN * (own - ends))
        return values

    @property
    @abc.abstractmethod
    def values_per_row(self) -> int:
        """In the widest tensor of `change`."""


@dataclasses.dataclass(frozen=True, eq=False)
class StackedCorrection(Correction):
    """Near the data, mean = network_share m + process(φ), where m is the network's mean."""

    features: FourierFeatures
    process: Linear
    network_share: Array
    familiar_network_variance: Array  # that most familiar rows stay below

    @property
    def values_per_row(self) -> int:
        return 2 * len(self.process.slopes)


@dataclasses.dataclass(frozen=True, eq=False)
class NoisePattern:
    """The logarithm of a factor on the noise's variance, between bounds `[2, columns]`."""

    logarithm: Linear
    bounds: Array

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        low, high = (constant(each, features.dtype) for each in self.bounds)
        return tf.minimum(tf.maximum(self.logarithm(features), low), high)


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionCorrection(StackedCorrection):
    """Falls back on the network's mean where the process is unsure, and adds that doubt.

    With s the process's variance at a row, and s₀ the `familiar_variance`:

        trust    = closeness min(1, √(s₀ / s))
        mean     = m + trust (process(φ) - (1 - network_share) m)
        variance = network_factor v + process_factor s + far_factor max(s - s₀, 0)

    Past a familiar row's v no row has tested `network_factor`, so there it is at least 1.
    """

    draws: Array  # of the process's coefficients, `[features, n]`, so that s = |φ draws|²
    familiar_variance: float
    process_factor: Array
    far_factor: Array
    network_factor: Array
    noise: Array | None  # scales the variance of the likelihood's noise, for each target
    noise_pattern: NoisePattern | None

    @staticmethod
    def trust(unfamiliarity: tf.Tensor) -> tf.Tensor:
        """In the process, where its variance is this many times the familiar one."""
        return tf.math.rsqrt(tf.maximum(unfamiliarity, 1))

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        known, features = functools.partial(constant, dtype=mean.dtype), self.features(coordinates)
        process_variance = squared_length(tf.matmul(features, known(self.draws), name="draws"))
        trust = closeness * self.trust(process_variance / self.familiar_variance)
        shift = self.process(features) + known(self.network_share - 1) * mean

        excess = tf.nn.relu(process_variance - self.familiar_variance)
        added = known(self.process_factor) * process_variance + known(self.far_factor) * excess
        added = tf.minimum(added, known(self.most_variance))

        familiar, factor = self.familiar_network_variance, self.network_factor
        tested_share = known(familiar) / tf.maximum(variance, known(familiar))
        # In a form without a factor of 0, which TFLite's converter folds wrongly.
        blend = 1 - tested_share + known(factor) * tested_share
        return Change(
            mean + trust * shift,
            added,
            network_factor=tf.maximum(blend, known(factor)),
            prior_variance=added + known(factor * familiar),
            noise_factor=self.noise_pattern and tf.exp(trust * self.noise_pattern(features)),
        )

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor:
        draws = constant(self.draws, coordinates.dtype)
        return tf.matmul(self.features(coordinates), draws, name="draws")


@dataclasses.dataclass(frozen=True, eq=False)
class LogitCorrection(StackedCorrection):
    """Past the edge of the data, the logits fade into noise that favours no class.

    mean     = closeness (network_share m + process(φ))
    variance = closeness² network_share v + (1 - closeness²) most_variance
    """

    matches_moments: ClassVar[bool] = False

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        share, kept = constant(self.network_share, mean.dtype), tf.square(closeness)
        added = constant(self.most_variance, mean.dtype) * (1 - kept)
        return Change(
            closeness * (share * mean + self.process(self.features(coordinates))),
            added,
            network_factor=share * kept,
            prior_variance=added + constant(self.familiar_network_variance, mean.dtype),
        )
