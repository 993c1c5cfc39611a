"""Lets a network tell apart the stretches of a column, as a tree's splits do."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array, Shape

_ROWS_PER_RAMP, _MOST_FOR_ONE, _MOST_IN_ALL = 200, 32, 512
_NARROWEST = 0.02  # standard deviations; float32 would blur a steeper one


@keras.saving.register_keras_serializable(package="tfsvi")
class Ramps(keras.layers.Layer):
    """Appends features that each go from -1 to 1 over a stretch of one input.

    Its weights are frozen. They still count as learned, so `refine` measures distances before it.
    """

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "trainable": False})
        self.count = count

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count}

    def build(self, input_shape: Shape) -> None:
        self.slopes = self.add_weight((input_shape[-1], self.count), "zeros", name="slopes")
        self.offsets = self.add_weight((self.count,), "zeros", name="offsets")

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], input_shape[-1] + self.count)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        lines = tf.matmul(inputs, self.slopes) + self.offsets
        return tf.concat([inputs, tf.clip_by_value(lines, -1, 1)], axis=-1)


def ramps_between_quantiles(x: Array, places: Sequence[int]) -> list[Array] | None:
    """The layer's weights, for the standardised features at these places. None if none has any."""
    count = min(len(x) // _ROWS_PER_RAMP, _MOST_FOR_ONE, _MOST_IN_ALL // max(len(places), 1))
    stretches = []
    for place in places:
        knots = _knots(x[:, place], count)
        if len(knots) > 2:
            stretches += [(place, low, high) for low, high in itertools.pairwise(knots)]
    if not stretches:
        return None
    sources, low, high = map(np.array, zip(*stretches, strict=True))
    slopes = (np.arange(x.shape[1])[:, None] == sources) * 2 / (high - low)
    return [slopes, (low + high) / (low - high)]


def _knots(values: Array, count: int) -> list[float]:
    """They are rounded and short of the extremes, so that none is a row's own value."""
    end = min(FEWEST_ROWS / len(values), 0.5)
    levels = np.clip(np.linspace(0, 1, count + 1), end, 1 - end)
    first, *others = np.round(np.quantile(values, levels, method="nearest"), 2)
    knots = [first]
    for each in others:
        if each >= knots[-1] + _NARROWEST:
            knots.append(each)
    return knots
