"""The activation of the recipe for tables, registered so that saved models can name it."""

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="tfsvi")
def sharp_silu(x: tf.Tensor) -> tf.Tensor:
    """Close to GELU, from ops that TFLite Micro has."""
    return x * tf.sigmoid(2 * x)
