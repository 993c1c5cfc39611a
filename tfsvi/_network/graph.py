"""A network as a list of calls, and the one walk along it."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from tfsvi import _private_keras
from tfsvi._private_keras import Call

# (call, args, kwargs) -> the call's outputs. The arguments hold values in place of symbols.
Visitor = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]


class UnsupportedNetworkError(ValueError):
    """The network runs, but tfsvi could not give its uncertainty correctly."""


class Graph(NamedTuple):
    inputs: Sequence[Any]
    calls: Sequence[Call]
    outputs: Sequence[Any]

    @classmethod
    def of(cls, model: keras.Model) -> "Graph":
        """A Functional or Sequential model's own calls. A nested model is one of them."""
        graph: Any = _private_keras.graph_of(model)
        return cls(graph.inputs, list(_private_keras.calls_in_order(graph)), graph.outputs)

    def walk(self, inputs: Iterable[Any], visit: Visitor) -> list[Any]:
        """Takes a value for each input through the calls, and returns one for each output."""
        values = dict(zip(map(id, self.inputs), inputs, strict=True))
        for call in self.calls:
            args, kwargs = keras.tree.map_structure(
                lambda leaf: values.get(id(leaf), leaf), (call.args, call.kwargs)
            )
            outputs = keras.tree.flatten(visit(call, args, kwargs))
            require_outputs(len(outputs), len(call.outputs))
            values.update(zip(map(id, call.outputs), outputs, strict=True))
        return [values[id(each)] for each in self.outputs]


def flat_graph(network: keras.Layer, pack: Callable[[Any], Any], specs: Sequence[Any]) -> Graph:
    """The calls that `network` makes on these inputs, the same however its models are nested.

    A layer with a `call` of its own, such as a subclassed model, stays one call.
    """
    calls: list[Call] = []

    def record(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if graph := _private_keras.graph_of(call.operation):
            inputs, mask = (args or [kwargs["inputs"]])[0], kwargs.get("mask")
            if _needs_adapting(graph, inputs, mask):
                adapt = functools.partial(_private_keras.adapted_inputs, graph)
                inputs = record(Call(adapt, (), {}, graph.inputs), (inputs, mask), {})
            return Graph.of(graph).walk(keras.tree.flatten(inputs), record)
        calls.append(Call(call.operation, args, kwargs, list(map(_symbol, call.outputs))))
        return calls[-1].outputs

    inputs = list(map(_symbol, specs))
    outputs = record(Call(network, (), {}, [keras.KerasTensor((None, None))]), (pack(inputs),), {})
    return Graph(inputs, _by_depth(calls, outputs), outputs)


def run(call: Call, args: Sequence[Any], kwargs: dict[str, Any], *, training: bool = False) -> Any:
    """Makes a call on tensors. `training` holds even where the graph was built with another."""
    mode = {"training": training} if isinstance(call.operation, keras.Layer) else {}
    return call.operation(*args, **{**kwargs, **mode})


def require_outputs(count: int, expected: int = 1) -> None:
    if count != expected:
        raise UnsupportedNetworkError(
            f"`network` must have one output tensor. Received {count}. Join them with "
            "`keras.layers.Concatenate`."
        )


def _symbol(like: Any) -> keras.KerasTensor | None:
    """A new one for each call, since a nested model may be called twice."""
    return None if like is None else keras.KerasTensor(tuple(like.shape), like.dtype, name="symbol")


def _needs_adapting(graph: keras.Model, inputs: Any, mask: Any) -> bool:
    """Whether Keras would reorder, reshape, cast or mask them on their way into a model."""

    def kinds(nest: Any) -> list[Any]:
        leaves = keras.tree.flatten(nest)
        kinds = [x is None or (len(x.shape), "float" in str(x.dtype) or x.dtype) for x in leaves]
        return [sorted(nest) if isinstance(nest, dict) else None, *kinds]

    has_mask = any(each is not None for each in keras.tree.flatten(mask))
    return has_mask or kinds(inputs) != kinds(_private_keras.ends_of(graph)[0])


def _by_depth(calls: list[Call], outputs: Sequence[Any]) -> list[Call]:
    """The calls that the outputs need, in the order that Keras gives a flat model's layers."""
    makers = {
        id(each): place
        for place, call in enumerate(calls)
        for each in call.outputs
        if each is not None
    }

    def parents(nest: Any) -> list[int]:
        return [makers[id(leaf)] for leaf in keras.tree.flatten(nest) if id(leaf) in makers]

    found: dict[int, list[int]] = {}
    pending = parents(outputs)[::-1]
    while pending:
        if (place := pending.pop()) not in found:
            found[place] = parents((calls[place].args, calls[place].kwargs))
            pending += found[place][::-1]
    depths: dict[int, int] = collections.defaultdict(int)
    for place in sorted(found, reverse=True):
        for parent in found[place]:
            depths[parent] = max(depths[parent], depths[place] + 1)
    return [calls[place] for place in sorted(found, key=lambda each: -depths[each])]
