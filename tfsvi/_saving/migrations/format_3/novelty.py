"""How unlike the familiar rows a row is."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._saving.migrations.format_3.readings import View
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import squared_length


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
        others = self.offsets + np.sum(self.centers**2, axis=-1)
        nearest = tf.reduce_max(coordinates @ (2 * self.centers.T) - others, axis=-1, keepdims=True)
        return tf.nn.relu(length - nearest) + self.floor

    def coordinates(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Along the axes, and the squared length, with the part that the axes leave out."""
        values = tf.sqrt(tf.nn.relu(values)) if self.takes_roots else values
        if self.is_direction:
            values *= tf.math.rsqrt(squared_length(values) / values.shape[-1] + 1e-20)
        centered = values - self.center
        coordinates = centered @ self.axes
        if self.scales is None or self.explained is None:
            return coordinates, squared_length(coordinates)
        whole = squared_length(centered / self.scales)
        return coordinates, whole - tf.square(coordinates) @ (self.explained - 1)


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
        pairs = zip(self.distances, views, strict=True)
        distances = tf.concat([each(tf.stop_gradient(view.values)) for each, view in pairs], -1)
        # A sum of squares, so that any one view can raise it.
        score = squared_length(tf.nn.relu(tf.math.log(distances) * self.slopes + self.intercepts))
        ramps = tf.clip_by_value((score - self.knots[:-1]) / np.diff(self.knots), 0, 1)
        share = tf.reduce_sum(ramps * np.diff(self.shares), axis=-1)
        past = tf.maximum(tf.reduce_max(distances / self.edges, axis=-1, keepdims=True), 1)
        return tf.minimum(share, 1), 1 / tf.square(past)
