"""A network's graph, wired again from other layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, Graph
from tfsvi._network.signature import Signature
from tfsvi._network.structure import outputs_for
from tfsvi.layers._base import VariationalLayer, require_keras_3


def require_graph(network: Any, remedy: str) -> keras.Model:
    require_keras_3(network)
    if (graph := private_keras.graph_of(network)) is None:
        raise ValueError(
            "`network` must be a Functional model, or a Sequential one whose input is known. "
            f"Received: '{network.name}' ({type(network).__name__}). {remedy}"
        )
    return graph


def flat_graph(network: keras.Model) -> Graph:
    return Graph.flattened(network, private_keras.ends_of(private_keras.graph_of(network))[0])


def layers_in(network: keras.Model) -> list[keras.Layer]:
    """The layers of a network and its nested models, each once, by their last calls."""
    last_first = [call.operation for call in reversed(flat_graph(network).calls)]
    layers = list({id(x): x for x in last_first if isinstance(x, keras.Layer)}.values())[::-1]
    owners: dict[int, keras.Layer] = {}
    for layer in layers:
        for weight in layer.weights:
            if (other := owners.setdefault(id(weight), layer)) is not layer:
                raise ValueError(
                    f"Layers '{other.name}' and '{layer.name}' of `network` share the weight "
                    f"'{weight.path}', which a copy would untie. Call one layer twice instead."
                )
    return layers


def rebuilt(network: keras.Model, twins: dict[int, Any]) -> keras.Model:
    """Wires the same graph from `twins`, which has one for the id of each of `layers_in`.

    The `input_units` of a layer whose twin is plain become a `Rescaling` layer before that.
    """

    def twin_of(operation: Any) -> Any:
        if id(operation) not in twins and isinstance(operation, keras.Model):
            twins[id(operation)] = rebuilt(operation, twins)
        elif id(operation) not in twins:
            twins[id(operation)] = type(operation).from_config(operation.get_config())
        return twins[id(operation)]

    def rescalings(operation: Any) -> list[keras.Layer]:
        units = operation.input_units if isinstance(operation, VariationalLayer) else None
        is_plain = not isinstance(twin_of(operation), VariationalLayer)
        return [units.as_layer()] if units and is_plain else []

    def visit(call: Call, args: Any, kwargs: Any) -> Any:
        for rescaling in rescalings(call.operation) if args else ():
            args = rescaling(args[0]), *args[1:]
        return twin_of(call.operation)(*args, **kwargs)

    graph = Graph.of(network)
    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name) for x in graph.inputs]
    if isinstance(network, keras.Sequential):
        layers = [x for each in network.layers for x in (*rescalings(each), twin_of(each))]
        return keras.Sequential([*inputs, *layers], name=network.name)
    outputs = graph.walk(inputs, visit)
    ends = map(keras.tree.pack_sequence_as, private_keras.ends_of(network), (inputs, outputs))
    return keras.Model(*ends, name=network.name)


def require_same_outputs(
    source: keras.Model, copy: keras.Model, finish: Callable[[tf.Tensor], tf.Tensor] = tf.identity
) -> None:
    """Compares the two with mean kernels, on made-up rows. `finish` is what the copy lacks."""
    signature = Signature.declared_by(source)
    assert signature
    rows = source.inputs[0].shape[0] or 2

    def outputs_of(network: keras.Model) -> list[tf.Tensor]:
        with keras.StatelessScope():
            outputs = outputs_for(network, signature, signature.example(rows))
        return [tf.cast(each, tf.float32) for each in keras.tree.flatten(outputs)]

    try:
        expected, again = outputs_of(source), outputs_of(source)
    except (ValueError, tf.errors.OpError):
        return  # it does not take made-up rows
    is_coarse = any("16" in each.compute_dtype for each in private_keras.all_layers(source))
    for old, same, new in zip(expected, again, map(finish, outputs_of(copy)), strict=True):
        tolerance = (0.05 if is_coarse else 1e-3) * np.abs(old).max()
        difference = np.abs(new - old).max() if new.shape == old.shape else np.inf
        if np.abs(same - old).max() <= tolerance < difference:
            raise ValueError(
                f"The copy of `network` differs from it by {difference:.3g} on "
                "made-up rows. Let each layer of your own keep its arguments in `get_config`, "
                "and its state in weights."
            )
