"""`method="local"`: samples that need no copy of a kernel, wherever that is exact."""

import functools
import math
from typing import Any

import keras
import numpy as np
import scipy.linalg
import tensorflow as tf

from tfsvi._prediction.noise import baked_noise, moment_matched
from tfsvi._prediction.weights import WeightDraws
from tfsvi._utils.numerics import constant, safe_sqrt
from tfsvi.layers._base import VariationalLayer

_FEWEST_SHARING = 4  # below that, little is saved for the second convolution's time


class LocalNoise(WeightDraws):
    """Draws a dense layer's outputs, and a convolution's kernels from a few perturbations."""

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        if layer in self.structure.once_per_row:
            return self._drawn_outputs(layer, inputs, copies)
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

    def _drawn_outputs(self, layer: VariationalLayer, inputs: tf.Tensor, copies: int) -> tf.Tensor:
        """Local reparameterization: `[copies * batch, features]` to `[samples * batch, units]`."""
        posterior, noise = self.posteriors[layer], self._output_noise[layer]
        x, shape = tf.cast(inputs, noise.dtype), [copies, -1, noise.shape[-1]]
        mean = tf.reshape(posterior.output_mean(x), shape)
        variance = posterior.output_variance(tf.square(x))
        if layer is self.structure.layers[-1] and copies > 1:  # whose noise is much of the error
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
            layer.apply_kernel(rows_like(flipped[start : start + sharing], inputs), perturbation)
            for start, perturbation in zip(starts, perturbations, strict=True)
        ]
        changes = tf.reshape(tf.concat(products, axis=0), [self.samples, -1, filters])
        shared = layer.apply_kernel(inputs, posterior.mean)
        outputs = tf.reshape(shared, [copies, -1, filters])
        return rows_like(outputs + changes * tf.cast(output_signs, inputs.dtype), shared)


def rows_like(values: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Any number of rows, each in the shape of those of `other`."""
    return tf.reshape(values, [-1, *keras.ops.shape(other)[1:]])
