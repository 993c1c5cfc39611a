"""Finds whether a network is a deterministic trunk and then a stack of variational layers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfsvi import _private_keras
from tfsvi._network.graph import Graph
from tfsvi._prediction.activated import ELEMENTWISE, Function, is_plain_relu
from tfsvi._prediction.folding import is_random
from tfsvi._prediction.moments.rules import VARIATIONAL_DENSE


@dataclasses.dataclass(frozen=True)
class Stage:
    """A variational dense layer, and what is then done to each of its units on its own."""

    layer: Any
    steps: tuple[Function | int, ...]  # a number is a skip connection from that stage's inputs

    @property
    def is_relu(self) -> bool:
        return set(self.steps) == {keras.activations.relu}

    @property
    def skips(self) -> list[int]:
        return [step for step in self.steps if isinstance(step, int)]

    @property
    def final_skip(self) -> int | None:
        return self.steps[-1] if self.steps and isinstance(self.steps[-1], int) else None

    def activate(self, inputs: Sequence[tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        for step in self.steps:
            values = values + inputs[step] if isinstance(step, int) else step(values)
        return values


def dense_stack(graph: Graph) -> list[Stage]:
    """Two stages or more, of which the last has no steps. Empty for any other network."""
    stack: list[Stage] = []
    sources = {}
    for call, steps in _main_line(graph):
        sources[id(call.args[0])] = len(stack)
        steps = [step if callable(step) else sources.get(id(step)) for step in steps]
        if None in steps:  # it skips from somewhere else than a stage's inputs
            return []
        stack.append(Stage(call.operation, tuple(steps)))
    return stack if len(stack) > 1 and not stack[-1].steps else []


def _main_line(graph: Graph) -> list[tuple[_private_keras.Call, list[Any]]]:
    """Each variational layer's call, with the functions and added tensors that follow it."""
    calls = graph.calls
    places = {id(call.outputs[0]): place for place, call in enumerate(calls)}
    line: list[tuple[_private_keras.Call, list[Any]]] = []
    tensor, steps = graph.outputs[0], list[Any]()
    dtype = getattr(calls[-1].operation, "compute_dtype", "float32")
    count = sum(map(is_random, calls))
    while len(line) < count:
        if id(tensor) not in places or not (call := calls[places[id(tensor)]]).args:
            return []
        if terms := _terms(call):
            step, tensor = sorted(terms, key=lambda term: places.get(id(term), -1))
        else:
            step, tensor = _function(call.operation, dtype), call.args[0]
        if step is None:
            return []
        if step is not keras.activations.linear:
            steps.insert(0, step)
        if type(call.operation) in VARIATIONAL_DENSE:
            line.insert(0, (call, steps))
            steps = []
    return line


def _terms(call: _private_keras.Call) -> list[Any]:
    """The two tensors of one shape that a call adds, if that is what it does."""
    if type(call.operation) not in (layers.Add, _private_keras.Plus):
        return []
    terms = keras.tree.flatten(call.args)
    shapes = [getattr(term, "shape", None) for term in terms]
    return terms if shapes == [call.outputs[0].shape] * 2 else []


def _function(operation: Any, dtype: str) -> Any:
    """None for an operation that has no place in a stack. Subclasses may compute anything."""
    kind = type(operation)
    if getattr(operation, "compute_dtype", None) != dtype:
        return None
    if kind in (*VARIATIONAL_DENSE, layers.Activation):
        return operation.activation if operation.activation in ELEMENTWISE else None
    if kind is layers.ReLU and is_plain_relu(operation):
        return keras.activations.relu
    if kind in (layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU):
        return None if getattr(operation, "threshold", 0) else operation.call
    if kind is layers.BatchNormalization and operation.axis == -1:
        return functools.partial(operation.call, training=False)
    return keras.activations.linear if kind is layers.Dropout else None
