"""Draws of a convolution's kernel that are stored as a few perturbations and many signs.

Sample s has the kernel mean + (stddev * eps) * outer(r_s, t_s), with a sign in r_s for each input
channel and one in t_s for each filter. Since eps is symmetric, that is exactly a posterior draw.
Samples that share an eps are uncorrelated but not independent, so an eps serves no more samples
than the kernel has input channels or filters: more samples then go on reducing the error.
"""

import functools
import math
from collections.abc import Sequence

import keras
import numpy as np
import scipy.linalg
import tensorflow as tf

from tfsvi._prediction.baked_kernel import constant
from tfsvi.layers._base import VariationalLayer

_FEWEST_SHARING = 4  # below that, little is saved for the second convolution's time


class FlippedKernel:
    def __init__(self, layer: VariationalLayer, samples: int, seed: Sequence[int]) -> None:
        self._layer, self._samples, self._seed = layer, samples, seed
        self._mean, self._stddev = (each.numpy().astype(np.float32) for each in layer._posterior())
        self._sharing = 2 ** int(math.log2(layer._most_sharing_samples()))
        self._starts = range(0, samples, self._sharing)

    @staticmethod
    def suits(layer: VariationalLayer, samples: int) -> bool:
        return min(layer._most_sharing_samples(), samples) >= _FEWEST_SHARING

    @property
    def size(self) -> int:
        """About how many values a graph holds."""
        signs = self._samples * sum(self._mean.shape[-2:])
        return (1 + len(self._starts)) * self._mean.size + signs

    def apply(self, inputs: tf.Tensor, copies: int) -> tf.Tensor:
        """`[copies * batch, ..., channels]` to `[samples * batch, ..., filters]`."""
        mean, perturbations, output_signs = self._constants
        channels, filters = inputs.shape[-1], mean.shape[-1]
        # Orthogonal signs make the samples of one perturbation as unlike as they can be.
        rows, columns = (np.arange(n) % self._sharing for n in (self._samples, channels))
        input_signs = scipy.linalg.hadamard(self._sharing)[rows][:, None, columns]
        flipped = tf.reshape(inputs, [copies, -1, channels]) * tf.cast(input_signs, inputs.dtype)
        products = []
        for start, perturbation in zip(self._starts, perturbations, strict=True):
            part = tf.reshape(flipped[start : start + self._sharing], _any_batch(inputs))
            products.append(self._layer._apply_kernel(part, perturbation))
        noise = tf.reshape(tf.concat(products, axis=0), [self._samples, -1, filters])
        shared = self._layer._apply_kernel(inputs, mean)
        outputs = tf.reshape(shared, [copies, -1, filters])
        outputs += noise * tf.cast(output_signs, inputs.dtype)
        return tf.reshape(outputs, _any_batch(shared))

    @functools.cached_property
    def _constants(self) -> tuple[tf.Tensor, list[tf.Tensor], tf.Tensor]:
        random = np.random.default_rng(self._seed)
        eps = random.standard_normal((len(self._starts), *self._mean.shape), np.float32)
        shape = self._samples, 1, self._mean.shape[-1]
        signs = random.choice(np.array([-1, 1], np.float32), shape)
        return constant(self._mean), list(map(constant, self._stddev * eps)), constant(signs)


def _any_batch(tensor: tf.Tensor) -> list[int]:
    return [-1, *keras.ops.shape(tensor)[1:]]
