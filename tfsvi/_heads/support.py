"""The values that a target can take."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._compat import private_tfp
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

_NEAREST = 1e-30  # to a bound
_HOLD_THEIR_BOUNDS = tfd.Exponential, tfd.HalfNormal, tfd.TruncatedNormal, tfd.Uniform
_FARTHEST = 80.0  # whose exponential float32 still holds


class Support(NamedTuple):
    """With a map onto the real line, on which intervals can grow without leaving it.

    A count is taken as the whole part of a positive number.
    """

    low: float = -math.inf
    high: float = math.inf
    is_discrete: bool = False
    is_open: bool = False  # whether the bounds themselves are impossible
    point_masses: tuple[float, ...] = ()  # the bounds that are possible all the same

    @classmethod
    def of(cls, distribution: tfd.Distribution) -> "Support":
        """Bounds that differ over the distribution's batch are taken as none."""
        if isinstance(distribution, tfd.MixtureSameFamily):
            return cls.of(distribution.components_distribution)
        if is_discrete(distribution):
            return cls(0.0, is_discrete=True)
        bijector = None  # from the real line to the support
        with contextlib.suppress(NotImplementedError):
            bijector = distribution.experimental_default_event_space_bijector()
        if bijector is None:
            return cls()
        shape = distribution.batch_shape + distribution.event_shape
        low, high = (np.unique(bijector(tf.fill(shape, end))) for end in (-1e30, 1e30))
        if len(low) > 1 or not abs(low[0]) < 1e20:
            return cls()
        top = float(high[0]) if len(high) == 1 and high < 1e20 else math.inf
        is_open = not isinstance(distribution, _HOLD_THEIR_BOUNDS)
        return cls(float(low[0]), top, is_open=is_open)

    @property
    def is_real(self) -> bool:
        return self.low == -math.inf

    @property
    def inner_value(self) -> float:
        with tf.init_scope():
            return float(self.from_line(tf.zeros(())))

    def to_line(self, y: Any) -> tf.Tensor:
        if self.is_real:
            return tf.convert_to_tensor(y)
        if self.is_discrete:
            return tf.math.log(tf.nn.relu(y) + 1)
        above = tf.math.log(tf.maximum(y - self.low, _NEAREST))
        if self.high == math.inf:
            return above
        return above - tf.math.log(tf.maximum(self.high - y, 1e-7 * (self.high - self.low)))

    def from_line(self, place: tf.Tensor) -> tf.Tensor:
        if self.is_real:
            return place
        if self.high < math.inf:
            return self.low + (self.high - self.low) * tf.sigmoid(place)
        value = tf.exp(tf.minimum(place, _FARTHEST))
        return tf.nn.relu(value - 1) if self.is_discrete else self.low + value

    def value_at(self, place: tf.Tensor) -> tf.Tensor:
        """The target that a place on the line stands for."""
        return tf.floor(self.from_line(place)) if self.is_discrete else self.from_line(place)

    def require(self, name: str, y: Array, likelihood: str) -> None:
        """Refuses other values."""
        if self.is_real:
            return
        is_wrong = (y < self.low) | (y > self.high)
        is_wrong |= self.is_open & np.isin(y, [*{self.low, self.high} - {*self.point_masses}])
        wanted, remedy = f"above {self.low:g}", "Correct those rows, or choose another likelihood."
        if self.point_masses:
            wanted = f"at least {self.low:g}"
        if self.high < math.inf:
            wanted += (
                f" and {'at most' if self.high in self.point_masses else 'below'} {self.high:g}"
            )
        if self.is_discrete:
            is_wrong, wanted = is_wrong | (y != np.floor(y)), "a count"
            remedy = "For a rate, pass the count, and add the log of its exposure to the output."
        problem = f"is not {wanted}, as {likelihood} needs"
        arguments.refuse_rows(name, y, is_wrong, problem, remedy)


def is_discrete(distribution: tfd.Distribution) -> bool:
    return isinstance(distribution, private_tfp.DiscreteDistribution)
