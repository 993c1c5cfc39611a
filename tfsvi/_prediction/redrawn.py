"""`method="local"` for a classifier with hidden variational layers.

A confident classifier's doubt lies in rare draws, and most of it comes from the last layer. Drawing
that layer's logits again costs little beside a pass through the network.
"""

import functools
import math
from typing import Any

import keras
import tensorflow as tf

from tfsvi._heads import CategoricalHead
from tfsvi._prediction.lookups import LocalLookups
from tfsvi._prediction.noise import even_noise
from tfsvi._utils.numerics import constant, safe_sqrt
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._dense import DENSE_LAYERS

_MOST_DRAWS, _MOST_ROUNDS = 512, 16
_MOST_LOGITS = 32  # past which a softmax is no longer cheap


class RedrawnLogits(LocalLookups):
    """Each sample gives several draws, which differ in the last layer's noise alone."""

    def suits(self) -> bool:
        is_classifier = len(self.heads) == 1 and isinstance(self.heads[0], CategoricalHead)
        if not (is_classifier and self.balanced) or self.snapshot.refinement:
            return False
        layer = self._last
        if type(layer) not in DENSE_LAYERS or layer not in self.structure.once_per_row:
            return False
        is_plain = layer.activation is keras.activations.linear and layer.units <= _MOST_LOGITS
        has_hidden_noise = self.takes_uncertain(self.graph.calls[-1])
        has_rounds = self.samples > 1 and self._rounds > 1
        return is_plain and has_hidden_noise and has_rounds and super().suits()

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        if layer is not self._last:
            return super().product(layer, inputs, copies)
        posterior, width = self.posteriors[layer], self._noise.shape[-1]
        x, shape = tf.cast(inputs, self._noise.dtype), [self.samples, -1, width]
        mean = tf.reshape(posterior.output_mean(x), shape)
        stddev = tf.reshape(safe_sqrt(posterior.output_variance(tf.square(x))), shape)
        logits = mean + tf.multiply(stddev, self._noise, name="noise")
        return tf.cast(tf.reshape(logits, [-1, width]), inputs.dtype)

    def finish(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reshape(output, [self._rounds * self.samples, -1, output.shape[-1]])

    def copies(self, *, for_summary: bool) -> int:
        logits = self._rounds * self._last.units
        return self.samples * max(1, math.ceil(logits / self.structure.values_per_row))

    @property
    def _last(self) -> Any:
        return self.graph.calls[-1].operation

    @property
    def _rounds(self) -> int:
        return min(_MOST_ROUNDS, _MOST_DRAWS // self.samples)

    @functools.cached_property
    def _noise(self) -> tf.Tensor:
        """`[rounds, samples, 1, logits]`. A sample takes consecutive points, which are even too."""
        layer = self._last
        points = even_noise(self._rounds * self.samples, layer.units, self.seed_of(layer))
        by_round = points.reshape(self.samples, self._rounds, 1, -1).swapaxes(0, 1)
        return constant(by_round, self.posteriors[layer].mean.dtype)
