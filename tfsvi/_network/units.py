"""The centres and scales by which a network standardises its own inputs.

They are applied in the network's `call`, so that whoever calls it passes raw inputs.
"""

import dataclasses
import json
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras

_REMEDY = "Use the whole `BayesianModel`, or `tfsvi.mean_network`, which has them as a layer."


@dataclasses.dataclass(frozen=True)
class Units:
    """Of one input, with a value for each column of its last axis."""

    center: list[float]
    scale: list[float]

    def __call__(self, x: Any) -> tf.Tensor:
        dtype = "float64" if x.dtype == tf.float64 else "float32"
        center, factor = np.array(self.center, dtype), 1 / np.array(self.scale, dtype)
        # Negated last, or TFLite's converter folds the units into a kernel that may be quantised.
        standardized = -((center - tf.cast(x, dtype)) * factor)
        if (mask := private_keras.get_mask(x)) is not None:
            private_keras.set_mask(standardized, mask)
        return standardized

    def as_layer(self) -> keras.layers.Rescaling:
        factor = 1 / np.array(self.scale)
        offset = -factor * self.center
        return keras.layers.Rescaling(factor.tolist(), offset.tolist(), dtype="float32")


_with_units: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def units_of(network: Any) -> Mapping[int, Units]:
    """By the index of each input that has any."""
    return getattr(getattr(network, "call", None), "input_units", {})


def all_units(network: keras.Layer) -> list[Units]:
    """Also those of the models inside it."""
    return [x for layer in private_keras.all_layers(network) for x in units_of(layer).values()]


def set_units(network: keras.Layer, units: Mapping[int, Units]) -> None:
    """Without any, the network is left as Keras made it."""
    if units == units_of(network):
        return
    own = vars(network)  # which Keras does not track
    autocast = getattr(network.call, "autocast", network.autocast)

    def call(self: keras.Layer, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return type(self).call(self, _standardized(self, inputs, autocast), *args, **kwargs)

    vars(call).update(input_units=units, autocast=autocast)
    methods: dict[str, Any] = {"call": call, "save": _save, "save_weights": _save_weights}
    for name, method in methods.items():
        if units:
            own[name] = types.MethodType(method, network)
        else:
            del own[name]
    own["autocast"] = autocast and not units  # raw values may not fit into 16 bits
    own["predict_function"] = None
    _with_units.add(network)


def units_text(network: keras.Layer) -> str:
    """What a file keeps of `all_units`: JSON, or nothing if there are none."""
    entries = [
        [place, index, each.center, each.scale]
        for place, model in enumerate(_models_in(network))
        for index, each in units_of(model).items()
    ]
    return json.dumps(entries) if entries else ""


def load_units(network: keras.Layer, text: str | bytes) -> None:
    """Replaces all that it has."""
    entries = json.loads(text or "[]")
    for place, model in enumerate(_models_in(network)):
        set_units(model, {index: Units(*rest) for at, index, *rest in entries if at == place})


def inherit_units(network: keras.Layer) -> None:
    """A network of another's layers takes that one's units, if it has the same `keras.Input`s."""
    if not (others := list(filter(units_of, _with_units))) or all_units(network):
        return
    weights, ours = set(map(id, network.weights)), _input_ids(network)
    sources = [each for each in others if not weights.isdisjoint(map(id, each.weights))]
    for source in sources:
        units, theirs = units_of(source), _input_ids(source)
        if ours and set(ours) <= set(theirs):
            indices = enumerate(map(theirs.index, ours))
            set_units(network, {at: units[index] for at, index in indices if index in units})
            return
    if sources:
        warnings.warn(
            f"`network` has layers of '{sources[0].name}', which were trained on standardised "
            "inputs, but will pass them raw ones. Call that network as a whole, or start from its "
            "`inputs`.",
            stacklevel=4,
        )


def _standardized(network: keras.Layer, inputs: Any, autocast: bool) -> Any:
    units, layout, flat = units_of(network), inputs, keras.tree.flatten(inputs)
    if graph := private_keras.graph_of(network):
        layout, flat = private_keras.ends_of(graph)[0], private_keras.adapted_inputs(graph, inputs)
    flat = [units[at](x) if at in units else x for at, x in enumerate(flat)]
    if not graph:
        flat = [network.dtype_policy.convert_input(x, autocast, network.input_dtype) for x in flat]
    return keras.tree.pack_sequence_as(layout, flat)


def _save(network: keras.Model, *args: Any, **kwargs: Any) -> Any:
    _warn_of_loss(network)
    return type(network).save(network, *args, **kwargs)


def _save_weights(network: keras.Model, *args: Any, **kwargs: Any) -> Any:
    _warn_of_loss(network)
    return type(network).save_weights(network, *args, **kwargs)


def _warn_of_loss(network: keras.Model) -> None:
    warnings.warn(
        f"'{network.name}' standardises its inputs, and a file of the network alone does not hold "
        f"their units, so it will answer wrongly when loaded. {_REMEDY}",
        stacklevel=3,
    )


def _models_in(network: keras.Layer) -> list[keras.Model]:
    return [each for each in private_keras.all_layers(network) if isinstance(each, keras.Model)]


def _input_ids(network: keras.Layer) -> list[int]:
    graph = private_keras.graph_of(network)
    return list(map(id, graph.inputs)) if graph else []
