"""Finds whether a network is a deterministic trunk and then a stack of variational layers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, Graph, is_variational
from tfsvi._prediction import activations
from tfsvi._prediction.activations import Function
from tfsvi.layers._dense import DENSE_LAYERS


@dataclasses.dataclass(frozen=True)
class Stage:
    """A variational dense layer, and what is then done to each of its units on its own."""

    call: Call
    steps: tuple[Function | int, ...]  # a number is a skip connection from that stage's inputs

    @property
    def layer(self) -> Any:
        return self.call.operation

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
        stack.append(Stage(call, tuple(steps)))
    return stack if len(stack) > 1 and not stack[-1].steps else []


def _main_line(graph: Graph) -> list[tuple[Call, list[Any]]]:
    """Each variational layer's call, with the functions and added tensors that follow it."""
    calls = graph.calls
    places = {id(call.outputs[0]): place for place, call in enumerate(calls)}
    line: list[tuple[Call, list[Any]]] = []
    tensor, steps = graph.outputs[0], list[Any]()
    dtype = getattr(calls[-1].operation, "compute_dtype", "float32")
    count = sum(map(is_variational, calls))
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
        if type(call.operation) in DENSE_LAYERS:
            line.insert(0, (call, steps))
            steps = []
    return line


def _terms(call: Call) -> list[Any]:
    """The two tensors of one shape that a call adds, if that is what it does."""
    if type(call.operation) not in (layers.Add, private_keras.Plus):
        return []
    terms = keras.tree.flatten(call.args)
    shapes = [getattr(term, "shape", None) for term in terms]
    return terms if shapes == [call.outputs[0].shape] * 2 else []


def _function(operation: Any, dtype: str) -> Any:
    """What an operation does to each unit, or None. A subclass may compute anything."""
    kind = type(operation)
    if getattr(operation, "compute_dtype", None) != dtype:
        return None
    if kind in (*DENSE_LAYERS, *activations.LAYERS):
        function = activations.function_of(operation)
        return function if activations.is_integrable(function) else None
    if kind is layers.BatchNormalization and operation.axis == -1:
        return functools.partial(operation.call, training=False)
    return keras.activations.linear if kind is layers.Dropout else None
