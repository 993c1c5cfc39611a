"""The layer through which a network takes a table's raw columns."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._tables import kinds, levels, raw
from tfsvi._utils.arguments import Array


@keras.saving.register_keras_serializable(package="tfsvi")
class TableFeatures(keras.layers.Layer):
    """From a list of columns, each `[rows]`, or one matrix of numbers, to `[rows, features]`.

    A column of text or dates may come as its numbers instead, which is how TFLite takes it.
    """

    def __init__(self, columns: Sequence[dict[str, Any]], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        # Past Keras' tracking, which would wrap each of many thousand values.
        self.__dict__["columns"] = list(map(kinds.from_config, columns))
        self.__dict__["lookup_tables"] = {
            column.name: levels.lookup_table(column.levels)
            for column in self.columns
            if isinstance(column, kinds.Category) and column.is_text
        }
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": list(map(kinds.config_of, self.columns))}

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None, 1 + sum(len(each.indicators) for each in self.columns)))

    def call(self, inputs: Any) -> tf.Tensor:
        if isinstance(inputs, list | tuple):
            parts = [tf.reshape(each, [-1, 1]) for each in inputs]
        else:
            parts = [inputs[:, at : at + 1] for at in range(len(self.columns))]
        numbers = [
            tf.cast(x, tf.float32)
            if column.is_text and x.dtype != tf.string
            else column.parse(x, self.lookup_tables.get(column.name))
            for column, x in zip(self.columns, parts, strict=True)
        ]
        return kinds.features_of(self.columns, numbers)

    def read(self, spec: tf.TensorSpec, name: str, values: Any) -> Array:
        """Users' values for one of the network's inputs."""
        if spec.shape.rank != 2:
            return next(x for x in self.columns if x.name == spec.name).read(name, values)
        if raw.is_frame(values := raw.in_pandas(values)) and values.shape[1] == len(self.columns):
            pairs = zip(self.columns, raw.columns_of(values), strict=True)
            return np.column_stack([x.read(f"{name}[{x.name!r}]", own) for x, own in pairs])
        return raw.numbers(name, values, np.float32)

    def coded(self, rows: dict[str, Array]) -> dict[str, Array]:
        """The network's inputs, with each column of text or dates as its numbers."""
        return rows | {
            x.name: x.numbers(x.name, rows[x.name]).astype(
                np.int32 if isinstance(x, kinds.Category) else np.float32
            )
            for x in self.columns
            if x.is_text
        }
