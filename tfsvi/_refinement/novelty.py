"""How unlike the familiar rows a row is, by its distance from them in each view of `views.py`."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, squared_length


@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """From a view's values to columns of mean 0."""

    stride: int  # of the columns that are kept, in a view that is too wide to store
    takes_roots: bool  # of values that are never negative, so that the large ones count for less
    is_direction: bool  # whether rows are scaled to one length
    center: Array
    factors: Array

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        values = values if self.stride == 1 else values[:, :: self.stride]
        values = tf.sqrt(tf.nn.relu(values)) if self.takes_roots else values
        if self.is_direction:  # with a sum, TFLite would make an op that the GPU delegate lacks
            values *= tf.math.rsqrt(tf.reduce_mean(tf.square(values), -1, keepdims=True) + 1e-20)
        return (values - constant(self.center, values.dtype)) * constant(self.factors, values.dtype)


class Measure(NamedTuple):
    """A batch in one view."""

    columns: tf.Tensor  # scaled
    coordinates: tf.Tensor  # on the principal axes
    distance: tf.Tensor  # squared, `[batch, 1]`
    with_excess: tf.Tensor  # that, plus each column's squared excess over its range


@dataclasses.dataclass(frozen=True, eq=False)
class Distance:
    """The squared distance, in one view, to the nearest k-means centre of the familiar rows.

    Those rows have a mean squared length of about 1.
    """

    view: str
    scaling: Scaling
    axes: Array  # the principal ones, each divided by the root of its standard deviation
    explained: Array | None  # what each coordinate's square adds to that of the scaled columns
    rest: float  # the weight of what the axes leave out
    centers: Array  # `[count, axes]`
    ranges: Array | None  # of the scaled columns, `[2, width]`, where each means something alone
    floor: float = 1e-4  # which keeps a tie from being infinitely familiar

    def __call__(self, values: tf.Tensor) -> Measure:
        dtype, columns = values.dtype, self.scaling(values)
        coordinates = tf.matmul(columns, constant(self.axes, dtype), name="axes")
        length = squared_length(coordinates)
        if self.explained is not None:
            explained = tf.square(coordinates) @ constant(self.explained[:, None], dtype)
            length += self.rest * (squared_length(columns) - explained)
        crossed = tf.matmul(coordinates, constant(2 * self.centers.T, dtype), name="centers")
        crossed -= constant(np.sum(self.centers**2, axis=-1), dtype)
        distance = tf.nn.relu(length - tf.reduce_max(crossed, axis=-1, keepdims=True)) + self.floor
        if self.ranges is None:
            return Measure(columns, coordinates, distance, distance)
        low, high = (constant(each, dtype) for each in self.ranges)
        excess = columns - tf.minimum(tf.maximum(columns, low), high)
        return Measure(columns, coordinates, distance, distance + squared_length(excess))


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """Joins the views' distances into a `score`, and ranks it among those of familiar rows."""

    slopes: Array  # these two take the logarithm of each distance to a standard scale
    intercepts: Array
    knots: Array  # scores, in rising order
    shares: Array  # of familiar rows below each knot

    def rank(self, distances: tf.Tensor) -> tf.Tensor:
        """The share of familiar rows with a lower score, `[batch]`.

        It interpolates between the knots by a sum of ramps, since not every device can search.
        """
        dtype, widths = distances.dtype, np.diff(self.knots)
        ramps = score(distances, self.slopes, self.intercepts) @ constant(1 / widths[None], dtype)
        ramps = tf.nn.relu(ramps - constant(self.knots[:-1] / widths, dtype))
        share = tf.minimum(ramps, 1) @ constant(np.diff(self.shares)[:, None], dtype)
        return tf.reshape(tf.minimum(share, 1), [-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty(Ranking):
    surprisals: list[Array]  # for each input of tokens, each token's -log(frequency)
    distances: list[Distance]
    typical: Array  # for each view, the geometric mean of the distances
    reaches: Array  # for each view, 1 over the distance at which the data ends

    def measure(self, views: Mapping[str, tf.Tensor]) -> list[Measure]:
        return [each(tf.stop_gradient(views[each.view])) for each in self.distances]

    def closeness(self, measures: list[Measure]) -> tf.Tensor:
        """min(1, edge / distance)² in the view where that is least, `[batch, 1]`."""
        distances = tf.concat([each.distance for each in measures], axis=-1)
        ratios = distances * constant(self.reaches, distances.dtype)
        farthest = tf.reduce_max(ratios, axis=-1, keepdims=True) if len(measures) > 1 else ratios
        return 1 / tf.square(tf.maximum(farthest, 1))


def score(distances: tf.Tensor, slopes: Array, intercepts: Array) -> tf.Tensor:
    """Σ max(slope log(distance) + intercept, 0)² over the views, so that any one can raise it."""
    standard = tf.math.log(distances) * constant(slopes, distances.dtype)
    return squared_length(tf.nn.relu(standard + constant(intercepts, distances.dtype)))
