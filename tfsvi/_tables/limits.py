"""Keeps one wild value, such as a typing error, from carrying a prediction away."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi._utils.numerics import softly_limited


@keras.saving.register_keras_serializable(package="tfsvi")
class SoftLimits(keras.layers.Layer):
    """With a lower and an upper limit for each feature."""

    def __init__(self, low: Sequence[float], high: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.low, self.high = tuple(low), tuple(high)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": list(self.low), "high": list(self.high)}

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return softly_limited(inputs, tf.constant(self.low), tf.constant(self.high))
