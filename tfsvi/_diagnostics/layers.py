"""How many of each variational layer's units still say anything."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._utils.arguments import Array
from tfsvi._utils.noise import Noise
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._sampling import sampling

_DRAWS = 8
_FAINT = 0.1  # a unit's variance over the rows, beside that from its weights' noise


def switched_off(
    inspector: Inspector, signature: Signature, inputs: Sequence[Array]
) -> dict[str, float]:
    """The share of each layer's units, by its name, in one pass at the mean weights."""
    shares: dict[str, float] = {}

    def at_means(layer: VariationalLayer, values: Any) -> Any:
        product = layer.apply_kernel(values, layer.mean_kernel())
        shares[layer.name] = _switched_off(layer, values, product)
        return product

    with sampling(at_means):
        inspector.network(signature.pack(list(map(tf.constant, inputs))), training=False)
    return shares


def _switched_off(layer: VariationalLayer, values: Any, product: Any) -> float:
    """A unit is off if its weights' noise drowns it, or if its activation never changes."""
    mean = _table(product)
    draws = (layer.apply_one_draw(values, Noise.from_seed((1, n))) for n in range(_DRAWS))
    noise = np.mean([np.mean((_table(each) - mean) ** 2, axis=0) for each in draws], axis=0)
    is_off = mean.var(axis=0) <= _FAINT * noise
    if isinstance(layer, AffineLayer):
        bias = 0 if layer.bias is None else tf.cast(layer.bias, product.dtype)
        is_off |= np.ptp(_table(layer.activation(product + bias)), axis=0) == 0
    return float(is_off.mean())


def _table(values: Any) -> Array:
    first = np.asarray(next(filter(tf.is_tensor, keras.tree.flatten(values))), float)
    return first.reshape(-1, first.shape[-1])
