"""A layer whose variables are saved under their names."""

from typing import Any

import keras
import numpy as np

from tfsvi._utils.arguments import Array


class NamedWeightsLayer(keras.layers.Layer):
    """Saves its weights by name, so that a new order of `add_weight` calls breaks no file."""

    def _saved_variables(self) -> dict[str, keras.Variable]:
        """A weight without a name of its own goes by its position, as in Keras."""
        named: dict[str, keras.Variable] = {}
        for index, weight in enumerate(self.weights):
            is_automatic = weight.name.startswith("variable") or weight.name in named
            named[str(index) if is_automatic else weight.name] = weight
        return named

    def save_own_variables(self, store: Any) -> None:
        for name, variable in self._saved_variables().items():
            store[name] = variable

    def load_own_variables(self, store: Any) -> None:
        variables, stored = self._saved_variables(), sorted(store.keys())
        if stored != sorted(variables):
            raise ValueError(
                f"Layer '{self.name}' has the variables {sorted(variables)}, but the file holds "
                f"{stored} for it. Load into a built model with the same layers and likelihood."
            )
        for name, variable in variables.items():
            variable.assign(store[name])


def entries_of(store: Any) -> dict[str, Array]:
    """What Keras hands to `load_own_variables`, as a dict."""
    return {name: np.array(store[name]) for name in store.keys()}  # noqa: SIM118 (a store is no dict)


def own_entries(layer: keras.Layer) -> dict[str, Array]:
    """A copy of what a layer would save, without the layers inside it."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return entries_of(store)
