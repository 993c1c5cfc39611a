"""A model's training at one moment, kept in memory."""

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._utils.named_weights import own_entries


class Checkpoint:
    """What a weights file would hold, and the identities of the rows, which a file must not.

    Restoring it keeps a model's compiled loops. So one that was taken before any training resets
    the model, and one that was taken after it moves the result to another model of the same shape.
    """

    def __init__(self, model: keras.Model) -> None:
        self._layers = list(map(own_entries, private_keras.all_layers(model)))
        self._optimizer = [np.array(each.numpy()) for each in _optimizer_variables(model)]
        self._history = model.state.history

    def restore(self, model: keras.Model) -> None:
        """The optimizer's state comes along if both models have been compiled."""
        for layer, entries in zip(private_keras.all_layers(model), self._layers, strict=True):
            layer.load_own_variables(entries)
        model.state.history = self._history
        if self._optimizer and model.compiled:
            for variable, value in zip(_optimizer_variables(model), self._optimizer, strict=True):
                variable.assign(value)


def _optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    if not (model.compiled and model.optimizer):
        return []
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    return model.optimizer.variables
