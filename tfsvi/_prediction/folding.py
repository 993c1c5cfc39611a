"""Runs a network for many posterior samples at once, by folding them into the batch axis.

A tensor is either shared by all samples, `[batch, ...]`, or sampled, `[samples * batch, ...]`.
A shared one is tiled only where it meets a sampled one, so a deterministic trunk runs once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.graph import Call, Graph, run
from tfsvi.layers._base import VariationalLayer, variational_layers
from tfsvi.layers._sampling import sampling

# (layer, inputs, copies) -> `[samples * batch, ...]`, for inputs `[copies * batch, ...]`
FoldedSampler = Callable[[VariationalLayer, tf.Tensor, int], tf.Tensor]


def run_folded(
    graph: Graph, inputs: Sequence[tf.Tensor], samples: int, sampler: FoldedSampler
) -> tf.Tensor:
    """The network's outputs, `[samples * batch, ...]`."""
    sampled: set[int] = set()  # the ids of symbols
    batch_sizes = {None, *(call.outputs[0].shape[0] for call in graph.calls if is_random(call))}

    def tile(tensor: tf.Tensor) -> tf.Tensor:
        # On a new axis: TFLite's converter takes a tile of the batch axis for a broadcast.
        copies = tf.tile(tensor[None], [samples] + [1] * tensor.shape.rank)
        return with_tiled_mask(tf.reshape(copies, [-1, *keras.ops.shape(tensor)[1:]]), tensor)

    def with_tiled_mask(target: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        if (mask := _private_keras.get_mask(source)) is not None:
            _private_keras.set_mask(target, tile(mask))
        return target

    def for_each_sample(symbol: Any, value: Any) -> Any:
        has_rows = (
            isinstance(symbol, keras.KerasTensor) and symbol.ndim and symbol.shape[0] in batch_sizes
        )
        return tile(value) if has_rows and id(symbol) not in sampled else value

    def visit(call: Call, args: Any, kwargs: Any) -> Any:
        symbols = keras.tree.flatten((call.args, call.kwargs))
        is_opaque = is_random(call) and not isinstance(call.operation, VariationalLayer)
        tiled = is_opaque or not sampled.isdisjoint(map(id, symbols))
        if tiled:
            values = map(for_each_sample, symbols, keras.tree.flatten((args, kwargs)))
            args, kwargs = keras.tree.pack_sequence_as((args, kwargs), list(values))
        with sampling(lambda layer, x: sampler(layer, x, samples if tiled else 1)):
            outputs = keras.tree.flatten(run(call, args, kwargs))
        if tiled or is_random(call):
            sampled.update(id(each) for each in call.outputs if each is not None)
        return (
            [with_tiled_mask(y, y) for y in outputs] if is_random(call) and not tiled else outputs
        )

    return graph.walk(inputs, visit)[0]


def is_random(call: Call) -> bool:
    return isinstance(call.operation, keras.Layer) and bool(variational_layers(call.operation))
