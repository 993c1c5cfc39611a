"""Measures the units of a new network's inputs, for its first steered fit."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tfsvi._data.sources import Data
from tfsvi._data.subsets import even_sample
from tfsvi._network.entrance import free_inputs
from tfsvi._network.units import Units, all_units, load_units, set_units, units_text
from tfsvi._training.trainer import Trainer
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array

_SMALL, _LARGE = 1 / 16, 4.0  # spreads that count as unit size; the second bounds the centre too
_INLIERS = 0.98
_WIDE = 32  # columns, above which they may be pixels or other values of one kind
_FEWEST_SAMPLED, _MOST_SAMPLED, _MOST_VALUES = 32, 4096, 2**21


@contextlib.contextmanager
def standardizing_inputs(trainer: Trainer, data: Data, rows: int) -> Iterator[None]:
    """Gives the network any units that it needs, and takes them back if the fit is refused."""
    objective, network = trainer.objective, trainer.objective.inspector.network
    is_first = trainer.steering.is_on and trainer.standardizes_inputs and not objective.step.numpy()
    units = _measured(data, rows) if is_first and not all_units(network) else {}
    free = free_inputs(network, data.signature) if units else set()
    if units := {index: each for index, each in units.items() if index in free}:
        set_units(network, units)
        trainer.prepare()
    try:
        yield
    except Exception:
        if units and not objective.step.numpy():
            set_units(network, {})
        raise


def follow_chiefs_units(trainer: Trainer) -> None:
    """Follows the loading of any backup, which only the chief reads."""
    network, from_chief = trainer.objective.inspector.network, trainer.cluster.from_chief
    own = np.frombuffer(units_text(network).encode(), np.uint8).astype(float)
    size = int(from_chief(np.array([len(own)], float))[0])
    text = from_chief(np.resize(own, size)) if size else own[:0]
    load_units(network, text.astype(np.uint8).tobytes())
    trainer.prepare()


def _measured(data: Data, rows: int) -> dict[int, Units]:
    """Of each float input that is not of about unit size."""
    values_per_row = max(1, sum(each[:1].size for each in data.first.inputs))
    most = int(np.clip(_MOST_VALUES // values_per_row, _FEWEST_SAMPLED, _MOST_SAMPLED))
    sample, found = even_sample(data, most, rows), {}
    for index, spec in enumerate(data.signature.specs):
        width = spec.shape[-1] if spec.shape.rank > 1 else 1
        if sample and width and spec.dtype.is_floating:
            table = np.concatenate([batch.inputs[index].reshape(-1, width) for batch in sample])
            if len(table) and (units := units_for(table)):
                found[index] = units
    return found


def units_for(table: Array) -> Units | None:
    """From `[rows, columns]`. A column of about unit size gets a centre of 0 and a scale of 1.

    A scale is a power of two and a centre a multiple of a quarter of it, so they give no row away.
    """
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
    return Units(center.astype(np.float32).tolist(), scale.tolist())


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
