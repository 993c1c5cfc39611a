"""A network as a list of calls, and the one walk along it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from tfsvi._compat import private_keras
from tfsvi._compat.private_keras import Call as Call
from tfsvi.layers._base import VariationalLayer, variational_layers

# (call, args, kwargs) -> the call's outputs. The arguments hold values in place of symbols.
Visitor = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]


class UnsupportedNetworkError(ValueError):
    """The network runs, but tfsvi could not give its uncertainty correctly."""


class Graph(NamedTuple):
    """Calls in an order that can be run. They pass symbols, which a walk replaces by values."""

    inputs: Sequence[Any]
    calls: Sequence[Call]
    outputs: Sequence[Any]

    @classmethod
    def of(cls, model: keras.Model) -> "Graph":
        """A Functional or Sequential model's own calls. A nested model is one of them."""
        graph = private_keras.graph_of(model)
        assert graph
        return cls(graph.inputs, list(private_keras.calls_in_order(graph)), graph.outputs)

    @classmethod
    def flattened(cls, network: keras.Layer, inputs: Any, count: int = 1) -> "Graph":
        """The calls that `network` makes on inputs like these, with every nested model opened.

        A layer with a `call` of its own, such as a subclassed model, stays one call, which
        must have `count` outputs. A layer's `input_units` are a call of their own.
        """
        calls: list[Call] = []

        def record(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            if graph := private_keras.graph_of(call.operation):
                inputs, mask = (args or [kwargs["inputs"]])[0], kwargs.get("mask")
                if _needs_adapting(graph, inputs, mask):
                    adapt = functools.partial(private_keras.adapted_inputs, graph)
                    inputs = record(Call(adapt, (), {}, graph.inputs), (inputs, mask), {})
                return cls.of(graph).walk(keras.tree.flatten(inputs), record)
            if isinstance(call.operation, VariationalLayer) and call.operation.input_units and args:
                (x,) = record(Call(call.operation.input_units, (), {}, [args[0]]), args[:1], {})
                args, kwargs = (x, *args[1:]), {**kwargs, "is_standardized": True}
            calls.append(Call(call.operation, args, kwargs, list(map(_symbol, call.outputs))))
            return calls[-1].outputs

        symbols = keras.tree.map_structure(_symbol, inputs)
        whole = Call(network, (), {}, [keras.KerasTensor((None, None))] * count)
        outputs = record(whole, (symbols,), {})
        return cls(keras.tree.flatten(symbols), calls, outputs)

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

    def by_depth(self) -> "Graph":
        """Only the calls that the outputs need, in the order of a flat Keras model's layers."""
        makers = {id(y): at for at, x in enumerate(self.calls) for y in x.outputs if y is not None}

        def places(nest: Any) -> list[int]:
            return [makers[id(leaf)] for leaf in keras.tree.flatten(nest) if id(leaf) in makers]

        parents: dict[int, list[int]] = {}
        pending = places(self.outputs)[::-1]
        while pending:
            if (at := pending.pop()) not in parents:
                parents[at] = places((self.calls[at].args, self.calls[at].kwargs))
                pending += parents[at][::-1]
        depths = dict.fromkeys(parents, 0)
        for at in sorted(parents, reverse=True):
            for parent in parents[at]:
                depths[parent] = max(depths[parent], depths[at] + 1)
        deepest_first = sorted(depths, key=lambda at: -depths[at])
        return self._replace(calls=[self.calls[at] for at in deepest_first])


def is_variational(call: Call) -> bool:
    return isinstance(call.operation, keras.Layer) and bool(variational_layers(call.operation))


def symbols_after(graph: Graph, is_source: Callable[[Call], bool]) -> dict[int, Any]:
    """By id, those that depend on such a call."""
    found: dict[int, Any] = {}
    for call in graph.calls:
        taken = map(id, keras.tree.flatten((call.args, call.kwargs)))
        if is_source(call) or not found.keys().isdisjoint(taken):
            found |= {id(each): each for each in call.outputs if each is not None}
    return found


def run(call: Call, args: Sequence[Any], kwargs: dict[str, Any], *, training: bool = False) -> Any:
    """Makes a call on tensors. `training` holds even where the graph was built with another."""
    mode = {"training": training} if isinstance(call.operation, keras.Layer) else {}
    return call.operation(*args, **{**kwargs, **mode})


def require_outputs(count: int, expected: int = 1) -> None:
    if count != expected:
        raise UnsupportedNetworkError(
            f"`network` must have one output tensor for each likelihood, so {expected}. Received "
            f"{count}. Pass a dict of likelihoods by the outputs' names, or join the outputs with "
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
    return has_mask or kinds(inputs) != kinds(private_keras.ends_of(graph)[0])
