"""The kernel term: a sparse Gaussian process, which is unsure wherever rows are missing."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._refinement.patch import inverse_root
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import safe_sqrt, squared_length

WAVES = 512  # that stand in for what the inducing points miss, in a draw of a whole function


def matern(distance: Any, smoothness: float, exp: Callable[[Any], Any] = np.exp) -> Any:
    """Matérn 3/2 at a `smoothness` of 0, Matérn 5/2 at 1, and their mixture between."""
    return (1 + distance + smoothness / 3 * distance * distance) * exp(-distance)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A correlation of rows, as features whose weights are independent standard normals."""

    center: Array
    projection: Array  # from a row's location to coordinates in units of the lengths
    smoothness: float
    jitter: float  # added to the points' own correlations, which bounds the rounding
    points: Array  # the inducing points, in those coordinates

    def features(self, location: tf.Tensor) -> tf.Tensor:
        """`[rows, points]`. A row's squares sum to the share of its variance that they hold."""
        offsets = self.placed(location)[:, None] - self.points
        distance = safe_sqrt(tf.reduce_sum(tf.square(offsets), axis=-1))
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
        """Unit vectors `[rows, WAVES]`, which correlate about as the part that `features` miss.

        They are random Fourier features, less their interpolation from the inducing points. What
        is left are the rare short waves, so those are drawn more often and weighted less.
        """
        random = np.random.default_rng(seed)
        df = np.where(random.random(WAVES) < self.smoothness, 5, 3)
        frequencies = random.normal(size=(self.points.shape[1], WAVES))
        rarities = np.geomspace(self.jitter, 0.99, WAVES)
        frequencies /= np.sqrt(scipy.special.chdtri(df, 1 - rarities))
        phases = random.uniform(0, 2 * np.pi, WAVES)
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
