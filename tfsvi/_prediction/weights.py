"""`method="weights"`: each sample is a pass through the network with kernels of its own."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, run
from tfsvi._network.signature import Signature
from tfsvi._prediction.method import Draws, Method, Sampling
from tfsvi._prediction.noise import baked_noise, independent_noise, rescaled
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant
from tfsvi.layers import Variational
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._each_sample import for_each, with_mask
from tfsvi.layers._sampling import sampling

_SMALLEST_POOL = 1024


class WeightDraws(Method):
    """Runs all samples at once, by folding them into the batch axis.

    An uncertain tensor is `[samples * batch, ...]`. Any other is tiled only where it meets one, so
    a deterministic trunk runs once.
    """

    def __init__(self, snapshot: Snapshot, signature: Signature, sampling: Sampling) -> None:
        super().__init__(snapshot, signature, sampling)
        self._kernels: dict[VariationalLayer, tf.Tensor] = {}

    def suits(self) -> bool:
        return self.structure.batch_first  # or folding would hand rows to the wrong sample

    def product(self, layer: VariationalLayer, inputs: Any, copies: int) -> Any:
        """`[copies * batch, ...]` times each sample's kernel, for 1 or `samples` copies."""
        if self._is_pooled(layer):
            return self._pooled_lookup(layer, inputs, copies)
        return layer.apply_kernels(inputs, self.kernels(layer), copies=copies)

    def kernels(self, layer: VariationalLayer) -> tf.Tensor:
        """`[samples, *kernel shape]`. Every row shares them, so answers repeat."""
        if layer not in self._kernels:
            with tf.init_scope():
                self._kernels[layer] = self.posteriors[layer].draw(self._kernel_noise(layer))
        return self._kernels[layer]

    def apply(self, call: Call, args: Any, kwargs: Any, features: list[tf.Tensor]) -> Any:
        # What a layer of the user's own does with its variational layers cannot be seen.
        is_tiled = self.takes_uncertain(call) or not isinstance(call.operation, VariationalLayer)
        copies = self.samples if is_tiled else 1
        if is_tiled:
            symbols, values = map(keras.tree.flatten, [(call.args, call.kwargs), (args, kwargs)])
            tiled = map(self._for_each_sample, symbols, values)
            args, kwargs = keras.tree.pack_sequence_as((args, kwargs), list(tiled))

        def product(layer: VariationalLayer, inputs: Any) -> Any:
            layer = self.snapshot.own(layer)
            if not features and layer in self.structure.once_per_row:
                features.append(tf.reshape(inputs, [copies, -1, inputs.shape[-1]])[0])
            return self.product(layer, inputs, copies)

        with sampling(product):
            outputs = keras.tree.flatten(run(call, args, kwargs))
        return outputs if is_tiled else [self._with_tiled_mask(each, each) for each in outputs]

    def finish(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reshape(output, [self.samples, -1, *keras.ops.shape(output)[1:]])

    def extra_values(self, layer: VariationalLayer) -> int:
        shape = self.posteriors[layer].mean.shape
        if self._is_pooled(layer):
            return 2 * (shape[0] + self.samples * shape[1])
        return (self.samples - 2) * math.prod(shape)

    def _is_pooled(self, layer: VariationalLayer) -> bool:
        is_embedding = type(getattr(layer, "layer", None)) is keras.layers.Embedding
        return self.pools_lookups and type(layer) is Variational and is_embedding

    def _pooled_lookup(self, layer: VariationalLayer, inputs: Any, copies: int) -> tf.Tensor:
        """An embedding's draws without a table for each sample, from one vector of normal values.

        noise[sample, item, unit] = pool[start[sample, unit] + item], for distinct random starts.
        So in a sample each unit's noise is independent over the items, wherever they are looked up.
        """
        posterior, random = self.posteriors[layer], np.random.default_rng(self.seed_of(layer))
        items, width = posterior.mean.shape
        room = max(items, self.samples * width, _SMALLEST_POOL)
        pool = constant(random.standard_normal(room + items, np.float32))
        starts = constant(random.choice(room, (self.samples, 1, width), replace=False), tf.int32)

        (ids,) = filter(tf.is_tensor, keras.tree.flatten(inputs))
        noise = tf.gather(pool, starts + tf.reshape(tf.cast(ids, tf.int32), [copies, -1, 1]))
        mean, stddev = (layer.apply_kernel(inputs, x) for x in (posterior.mean, posterior.stddev))
        noise, shape = tf.cast(rescaled(noise, 1.0, axis=0), mean.dtype), [copies, -1, width]
        draws = tf.reshape(mean, shape) + tf.reshape(stddev, shape) * noise
        rows = tf.reshape(draws, [-1, *keras.ops.shape(mean)[1:]])
        return with_mask(rows, private_keras.get_mask(mean))

    def _kernel_noise(self, layer: VariationalLayer) -> Array:
        posterior, seed = self.posteriors[layer], self.seed_of(layer)
        if not self.balanced:
            return independent_noise(self.samples, posterior.mean.shape, seed)
        if not (self.snapshot.refinement and isinstance(layer, Variational) and self.samples > 2):
            return baked_noise(self.samples, [posterior.importance()], seed)[0]
        # A refinement reads the network at its means. As a sample, a file holds them just once.
        (rest,) = baked_noise(self.samples - 1, [posterior.importance()], seed)
        rest *= math.sqrt(self.samples / (self.samples - 1))
        return np.concatenate([np.zeros_like(rest[:1]), rest])

    def _for_each_sample(self, symbol: Any, value: Any) -> Any:
        if not isinstance(symbol, keras.KerasTensor) or id(symbol) in self.uncertain:
            return value
        has_rows = symbol.ndim and symbol.shape[0] in (None, self.graph.outputs[0].shape[0])
        return self._tile(value) if has_rows else value

    def _tile(self, tensor: tf.Tensor) -> tf.Tensor:
        # On a new axis: TFLite's converter takes a tile of the batch axis for a broadcast.
        copies = tf.tile(tensor[None], [self.samples] + [1] * tensor.shape.rank)
        return self._with_tiled_mask(tf.reshape(copies, [-1, *keras.ops.shape(tensor)[1:]]), tensor)

    def _with_tiled_mask(self, target: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        mask = private_keras.get_mask(source)
        return target if mask is None else with_mask(target, self._tile(mask))


class SeparatePasses(WeightDraws):
    """One pass for each sample, for a network that moves its batch axis."""

    def suits(self) -> bool:
        return True

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        def one_pass(index: Any) -> list[tf.Tensor]:
            def product(layer: VariationalLayer, x: Any) -> Any:
                return layer.apply_kernel(x, self.kernels(self.snapshot.own(layer))[index])

            with self.snapshot.frozen(), sampling(product):
                return [each[None] for each in self.graph.walk(inputs, run)]

        outputs = for_each(one_pass, self.samples)  # whose loop loses their number
        return Draws([tf.ensure_shape(x, [self.samples, *x.shape[1:]]) for x in outputs], [])
