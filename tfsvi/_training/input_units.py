"""Trains a network's first layers as if their inputs were standardised, from its first steered fit.

A variational layer standardises its own inputs. A plain one cannot keep units, but it is affine:
x W + b = ((x - c) / s) W' + b', with W' = s W and b' = b + c W. So its variables always hold W and
b, which suit raw inputs, and the optimizer alone sees W' and b', and their gradients.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.sources import Data
from tfsvi._data.subsets import even_sample
from tfsvi._network.entrance import affine_weights, entering_values, is_untrained
from tfsvi._network.inspector import Inspector
from tfsvi._saving import records
from tfsvi._training.distributed.cluster import Solo
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._inputs import InputUnits

_SMALL, _LARGE = 1 / 16, 4.0  # spreads that count as unit size; the second bounds the centre too
_INLIERS = 0.98
_WIDE = 32  # columns, above which they may be pixels or other values of one kind
_FEWEST_SAMPLED, _MOST_SAMPLED, _MOST_VALUES = 32, 4096, 2**21


class _PlainEntrance(NamedTuple):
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


def _plain_entrances(inspector: Inspector) -> list[_PlainEntrance]:
    weights = affine_weights(inspector.network)
    return [_PlainEntrance(*weights[at], x) for at, x in inspector.memory.plain_units.items()]


@contextlib.contextmanager
def in_standard_units(
    inspector: Inspector, optimizer: keras.Optimizer, gradients: list[Any], variables: list[Any]
) -> Iterator[list[Any]]:
    """Inside, the variables of plain first layers are W' and b'. Gives the gradients of those."""
    by_id, changed = dict(zip(map(id, variables), gradients, strict=True)), []
    for each in _plain_entrances(inspector):
        kernel, bias = id(each.kernel), id(each.bias)
        if by_id.get(kernel) is not None and by_id.get(bias) is not None:
            by_id[kernel] = each.standard_gradient(by_id[kernel], by_id[bias])
            changed.append(each)
            if kernel in (averages := private_keras.moving_averages(optimizer)):
                changed.append(_PlainEntrance(averages[kernel], averages[bias], each.units))
    for each in changed:
        each.to_standard()
    try:
        yield list(by_id.values())
    finally:
        for each in changed:
            each.to_raw()


class _NetworkUnits(NamedTuple):
    variational: list[InputUnits | None]  # for each of `Inspector.layers`
    plain: dict[int, InputUnits]  # as in `Memory`


def standardize(inspector: Inspector, data: Data, rows: int, undo: contextlib.ExitStack) -> None:
    """Gives the layers any units that they need, and `undo` what takes those back."""
    if not (measured := _measured(inspector, data, rows)):
        return
    before = _units_of(inspector)
    undo.callback(_set_units, inspector, before)
    places = {id(x): at for at, (x, _) in enumerate(affine_weights(inspector.network))}
    plain = dict(before.plain)
    for layer, units in measured.items():
        for kernel, _ in () if isinstance(layer, VariationalLayer) else affine_weights(layer):
            # A grouped convolution's kernel has fewer columns, and LoRA's is no variable.
            if id(kernel) in places and kernel.shape[-2] == len(units.scale):
                plain.setdefault(places[id(kernel)], units)
    variational = [measured.get(each, each.input_units) for each in inspector.layers]
    _set_units(inspector, _NetworkUnits(variational, plain))
    for each in _plain_entrances(inspector)[len(before.plain) :]:
        if is_untrained(each.bias):  # its initial weights are meant for inputs of unit size
            undo.callback(each.kernel.assign, each.kernel.numpy())
            undo.callback(each.bias.assign, each.bias.numpy())
            each.to_raw()


def follow_chiefs_units(inspector: Inspector, cluster: Solo) -> None:
    """Follows the loading of any backup, which only the chief reads."""
    own = records.as_array(records.to_bytes(_units_of(inspector))).astype(float)
    size = int(cluster.from_chief(np.array([len(own)], float))[0])
    content = cluster.from_chief(np.resize(own, size)).astype(np.uint8).tobytes()
    _set_units(inspector, records.from_bytes(content, [_NetworkUnits, InputUnits]))


def _measured(inspector: Inspector, data: Data, rows: int) -> dict[keras.Layer, InputUnits]:
    """Nothing is run unless some of the data's own columns are far from unit size."""
    values_per_row = max(1, sum(each[:1].size for each in data.first.inputs))
    most = int(np.clip(_MOST_VALUES // values_per_row, _FEWEST_SAMPLED, _MOST_SAMPLED))
    batches = [each.inputs for each in even_sample(data, most, rows)]
    inputs = zip(data.signature.specs, zip(*batches, strict=True), strict=False)
    if not any(spec.dtype.is_floating and _needs_units(parts) for spec, parts in inputs):
        return {}
    tables = entering_values(inspector, data.signature, batches)
    return {layer: units for layer, table in tables.items() if (units := units_for(table))}


def _needs_units(batches: Sequence[Array]) -> bool:
    """Whether an input does, in its first batch's shape."""
    width = batches[0].shape[-1] if batches[0].ndim > 1 else 1
    tables = [x.reshape(-1, width) for x in batches if width and x.size % width == 0]
    return bool(tables and units_for(np.concatenate(tables)))


def _units_of(inspector: Inspector) -> _NetworkUnits:
    return _NetworkUnits([x.input_units for x in inspector.layers], inspector.memory.plain_units)


def _set_units(inspector: Inspector, units: _NetworkUnits) -> None:
    if units != _units_of(inspector):
        inspector.memory.plain_units = units.plain
        for layer, own in zip(inspector.layers, units.variational, strict=True):
            layer.input_units = own
        for part in private_keras.all_layers(inspector.network):
            if isinstance(part, keras.Model) and part.predict_function:  # traced without them
                part.make_predict_function(force=True)


def units_for(table: Array) -> InputUnits | None:
    """From `[rows, columns]`. A column of about unit size gets a centre of 0 and a scale of 1.

    A scale is a power of two and a centre a multiple of a quarter of it, so they give no row away.
    """
    if not len(table):
        return None
    table = np.asarray(table, float)
    center = np.median(table, axis=0)
    spread, is_known = _spread(table, center)
    is_small = (spread > 0) & (spread < _SMALL)
    if len(center) > _WIDE and is_known.any():
        # A pixel that is nearly always dark has the units of the others.
        typical = np.median(spread[is_known])
        spread = np.where(is_known, spread, np.maximum(spread, typical))
        is_small = (spread < _SMALL) & (typical < _SMALL)
    is_odd = is_small | (spread > _LARGE) | (np.abs(center) > _LARGE)
    if not is_odd.any():
        return None
    size = np.where(is_odd, np.where(spread > 0, spread, np.abs(center)), 1.0)
    if is_odd.all() and size.max() < 2 * size.min() and np.ptp(center) < size.min():
        # The steps of a series must not be rounded apart.
        center, size = (np.full_like(each, np.median(each)) for each in (center, size))
    scale = 2.0 ** np.clip(np.round(np.log2(size)), -126, 126)  # the range of float32
    center = np.where(is_odd, np.round(4 * center / scale) * scale / 4, 0.0)
    return InputUnits(center.astype(np.float32).tolist(), scale.tolist())


def _spread(table: Array, center: Array) -> tuple[Array, Array]:
    """Each column's winsorised root mean square deviation, and whether enough values show it.

    Values at the centre do not count, or a rare indicator would seem tiny.
    """
    deviations = np.sort(np.abs(table - center), axis=0)
    deviations[deviations <= 2 * np.finfo(np.float32).eps * np.abs(center)] = 0  # mere rounding
    counts = np.count_nonzero(deviations, axis=0)
    outliers = np.where(counts < FEWEST_ROWS, 0, np.ceil((1 - _INLIERS) * counts)).astype(int)
    limit = deviations[-1 - outliers, np.arange(len(center))]
    squares = np.sum(np.minimum(deviations, limit) ** 2, axis=0)
    return np.sqrt(squares / np.maximum(counts, 1)), counts >= FEWEST_ROWS
