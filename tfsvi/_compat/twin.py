"""Copies of layers that share their variables."""

import copy
import functools
import types
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.ops.node import Node

from tfsvi._compat.private_keras import all_layers


def twins_of(network: keras.Layer) -> dict[keras.Layer, Any]:
    """A copy of a layer and of each inside it, with the same variables but its own attributes.

    Keras copies by config, which takes long, and which a user's own layer need not have.
    """
    layers = all_layers(network)
    layers += [each._functional for each in layers if getattr(each, "_functional", None)]
    twins = {id(layer): object.__new__(type(layer)) for layer in layers}

    def rewired(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in twins:
            return types.MethodType(value.__func__, twins[id(value.__self__)])
        if isinstance(value, Node) and id(value.operation) in twins:
            value = copy.copy(value)
            value.operation = twins[id(value.operation)]
        elif isinstance(value, dict) and any(map(holds_layers, value.values())):
            return {key: rewired(each) for key, each in value.items()}
        elif isinstance(value, list | tuple) and holds_layers(value):
            kind = list if isinstance(value, list) else getattr(value, "_make", tuple)
            return kind(map(rewired, value))
        return twins.get(id(value), value)

    def holds_layers(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(holds_layers, value.values() if isinstance(value, dict) else value))
        return id(value) in twins or isinstance(value, Node)

    def config_of(graph: keras.Model) -> dict[str, Any]:
        """Keras finds a graph's wiring by its layers' ids, so only the original knows that."""
        config = graph.get_config()
        for entry, operation in zip(config.get("layers", ()), graph.operations, strict=False):
            entry |= keras.saving.serialize_keras_object(rewired(operation))
        return config

    for layer in layers:
        own = vars(twins[id(layer)])
        own |= {name: rewired(value) for name, value in vars(layer).copy().items()}
        own |= {"_losses": [], "_loss_ids": set()}
        if isinstance(layer, Functional):
            own["get_config"] = functools.partial(config_of, layer)
    return {layer: twins[id(layer)] for layer in layers}
