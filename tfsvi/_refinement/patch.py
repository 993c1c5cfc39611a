"""What `update` leaves: a sparse Gaussian process of the errors that new rows have shown.

Its prior variance at a row is the refinement's own, so it moves what was unsure and little else.
In units of that prior, the error is φᵀβ with β ~ N(mean, precision⁻¹), where φ are a row's whitened
correlations with the inducing points. What those miss, 1 - |φ|², stays as it was (FITC).
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import scipy.linalg
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

JITTER = 1e-4  # with which float32 resolves the features


def matern(distance: Any, exp: Any = np.exp) -> Any:
    """The correlation of Matérn 3/2."""
    return (1 + distance) * exp(-distance)


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    points: Array  # the inducing ones, which are places on a grid and never rows
    mean: Array  # of the whitened coefficients, `[points, columns]`
    precisions: Array  # of those, `[columns or 1, points, points]`

    def effect(self, place: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """In the prior's units, the shift and the kept and the added variance, for each row.

        A shift past the prior's deviation adds its excess square to the variance nearby. So a
        surprise does not leave the model sure between the points.
        """
        known = functools.partial(constant, dtype=place.dtype)
        correlations = matern(safe_sqrt(squared_distances(place, self.points)), tf.exp)
        features = tf.matmul(correlations, known(self.whitening), name="whitening")
        missed = tf.nn.relu(1 - squared_length(features))
        spreads = tf.square(tf.matmul(features, known(self._factors), name="covariance"))
        spreads = tf.reshape(spreads, [-1, len(self.precisions), len(self.points)])

        nearness = tf.square(correlations)
        surprises = np.maximum((self.features(self.points) @ self.mean) ** 2 - 1, 0)
        nearby = nearness @ known(surprises) / tf.maximum(squared_length(correlations), 1)
        shift = tf.matmul(features, known(self.mean), name="shift")
        return shift, missed + tf.reduce_sum(spreads, axis=-1), missed * nearby

    def features(self, places: Array) -> Array:
        """`[rows, points]`. A row's squares sum to the share of its variance that they hold."""
        return matern(cdist(places, self.points)) @ self.whitening

    @functools.cached_property
    def whitening(self) -> Array:
        """Upper triangular, so a further point leaves the earlier features as they are."""
        own = matern(cdist(self.points, self.points)) + JITTER * np.eye(len(self.points))
        return inverse_root(own)

    @functools.cached_property
    def _factors(self) -> Array:
        """Of each covariance, side by side, so that a variance is a sum of squares."""
        return np.hstack(list(map(inverse_root, self.precisions)))


def squared_distances(rows: tf.Tensor, points: Array) -> tf.Tensor:
    """`[rows, points]`. Not |a|² - 2ab + |b|², which float32 rounds badly far from the origin."""
    return tf.reduce_sum(tf.square(rows[:, None] - constant(points, rows.dtype)), axis=-1)


def inverse_root(matrix: Array) -> Array:
    """The upper triangular W with W Wᵀ = matrix⁻¹."""
    return scipy.linalg.solve_triangular(scipy.linalg.cholesky(matrix), np.eye(len(matrix)))
