"""Measures the units of what a network's first layers receive, before its first steered fit.

A variational layer then standardises its own inputs. For a plain one, see `plain_entrances`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._data.sources import Data
from tfsvi._data.subsets import even_sample
from tfsvi._network.entrance import affine_weights, entering_values, is_untrained
from tfsvi._saving import records
from tfsvi._training.plain_entrances import plain_entrances
from tfsvi._training.trainer import Trainer
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._inputs import InputUnits

_SMALL, _LARGE = 1 / 16, 4.0  # spreads that count as unit size; the second bounds the centre too
_INLIERS = 0.98
_WIDE = 32  # columns, above which they may be pixels or other values of one kind
_FEWEST_SAMPLED, _MOST_SAMPLED, _MOST_VALUES = 32, 4096, 2**21


class _NetworkUnits(NamedTuple):
    variational: list[InputUnits | None]  # for each of `Inspector.layers`
    plain: dict[int, InputUnits]  # as in `Memory`


@contextlib.contextmanager
def standardizing_inputs(trainer: Trainer, data: Data, rows: int) -> Iterator[None]:
    """Gives the layers any units that they need, and takes them back if the fit is refused."""
    step = trainer.objective.step
    is_first = trainer.steering.is_on and trainer.standardizes_inputs and not step.numpy()
    if not (is_first and (measured := _measured(trainer, data, rows))):
        yield
        return
    before, known = _units_of(trainer), plain_entrances(trainer.inspector)
    _set_units(trainer, _with_measured(trainer, before, measured))
    # The initial weights of a plain layer are meant for inputs of unit size.
    new = [x for x in plain_entrances(trainer.inspector)[len(known) :] if is_untrained(x.bias)]
    initial = [(x, x.numpy()) for each in new for x in (each.kernel, each.bias)]
    for each in new:
        each.to_raw()
    try:
        yield
    except Exception:
        if not step.numpy():
            _set_units(trainer, before)
            for variable, value in initial:
                variable.assign(value)
        raise


def follow_chiefs_units(trainer: Trainer) -> None:
    """Follows the loading of any backup, which only the chief reads."""
    own = records.as_array(records.to_bytes(_units_of(trainer))).astype(float)
    size = int(trainer.cluster.from_chief(np.array([len(own)], float))[0])
    content = trainer.cluster.from_chief(np.resize(own, size)).astype(np.uint8).tobytes()
    _set_units(trainer, records.from_bytes(content, [_NetworkUnits, InputUnits]))


def _measured(trainer: Trainer, data: Data, rows: int) -> dict[keras.Layer, InputUnits]:
    """Nothing is run unless some of the data's own columns are far from unit size."""
    values_per_row = max(1, sum(each[:1].size for each in data.first.inputs))
    most = int(np.clip(_MOST_VALUES // values_per_row, _FEWEST_SAMPLED, _MOST_SAMPLED))
    batches = [each.inputs for each in even_sample(data, most, rows)]
    inputs = zip(data.signature.specs, zip(*batches, strict=True), strict=False)
    if not any(spec.dtype.is_floating and _needs_units(parts) for spec, parts in inputs):
        return {}
    tables = entering_values(trainer.inspector, data.signature, batches)
    return {layer: units for layer, table in tables.items() if (units := units_for(table))}


def _needs_units(batches: Sequence[Array]) -> bool:
    """Whether an input does, in its first batch's shape."""
    width = batches[0].shape[-1] if batches[0].ndim > 1 else 1
    tables = [x.reshape(-1, width) for x in batches if width and x.size % width == 0]
    return bool(tables and units_for(np.concatenate(tables)))


def _with_measured(
    trainer: Trainer, known: _NetworkUnits, measured: dict[keras.Layer, InputUnits]
) -> _NetworkUnits:
    layers, plain = trainer.inspector.layers, dict(known.plain)
    places = {id(x): at for at, (x, _) in enumerate(affine_weights(trainer.inspector.network))}
    for layer, units in measured.items():
        for kernel, _ in () if isinstance(layer, VariationalLayer) else affine_weights(layer):
            # A grouped convolution's kernel has fewer columns, and LoRA's is no variable.
            if id(kernel) in places and kernel.shape[-2] == len(units.scale):
                plain.setdefault(places[id(kernel)], units)
    return _NetworkUnits([measured.get(each, each.input_units) for each in layers], plain)


def _units_of(trainer: Trainer) -> _NetworkUnits:
    variational = [layer.input_units for layer in trainer.inspector.layers]
    return _NetworkUnits(variational, trainer.state.memory.plain_units)


def _set_units(trainer: Trainer, units: _NetworkUnits) -> None:
    if units != _units_of(trainer):
        trainer.state.memory.plain_units = units.plain
        for layer, own in zip(trainer.inspector.layers, units.variational, strict=True):
            layer.input_units = own
        for part in private_keras.all_layers(trainer.inspector.network):
            if isinstance(part, keras.Model) and part.predict_function:  # traced without them
                part.make_predict_function(force=True)
    trainer.prepare()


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
