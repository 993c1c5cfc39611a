"""Split conformal prediction."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch, read_batch
from tfsvi._data.streams import Stream, in_chunks, is_stream
from tfsvi._heads import Head
from tfsvi._heads.censored import CensoredHead
from tfsvi._network.signature import Signature
from tfsvi._prediction import chunks, points
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over

_MARGIN = 1e-5  # keeps tied scores inside when another runtime rounds them differently


class _Scores(NamedTuple):
    """Each is `[rows, positions, outputs]`."""

    values: Array
    counts: Array  # or else the target is missing, or padding
    labels: Array


def probing(ensemble: Ensemble, calibration: Calibration) -> Ensemble:
    """A copy with the outputs that the scores need."""
    return dataclasses.replace(ensemble, calibration=calibration._replace(thresholds=None))


def calibrated(
    ensemble: Ensemble,
    x: Any,
    y: Any,
    calibration: Calibration,
    predict: Callable[[Any], Any] | None = None,
) -> Ensemble:
    """A copy whose intervals or sets cover. `predict` may stand in for its `probing` copy."""
    stream = Stream("x", x) if is_stream(x) else None
    signature = ensemble.inspector.signature_for("x", stream.example_inputs() if stream else x)
    heads = ensemble.heads(signature)
    _require_possible(calibration, heads, stream, y)
    predict = predict or functools.partial(chunks.predict, probing(ensemble, calibration))
    found: dict[int, list[_Scores]] = {index: [] for index in heads}
    for parts in stream or [(x, y)]:
        batch = read_batch(signature, list(heads.values()), *parts)
        outputs = predict(signature.pack(batch.inputs))
        for index, its_y, weights in zip(heads, *batch[1:], strict=True):
            own = Batch(batch.inputs, [its_y], [weights])
            found[index].append(_scores(ensemble, signature, index, own, outputs))
    # If all heads are to hold at once, each may miss only its share.
    level = Fraction(str(calibration.level))  # 9/10 for 0.9, whose float would ask for a row more
    level = 1 - (1 - level) / (len(heads) if calibration.jointly else 1)
    rows = sum(len(each.values) for each in next(iter(found.values())))
    _require_rows(rows, level, calibration.level)
    thresholds = {i: _thresholds(heads[i], found[i], level, calibration) for i in heads}
    return dataclasses.replace(ensemble, calibration=calibration._replace(thresholds=thresholds))


def _require_possible(
    calibration: Calibration, heads: dict[int, Head], stream: Stream | None, y: Any
) -> None:
    if calibration.by_class and calibration.jointly:
        raise ValueError("`by_class` and `jointly` cannot both be set. Choose one.")
    if calibration.by_class and not any(head.classifies for head in heads.values()):
        raise ValueError("`by_class` needs a classifier, but this is a regression. Leave it out.")
    if stream and (y is not None or stream.is_endless):
        raise ValueError(
            "`x` is a data set, so it must be finite, and yield (x, y). Leave `y` out, and use "
            "`x.take(n)` if it is endless."
        )


def _scores(
    ensemble: Ensemble, signature: Signature, index: int, batch: Batch, outputs: dict[str, Array]
) -> _Scores:
    head: Any = ensemble.heads(signature)[index]
    (y,), (weights,) = batch.targets, batch.weights
    if head.classifies:
        y = head.labels("y", y)
    elif isinstance(head, CensoredHead):
        y = np.concatenate([*_imputed(ensemble.narrowed(head.name), signature, batch)])
    values = head.nonconformity(y, head.summary_in(outputs))
    counts = np.broadcast_to(spread_over(weights > 0, y.ndim), y.shape)
    if len(head.output_shape) > 2:
        unpadded = np.concatenate([*_masks(ensemble, signature, index, batch)])
        counts = counts & spread_over(unpadded, y.ndim)
    if len(places := np.argwhere(~np.isfinite(values) & counts)):
        raise ValueError(
            f"The predictor's outputs are not finite in row {places[0, 0]} of `x`. Drop or rescale "
            "that row."
        )
    shape = len(y), -1, y.shape[-1] if y.ndim == len(head.output_shape) else 1
    return _Scores(*(each.reshape(shape) for each in (values, counts, y)))


def _imputed(ensemble: Ensemble, signature: Signature, batch: Batch) -> Iterator[Array]:
    """Censored targets, drawn from the model between their bounds."""
    random, targets = np.random.default_rng(points.SEED), batch.targets[0][0].size
    rows = max(points.VALUES_PER_CHUNK // (points.POINTS * targets), 1)
    for *inputs, bounds in in_chunks([*batch.inputs, *batch.targets], rows):
        members = ensemble.distributions(signature.pack(inputs))
        yield points.values_between(bounds, points.points_of(members), random)


def _masks(ensemble: Ensemble, signature: Signature, index: int, batch: Batch) -> Iterator[Array]:
    """Which positions of the outputs are no padding."""
    snapshot = ensemble.snapshots[0]
    for inputs in in_chunks(batch.inputs, ensemble.chunk_rows(signature, batch.inputs)):
        with snapshot.frozen():
            found = snapshot.inspector.outputs_at_means(signature, inputs)
        outputs = keras.tree.flatten(found)[index]
        mask = private_keras.get_mask(outputs)
        yield np.ones(len(outputs), bool) if mask is None else mask.numpy()


def _thresholds(head: Any, parts: list[_Scores], level: Fraction, asked: Calibration) -> Array:
    """They broadcast to the targets of a row, with a last axis for the classes of a classifier."""
    shape = head.target_shape()[1:]
    outputs = parts[0].values.shape[-1]
    pooled = (outputs,) if len(shape) == len(head.output_shape) - 1 else ()
    if asked.jointly:
        worst = [np.max(x.values, (1, 2), where=x.counts, initial=-np.inf) for x in parts]
        values = np.concatenate(worst)
        found = np.full((1,) * len(pooled), _fixed_threshold(values[values > -np.inf], level))
    elif asked.by_class and head.classifies:
        return _by_class(head, parts, level).reshape(*pooled, head.classes)
    elif None not in shape and all(each.counts.all() for each in parts):
        found = _fixed_threshold(np.concatenate([each.values for each in parts]), level)
        found = found.reshape(shape)
    else:
        columns = [_pooled_threshold(parts, column, level) for column in range(outputs)]
        _require_rows(min(rows for _, rows in columns), level)
        found = np.reshape([value for value, _ in columns], pooled)
    return _with_margin(found[..., None] if head.classifies else found)


def _by_class(head: Any, parts: list[_Scores], level: Fraction) -> Array:
    found = np.zeros((parts[0].values.shape[-1], head.classes))  # which every probability passes
    rare = set()
    for column, label in np.ndindex(found.shape):
        own = [x._replace(counts=x.counts & (x.labels == label)) for x in parts]
        value, rows = _pooled_threshold(own, column, level)
        if rows < _fewest_rows(level):
            rare.add(label)
        else:
            found[column, label] = value
    if rare:
        warnings.warn(
            f"`y` has fewer than {_fewest_rows(level)} rows of the classes {sorted(rare)}, so "
            "every prediction set will hold them. Pass more rows of those.",
            stacklevel=5,
        )
    return _with_margin(found)


def _fixed_threshold(scores: Array, level: Fraction) -> Array:
    """A new row's score is as likely to take any of `rows + 1` places among these."""
    _require_rows(len(scores), level)
    return np.asarray(np.sort(scores, axis=0)[math.ceil((len(scores) + 1) * level) - 1])


