"""`method="local"`: samples that need no copy of a kernel, wherever that is exact."""

import functools
import math
from typing import Any

import keras
import numpy as np
import scipy.linalg
import tensorflow as tf

from tfsvi._heads import CategoricalHead
from tfsvi._network.graph import Call, is_variational
from tfsvi._prediction.noise import baked_noise, even_noise, moment_matched
from tfsvi._prediction.weights import WeightDraws
from tfsvi._utils.numerics import constant, safe_sqrt
from tfsvi.layers import Variational
from tfsvi.layers._base import VariationalLayer, variational_layers
from tfsvi.layers._dense import DENSE_LAYERS

_FEWEST_SHARING = 4  # below that, little is saved for the second convolution's time
_MOST_DRAWS, _MOST_ROUNDS = 512, 16
_MOST_LOGITS = 32  # past which a softmax is no longer cheap


class LocalNoise(WeightDraws):
    """Draws a dense layer's outputs, and a convolution's kernels from a few perturbations."""

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        if layer in self.structure.once_per_row:
            is_last = layer is self.structure.layers[-1]  # whose noise is much of the error
            noise = self._output_noise[layer]
            return self._drawn_outputs(layer, inputs, copies, noise, is_matched=is_last)
        if sharing := self._sharing(layer):
            return self._flipped(layer, inputs, copies, sharing)
        return super().product(layer, inputs, copies)

    def extra_values(self, layer: VariationalLayer) -> int:
        shape = self.posteriors[layer].mean.shape
        if layer in self.structure.once_per_row:
            return self.samples * shape[-1]
        if sharing := self._sharing(layer):
            signs = self.samples * sum(shape[-2:])
            return (math.ceil(self.samples / sharing) - 1) * math.prod(shape) + signs
        return super().extra_values(layer)

    def _drawn_outputs(
        self, layer: VariationalLayer, inputs: Any, copies: int, noise: Any, *, is_matched: bool
    ) -> tf.Tensor:
        """Local reparameterization: `[copies * batch, features]` to `[samples * batch, units]`."""
        posterior = self.posteriors[layer]
        x, shape = tf.cast(inputs, noise.dtype), [copies, -1, noise.shape[-1]]
        mean = tf.reshape(posterior.output_mean(x), shape)
        variance = posterior.output_variance(tf.square(x))
        if is_matched and copies > 1:
            outputs = moment_matched(mean, tf.reshape(variance, shape), noise)
        else:
            stddev = tf.reshape(safe_sqrt(variance), shape)
            outputs = mean + tf.multiply(stddev, noise, name="noise")
        return tf.cast(tf.reshape(outputs, shape[1:]), inputs.dtype)

    @functools.cached_property
    def _output_noise(self) -> dict[VariationalLayer, tf.Tensor]:
        """`[samples, 1, units]` for each layer, made together so that layers are uncorrelated."""
        layers = self.structure.once_per_row
        shares = [self.posteriors[layer].importance() for layer in layers]
        units = [each.reshape(-1, 1, each.shape[-1]).sum(axis=0) for each in shares]
        pairs = zip(layers, baked_noise(self.samples, units, self.seed), strict=True)
        return {layer: constant(noise, self.posteriors[layer].mean.dtype) for layer, noise in pairs}

    def _sharing(self, layer: VariationalLayer) -> int:
        """How many samples flip the signs of one perturbation, or 0 if it is not worth it."""
        most = layer.samples_per_perturbation()
        return 2 ** int(math.log2(most)) if min(most, self.samples) >= _FEWEST_SHARING else 0

    @functools.cached_property
    def _flips(self) -> dict[VariationalLayer, tuple[list[tf.Tensor], tf.Tensor]]:
        """For each convolution its perturbations, and each sample's signs of the filters."""
        flips = {}
        for layer in filter(self._sharing, self.posteriors):
            posterior, random = self.posteriors[layer], np.random.default_rng(self.seed_of(layer))
            count, shape = math.ceil(self.samples / self._sharing(layer)), posterior.mean.shape
            noise = random.standard_normal((count, *shape), np.float32)
            signs = random.choice(np.array([-1, 1], np.float32), (self.samples, 1, shape[-1]))
            with tf.init_scope():
                flips[layer] = list(map(posterior.perturbation, noise)), constant(signs)
        return flips

    def _flipped(
        self, layer: VariationalLayer, inputs: tf.Tensor, copies: int, sharing: int
    ) -> tf.Tensor:
        """Convolves sample s with mean + perturbation * outer(r_s, t_s), which is an exact draw.

        r_s has a sign for each input channel, and t_s one for each filter.
        """
        posterior, (perturbations, output_signs) = self.posteriors[layer], self._flips[layer]
        channels, filters = inputs.shape[-1], posterior.mean.shape[-1]
        starts = range(0, self.samples, sharing)
        # Orthogonal signs make the samples of one perturbation as unlike as they can be.
        rows, columns = (np.arange(count) % sharing for count in (self.samples, channels))
        input_signs = scipy.linalg.hadamard(sharing)[rows][:, None, columns]
        flipped = tf.reshape(inputs, [copies, -1, channels]) * constant(input_signs, inputs.dtype)
        products = [
            layer.apply_kernel(_rows_like(flipped[start : start + sharing], inputs), perturbation)
            for start, perturbation in zip(starts, perturbations, strict=True)
        ]
        changes = tf.reshape(tf.concat(products, axis=0), [self.samples, -1, filters])
        shared = layer.apply_kernel(inputs, posterior.mean)
        outputs = tf.reshape(shared, [copies, -1, filters])
        return _rows_like(outputs + changes * tf.cast(output_signs, inputs.dtype), shared)


class LocalLookups(LocalNoise):
    """Draws an embedding as mean[item] + stddev[item] * noise, with one noise for all items.

    That needs no table for each sample, and equals a draw where a row looks up one item, once.
    """

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        if layer not in self._embeddings:
            return super().product(layer, inputs, copies)
        posterior, noise = self.posteriors[layer], self._lookup_noise[layer]
        mean, stddev = (layer.apply_kernel(inputs, x) for x in (posterior.mean, posterior.stddev))
        shape = [copies, -1, noise.shape[-1]]
        noise = tf.cast(noise, mean.dtype)
        deviations = tf.multiply(tf.reshape(stddev, shape), noise, name="noise")
        return _rows_like(tf.reshape(mean, shape) + deviations, mean)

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


class RedrawnLogits(LocalLookups):
    """Each of a classifier's samples gives several draws, which differ in the last layer's noise.

    A confident classifier's doubt lies in rare draws, and most of it comes from the last layer.
    Drawing that layer's logits again costs little beside a pass through the network.
    """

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
        return self._drawn_outputs(layer, inputs, self.samples, self._noise, is_matched=False)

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


def _looks_up_one(call: Call) -> bool:
    if type(call.operation) is not Variational:
        return False
    layer, positions = call.operation.layer, call.outputs[0].shape[1:-1]
    return type(layer) is keras.layers.Embedding and not layer.mask_zero and set(positions) <= {1}


def _rows_like(values: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Any number of rows, each in the shape of those of `other`."""
    return tf.reshape(values, [-1, *keras.ops.shape(other)[1:]])
