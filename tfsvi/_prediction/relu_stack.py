"""Finds whether a network is a deterministic trunk and then variational dense layers with ReLUs."""

from typing import Any

import keras
from keras import layers

from tfsvi import _private_keras
from tfsvi._prediction.moments.rules import VARIATIONAL_DENSE, is_plain_relu
from tfsvi.layers._base import variational_layers


def relu_stack(network: keras.Layer) -> list[Any]:
    """Those layers in order, of which only the last has no ReLU. Empty for any other network."""
    if (graph := _private_keras.graph_of(network)) is None:
        return []
    makers = {id(call.outputs[0]): call for call in _private_keras.calls_in_order(graph)}
    stack: list[Any] = []
    tensor, activations = graph.outputs[0], set[Any]()
    while len(stack) < len(variational_layers(network)):
        call = makers.get(id(tensor))
        if call is None or not call.args:
            return []
        activations.add(_activation(call.operation))
        if type(call.operation) in VARIATIONAL_DENSE:
            wanted = {keras.activations.relu} if stack else set()
            if activations - {keras.activations.linear} != wanted:
                return []
            stack.insert(0, call.operation)
            activations.clear()
        tensor = call.args[0]
    return stack if len(stack) > 1 else []


def _activation(operation: Any) -> Any:
    """None for an operation that has no place in a stack. Subclasses may compute anything."""
    if type(operation) in (*VARIATIONAL_DENSE, layers.Activation):
        return operation.activation
    if type(operation) is layers.ReLU and is_plain_relu(operation):
        return keras.activations.relu
    return keras.activations.linear if type(operation) is layers.Dropout else None
