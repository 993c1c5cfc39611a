"""The whole of such a refinement, and its novelty."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfsvi._refinement.novelty import Ranking, Scaling
from tfsvi._saving import records
from tfsvi._saving.migrations.format_3.term import Opinion, Term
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

    def from_coordinates(self, coordinates: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        others = self.offsets + np.sum(self.centers**2, axis=-1)
        nearest = tf.reduce_max(coordinates @ (2 * self.centers.T) - others, axis=-1, keepdims=True)
        return tf.nn.relu(length - nearest) + self.floor

    def coordinates(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Along the axes, and the squared length, with the part that the axes leave out."""
        centered = Scaling(1, self.takes_roots, self.is_direction, self.center, np.ones(1))(values)
        coordinates = centered @ self.axes
        if self.scales is None or self.explained is None:
            return coordinates, squared_length(coordinates)
        whole = squared_length(centered / self.scales)
        return coordinates, whole - tf.square(coordinates) @ (self.explained - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty(Ranking):
    distances: Sequence[Distance]
    edges: Array  # for each view, the distance at which the data ends

    def __call__(self, views: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The novelty `[batch]`, and `[batch, 1]` that falls from 1 to 0 past the data's edge."""
        pairs = zip(self.distances, map(tf.stop_gradient, views.values()), strict=True)
        distances = tf.concat([x.from_coordinates(*x.coordinates(view)) for x, view in pairs], -1)
        past = tf.maximum(tf.reduce_max(distances / self.edges, axis=-1, keepdims=True), 1)
        return self.rank(distances), 1 / tf.square(past)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A dense variational layer of the stack that ends the network."""

    layer: int  # its place in the order of calls
    activation: int  # 0 for its own, or else which of the network's activation layers follows it


@dataclasses.dataclass(frozen=True, eq=False)
class Refinement:
    """The names of its fields, and of its parts' fields, are a saved format."""

    stages: Sequence[Stage]  # from the last layer down
    held: Sequence[int]  # the layers whose mean-field noise the terms replace, numbered likewise
    terms: Sequence[Term]
    novelty: Novelty
    noise: Array | None  # scales the variance of the likelihood's noise, for each target
    rank: int
    checksum: int = 0  # of the weights that it belongs to
    spread: float = 1.0  # scales the deviations of the other layers' draws
    opinion: Opinion | None = None  # of a classifier

    is_exportable: ClassVar[bool] = False

    @property
    def replaced_layers(self) -> Sequence[int]:
        return self.held

    @property
    def noise_factors(self) -> dict[str, Array]:
        return {} if self.noise is None else {"": self.noise}

    @functools.cached_property
    def values(self) -> int:
        """About how many numbers a predictor holds for it."""
        return len(self.to_bytes()) // 8

    def to_bytes(self) -> bytes:
        return records.to_bytes(self)
