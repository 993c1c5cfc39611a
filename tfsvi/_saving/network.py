"""A network's config, with what Keras' own would lose."""

import collections
import json
from typing import Any

import keras
import numpy as np

from tfsvi._compat import private_keras


def network_config(network: keras.Layer) -> dict[str, Any]:
    """The entries of a config that describe `network`.

    Keras reads vocabularies last, but a network cannot be built before it has them.
    """
    lookups = private_keras.lookups_in(network)
    vocabularies = [each.get_vocabulary(include_special_tokens=False) for each in lookups]
    return {
        "network": keras.saving.serialize_keras_object(network),
        "vocabularies": json.dumps(vocabularies, default=np.generic.item),
    }


def pop_network(config: dict[str, Any], *, safe_mode: bool = True) -> keras.Layer:
    """Takes those entries out of `config`, and makes the network."""
    network = keras.saving.deserialize_keras_object(config.pop("network"), safe_mode=safe_mode)
    lookups = private_keras.lookups_in(network)
    vocabularies = json.loads(config.pop("vocabularies"))
    if len(vocabularies) != len(lookups):  # then Keras' own files must supply them
        vocabularies = [None] * len(lookups)
    for lookup, tokens in zip(lookups, vocabularies, strict=True):
        private_keras.preload_vocabulary(lookup, tokens)
    return network


def require_loadable(network: keras.Layer) -> None:
    """Refuses a layer that is in two models, or twice in a Sequential one.

    A Functional model lists a layer once, however often it calls it.
    """
    models = filter(private_keras.graph_of, private_keras.all_layers(network))
    counts = collections.Counter(layer for model in models for layer in model.layers)
    for layer, count in counts.items():
        if count > 1 and not isinstance(layer, keras.layers.InputLayer):
            raise ValueError(
                f"Layer '{layer.name}' is in two models of `network`, or twice in a Sequential "
                "one, and Keras would not load that as it was saved. Use `save_weights`, or make "
                "all of the layer's calls in one Functional model."
            )
