"""Finds whether a network is a deterministic trunk and then a plain stack of variational layers."""

import dataclasses
import functools
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfsvi import _private_keras
from tfsvi._prediction.activated import ELEMENTWISE, Function, is_plain_relu
from tfsvi._prediction.moments.rules import VARIATIONAL_DENSE
from tfsvi.layers._base import variational_layers


@dataclasses.dataclass(frozen=True)
class Stage:
    """A variational dense layer, and what is then done to each of its units on its own."""

    layer: Any
    functions: tuple[Function, ...]

    @property
    def is_relu(self) -> bool:
        return set(self.functions) == {keras.activations.relu}

    def activate(self, values: tf.Tensor) -> tf.Tensor:
        for function in self.functions:
            values = function(values)
        return values


def dense_stack(network: keras.Layer) -> list[Stage]:
    """Two stages or more, of which the last has no functions. Empty for any other network."""
    if (graph := _private_keras.graph_of(network)) is None:
        return []
    makers = {id(call.outputs[0]): call for call in _private_keras.calls_in_order(graph)}
    stack: list[Stage] = []
    tensor, functions = graph.outputs[0], tuple[Function, ...]()
    while len(stack) < len(variational_layers(network)):
        call = makers.get(id(tensor))
        if call is None or not call.args or (function := _function(call.operation)) is None:
            return []
        if function is not keras.activations.linear:
            functions = (function, *functions)
        if type(call.operation) in VARIATIONAL_DENSE:
            stack.insert(0, Stage(call.operation, functions))
            functions = ()
        tensor = call.args[0]
    return stack if len(stack) > 1 and not stack[-1].functions else []


def _function(operation: Any) -> Any:
    """None for an operation that has no place in a stack. Subclasses may compute anything."""
    kind = type(operation)
    if getattr(operation, "variable_dtype", None) != "float32":
        return None
    if kind in (*VARIATIONAL_DENSE, layers.Activation):
        function = operation.activation
        # An exponential can have its variance beyond the quadrature's last node.
        suits = function in ELEMENTWISE and function is not keras.activations.exponential
        return function if suits else None
    if kind is layers.ReLU and is_plain_relu(operation):
        return keras.activations.relu
    if kind in (layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU):
        return operation.call
    if kind is layers.BatchNormalization and operation.axis == -1:
        return functools.partial(operation.call, training=False)
    return keras.activations.linear if kind is layers.Dropout else None
