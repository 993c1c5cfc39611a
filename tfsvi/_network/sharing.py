"""Ways of sharing a layer that Keras can run and save, but loads wrongly or not at all."""

import collections

import keras

from tfsvi import _private_keras


def listed_twice(network: keras.Layer) -> keras.Layer | None:
    """A layer that is in two models, or twice in a Sequential one.

    A Functional model lists a layer once, however often it calls it.
    """
    models = filter(_private_keras.graph_of, _private_keras.all_layers(network))
    counts = collections.Counter(
        layer
        for model in models
        for layer in model.layers
        if not isinstance(layer, keras.layers.InputLayer)
    )
    return next((layer for layer, count in counts.items() if count > 1), None)
