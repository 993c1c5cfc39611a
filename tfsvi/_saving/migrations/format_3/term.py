"""A Gaussian change to some of a network's outputs."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._refinement.patch import inverse_root
from tfsvi._saving.migrations.format_3.kernel import WAVES, Kernel
from tfsvi._saving.migrations.format_3.linearization import Linearization
from tfsvi._saving.migrations.format_3.readings import Readings
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import safe_sqrt, squared_length

_SPARSE, _FAR = 2.0, 10.0  # times the familiar variance


class Change(NamedTuple):
    """Each is `[rows, columns]`, or broadcasts to it."""

    mean: tf.Tensor | None  # None for 0
    variance: tf.Tensor
    deviations: tf.Tensor | None = None  # of whole functions, with an axis of samples in front
    log_noise: tf.Tensor | None = None  # of the factor on the noise's variance; None for 0


@dataclasses.dataclass(frozen=True, eq=False)
class NoisePattern:
    """The logarithm of a factor on the noise's variance, which is linear in a term's features."""

    coefficients: Array  # `[1 + features, columns]`
    least: Array  # these two bound it, for each column
    most: Array

    def mapped(self, mapping: Array) -> "NoisePattern":
        """For other features, by the map from these coefficients to theirs."""
        return dataclasses.replace(self, coefficients=mapping @ self.coefficients)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """change = scales * ([1, features] @ coefficients + what the inducing points miss).

    Each column's coefficients are normal, with a mean of its own and one precision for all.
    """

    columns: Array  # of the latent outputs
    scales: Array  # the unit of each
    linearization: Linearization
    kernel: Kernel | None
    mean: Array  # `[1 + features, columns]`
    precision: Array
    amplitude: float = 0.0  # the kernel term's prior variance
    noise: float = 1.0  # the share of the likelihood's variance that a row was solved with
    familiar_variance: float = 0.0  # past which the variance is widened,
    most_widening: float = 0.0  # by up to this much
    noise_pattern: NoisePattern | None = None

    def change(self, readings: Readings, noise: Array | None, seed: list[int]) -> Change:
        """Given `noise`, `[samples, sources, columns]`, it also draws whole functions."""
        design, kernel = self.design(readings), self.kernel
        spread = design @ self.factor
        variance = modelled = squared_length(spread)
        if kernel:
            own = design[:, design.shape[1] - len(kernel.points) :]
            missed = self.amplitude * tf.nn.relu(1 - squared_length(own))
            variance = modelled = variance + missed
        mean = design @ self.mean if self.mean.any() else None
        if self.most_widening:
            variance = self._widened(variance, mean)
        deviations = None
        if noise is not None:
            if kernel:
                directions = kernel.missed_directions(readings.location, own, seed)
                spread = tf.concat([spread, safe_sqrt(missed) * directions], axis=-1)
            drawn = tf.einsum("rs,nsc->nrc", spread, np.float64(noise * self.scales))
            deviations = drawn * safe_sqrt(variance) / safe_sqrt(modelled)
        if kernel:
            variance *= self.scales**2
            mean = None if mean is None else mean * self.scales
        log_noise = None
        if pattern := self.noise_pattern:
            # Where rows are sparse, a trend toward less noise is not trusted.
            least = pattern.least / tf.square(self._unfamiliarity(modelled / _SPARSE))
            log_noise = tf.minimum(tf.maximum(design @ pattern.coefficients, least), pattern.most)
        return Change(mean, variance, deviations, log_noise)

    def design(self, readings: Readings) -> tf.Tensor:
        """[1, features], for each row."""
        readings = tf.nest.map_structure(tf.convert_to_tensor, readings)
        blocks = [tf.ones_like(readings.latent[:, :1]), *self.linearization.features(readings)]
        if self.kernel:
            blocks.append(self.kernel.features(readings.location))
        return tf.concat(blocks, axis=-1)

    @property
    def sources(self) -> int:
        """How many normal numbers a draw of one column takes."""
        return len(self.mean) + (WAVES if self.kernel else 0)

    @functools.cached_property
    def factor(self) -> Array:
        """F, with F @ F.T the covariance, so that a variance is a sum of squares."""
        return inverse_root(self.precision)

    def _widened(self, variance: tf.Tensor, mean: tf.Tensor | None) -> tf.Tensor:
        """Far from the data, the change of the mean is in doubt too."""
        excess = variance * (tf.sqrt(self._unfamiliarity(variance)) - 1)
        wide = variance + self.most_widening * tf.tanh(excess / self.most_widening)
        if mean is None:
            return wide
        return wide + tf.square(mean) * tf.nn.relu(1 - _FAR / self._unfamiliarity(variance))

    def _unfamiliarity(self, variance: tf.Tensor) -> tf.Tensor:
        return tf.maximum(variance / self.familiar_variance, 1)
