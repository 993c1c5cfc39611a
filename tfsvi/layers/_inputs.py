"""What a variational layer keeps about the data that reaches it."""

import dataclasses
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._utils.named_weights import NamedWeightsLayer, entries_of
from tfsvi._utils.numerics import standardized


@dataclasses.dataclass(frozen=True)
class InputUnits:
    """Computes `(x - center) / scale`, with one of each for every column of the last axis."""

    center: list[float]
    scale: list[float]

    def __call__(self, x: Any) -> tf.Tensor:
        dtype = "float64" if x.dtype == tf.float64 else "float32"
        center, factor = np.array(self.center, dtype), 1 / np.array(self.scale, dtype)
        result = standardized(tf.cast(x, dtype), center, factor)
        if (mask := private_keras.get_mask(x)) is not None:
            private_keras.set_mask(result, mask)
        return result

    def as_layer(self) -> keras.layers.Rescaling:
        factor = 1 / np.array(self.scale)
        offset = -factor * self.center
        return keras.layers.Rescaling(factor.tolist(), offset.tolist(), dtype="float32")


class InputAwareLayer(NamedWeightsLayer):
    """A layer that standardises its own inputs, once `fit` has found them far from unit size.

    The units are the layer's, and are saved with its weights. So it takes raw inputs in any model,
    whoever calls that, and nothing has to be set on the user's network.

    Attributes:
        input_units: What it applies to its first argument, if anything.
        memories: For each network that it is in, the `Memory` that the network's models share.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_units: InputUnits | None = None
        self.memories = weakref.WeakKeyDictionary[keras.Layer, Any]()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, is_standardized: bool = False, **kwargs: Any) -> Any:
        """Comes before Keras' cast to the layer's type, which raw values may not fit into."""
        units = None if is_standardized else self.input_units
        if units and args and not isinstance(args[0], keras.KerasTensor):
            args = units(args[0]), *args[1:]
        return super().__call__(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.input_units:
            store["input_units"] = np.array([self.input_units.center, self.input_units.scale])

    def load_own_variables(self, store: Any) -> None:
        entries = entries_of(store)
        units = entries.pop("input_units", None)
        super().load_own_variables(entries)
        self.input_units = None if units is None else InputUnits(*np.array(units).tolist())
