"""A layer whose variables are saved under their names."""

from typing import Any

import keras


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
