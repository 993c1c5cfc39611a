"""Finds the softmax or sigmoid that ends a network, so that a copy can leave it out."""

from typing import Any

import keras
from keras import activations, layers

from tfsvi import _private_keras
from tfsvi._conversion.rebuilding import operations_in

_KEEP_VALUES = (layers.Reshape, layers.Flatten, layers.Identity, *_private_keras.RESHAPES)
_END_IN_ACTIVATION = (
    *(layers.Activation, layers.Dense, layers.EinsumDense, layers.Conv1D, layers.Conv2D),
    *(layers.Conv3D, layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(layers.SeparableConv1D, layers.SeparableConv2D, layers.DepthwiseConv2D),
)


def final_squash(network: keras.Model) -> tuple[Any, Any] | None:
    """The layer or op that turns the logits into probabilities, and its function."""
    graph: Any = _private_keras.graph_of(network)
    operation, width = _producer(graph, graph.outputs[0])
    owner = activation_owner(operation)
    if owner is not None:
        function = owner.activation
    elif isinstance(operation, layers.Softmax | _private_keras.Softmax) and operation.axis == -1:
        function = activations.softmax
    else:
        function = activations.sigmoid if isinstance(operation, _private_keras.Sigmoid) else None
    is_over_classes = function is activations.softmax and width == graph.outputs[0].shape[-1]
    if not (is_over_classes or function is activations.sigmoid):
        return None
    if sum(each is operation for each in operations_in(network)) > 1:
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


def _producer(graph: keras.Model, tensor: keras.KerasTensor) -> tuple[Any, int | None]:
    """The operation that computes a tensor's values, and the last axis that it gives them."""
    for node in reversed(list(_private_keras.calls_in_order(graph))):
        places = [index for index, each in enumerate(node.outputs) if each is tensor]
        if not places:
            continue
        operation = node.operation
        if inner := _private_keras.graph_of(operation):
            return _producer(inner, inner.outputs[places[0]])
        is_linear = (
            type(operation) is layers.Activation and operation.activation is activations.linear
        )
        if not (is_linear or isinstance(operation, _KEEP_VALUES)):
            return operation, tensor.shape[-1]
        tensor = keras.tree.flatten((node.args, node.kwargs))[0]
    return None, None
