"""The exact Gaussian process that answers for targets without noise. It keeps its rows.

Random features and a network's metric are too coarse to close in on an optimum from a few rows.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._refinement.correction import Change, Correction
from tfsvi._refinement.patch import inverse_root
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

_WAVES = 64  # of the prior's functions in `function_draws`


def matern_5_2(distance: Any, exp: Any = np.exp) -> Any:
    """The correlation at a distance in units of the length / √5."""
    return (1 + distance + distance * distance / 3) * exp(-distance)


class _Solution(NamedTuple):
    """In standardised units, with K the rows' covariance and its nugget."""

    coefficients: Array  # K⁻¹ y, `[rows, 1]`
    whitening: Array  # W, with W Wᵀ = K⁻¹
    unresolved: float  # the variance that stands for rounding


@dataclasses.dataclass(frozen=True, eq=False)
class ExactProcess:
    """One target's, with the kernel k = 1 + amplitude Matérn 5/2, in standardised units.

        mean = kᵀ K⁻¹ y        variance = k(z, z) - kᵀ K⁻¹ k

    K's nugget is never below what the precision of the graph resolves. So float32 gets a slightly
    smoother process than float64, and adds that nugget and its largest residual to the variance.
    """

    points: Array  # the rows' coordinates
    targets: Array  # `[rows]`, in the units of the network's outputs, as are the next three
    noise: float  # the variance, which is 0 for an exact target
    level: float
    scale: float
    nugget: float
    amplitude: float
    lengths: Array
    rounding: float = 16.0  # the least nugget, in machine epsilons of the prior's variance

    def moments(self, coordinates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each is `[rows, 1]`."""
        dtype, covariances = coordinates.dtype, self._covariances(coordinates)
        coefficients, whitening, unresolved = self._solution(dtype)
        mean = tf.matmul(covariances, constant(coefficients, dtype), name="process")
        whitened = tf.matmul(covariances, constant(whitening, dtype), name="whitening")
        variance = tf.nn.relu(1 + self.amplitude - squared_length(whitened)) + unresolved
        return self.level + self.scale * mean, self.scale**2 * variance

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor:
        """Fourier features f of the prior, conditioned by Matheron's rule: f - kᵀ K⁻¹ f(points)."""
        dtype, random = coordinates.dtype, np.random.default_rng(0)
        frequencies = random.normal(size=(len(self.lengths), _WAVES)) / self.lengths[:, None]
        frequencies /= np.sqrt(random.chisquare(5, _WAVES) / 5)

        def prior(z: tf.Tensor) -> tf.Tensor:
            angles = z @ constant(frequencies, z.dtype)
            return tf.concat([tf.cos(angles), tf.sin(angles)], axis=-1)

        with tf.init_scope():
            at_points = prior(tf.constant(self.points)).numpy()
        whitening = self._solution(dtype).whitening
        coefficients = constant(whitening @ (whitening.T @ at_points), dtype)
        return prior(coordinates) - self._covariances(coordinates) @ coefficients

    def _covariances(self, coordinates: tf.Tensor) -> tf.Tensor:
        dtype, factors = coordinates.dtype, math.sqrt(5) / self.lengths
        scaled = coordinates * constant(factors, dtype)
        # Not |a|² - 2ab + |b|², which float32 would round by more than the nugget.
        differences = scaled[:, None] - constant(self.points * factors, dtype)
        distances = safe_sqrt(tf.reduce_sum(tf.square(differences), axis=-1))
        return 1 + self.amplitude * matern_5_2(distances, tf.exp)

    def _solution(self, dtype: tf.DType) -> _Solution:
        return self._double if dtype == tf.float64 else self._single

    @functools.cached_property
    def _single(self) -> _Solution:
        return self._solved(float(np.finfo(np.float32).eps))

    @functools.cached_property
    def _double(self) -> _Solution:
        return self._solved(float(np.finfo(np.float64).eps))

    def _solved(self, epsilon: float) -> _Solution:
        least = self.rounding * epsilon * (1 + self.amplitude)
        scaled = self.points * math.sqrt(5) / self.lengths
        covariance = 1 + self.amplitude * matern_5_2(cdist(scaled, scaled))
        whitening = inverse_root(covariance + max(self.nugget, least) * np.eye(len(scaled)))
        coefficients = whitening @ (whitening.T @ (self.targets - self.level)) / self.scale
        residual = least * float(np.abs(coefficients).max())
        return _Solution(coefficients[:, None], whitening, least + residual**2)


@dataclasses.dataclass(frozen=True, eq=False)
class ExactCorrection(Correction):
    """Answers in the network's place, with a process for each column."""

    processes: Sequence[ExactProcess]

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        means, variances = zip(*(each.moments(coordinates) for each in self.processes), strict=True)
        added = tf.concat(variances, axis=-1)
        nothing = constant(1e-20, added.dtype)  # not 0, which TFLite's converter folds wrongly
        return Change(tf.concat(means, axis=-1), added, nothing, prior_variance=added)

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor:
        return self.processes[0].function_draws(coordinates)

    @property
    def values_per_row(self) -> int:
        return max(each.points.size for each in self.processes)
