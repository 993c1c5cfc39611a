"""A Gaussian change to some of a network's outputs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfsvi._saving.format_3.kernel import WAVES, Kernel, float32_jitter
from tfsvi._saving.format_3.linearization import Linearization
from tfsvi._saving.format_3.readings import Readings
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt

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


_Parts = tuple[Kernel, Array, Array, NoisePattern | None]  # with a term's factor and its mean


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

    def change(self, readings: Readings, noise: Array | None = None, seed: Any = None) -> Change:
        """Given `noise`, `[samples, sources, columns]`, it also draws whole functions."""
        dtype, blocks = readings.latent.dtype, self.linearization.features(readings)
        exact = self.kernel, self.factor, self.mean, self.noise_pattern
        usable = exact if dtype == tf.float64 else self._for_float32 or exact
        kernel, factor, coefficients, pattern = usable
        if kernel:
            blocks.append(kernel.features(readings.location))
        features = tf.concat(blocks, axis=-1)

        def product(matrix: Array, name: str) -> tf.Tensor:
            rest, first = constant(matrix[1:], dtype), constant(matrix[0], dtype)
            return tf.matmul(features, rest, name=name) + first

        spread = product(factor, "covariance")
        variance = modelled = _squared_length(spread)
        if kernel:
            missed = self.amplitude * tf.nn.relu(1 - _squared_length(blocks[-1]))
            variance = modelled = variance + missed
        mean = product(coefficients, "shift") if coefficients.any() else None
        if self.most_widening:
            variance = self._widened(variance, mean)
        deviations = None
        if noise is not None:
            if kernel:
                directions = kernel.missed_directions(readings.location, blocks[-1], seed)
                spread = tf.concat([spread, safe_sqrt(missed) * directions], axis=-1)
            table = np.moveaxis(noise * self.scales, 0, 1).reshape(self.sources, -1)
            drawn = tf.reshape(spread @ constant(table, dtype), [-1, *noise.shape[::2]])
            deviations = tf.transpose(drawn, [1, 0, 2]) * safe_sqrt(variance) / safe_sqrt(modelled)
        if kernel:
            variance *= constant(self.scales**2, dtype)
            mean = None if mean is None else mean * constant(self.scales, dtype)
        log_noise = None
        if pattern:
            # Where rows are sparse, a trend toward less noise is not trusted.
            sparsity = self._unfamiliarity(modelled / _SPARSE)
            least = constant(pattern.least, dtype) / tf.square(sparsity)
            log_noise = tf.maximum(product(pattern.coefficients, "noise_pattern"), least)
            log_noise = tf.minimum(log_noise, constant(pattern.most, dtype))
        return Change(mean, variance, deviations, log_noise)

    def design(self, readings: Readings) -> Array:
        """[1, features] of arrays, in float64."""
        tensors = tf.nest.map_structure(lambda each: tf.constant(each, tf.float64), readings)
        blocks = [each.numpy() for each in self.linearization.features(tensors)]
        if self.kernel:
            blocks.append(self.kernel.feature_array(readings.location))
        return np.concatenate([np.ones((len(readings.latent), 1)), *blocks], axis=-1)

    @property
    def sources(self) -> int:
        """How many normal numbers a draw of one column takes."""
        return len(self.mean) + WAVES * bool(self.kernel)

    @functools.cached_property
    def factor(self) -> Array:
        """F, with F @ F.T the covariance, so that a variance is a sum of squares."""
        return scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(self.precision))[0]

    def _widened(self, variance: tf.Tensor, mean: tf.Tensor | None) -> tf.Tensor:
        """Far from the data, the change of the mean is in doubt too."""
        excess = variance * (tf.sqrt(self._unfamiliarity(variance)) - 1)
        wide = variance + self.most_widening * tf.tanh(excess / self.most_widening)
        if mean is None:
            return wide
        return wide + tf.square(mean) * tf.nn.relu(1 - _FAR / self._unfamiliarity(variance))

    def _unfamiliarity(self, variance: tf.Tensor) -> tf.Tensor:
        return tf.maximum(variance / self.familiar_variance, 1)

    @functools.cached_property
    def _for_float32(self) -> _Parts | None:
        """A kernel that is too fine for float32 made coarser, with what depends on its features.

        The detail that this loses is counted in the variance.
        """
        if not self.kernel or self.kernel.jitter >= float32_jitter(len(self.kernel.points)) / 4:
            return None
        return self._moved(*self.kernel.coarsened(float32_jitter(len(self.kernel.points))))

    def _moved(self, kernel: Kernel, mapping: Array, noise: Array) -> _Parts:
        """To another kernel, whose weights are `mapping` of these plus `noise` of normal ones."""
        others = len(self.mean) - mapping.shape[1]
        mapping = scipy.linalg.block_diag(np.eye(others), mapping)
        noise = np.pad(np.sqrt(self.amplitude) * noise, [(others, 0), (0, 0)])
        root = np.linalg.qr(np.hstack([mapping @ self.factor, noise]).T, mode="r")
        pattern = self.noise_pattern and self.noise_pattern.mapped(mapping)
        return kernel, np.transpose(root), mapping @ self.mean, pattern


def _squared_length(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), axis=-1, keepdims=True)
