"""Finds the softmax or sigmoid that ends a network, so that a copy can leave it out."""

from typing import Any

import keras
from keras import activations, layers

from tfsvi._compat import private_keras
from tfsvi._conversion.rebuilding import flat_graph
from tfsvi._network.graph import Graph

_KEEP_VALUES = (layers.Reshape, layers.Flatten, layers.Identity, *private_keras.RESHAPES)
_END_IN_ACTIVATION = (
    *(layers.Activation, layers.Dense, layers.EinsumDense, layers.Conv1D, layers.Conv2D),
    *(layers.Conv3D, layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.SeparableConv1D, layers.SeparableConv2D, layers.DepthwiseConv2D),
)


def final_squash(network: keras.Model) -> tuple[Any, Any] | None:
    """The layer or op that turns the logits into probabilities, and its function."""
    graph = flat_graph(network)
    operation, width = _producer(graph)
    owner = activation_owner(operation)
    if owner is not None:
        function = owner.activation
    elif isinstance(operation, layers.Softmax | private_keras.Softmax) and operation.axis == -1:
        function = activations.softmax
    else:
        function = activations.sigmoid if isinstance(operation, private_keras.Sigmoid) else None
    is_over_classes = function is activations.softmax and width == graph.outputs[0].shape[-1]
    if not (is_over_classes or function is activations.sigmoid):
        return None
    if sum(call.operation is operation for call in graph.calls) > 1:
        raise ValueError(
            f"`network` ends in the {function.__name__} of '{operation.name}', which it also calls "
            "elsewhere, so that cannot be left out. Give the last call a layer of its own, or "
            "pass `logits=False`."
        )
    return operation, function


def activation_owner(layer: Any) -> Any:
    """The layer whose `activation` is the last step of this one, if there is one."""
    if isinstance(layer, layers.TimeDistributed):
        return activation_owner(layer.layer)
    return layer if isinstance(layer, _END_IN_ACTIVATION) else None


def _producer(graph: Graph) -> tuple[Any, int | None]:
    """The operation that computes the output's values, and the last axis that it gives them."""
    makers = {id(symbol): call for call in graph.calls for symbol in call.outputs}
    symbol = graph.outputs[0]
    while call := makers.get(id(symbol)):
        layer = call.operation
        is_linear = type(layer) is layers.Activation and layer.activation is activations.linear
        if not (is_linear or isinstance(layer, _KEEP_VALUES)):
            return layer, symbol.shape[-1]
        symbol = keras.tree.flatten((call.args, call.kwargs))[0]
    return None, None
