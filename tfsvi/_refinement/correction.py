"""What a refinement does to one head: a Gaussian process, stacked with the network."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, squared_length


@dataclasses.dataclass(frozen=True, eq=False)
class FourierFeatures:
    """Random features of a Matérn kernel of variance 1, and those of a linear one."""

    stride: int  # of the location's columns that are kept, if it is too wide to store
    center: Array
    projection: Array  # to coordinates in which the familiar rows have a total variance of 1
    frequencies: Array  # `[coordinates, waves]`

    def coordinates(self, location: tf.Tensor) -> tf.Tensor:
        kept = location if self.stride == 1 else location[:, :: self.stride]
        centered = kept - constant(self.center, kept.dtype)
        return tf.matmul(centered, constant(self.projection, kept.dtype), name="metric")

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
    """Each is `[rows, columns]`, or broadcasts to it."""

    mean: tf.Tensor
    added_variance: tf.Tensor
    network_factor: tf.Tensor  # on the variance of the network's draws
    prior_variance: tf.Tensor  # that `update` gives a row, which no predictor's samples change
    directions: tf.Tensor | None = None  # `[rows, n]`, which correlate as the added noise does
    noise_factor: tf.Tensor | None = None  # on the variance of the likelihood's noise


@dataclasses.dataclass(frozen=True, eq=False)
class Correction:
    """Near the data, mean = network_share * the network's + process(features)."""

    head: str
    columns: Array  # of the outputs, those that move a target's mean
    features: FourierFeatures
    process: Linear
    network_share: Array
    familiar_network_variance: Array  # that most familiar rows stay below
    most_variance: Array  # that it adds, far from the data
    bounds: Array | None  # of the network's outputs, `[2, columns]`, if it has any

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        """Given the moments of the network's draws, and novelty's `closeness` to the data."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class NoisePattern:
    """The logarithm of a factor on the noise's variance, between bounds `[2, columns]`."""

    logarithm: Linear
    bounds: Array

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        low, high = (constant(each, features.dtype) for each in self.bounds)
        return tf.minimum(tf.maximum(self.logarithm(features), low), high)


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionCorrection(Correction):
    """The judge's factors hold up to a familiar row's variance. Past it nothing has judged them."""

    draws: Array  # of the process's coefficients, `[features, n]`; squares sum to its variance v
    familiar_variance: float  # the v that most familiar rows stay below
    process_factor: Array  # on v
    far_factor: Array  # on its excess over that
    network_factor: Array  # on the network's variance, up to the familiar one
    noise: Array | None  # scales the variance of the likelihood's noise, for each target
    noise_pattern: NoisePattern | None

    @staticmethod
    def trust(unfamiliarity: tf.Tensor) -> tf.Tensor:
        """In the process, where its variance is this many times the familiar one."""
        return tf.math.rsqrt(tf.maximum(unfamiliarity, 1))

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        def known(values: Array) -> tf.Tensor:
            return constant(values, mean.dtype)

        features = self.features(coordinates)
        draws = tf.matmul(features, known(self.draws), name="draws")
        unfamiliarity = (own := squared_length(draws)) / self.familiar_variance
        trust = closeness * self.trust(unfamiliarity)
        shift = self.process(features) + known(self.network_share - 1) * mean

        excess = tf.nn.relu(own - self.familiar_variance)
        added = known(self.process_factor) * own
        added += known(self.far_factor) * excess
        added = tf.minimum(added, known(self.most_variance))

        familiar, factor = self.familiar_network_variance, self.network_factor
        judged_share = known(familiar) / tf.maximum(variance, known(familiar))
        # In a form without a factor of 0, which TFLite's converter folds wrongly.
        blend = 1 - judged_share + known(factor) * judged_share
        return Change(
            mean + trust * shift,
            added,
            network_factor=tf.maximum(blend, known(factor)),
            prior_variance=added + known(factor * familiar),
            directions=draws,
            noise_factor=self.noise_pattern and tf.exp(trust * self.noise_pattern(features)),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class LogitCorrection(Correction):
    """Past the edge of the data, the logits fade into noise that favours no class."""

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
