"""The heads for targets that are often exactly at a bound: amounts with zeros, and fractions."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.base import Summary
from tfsvi._heads.cdf import cdf
from tfsvi._heads.regression import RegressionHead
from tfsvi._heads.support import Support
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Hurdle
from tfsvi.likelihoods._point_mass import PointMass


@cdf.register
def _(distribution: PointMass, y: tf.Tensor) -> tf.Tensor:
    """A mass at 0 counts at 0 itself, so that the search for a quantile there ends below it."""
    rest = tf.sigmoid(-distribution.logits) * cdf(distribution.rest, tf.maximum(y, 1e-30))
    return rest if distribution.point else rest + tf.sigmoid(distribution.logits)


class ClosedSupport(Support):
    """From 0 up. Its line is the eighth root of the distance to the nearer bound.

    That is nearly as fine as a logarithm, but gives a bound a finite place. The line goes on past
    the bounds, where every place stands for the bound itself.
    """

    @property
    def inner_value(self) -> float:
        return min(self.high / 2, 1.0)

    def to_line(self, y: Any) -> tf.Tensor:
        """With two bounds, they are at 0 and 2."""
        if self.high == math.inf:
            return _root(y)
        share = 2 * y / self.high
        return tf.where(share < 1, _root(share), 2 - _root(2 - share))

    def from_line(self, place: tf.Tensor) -> tf.Tensor:
        if self.high == math.inf:
            return _power(place)
        return self.high / 2 * tf.where(place < 1, _power(place), 2 - _power(2 - place))

    def clipped(self, place: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(place if self.high == math.inf else tf.minimum(place, 2))


def _root(y: tf.Tensor) -> tf.Tensor:
    root = tf.sqrt(tf.sqrt(tf.sqrt(tf.abs(y))))
    return tf.where(y < 0, -root, root)


def _power(place: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.square(tf.square(tf.nn.relu(place))))


class PointMassHead(RegressionHead):
    """An interval's end that lies at a bound stays there, and so holds all of the mass."""

    @functools.cached_property
    def support(self) -> ClosedSupport:
        rest, points = self._example, list[float]()
        while isinstance(rest, PointMass):
            rest, points = rest.rest, [*points, rest.point]
        with tf.init_scope():
            return ClosedSupport(*Support.of(rest)._replace(point_masses=tuple(points)))

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        if output_op in ("Sigmoid", "Softmax"):
            raise ValueError(
                f"{self.family} needs outputs of any sign, but `network` ends with a "
                f"{output_op.lower()}. Remove the activation of its last layer."
            )
        super().require_suitable(example, output_op)

    def checked_targets(self, name: str, y: Array) -> Array:
        """Rounded as training sees them, which may be to a bound."""
        return super().checked_targets(name, y).astype(np.float32).astype(np.float64)

    def nonconformity(self, y: Array, summary: Summary) -> Array:
        lower, upper, unit = (np.asarray(each, float) for each in self._ends_and_unit(summary))
        place = self.support.to_line(tf.constant(y, tf.float64)).numpy()
        return 1 + np.maximum(lower - place, place - upper) / unit

    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        """A threshold of 1 leaves the two quantiles as they are."""
        lower, upper, unit = self._ends_and_unit(summary)
        reach = tf.maximum(unit * (threshold - 1), (lower - upper) / 2)
        lower = tf.where(lower > 0, lower - reach, lower)
        upper = tf.where(self.value_at(upper) < self.support.high, upper + reach, upper)
        return {"lower": self.value_at(lower), "upper": self.value_at(upper)}

    def _ends_and_unit(self, summary: Summary) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """On the line. The unit is half the width, which is 0 if both ends are at one bound.

        So it is at least the distance from the interval to a mean that lies outside it.
        """
        lower, upper = (self.support.clipped(summary[each]) for each in ("lower", "upper"))
        mean = self.support.to_line(tf.convert_to_tensor(summary["mean"]))
        unit = tf.maximum((upper - lower) / 2, tf.maximum(mean - upper, lower - mean))
        return lower, upper, unit + 1e-12


class HurdleHead(PointMassHead):
    likelihood: Hurdle

    @functools.cached_property
    def amounts(self) -> RegressionHead:
        """The head of the values above 0."""
        *positions, width = self.output_shape
        shape = *positions, (width or 0) - self.target_shape()[-1]
        return RegressionHead(self.name, self.likelihood.likelihood, shape, self.family)

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        if self.support.low != 0 or self.support.is_discrete:
            raise ValueError(
                "Hurdle needs a likelihood of continuous values above 0. Received: "
                f"{type(self.likelihood.likelihood).__name__}. Pass `Gamma()`, `LogNormal()` or "
                "`Beta()`. For counts with many zeros, use `NegativeBinomial()` alone."
            )
        super().require_suitable(example, output_op)
