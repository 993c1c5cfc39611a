"""Finds a network's trunk among the ops of its float32 file, and measures its tensors.

The trunk is all that comes before the variational layers. The converter renames and fuses ops,
so a tensor is recognised by its values.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, is_variational, run, symbols_after
from tfsvi._utils.arguments import Array
from tfsvi.export import _litert
from tfsvi.export._flatbuffer import Flatbuffer, Op
from tfsvi.export._graph import ServingGraph, Tensors

PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
_MATCHED = 4  # batches
_MOST_COLUMNS = 256

# For some inputs, a trunk's flattened tensors: those that learned weights reach, and the others.
TrunkValues = Callable[[list[tf.Tensor]], tuple[list[Array], ...]]


@dataclasses.dataclass
class Extent:
    """Of one tensor over the rows, with 0 included."""

    low: float = 0.0
    high: float = 0.0
    means: Array | float = 0.0  # along the last axis
    batches: int = 0

    def add(self, values: Array) -> None:
        self.batches += 1
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        self.means += (np.mean(values, tuple(range(values.ndim - 1))) - self.means) / self.batches


@dataclasses.dataclass
class Trunk:
    """Ops are known by their first output."""

    products: set[int]  # its learned convolutions and dense layers
    feeding: set[int]  # the tensors on which one of those depends
    members: set[int]  # all of its tensors
    extents: dict[int, Extent]


def find_trunk(graph: ServingGraph, content: bytes, values_of: TrunkValues | None = None) -> Trunk:
    file, rows = Flatbuffer(content), graph.batch_size or 1
    ops = file.graph.operators
    computed = {*file.graph.inputs, *(index for op in ops for index in op.outputs)}
    read = {int(index) for op in ops for index in op.inputs if index in computed}
    floats = [index for index in read if file.dtype(index) == "float32"]
    batches = [*itertools.islice(_litert.tensors(content, graph.rows, rows, floats), _MATCHED)]
    found = {index: np.concatenate([each[index].ravel() for each in batches]) for index in floats}

    def leading_to(known: list[Array]) -> set[int]:
        return _with_sources(ops, {i for i in floats if any(_match(found[i], x) for x in known)})

    places = range(rows * len(batches))
    inputs = [tf.constant(graph.rows[x].take(places, 0, mode="wrap")) for x in graph.all_rows]
    known = values_of(inputs) if values_of else _values_in_keras(graph, inputs)
    learned, fixed = map(leading_to, known)
    members = learned | fixed
    products = {
        int(op.outputs[0])
        for op in ops
        if op.outputs[0] in learned - fixed and file.name_of(op) in PRODUCTS
        if all(index < 0 or file.floats(index) is not None for index in op.inputs[1:])
    }
    extents = {index: Extent() for index in floats if index in members}
    for tensors in _litert.tensors(content, _with_extremes(graph), rows, extents):
        for index, values in tensors.items():
            extents[index].add(values)
    return Trunk(products, _with_sources(ops, products), members, extents)


def _with_extremes(graph: ServingGraph) -> Tensors:
    """The checked rows, and those of all the user's that hold a column's least or largest value."""
    chosen = set()
    for x in (each for each in graph.all_rows.values() if each.dtype.kind == "f"):
        width = x.shape[-1] if x.ndim > 1 and x.shape[-1] <= _MOST_COLUMNS else 1
        columns = x.reshape(len(x), -1, width)
        chosen |= {*columns.min(axis=1).argmin(axis=0), *columns.max(axis=1).argmax(axis=0)}
    extremes = [x[sorted(chosen) or [0]] for x in graph.all_rows.values()]
    extra = graph.rows_of(graph.signature.pack(extremes))
    return {name: np.concatenate([x, extra[name]]) for name, x in graph.rows.items()}


def _values_in_keras(graph: ServingGraph, inputs: list[tf.Tensor]) -> tuple[list[Array], ...]:
    """The `TrunkValues` of the calls before the variational layers."""
    learned: list[Array] = []
    fixed: list[Array] = []

    def visit(call: Call, args: Any, kwargs: Any) -> Any:
        if id(call.outputs[0]) in uncertain:
            return call.outputs
        outputs = run(call, args, kwargs)
        values = learned if id(call.outputs[0]) in reached else fixed
        tensors = filter(tf.is_tensor, keras.tree.flatten(outputs))
        values.extend(np.ravel(x) for x in tensors if x.dtype == tf.float32)
        return outputs

    for snapshot in graph.ensemble.snapshots:
        network = snapshot.inspector.graph(graph.signature)
        uncertain, reached = symbols_after(network, is_variational), symbols_after(network, _learns)
        with snapshot.frozen():
            network.walk(inputs, visit)
    return learned, fixed


def _learns(call: Call) -> bool:
    layer = call.operation
    return isinstance(layer, keras.Layer) and bool(private_keras.learned_variables(layer))


def _match(found: Array, known: Array) -> bool:
    """A tensor whose values are all alike could match by chance."""
    if found.size != known.size or not np.ptp(known):
        return False
    return bool(np.abs(found - known).max() < 1e-3 * np.ptp(known))


def _with_sources(ops: list[Op], tensors: set[int]) -> set[int]:
    found = set(tensors)
    for op in reversed(ops):
        if found & set(op.outputs):
            found.update(map(int, op.inputs))
    return found