def _pooled_threshold(parts: list[_Scores], column: int, level: Fraction) -> tuple[float, int]:
    """One for all positions, and the rows behind it. A row's positions share one vote."""
    values, votes, rows = [], [], 0
    for part in parts:
        counts = part.counts[..., column]
        sizes = counts.sum(axis=1)
        values.append(part.values[..., column][counts])
        votes.append(np.repeat(1 / np.maximum(sizes, 1), sizes))
        rows += int(np.count_nonzero(sizes))
    if rows < _fewest_rows(level):
        return math.inf, rows
    order = np.argsort(scores := np.concatenate(values))
    place = np.searchsorted(
        np.cumsum(np.concatenate(votes)[order]), float((rows + 1) * level) - 1e-6
    )
    return float(scores[order[min(int(place), len(order) - 1)]]), rows


def _fewest_rows(level: Fraction) -> int:
    return math.ceil(level / (1 - level))


def _require_rows(rows: int, level: Fraction, asked: float | None = None) -> None:
    if rows < (needed := _fewest_rows(level)):
        raise ValueError(
            f"`level={asked or float(level):g}` needs at least {needed} rows, but `x` has {rows}. "
            "Pass more held-out rows, or a lower level."
        )


def _with_margin(values: Array) -> Array:
    return np.asarray(values + _MARGIN * np.abs(values), np.float32)
