"""A random tensor as a mean plus a linear function of independent noises.

Variances go forward as if units were independent, which is enough to place each activation. The
outputs' covariance then comes from a backward pass, which counts every path that a noise takes to
them: units that share a parent are correlated, and so are the two sides of a skip connection.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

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
    order: int = dataclasses.field(default_factory=itertools.count().__next__)

    def scaled(self, mean: tf.Tensor, slope: tf.Tensor, fresh: tf.Tensor | None) -> "Uncertain":
        """An elementwise function of this tensor, given its mean, its slope and what they miss."""
        variance = tf.square(slope) * self.variance
        variance = variance if fresh is None else variance + fresh
        parents = [(self, lambda slopes: slopes * slope)]
        return Uncertain(mean, variance, fresh, parents, self.has_independent_units)


def values_at(output: Uncertain, points: tf.Tensor) -> tf.Tensor:
    """Maps standard normal points `[points, 1, outputs]` to `[points, batch, outputs]`."""
    outputs = output.mean.shape[-1]
    if output.has_independent_units:
        return output.mean + tf.sqrt(output.variance) * points
    if outputs == 1:  # two-dimensional tensors are quicker on a device
        terms = [
            tf.reduce_sum(tf.square(slopes) * fresh, axis=-1, keepdims=True)
            for slopes, fresh in _noises(output, tf.ones((1, 1)))
        ]
        return output.mean + tf.sqrt(sum(terms)) * points
    factors = [
        tf.transpose(slopes * tf.sqrt(fresh), [1, 0, 2])
        for slopes, fresh in _noises(output, tf.eye(outputs)[:, None])
    ]
    root = _cholesky(sum(tf.matmul(each, each, transpose_b=True) for each in factors))
    deviations = tf.reshape(root, [-1, outputs]) @ tf.transpose(points[:, 0])
    return output.mean + tf.reshape(tf.transpose(deviations), [points.shape[0], -1, outputs])


def _noises(output: Uncertain, identity: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """For each place where noise enters, the outputs' slopes along it, and its variance."""
    pending, found = {output: identity}, []
    while pending:
        tensor = max(pending, key=lambda each: each.order)  # all its children are done
        slopes = pending.pop(tensor)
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
