"""One call for each sample, for a layer that cannot take a stack of kernels."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras


def apply_each(
    apply: Callable[[Any, tf.Tensor], Any], inputs: Any, kernels: tf.Tensor, copies: int
) -> Any:
    """Inputs and outputs may be nested. An output's mask has as many rows as the inputs."""
    leaves = [_split(leaf, copies) for leaf in keras.tree.flatten(inputs)]
    parts = [keras.tree.pack_sequence_as(inputs, each) for each in zip(*leaves, strict=True)]
    outputs = [apply(parts[i % copies], kernel) for i, kernel in enumerate(tf.unstack(kernels))]

    def joined(*tensors: tf.Tensor) -> tf.Tensor:
        masks = [private_keras.get_mask(each) for each in tensors[:copies]]
        mask = None if masks[0] is None else tf.concat(masks, axis=0)
        return with_mask(tf.concat(tensors, axis=0), mask)

    return keras.tree.map_structure(joined, *outputs)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        private_keras.set_mask(tensor, mask)
    return tensor


def _split(value: Any, copies: int) -> list[Any]:
    if copies == 1 or not tf.is_tensor(value):
        return [value] * copies
    masks = _split(private_keras.get_mask(value), copies)
    # TFLite cannot split booleans.
    parts = tf.split(tf.cast(value, tf.int32) if value.dtype == tf.bool else value, copies)
    return [with_mask(tf.cast(part, value.dtype), m) for part, m in zip(parts, masks, strict=True)]
