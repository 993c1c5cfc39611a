"""Split conformal prediction."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from tfsvi._network.batch import read_batch
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._utils.arguments import Array, Shape

_MARGIN = 1e-5  # keeps tied scores inside when another runtime rounds them differently


def calibrated(
    ensemble: Ensemble, x: Any, y: Any, level: float, predict: Callable[[Any], Any] | None = None
) -> Ensemble:
    """A copy whose intervals or sets cover at `level`, judged by its own outputs or `predict`'s."""
    signature = ensemble.inspector.signature_for("x", x)
    head = ensemble.head(signature)
    batch = read_batch(signature, [head], x, y)
    _require_calibratable(head.output_shape, len(batch.weights), level)
    outputs = (predict or functools.partial(chunks.predict, ensemble))(signature.pack(batch.inputs))
    scores = head.nonconformity(batch.targets[0], outputs)
    return dataclasses.replace(ensemble, level=level, threshold=_threshold(scores, level))


def _require_calibratable(output_shape: Shape, rows: int, level: float) -> None:
    if None in output_shape[1:]:
        raise ValueError(
            f"`calibrate` finds a threshold for each output, but the network's outputs have the "
            f"open shape {output_shape}. Give `keras.Input` a fixed length."
        )
    if _rank(rows, level) > rows:
        needed = math.ceil(_exact(level) / (1 - _exact(level)))
        raise ValueError(
            f"`level={level}` needs at least {needed} rows, but `x` has {rows}. Pass more held-out "
            "rows, or a lower level."
        )


def _threshold(scores: Array, level: float) -> Array:
    """For each output, a value that a new row's score stays within with probability `level`."""
    if len(places := np.argwhere(~np.isfinite(scores))):
        raise ValueError(
            f"The predictor's outputs are not finite in row {places[0, 0]} of `x`. Drop or rescale "
            "that row."
        )
    value = np.sort(scores, axis=0)[_rank(len(scores), level) - 1]
    return np.asarray(value + _MARGIN * np.abs(value), np.float32)


def _rank(rows: int, level: float) -> int:
    """The threshold's place. A new score is as likely to take any of `rows + 1` places."""
    return math.ceil((rows + 1) * _exact(level))


def _exact(level: float) -> Fraction:
    """9/10 for 0.9, whose float is a little more, and would ask for a row too many."""
    return Fraction(str(level))
