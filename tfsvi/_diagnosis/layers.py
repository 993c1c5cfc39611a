"""What each variational layer receives, and how many of its units still say anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class LayerReading(NamedTuple):
    name: str
    switched_off: float  # the share of its units
    data: Array | None  # its inputs as `[n, channels]`, if no variational layer comes before it


def read_layers(
    inspector: Inspector, signature: Signature, inputs: Sequence[Array]
) -> list[LayerReading]:
    """From one pass at the mean weights, and one with draws that shows what those reach."""
    shares: dict[VariationalLayer, float] = {}
    received: dict[VariationalLayer, list[Array]] = {}

    def at_means(layer: VariationalLayer, values: Any) -> Any:
        product = layer.apply_kernel(values, layer.mean_kernel())
        if layer not in shares:
            shares[layer], received[layer] = _switched_off(layer, values, product), [_table(values)]
        return product

    def drawn(layer: VariationalLayer, values: Any) -> Any:
        received[layer].append(_table(values))
        return layer.apply_one_draw(values, Noise.from_seed((0, 0)))

    for sampler in (at_means, drawn):
        with sampling(sampler):
            inspector.network(signature.pack(list(map(tf.constant, inputs))), training=False)
    return [
        LayerReading(layer.name, shares[layer], first if _is_data(layer, first, second) else None)
        for layer, (first, second, *_) in received.items()
    ]


def _is_data(layer: VariationalLayer, at_means: Array, with_draws: Array) -> bool:
    is_lookup = isinstance(getattr(layer, "layer", None), keras.layers.Embedding)
    return not is_lookup and np.array_equal(at_means, with_draws)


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
