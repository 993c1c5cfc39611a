"""The layers that an estimator's `model_` of format 3 has in the place of `Columns`."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi._tables.layer import Columns
from tfsvi._utils.numerics import softly_limited


@keras.saving.register_keras_serializable(package="tfsvi")
class TableFeatures(Columns):
    """Its features are not scaled."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Columns:
        return super().from_config({"scaling": (), **config})


@keras.saving.register_keras_serializable(package="tfsvi")
class SoftLimits(keras.layers.Layer):
    def __init__(self, low: Sequence[float], high: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.low, self.high = tuple(low), tuple(high)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": list(self.low), "high": list(self.high)}

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return softly_limited(inputs, tf.constant(self.low), tf.constant(self.high))
