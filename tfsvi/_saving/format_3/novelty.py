"""How unlike the familiar rows a row is."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._saving.format_3.readings import View
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant


@dataclasses.dataclass(frozen=True, eq=False)
class Distance:
    """The squared distance, in one view, to the nearest of some centres of the familiar rows."""

    takes_roots: bool  # of values that are never negative, so that the large ones count for less
    is_direction: bool  # whether rows are scaled to one length
    center: Array
    axes: Array  # the principal ones, each divided by the root of its standard deviation
    scales: Array | None  # of the columns, to measure what the axes leave out
    explained: Array | None  # what each coordinate's square adds to the squared length by `scales`
    centers: Array  # `[count, axes]`
    offsets: Array  # added to the distance from each centre
    floor: float  # which keeps a tie from being infinitely familiar

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        """`[batch, 1]`."""
        return self.from_coordinates(*self.coordinates(values))

    def from_coordinates(self, coordinates: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        dtype, others = length.dtype, self.offsets + np.sum(self.centers**2, axis=-1)
        crossed = tf.matmul(coordinates, constant(2 * self.centers.T, dtype), name="centers")
        nearest = tf.reduce_max(crossed - constant(others, dtype), axis=-1, keepdims=True)
        return tf.nn.relu(length - nearest) + self.floor

    def coordinates(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Along the axes, and the squared length, with the part that the axes leave out."""
        dtype = values.dtype
        centered = prepared(values, self.takes_roots, self.is_direction)
        centered -= constant(self.center, dtype)
        coordinates = tf.matmul(centered, constant(self.axes, dtype), name="axes")
        if self.scales is None or self.explained is None:
            return coordinates, tf.reduce_sum(tf.square(coordinates), axis=-1, keepdims=True)
        whole = tf.square(centered) @ constant(self.scales[:, None] ** -2, dtype)
        return coordinates, whole - tf.square(coordinates) @ constant(self.explained - 1, dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty:
    """Joins the views' distances into a score, and ranks it among those of familiar rows."""

    distances: Sequence[Distance]
    slopes: Array  # these two take the logarithm of each distance to a standard scale
    intercepts: Array
    knots: Array  # scores, in rising order
    shares: Array  # of familiar rows below each knot
    edges: Array  # for each view, the distance at which the data ends

    def __call__(self, views: Sequence[View]) -> tuple[tf.Tensor, tf.Tensor]:
        """The novelty `[batch]`, and `[batch, 1]` that falls from 1 to 0 past the data's edge."""
        distances = self.measure(views)
        dtype, widths = distances.dtype, np.diff(self.knots)
        ramps = self.score(distances) @ constant(1 / widths[None], dtype)
        ramps = tf.nn.relu(ramps - constant(self.knots[:-1] / widths, dtype))
        share = tf.minimum(ramps, 1) @ constant(np.diff(self.shares)[:, None], dtype)
        ratios = distances * constant(1 / self.edges, dtype)
        past = tf.maximum(tf.reduce_max(ratios, axis=-1, keepdims=True), 1)
        return tf.reshape(tf.minimum(share, 1), [-1]), 1 / tf.square(past)

    def measure(self, views: Sequence[View]) -> tf.Tensor:
        """`[batch, views]`."""
        pairs = zip(self.distances, views, strict=True)
        return tf.concat([each(tf.stop_gradient(view.values)) for each, view in pairs], axis=-1)

    def score(self, distances: tf.Tensor) -> tf.Tensor:
        """A sum of squares, so that any one view can raise it. `[batch, 1]`."""
        slopes, intercepts = (constant(x, distances.dtype) for x in (self.slopes, self.intercepts))
        standard = tf.nn.relu(tf.math.log(distances) * slopes + intercepts)
        return tf.reduce_sum(tf.square(standard), axis=-1, keepdims=True)


def prepared(values: tf.Tensor, takes_roots: bool, is_direction: bool) -> tf.Tensor:
    values = tf.sqrt(tf.nn.relu(values)) if takes_roots else values
    if not is_direction:
        return values
    # With a sum, TFLite would fuse this into an op that the GPU delegate lacks.
    return values * tf.math.rsqrt(tf.reduce_mean(tf.square(values), -1, keepdims=True) + 1e-20)
