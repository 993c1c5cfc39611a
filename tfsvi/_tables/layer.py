"""The layer through which a network takes a table's raw columns."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._tables import raw
from tfsvi._tables.adapting import adapted, effect_targets
from tfsvi._tables.encoding import Encoding
from tfsvi._tables.kinds import Column, Number


@keras.saving.register_keras_serializable(package="tfsvi")
class Columns(keras.layers.Layer):
    """Turns a raw table into standardised features, `[batch, features]`.

    It takes numbers, strings, categories, booleans and dates, with holes. A model whose network
    starts with it takes DataFrames as they are, and its exports take raw rows. It must be a layer
    of a Functional network, which may have other inputs too.

    Example:
        ```python
        import pandas as pd

        frame = pd.DataFrame({"size": x[:, 0], "town": random.choice(["Oslo", None], len(x))})
        columns = tfsvi.layers.Columns()
        columns.adapt(frame, y)
        network = keras.Model(columns.inputs, tfsvi.layers.DenseFlipout(1)(columns(columns.inputs)))
        ```
    """

    def __init__(self, *, encoding: Encoding | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self._encoding = encoding
        self._inputs: dict[str, keras.KerasTensor] = {}
        self.built = True

    def adapt(self, x: Any, y: Any = None) -> None:
        """Learns each column's kind, levels, range and scale. Call it before the layer is used.

        Args:
            x: The training rows, as a DataFrame of pandas or Polars.
            y: Their targets or labels, or a table or a dict of several. With them, a column of many
                levels also gives each level's effect on the target.
        """
        if self._inputs:
            raise ValueError(
                "`adapt` would change the features of a network that uses this layer. Make a new "
                "`Columns`, and a new network."
            )
        if not raw.is_frame(x := raw.in_pandas(x)) or 0 in x.shape:
            raise ValueError(
                f"`x` must be a DataFrame with rows and columns. Received a {type(x).__name__} "
                "that is not. Wrap it in `pandas.DataFrame`."
            )
        raw.require_distinct_names("x", x)
        targets = None if y is None else effect_targets(y)
        if targets is not None and len(targets) != len(x):
            raise ValueError(
                f"`y` has {len(targets)} rows, but `x` has {len(x)}. Pass a target for each row."
            )
        encoding, _ = adapted(x, targets, np.ones(len(x)))
        encoding.require_float32("x")
        self._encoding = encoding

    @property
    def inputs(self) -> dict[str, keras.KerasTensor]:
        """A `keras.Input` for each column, under the column's name, with `%2F` for any slash.

        Keras wants names to be unique, so no layer of the network may be named as a column is.
        """
        if not self._inputs:
            self._inputs = {
                _key(column): input_for(column, _key(column)) for column in self.encoding.columns
            }
        return dict(self._inputs)

    @property
    def encoding(self) -> Encoding:
        """What `adapt` has learned. It is for tfsvi's own use, and may change."""
        if self._encoding is None:
            raise ValueError("`Columns` knows no columns yet. Call `columns.adapt(frame)` first.")
        return self._encoding

    @encoding.setter
    def encoding(self, encoding: Encoding) -> None:
        self._encoding = encoding

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | (self._encoding.get_config() if self._encoding else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Columns":
        own = {key: value for key, value in config.items() if key not in ("columns", "scaling")}
        return cls(encoding=Encoding.from_config(config) if "columns" in config else None, **own)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        self.in_order(inputs)
        return keras.KerasTensor((None, self.encoding.width))

    def call(self, inputs: Any) -> tf.Tensor:
        """A column of text or dates may come as its numbers, which is how TFLite takes it."""
        encoding, parts = self.encoding, self.in_order(inputs)
        if not isinstance(inputs, Mapping | list | tuple):
            if all(type(each) is Number for each in encoding.columns):
                return encoding.scaling(encoding.unscaled(inputs))
            parts = [inputs[:, at : at + 1] for at in range(len(encoding.columns))]
        numbers = []
        for column, values in zip(encoding.columns, parts, strict=True):
            # Codes are cast first, so that a file needs no op for their shape.
            values = tf.cast(values, tf.float32) if values.dtype.is_integer else values
            values = tf.reshape(values, [-1, 1])
            if values.dtype == tf.string or not column.is_text:
                values = column.parse(values, encoding.lookup_tables.get(column.name))
            numbers.append(tf.cast(values, tf.float32))
        return encoding.scaling(encoding.unscaled(numbers))

    def in_order(self, inputs: Any) -> list[Any]:
        """From a dict or a list of the columns, or one matrix of them all."""
        keys = list(map(_key, self.encoding.columns))
        if isinstance(inputs, Mapping) and inputs.keys() >= set(keys):
            return [inputs[key] for key in keys]
        if isinstance(inputs, list | tuple) and len(inputs) == len(keys):
            return list(inputs)
        if getattr(inputs, "shape", ())[1:] == (len(keys),) and not raw.is_frame(inputs):
            return [inputs]
        raise ValueError(
            f"`Columns` takes a tensor for each of {keys}. Received a {type(inputs).__name__} "
            "that does not have them. Call it on `columns.inputs`, and pass tables to the model."
        )


def columns_of(network: keras.Model) -> Columns:
    return next(each for each in network.layers if isinstance(each, Columns))


def input_for(column: Column, name: str | None = None) -> keras.KerasTensor:
    return keras.Input((), dtype="string" if column.is_text else "float32", name=name)


def _key(column: Column) -> str:
    """Keras wants an input's key to be its name, which can have no slash."""
    return column.name.replace("/", "%2F")
