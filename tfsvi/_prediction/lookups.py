"""`method="local"` for variational embeddings, which then need no table for each sample."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._network.graph import Call, is_variational
from tfsvi._prediction.local import LocalNoise, rows_like
from tfsvi._prediction.noise import baked_noise
from tfsvi._utils.numerics import constant
from tfsvi.layers import Variational
from tfsvi.layers._base import VariationalLayer, variational_layers


class LocalLookups(LocalNoise):
    """Draws an item's vector as mean[item] + stddev[item] * noise, with one noise for all items.

    That equals a draw of the table where a row looks up one item, once.
    """

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        if layer not in self._embeddings:
            return super().product(layer, inputs, copies)
        posterior, noise = self.posteriors[layer], self._lookup_noise[layer]
        mean, stddev = (layer.apply_kernel(inputs, x) for x in (posterior.mean, posterior.stddev))
        shape = [copies, -1, noise.shape[-1]]
        deviations = tf.multiply(
            tf.reshape(stddev, shape), tf.cast(noise, mean.dtype), name="noise"
        )
        return rows_like(tf.reshape(mean, shape) + deviations, mean)

    def extra_values(self, layer: VariationalLayer) -> int:
        if layer not in self._embeddings:
            return super().extra_values(layer)
        return self.samples * self.posteriors[layer].mean.shape[-1]

    @functools.cached_property
    def _embeddings(self) -> list[VariationalLayer]:
        calls = list(filter(is_variational, self.graph.calls))
        uses = [layer for call in calls for layer in variational_layers(call.operation)]
        return [x.operation for x in calls if _looks_up_one(x) and uses.count(x.operation) == 1]

    @functools.cached_property
    def _lookup_noise(self) -> dict[VariationalLayer, tf.Tensor]:
        """`[samples, 1, width]` for each, made together so that their products are unbiased."""
        widths = [self.posteriors[layer].mean.shape[-1] for layer in self._embeddings]
        seed = self.seed_of(self._embeddings[0])
        noises = baked_noise(self.samples, [np.ones((1, width)) for width in widths], seed)
        return dict(zip(self._embeddings, map(constant, noises), strict=True))


def _looks_up_one(call: Call) -> bool:
    if type(call.operation) is not Variational:
        return False
    layer, positions = call.operation.layer, call.outputs[0].shape[1:-1]
    return type(layer) is keras.layers.Embedding and not layer.mask_zero and set(positions) <= {1}
