"""Predictive distributions that read `y` as `fit` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._compat import private_tfp


class _OneValuePerRow:
    """Takes `[N]` for `[N, 1]`, where stock TFP would score each row on all N targets."""

    batch_shape: tf.TensorShape
    event_shape: tf.TensorShape
    dtype: tf.DType

    def log_prob(self, value: Any, name: str = "log_prob", **kwargs: Any) -> tf.Tensor:
        return tfd.Distribution.log_prob(self, self._aligned(value), name, **kwargs)

    def prob(self, value: Any, name: str = "prob", **kwargs: Any) -> tf.Tensor:
        return tf.exp(self.log_prob(value, name, **kwargs))

    def _aligned(self, value: Any) -> tf.Tensor:
        y = tf.convert_to_tensor(value)
        y = tf.cast(y, self.dtype if self.dtype.is_floating else tf.float32)
        shape = self.batch_shape.concatenate(self.event_shape)
        if y.shape.rank == 0 or shape.is_compatible_with(y.shape):
            return y
        if shape.is_compatible_with(y.shape.concatenate([1])):
            return y[..., None]
        if y.shape.is_compatible_with(shape.concatenate([1])):
            return y[..., 0]
        # Leading axes are samples or a grid, and a grid may be the same for all rows.
        trailing = y.shape[-shape.rank :]
        grid = tf.TensorShape([1]).concatenate(self.event_shape)
        if y.shape.rank > shape.rank and any(map(trailing.is_compatible_with, (shape, grid))):
            return y
        raise ValueError(
            f"`value` has shape {y.shape}, but the distribution is over {shape}. Pass one target "
            "for each row."
        )


class RowCategorical(_OneValuePerRow, tfd.Categorical):
    pass


class RowMixture(_OneValuePerRow, tfd.MixtureSameFamily):
    pass


def mixture(members: Sequence[tfd.Distribution], event_rank: int) -> RowMixture:
    """The equal mixture of models, each a distribution of batch shape `[batch, draws, ...]`."""
    counts = [each.batch_shape[1] for each in members]
    joined = members[0]
    if len(members) > 1:
        full = map(private_tfp.with_full_parameters, members)
        joined = tf.nest.map_structure(
            lambda *parts: tf.concat(parts, axis=1), *full, expand_composites=True
        )
    logits = tf.constant(np.repeat(-np.log(counts), counts), tf.float32)
    return RowMixture(tfd.Categorical(logits=logits), tfd.Independent(joined, event_rank))
