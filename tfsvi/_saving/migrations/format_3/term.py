"""Gaussian changes to a network's outputs: a term of its weights, plus one of a kernel."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._refinement.patch import inverse_root, squared_distances
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import safe_sqrt, squared_length

_WAVES = 512  # that stand in for what the inducing points miss, in a draw of a whole function
_SPARSE, _FAR = 2.0, 10.0  # times the familiar variance


class Readings(NamedTuple):
    """Of a pass at the means, as tensors or arrays. Each position of a sequence counts as a row."""

    latent: Any  # the outputs before any last activation, `[rows, width]`
    inputs: list[Any]  # of the last layer, and then of each stage below it, `[rows, units]`
    slopes: list[Any]  # of the activations that gave those inputs, where a stage gave them
    location: Any  # where the kernel term sees a row, `[rows, coordinates]`


def matern(distance: Any, smoothness: float, exp: Any = np.exp) -> Any:
    """Matérn 3/2 at a `smoothness` of 0, Matérn 5/2 at 1, and their mixture between."""
    return (1 + distance + smoothness / 3 * distance * distance) * exp(-distance)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A sparse Gaussian process, as features whose weights are independent standard normals."""

    center: Array
    projection: Array  # from a row's location to coordinates in units of the lengths
    smoothness: float
    jitter: float  # added to the points' own correlations, which bounds the rounding
    points: Array  # the inducing points, in those coordinates

    def features(self, location: tf.Tensor) -> tf.Tensor:
        """`[rows, points]`. A row's squares sum to the share of its variance that they hold."""
        distance = safe_sqrt(squared_distances(self.placed(location), self.points))
        return matern(distance, self.smoothness, tf.exp) @ self.whitening

    def placed(self, location: Any) -> Any:
        """In the coordinates of the inducing points."""
        return (location - self.center) @ self.projection

    def missed(self, design: Array) -> Array:
        """The share of each row's variance that the features, which end `design`, do not hold."""
        features = design[:, design.shape[1] - len(self.points) :]
        return np.maximum(1 - np.sum(features**2, axis=1), 0)

    def grown(self, rows: Array, most: int) -> "Kernel":
        """Adds the `placed` rows that it explains least as inducing points, up to `most` in all."""
        known = len(self.points)
        features = np.zeros((max(known, min(most, known + len(rows))), len(rows)))
        features[:known] = (self._correlation(rows) @ self.whitening).T
        missed, chosen = 1 - np.sum(features**2, axis=0), []
        for count in range(known, len(features)):
            if missed[row := missed.argmax()] < 2 * self.jitter:
                break
            correlation = matern(cdist(rows[[row]], rows)[0], self.smoothness)
            rest = correlation - features[:count, row] @ features[:count]
            features[count] = rest / np.sqrt(missed[row] + self.jitter)
            missed -= features[count] ** 2
            chosen.append(row)
        return dataclasses.replace(self, points=np.concatenate([self.points, rows[chosen]]))

    def missed_directions(self, location: tf.Tensor, features: tf.Tensor, seed: Any) -> tf.Tensor:
        """Unit vectors `[rows, _WAVES]`, which correlate about as the part that `features` miss.

        They are random Fourier features, less their interpolation from the inducing points. What
        is left are the rare short waves, so those are drawn more often and weighted less.
        """
        random = np.random.default_rng(seed)
        df = np.where(random.random(_WAVES) < self.smoothness, 5, 3)
        frequencies = random.normal(size=(self.points.shape[1], _WAVES))
        rarities = np.geomspace(self.jitter, 0.99, _WAVES)
        frequencies /= np.sqrt(scipy.special.chdtri(df, 1 - rarities))
        phases = random.uniform(0, 2 * np.pi, _WAVES)
        at_points = self.whitening.T @ np.cos(self.points @ frequencies + phases)
        rest = tf.cos(self.placed(location) @ frequencies + phases) - features @ at_points
        rest *= np.sqrt(rarities)
        return rest / safe_sqrt(squared_length(rest))

    def _correlation(self, coordinates: Array) -> Array:
        return matern(cdist(coordinates, self.points), self.smoothness)

    @functools.cached_property
    def whitening(self) -> Array:
        """Upper triangular, so a further point leaves the earlier features as they are."""
        own = self._correlation(self.points)
        return inverse_root(own + self.jitter * np.eye(len(own)))


@dataclasses.dataclass(frozen=True, eq=False)
class Linearization:
    """An output's slopes along the weights of the network's last layers, the last bias aside."""

    projection: Array | None  # of the last layer's inputs, if they are too many
    kernels: Sequence[Array]  # the means that lead from the output down to each hidden stage
    units: Sequence[Array]  # of each hidden stage, those whose weights are included

    def features(self, readings: Readings) -> list[tf.Tensor]:
        """Blocks `[rows, n]`: the last kernel's, and then each hidden kernel's and its bias's."""
        hidden, *lower = readings.inputs
        if self.projection is not None:
            hidden @= np.float64(self.projection)
        blocks, slopes = [hidden], None
        layers = zip(self.kernels, readings.slopes, lower, self.units, strict=False)
        for kernel, own, inputs, units in layers:
            backward = np.float64(kernel.T)  # for the output's slopes along these pre-activations
            slopes = own * (backward if slopes is None else slopes @ backward)
            if len(units):
                chosen = tf.gather(slopes, units, axis=-1)
                products = inputs[:, :, None] * chosen[:, None]
                blocks += [tf.reshape(products, [-1, inputs.shape[-1] * len(units)]), chosen]
        return blocks


@dataclasses.dataclass(frozen=True, eq=False)
class Opinion:
    """A classifier's logits = sharpness (share the network's + (1 - share) a process's)."""

    kernel: Kernel
    coefficients: Array  # of its own logits, `[1 + features, logits]`
    network_share: float
    sharpness: float

    def logits(self, readings: Readings) -> tf.Tensor:
        latent, location = map(tf.convert_to_tensor, (readings.latent, readings.location))
        scaled = self.sharpness * (1 - self.network_share) * self.coefficients
        own = self.kernel.features(location) @ scaled[1:] + scaled[0]
        return own + self.sharpness * self.network_share * latent


class Change(NamedTuple):
    """Each is `[rows, columns]`, or broadcasts to it."""

    mean: tf.Tensor
    variance: tf.Tensor
    deviations: tf.Tensor | None = None  # of whole functions, with an axis of samples in front
    log_noise: tf.Tensor | None = None  # of the factor on the noise's variance; None for 0


@dataclasses.dataclass(frozen=True, eq=False)
class NoisePattern:
    """The logarithm of a factor on the noise's variance, which is linear in a term's features."""

    coefficients: Array  # `[1 + features, columns]`
    least: Array  # these two bound it, for each column
    most: Array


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
        mean = design @ self.mean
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
            mean, variance = mean * self.scales, variance * self.scales**2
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
        return len(self.mean) + (_WAVES if self.kernel else 0)

    @functools.cached_property
    def factor(self) -> Array:
        """F, with F @ F.T the covariance, so that a variance is a sum of squares."""
        return inverse_root(self.precision)

    def _widened(self, variance: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
        """Far from the data, the change of the mean is in doubt too."""
        excess = variance * (tf.sqrt(self._unfamiliarity(variance)) - 1)
        wide = variance + self.most_widening * tf.tanh(excess / self.most_widening)
        return wide + tf.square(mean) * tf.nn.relu(1 - _FAR / self._unfamiliarity(variance))

    def _unfamiliarity(self, variance: tf.Tensor) -> tf.Tensor:
        return tf.maximum(variance / self.familiar_variance, 1)
