"""A layer whose variables are saved under their names."""

from typing import Any

import keras


class NamedWeightsLayer(keras.layers.Layer):
    """Keras saves by position, so a new order of `add_weight` calls would break old files."""

    def _saved_variables(self) -> dict[str, keras.Variable]:
        return {weight.name: weight for weight in self.weights}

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
