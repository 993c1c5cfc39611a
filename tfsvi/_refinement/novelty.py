"""How unlike the familiar rows a row is."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, squared_length


class View(NamedTuple):
    """One description of a batch, in which distances are measured."""

    values: Any  # `[batch, width]`
    kind: str  # "inputs", "channels", "hidden" or "tokens"; the last become "text" and "items"

    @property
    def is_of_tokens(self) -> bool:
        return self.kind in ("text", "items")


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


@dataclasses.dataclass(frozen=True, eq=False)
class Distance:
    """The squared distance, in one view, to the nearest of some centres of the familiar rows.

    Those rows have a mean squared length of about 1.
    """

    scaling: Scaling
    axes: Array  # the principal ones, each divided by the root of its standard deviation
    explained: Array | None  # what each coordinate's square adds to that of the scaled columns
    rest: float  # the weight of what the axes leave out
    centers: Array  # `[count, axes]`
    ranges: Array | None  # of the scaled columns, `[2, width]`, where each means something alone
    floor: float  # which keeps a tie from being infinitely familiar

    def __call__(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The coordinates, the distance, and that with the excess over the ranges added."""
        dtype, columns = values.dtype, self.scaling(values)
        coordinates = tf.matmul(columns, constant(self.axes, dtype), name="axes")
        length = squared_length(coordinates)
        if self.explained is not None:
            explained = tf.square(coordinates) @ constant(self.explained[:, None], dtype)
            length += self.rest * (squared_length(columns) - explained)
        distance = distance_to_nearest(coordinates, length, self.centers) + self.floor
        if self.ranges is None:
            return coordinates, distance, distance
        low, high = (constant(each, dtype) for each in self.ranges)
        excess = columns - tf.minimum(tf.maximum(columns, low), high)
        return coordinates, distance, distance + squared_length(excess)


class Measures(NamedTuple):
    coordinates: list[tf.Tensor]  # in each view
    distances: tf.Tensor  # `[batch, views]`, with the excess over the ranges
    closeness: tf.Tensor  # `[batch, 1]`, which falls from 1 to 0 past the data's edge


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty:
    """Joins the views' distances into a score, and ranks it among those of familiar rows."""

    surprisals: Sequence[Array]  # for each input of tokens, each token's -log(frequency)
    distances: Sequence[Distance]
    typical: Array  # for each view, the geometric mean of the distances
    slopes: Array  # these two take the logarithm of each distance to a standard scale
    intercepts: Array
    knots: Array  # scores, in rising order
    shares: Array  # of familiar rows below each knot
    reaches: Array  # for each view, 1 over the distance at which the data ends

    def measure(self, views: Sequence[View]) -> Measures:
        """Of views that `with_tokens_summarized` gave."""
        pairs = zip(self.distances, views, strict=True)
        found = (each(tf.stop_gradient(view.values)) for each, view in pairs)
        coordinates, plain, with_excess = zip(*found, strict=True)
        ratios = tf.concat(plain, axis=-1) * constant(self.reaches, plain[0].dtype)
        farthest = tf.reduce_max(ratios, axis=-1, keepdims=True) if len(views) > 1 else ratios
        closeness = 1 / tf.square(tf.maximum(farthest, 1))
        return Measures(list(coordinates), tf.concat(with_excess, axis=-1), closeness)

    def rank(self, distances: tf.Tensor) -> tf.Tensor:
        """The share of familiar rows with a lower score, `[batch]`."""
        dtype, widths = distances.dtype, np.diff(self.knots)
        ramps = self.score(distances) @ constant(1 / widths[None], dtype)
        ramps = tf.nn.relu(ramps - constant(self.knots[:-1] / widths, dtype))
        share = tf.minimum(ramps, 1) @ constant(np.diff(self.shares)[:, None], dtype)
        return tf.reshape(tf.minimum(share, 1), [-1])

    def score(self, distances: tf.Tensor) -> tf.Tensor:
        """A sum of squares, so that any one view can raise it. `[batch, 1]`."""
        slopes, intercepts = (constant(x, distances.dtype) for x in (self.slopes, self.intercepts))
        return squared_length(tf.nn.relu(tf.math.log(distances) * slopes + intercepts))


def distance_to_nearest(coordinates: tf.Tensor, length: tf.Tensor, centers: Array) -> tf.Tensor:
    """Squared, `[batch, 1]`, for rows of this squared `length`."""
    crossed = tf.matmul(coordinates, constant(2 * centers.T, length.dtype), name="centers")
    crossed -= constant(np.sum(centers**2, axis=-1), length.dtype)
    return tf.nn.relu(length - tf.reduce_max(crossed, axis=-1, keepdims=True))


def with_tokens_summarized(views: Sequence[View], surprisals: Sequence[Array]) -> list[View]:
    """Replaces the views of tokens by one of all sequences, and one of all single items.

    A sequence gives the mean and the mean square of its tokens' surprisals, and its length, of
    which token 0 is no part. An item gives its surprisal.
    """
    parts: dict[str, list[tf.Tensor]] = {"text": [], "items": []}
    tokens = [view.values for view in views if view.kind == "tokens"]
    for values, table in zip(tokens, surprisals, strict=True):
        places = tf.cast(tf.clip_by_value(values, 0, len(table) - 1), tf.int32)
        found = tf.gather(constant(table, values.dtype), places)
        if not is_sequence(values):
            parts["items"].append(tf.reshape(found, [-1, 1]))
            continue
        axes, is_token = list(range(1, values.shape.rank)), tf.clip_by_value(values, 0, 1)
        count, total, squares = (
            tf.reshape(tf.reduce_sum(is_token * each, axes), [-1, 1])
            for each in (1, found, tf.square(found))
        )
        count = tf.maximum(count, 0.5)
        parts["text"] += [total / count, squares / count, tf.math.log(count)]
    summaries = [View(tf.concat(each, axis=-1), kind) for kind, each in parts.items() if each]
    return [view for view in views if view.kind != "tokens"] + summaries


def is_sequence(tokens: Any) -> bool:
    return any(size != 1 for size in tokens.shape[1:])
