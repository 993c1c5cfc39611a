"""Trains a plain Keras layer as if its inputs were standardised, without changing what it computes.

Such a layer cannot keep units, but it is affine: x W + b = ((x - c) / s) W' + b', with W' = s W and
b' = b + c W. So its variables always hold W and b, which suit raw inputs, and the optimizer alone
sees W' and b', and their gradients.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.entrance import affine_weights
from tfsvi._network.inspector import Inspector
from tfsvi.layers._inputs import InputUnits


class PlainEntrance(NamedTuple):
    kernel: keras.Variable  # `[..., columns, outputs]`
    bias: keras.Variable
    units: InputUnits

    def to_standard(self) -> None:
        self.bias.assign_add(self._shift())
        self.kernel.assign(self.kernel * self._by_column(self.units.scale))

    def to_raw(self) -> None:
        self.kernel.assign(self.kernel / self._by_column(self.units.scale))
        self.bias.assign_sub(self._shift())

    def standard_gradient(self, of_kernel: tf.Tensor, of_bias: tf.Tensor) -> tf.Tensor:
        """That of W'. That of b' is that of b."""
        of_input_bias = of_bias[0] if self.bias.ndim > 1 else of_bias
        centered = of_kernel - self._by_column(self.units.center) * of_input_bias
        return centered / self._by_column(self.units.scale)

    def _shift(self) -> tf.Tensor:
        """c W. A GRU's bias has a second row, which is for its state."""
        products = self.kernel * self._by_column(self.units.center)
        shift = tf.reduce_sum(products, axis=list(range(self.kernel.ndim - 1)))
        return tf.stack([shift, 0 * shift]) if self.bias.ndim > 1 else shift

    def _by_column(self, values: list[float]) -> tf.Tensor:
        return tf.constant(np.array(values)[:, None], self.kernel.dtype)


def plain_entrances(inspector: Inspector) -> list[PlainEntrance]:
    weights = affine_weights(inspector.network)
    return [PlainEntrance(*weights[at], x) for at, x in inspector.memory.plain_units.items()]


@contextlib.contextmanager
def in_standard_units(
    inspector: Inspector,
    optimizer: keras.Optimizer,
    gradients: Sequence[Any],
    variables: Sequence[keras.Variable],
) -> Iterator[list[Any]]:
    """Inside, the variables of plain first layers are W' and b'. Gives the gradients of those."""
    by_id, changed = dict(zip(map(id, variables), gradients, strict=True)), []
    for each in plain_entrances(inspector):
        kernel, bias = id(each.kernel), id(each.bias)
        if by_id.get(kernel) is not None and by_id.get(bias) is not None:
            by_id[kernel] = each.standard_gradient(by_id[kernel], by_id[bias])
            changed.append(each)
            if kernel in (averages := private_keras.moving_averages(optimizer)):
                changed.append(PlainEntrance(averages[kernel], averages[bias], each.units))
    for each in changed:
        each.to_standard()
    try:
        yield list(by_id.values())
    finally:
        for each in changed:
            each.to_raw()
