"""The exact Gaussian process that answers for targets without noise, and its form for export.

Random features and a network's metric are too coarse to close in on an optimum from a few rows.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.stats
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._refinement.correction import Change, Correction
from tfsvi._refinement.patch import inverse_root, squared_distances
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

_WAVES = 64  # of the prior's functions in `function_draws`


def matern_5_2(distance: Any, exp: Any = np.exp) -> Any:
    """The correlation at a distance in units of the length / √5."""
    return (1 + distance + distance * distance / 3) * exp(-distance)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """1 + amplitude Matérn 5/2, for (target - level) / scale."""

    level: float
    scale: float
    amplitude: float
    lengths: Array

    def matrix(self, one: Array, other: Array) -> Array:
        distances = math.sqrt(5) * cdist(one / self.lengths, other / self.lengths)
        return 1 + self.amplitude * matern_5_2(distances)

    def __call__(self, coordinates: tf.Tensor, points: Array) -> tf.Tensor:
        """The same in a graph."""
        factors = math.sqrt(5) / self.lengths
        scaled = coordinates * constant(factors, coordinates.dtype)
        distances = safe_sqrt(squared_distances(scaled, points * factors))
        return 1 + self.amplitude * matern_5_2(distances, tf.exp)


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """One target's. With k a row's covariances with the points, and in the kernel's units:

    mean     = kᵀ coefficients
    variance = 1 + amplitude - |kᵀ whitening|² + unresolved
    """

    kernel: Kernel
    points: Array
    coefficients: Array  # `[points, 1]`
    whitening: Array
    unresolved: float  # the variance that stands for rounding

    def moments(self, coordinates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each is `[rows, 1]`, in the units of the network's outputs."""
        kernel, k = self.kernel, self.kernel(coordinates, self.points)
        mean = tf.matmul(k, constant(self.coefficients, k.dtype), name="process")
        whitened = tf.matmul(k, constant(self.whitening, k.dtype), name="whitening")
        variance = tf.nn.relu(1 + kernel.amplitude - squared_length(whitened)) + self.unresolved
        return kernel.level + kernel.scale * mean, kernel.scale**2 * variance

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor:
        """Fourier features f of the prior, conditioned by Matheron's rule: f - kᵀ K⁻¹ f(points)."""
        dtype, random, lengths = coordinates.dtype, np.random.default_rng(0), self.kernel.lengths
        frequencies = random.normal(size=(len(lengths), _WAVES)) / lengths[:, None]
        frequencies /= np.sqrt(random.chisquare(5, _WAVES) / 5)
        at_points = np.hstack([f(self.points @ frequencies) for f in (np.cos, np.sin)])
        coefficients = constant(self.whitening @ (self.whitening.T @ at_points), dtype)
        angles = coordinates @ constant(frequencies, dtype)
        prior = tf.concat([tf.cos(angles), tf.sin(angles)], axis=-1)
        return prior - self.kernel(coordinates, self.points) @ coefficients


@dataclasses.dataclass(frozen=True, eq=False)
class ExactProcess:
    """One target's rows, which it solves for when first asked.

    The nugget is never below what the precision of the graph resolves. So float32 gets a slightly
    smoother process than float64, and adds that nugget and its largest residual to the variance.
    """

    kernel: Kernel
    points: Array  # the rows' coordinates
    targets: Array  # `[rows]`, in the units of the network's outputs
    noise: float  # the variance in those units, which is 0 for an exact target
    nugget: float  # that in the kernel's units, and above 0
    rounding: float = 16.0  # the least nugget, in machine epsilons of the prior's variance

    @functools.cached_property
    def in_float32(self) -> Posterior:
        return self._solved(self._least_nugget(np.float32))

    @functools.cached_property
    def in_float64(self) -> Posterior:
        return self._solved(self._least_nugget(np.float64))

    def projected(self, count: int) -> Posterior:
        """A sparse process on `count` made-up points, which has only the rows' means and spreads.

        It is the exact posterior at those points, and the prior's conditional between them. So its
        variance includes whatever they miss.
        """
        exact, width = self.in_float32, self.points.shape[1]
        normal = scipy.stats.norm.ppf(scipy.stats.qmc.Halton(width, seed=0).random(count))
        points = self.points.mean(axis=0) + self.points.std(axis=0) * normal
        nugget = self._least_nugget(np.float32) * np.eye(count)
        whitening = inverse_root(self.kernel.matrix(points, points) + nugget)
        projection = whitening.T @ self.kernel.matrix(points, self.points)
        # In its principal axes, since each column of the plain product belongs to a row.
        axes, shares, _ = np.linalg.svd(projection @ exact.whitening, full_matrices=False)
        coefficients = whitening @ (projection @ exact.coefficients)
        explained = whitening @ (axes * shares)
        return Posterior(self.kernel, points, coefficients, explained, exact.unresolved)

    def _least_nugget(self, dtype: type[np.floating]) -> float:
        return self.rounding * float(np.finfo(dtype).eps) * (1 + self.kernel.amplitude)

    def _solved(self, least_nugget: float) -> Posterior:
        kernel, nugget = self.kernel, max(self.nugget, least_nugget) * np.eye(len(self.points))
        whitening = inverse_root(kernel.matrix(self.points, self.points) + nugget)
        coefficients = whitening @ (whitening.T @ (self.targets - kernel.level)) / kernel.scale
        unresolved = least_nugget + (least_nugget * float(np.abs(coefficients).max())) ** 2
        return Posterior(kernel, self.points, coefficients[:, None], whitening, unresolved)


@dataclasses.dataclass(frozen=True, eq=False)
class ProcessCorrection(Correction):
    """Answers in the network's place. An exported file holds one, without the rows."""

    processes: Sequence[Any]  # a `Posterior` for each column

    takes_patches: ClassVar[bool] = False

    def posteriors(self, dtype: tf.DType) -> Sequence[Posterior]:
        return self.processes

    @property
    def values_per_row(self) -> int:
        return max(each.points.size for each in self.processes)

    def change(
        self, coordinates: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, closeness: tf.Tensor
    ) -> Change:
        moments = [each.moments(coordinates) for each in self.posteriors(coordinates.dtype)]
        means, added = (tf.concat(each, axis=-1) for each in zip(*moments, strict=True))
        nothing = constant(1e-20, added.dtype)  # not 0, which TFLite's converter folds wrongly
        return Change(means, added, network_factor=nothing, prior_variance=added)

    def function_draws(self, coordinates: tf.Tensor) -> tf.Tensor:
        return self.posteriors(coordinates.dtype)[0].function_draws(coordinates)


@dataclasses.dataclass(frozen=True, eq=False)
class ExactCorrection(ProcessCorrection):
    """It keeps its rows, so `update` solves anew."""

    processes: Sequence[ExactProcess]

    def posteriors(self, dtype: tf.DType) -> Sequence[Posterior]:
        return [x.in_float64 if dtype == tf.float64 else x.in_float32 for x in self.processes]

    def without_rows(self, rank: int) -> Correction:
        shared = self.head, self.columns, self.features, self.most_variance, self.bounds
        return ProcessCorrection(*shared, [each.projected(rank) for each in self.processes])
