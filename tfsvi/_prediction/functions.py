"""`output_draws=True`: samples that are whole functions, with the moments of any method."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfsvi._prediction.method import Draws, Method
from tfsvi._utils.numerics import safe_sqrt
from tfsvi.layers._dense import DENSE_LAYERS

_FLOOR = 1e-5  # of the wanted variance: a smaller spread may be rounding, and is not blown up


class MatchedFunctions:
    """Moves and scales the draws of whole kernels to the mean and the variance of another method.

    Both depend on the row alone, so a sample stays one function. A few such samples would
    otherwise misjudge the variance, which moments and local noise find more exactly.
    """

    def __init__(self, functions: Method, moments: Method) -> None:
        self.structure, self._methods = functions.structure, (functions, moments)
        last = {id(call.outputs[0]): call.operation for call in functions.graph.calls}
        # A likelihood may rely on the bounds of an activation, which scaling could cross.
        self._is_free = [
            head.likelihood.has_location_and_scale or _is_linear(last.get(id(output)))
            for head, output in zip(functions.heads, functions.graph.outputs, strict=True)
        ]

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        own, steady = (each.draws(inputs, for_summary=True) for each in self._methods)
        parts = zip(own.outputs, steady.outputs, self._is_free, strict=True)
        return own._replace(outputs=[_matched(x, y) if is_free else x for x, y, is_free in parts])

    def copies(self, *, for_summary: bool) -> int:
        return max(each.copies(for_summary=True) for each in self._methods)

    def row_bytes(self, *, for_summary: bool) -> int:
        return max(each.row_bytes(for_summary=True) for each in self._methods)

    def constant_bytes(self) -> int:
        return sum(each.constant_bytes() for each in self._methods)


def _is_linear(layer: object) -> bool:
    return isinstance(layer, DENSE_LAYERS) and layer.activation is keras.activations.linear


def _matched(draws: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    others = tf.cast(others, draws.dtype)
    mean, deviations = tf.reduce_mean(others, axis=0), draws - tf.reduce_mean(draws, axis=0)
    wanted, found = (tf.reduce_mean(tf.square(x), axis=0) for x in (others - mean, deviations))
    return mean + deviations * (safe_sqrt(wanted) / safe_sqrt(found + _FLOOR * wanted))
