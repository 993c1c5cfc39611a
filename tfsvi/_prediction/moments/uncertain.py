"""A random tensor as a mean plus a linear function of independent noises.

Variances go forward as if units were independent, which is enough to place each activation. The
outputs' covariance then comes from a backward pass, which counts every path that a noise takes to
them: units that share a parent are correlated, and so are the two sides of a skip connection.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfsvi._utils.numerics import safe_sqrt

# Takes the outputs' slopes along a tensor's units to those along a parent's. Slopes broadcast to
# `[outputs, batch, width]`.
Pull = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Uncertain:
    mean: tf.Tensor  # `[batch, width]`, as are the variances
    variance: tf.Tensor
    fresh_variance: tf.Tensor | None  # of the noise that enters here, apart from the parents'
    parents: Sequence[tuple["Uncertain", Pull]] = ()
    has_independent_units: bool = False
    has_exact_variance: bool = False  # as a product of independent units has
    order: int = dataclasses.field(default_factory=itertools.count().__next__)

    def elementwise(
        self, mean: tf.Tensor, slope: tf.Tensor, variance: tf.Tensor | None = None
    ) -> "Uncertain":
        """A function of each unit. What its slope leaves of its `variance` is fresh noise."""
        linear = tf.square(slope) * self.variance
        fresh = None if variance is None else tf.nn.relu(variance - linear)
        parents = [(self, lambda slopes: slopes * slope)]
        variance = linear if variance is None else variance
        return Uncertain(mean, variance, fresh, parents, self.has_independent_units)

    def marginal_values(self, points: tf.Tensor) -> tf.Tensor:
        """Maps standard normal `[points, 1, width]` to `[points, batch, width]`, unit by unit."""
        return self.mean + safe_sqrt(self._marginal_variance()) * points

    def joint_values(self, points: tf.Tensor) -> tf.Tensor:
        """Like `marginal_values`, with the units' covariance."""
        width = self.mean.shape[-1]
        if self.has_independent_units or width == 1:
            return self.marginal_values(points)
        factors = [tf.transpose(x * safe_sqrt(v), [1, 0, 2]) for x, v in self._noises()]
        root = _cholesky(sum(tf.matmul(each, each, transpose_b=True) for each in factors))
        deviations = tf.reshape(root, [-1, width]) @ tf.transpose(points[:, 0])
        return self.mean + tf.reshape(tf.transpose(deviations), [points.shape[0], -1, width])

    def _marginal_variance(self) -> tf.Tensor:
        if self.has_independent_units or self.has_exact_variance:
            return self.variance
        is_single = self.mean.shape[-1] == 1
        terms = [
            tf.reduce_sum(tf.square(slopes) * variance, axis=-1, keepdims=is_single)
            for slopes, variance in self._noises()
        ]
        total = functools.reduce(tf.add, terms)
        return total if is_single else tf.transpose(total)

    def _noises(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """For each place where noise enters, this tensor's slopes along it, and its variance."""
        identity = tf.eye(self.mean.shape[-1], dtype=self.mean.dtype)
        # A lone unit's slopes need no axis of their own, which is quicker on a device.
        pending = {self: identity if identity.shape[0] == 1 else identity[:, None]}
        found: list[tuple[tf.Tensor, tf.Tensor]] = []
        while pending:
            tensor = max(pending, key=lambda each: each.order)  # all its children are done
            slopes = pending.pop(tensor)
            if tensor.has_independent_units and not pending:  # all earlier noise passes through it
                return [*found, (slopes, tensor.variance)]
            if tensor.fresh_variance is not None:
                found.append((slopes, tensor.fresh_variance))
            for parent, pull in tensor.parents:
                pulled = pull(slopes)
                pending[parent] = pending[parent] + pulled if parent in pending else pulled
        return found


def _cholesky(covariance: tf.Tensor) -> tf.Tensor:
    """The Cholesky factor, of a singular matrix too. TFLite has no such op."""
    rest, columns = covariance, []
    for index in range(covariance.shape[-1]):
        at = slice(index, index + 1)
        pivot = tf.maximum(rest[:, at, at], 1e-5 * covariance[:, at, at] + 1e-30)
        columns.append(rest[:, :, at] * tf.math.rsqrt(pivot))
        rest -= columns[-1] * tf.reshape(columns[-1], [-1, 1, covariance.shape[-1]])
    return tf.concat(columns, axis=-1)
