"""Runs a network for many posterior samples at once, by folding them into the batch axis.

A tensor is either shared by all samples, `[batch, ...]`, or sampled, `[samples * batch, ...]`.
A shared one is tiled only where it meets a sampled one, so a deterministic trunk runs once.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.survey import single_output
from tfsvi.layers._base import VariationalLayer, variational_layers
from tfsvi.layers._sampling import sampling

# (layer, inputs, copies) -> `[samples * batch, ...]`, for inputs `[copies * batch, ...]`
FoldedSampler = Callable[[VariationalLayer, tf.Tensor, int], tf.Tensor]


class _Value(NamedTuple):
    tensor: Any
    sampled: bool
    has_rows: bool = True


def run_folded(
    network: keras.Layer, inputs: Any, samples: int, sampler: FoldedSampler
) -> tf.Tensor:
    """The network's outputs, `[samples * batch, ...]`."""
    folding = _Folding(samples, sampler)
    leaves = [_Value(tensor, sampled=False) for tensor in keras.tree.flatten(inputs)]
    outputs, sampled = folding.call(network, ((inputs,), {}), leaves)
    output = single_output(outputs)
    return output if sampled[0] else folding.tile(output)


def inputs_of(first: VariationalLayer, network: keras.Layer, inputs: Any) -> tf.Tensor:
    """What the deterministic trunk hands to the first of a chain of dense layers."""
    received = {}

    def note(layer: Any, values: tf.Tensor, _: int) -> tf.Tensor:
        received[id(layer)] = values
        return tf.zeros([tf.shape(values)[0], layer.units], values.dtype)

    run_folded(network, inputs, 1, note)
    return received[id(first)]


class _Folding:
    def __init__(self, samples: int, sampler: FoldedSampler) -> None:
        self.samples = samples
        self.sampler = sampler

    def call(self, operation: Any, arguments: Any, leaves: list[_Value]) -> tuple[Any, list[bool]]:
        """The outputs, and whether each is sampled. `leaves` fill the (args, kwargs) pair."""
        is_random = isinstance(operation, keras.Layer) and bool(variational_layers(operation))
        graph = _private_keras.graph_of(operation) if is_random else None
        is_opaque = is_random and graph is None and not isinstance(operation, VariationalLayer)
        tiled = is_opaque or any(leaf.sampled for leaf in leaves)
        tensors = [
            self.tile(leaf.tensor) if tiled and leaf.has_rows and not leaf.sampled else leaf.tensor
            for leaf in leaves
        ]
        args, kwargs = keras.tree.pack_sequence_as(arguments, tensors)
        if graph is not None:
            return self._walk(graph, *args, **kwargs, sampled=tiled)
        if "training" in inspect.signature(operation.call).parameters:
            kwargs = {**kwargs, "training": False}
        copies = self.samples if tiled else 1
        with sampling(lambda layer, inputs: self.sampler(layer, inputs, copies)):
            outputs = operation(*args, **kwargs)
        if is_random and not tiled:
            for output in keras.tree.flatten(outputs):
                self._tile_mask(output, output)
        return outputs, [is_random or tiled] * len(keras.tree.flatten(outputs))

    def tile(self, tensor: tf.Tensor) -> tf.Tensor:
        # On a new axis: TFLite's converter takes a tile of the batch axis for a broadcast.
        copies = tf.tile(tensor[None], [self.samples] + [1] * tensor.shape.rank)
        tiled = tf.reshape(copies, [-1, *keras.ops.shape(tensor)[1:]])
        self._tile_mask(tensor, tiled)
        return tiled

    def _tile_mask(self, source: tf.Tensor, target: tf.Tensor) -> None:
        if (mask := _private_keras.get_mask(source)) is not None:
            _private_keras.set_mask(target, self.tile(mask))

    def _walk(
        self, graph: keras.Model, inputs: Any, *, sampled: bool, mask: Any = None, **_: Any
    ) -> tuple[Any, list[bool]]:
        tensors = _private_keras.flat_inputs(graph, inputs)
        for tensor, each in zip(tensors, keras.tree.flatten(mask), strict=False):
            if each is not None:
                _private_keras.set_mask(tensor, each)
        values = {id(key): _Value(t, sampled) for key, t in zip(graph.inputs, tensors, strict=True)}
        batch_sizes = {None, *(each.shape[0] for each in graph.inputs)}
        for node in _private_keras.calls_in_order(graph):
            arguments = (node.args, node.kwargs)
            leaves = [
                values[id(leaf)]
                if isinstance(leaf, keras.KerasTensor)
                else _Value(leaf, False, False)
                for leaf in keras.tree.flatten(arguments)
            ]
            outputs, flags = self.call(node.operation, arguments, leaves)
            for key, *value in zip(node.outputs, keras.tree.flatten(outputs), flags, strict=True):
                has_rows = key is not None and key.ndim > 0 and key.shape[0] in batch_sizes
                values[id(key)] = _Value(value[0], value[1], has_rows)
        results = [values[id(key)] for key in graph.outputs]
        return [result.tensor for result in results], [result.sampled for result in results]
