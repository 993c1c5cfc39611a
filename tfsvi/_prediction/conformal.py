"""Split conformal prediction: scores held-out rows, and finds each head's threshold on them.

A new row's score is as likely to take any of the n + 1 places among those of n rows like it. So it
is at most the ceil((n + 1) * level)-th smallest with a probability of at least `level`. That
holds within any group of rows too, by the group's own scores (Mondrian conformal prediction).
"""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._data.batch import in_chunks, read_batch
from tfsvi._data.streams import Stream, stream_of
from tfsvi._heads import CategoricalHead, CensoredHead, Head
from tfsvi._heads.base import Summary
from tfsvi._network.signature import Signature
from tfsvi._prediction import chunks, points
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.groups import Groups, grouped_by
from tfsvi._prediction.mixture import VALUES_PER_CHUNK
from tfsvi._utils.anonymity import FEWEST_ROWS
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over

_MARGIN = 1e-5  # keeps tied scores inside when another runtime rounds them differently


def probing(ensemble: Ensemble, calibration: Calibration) -> Ensemble:
    """A copy with the outputs that the scores need."""
    return dataclasses.replace(ensemble, calibration=calibration._replace(thresholds=None))


def calibrated(
    ensemble: Ensemble,
    x: Any,
    y: Any,
    calibration: Calibration,
    predict: Callable[[Any], Any] | None = None,
    *,
    by: Any = None,
) -> Ensemble:
    """A copy whose intervals or sets cover. `predict` may stand in for its `probing` copy."""
    stream = stream_of("x", x)
    signature = ensemble.inspector.signature_for("x", stream.example_inputs() if stream else x)
    heads = ensemble.heads(signature)
    _require_possible(calibration, list(heads.values()), stream, y)
    if by is not None:
        named = signature if stream else signature.with_columns_of("x", x, None)
        calibration = grouped_by(calibration, by, named)
    groups = Groups(signature, calibration) if calibration.by else None
    predict = predict or functools.partial(chunks.predict, probing(ensemble, calibration))

    scorers = [_scorer_of(head)(ensemble, signature, index) for index, head in heads.items()]
    rows, keys = 0, []
    for parts in stream or [(x, y)]:
        batch = read_batch(signature, list(heads.values()), *parts)
        if groups:
            groups.require_levels(batch.inputs)
            keys.append(groups.keys(batch.inputs).numpy()[:, 0])
        outputs = predict(signature.pack(batch.inputs))
        for scorer, targets, weights in zip(scorers, batch.targets, batch.weights, strict=True):
            scorer.add(batch.inputs, targets, weights, outputs)
        rows += batch.size

    level = Fraction(str(calibration.level))  # 9/10 for 0.9, whose float would ask for a row more
    if calibration.jointly:  # then each head may miss only its share
        level = 1 - (1 - level) / len(heads)
    _require_rows(rows, level, calibration.level)
    if groups:
        calibration = calibration._replace(groups=_large_groups(groups, keys, level))
        groups = Groups(signature, calibration)
    found = {
        x.index: x.by_group(level, groups, keys) if groups else x.thresholds(level, calibration)
        for x in scorers
    }
    found = {index: _with_margin(each) for index, each in found.items()}
    return dataclasses.replace(ensemble, calibration=calibration._replace(thresholds=found))


class _Scores(NamedTuple):
    """Of one batch. Each is `[rows, positions, columns]`."""

    values: Array
    counts: Array  # or else the target is missing, or padding
    targets: Array


class _Scorer:
    """Collects the scores of one head, batch by batch."""

    def __init__(self, ensemble: Ensemble, signature: Signature, index: int) -> None:
        self.ensemble, self.signature, self.index = ensemble, signature, index
        self.head = ensemble.heads(signature)[index]
        self.batches: list[_Scores] = []

    def add(self, inputs: Sequence[Array], y: Array, weights: Array, outputs: Summary) -> None:
        y, rank = self.single_values(inputs, y), len(self.head.output_shape)
        values = self.head.nonconformity(y, self.head.summary_in(outputs))
        counts = np.broadcast_to(spread_over(weights > 0, y.ndim), y.shape)
        if rank > 2:
            counts = counts & spread_over(np.concatenate([*self._unpadded(inputs)]), y.ndim)
        overflows = np.argwhere(~np.isfinite(values) & counts)
        if len(overflows):
            raise ValueError(
                f"The predictor's outputs are not finite in row {overflows[0, 0]} of `x`. Drop or "
                "rescale that row."
            )
        shape = len(y), -1, y.shape[-1] if y.ndim == rank else 1
        self.batches.append(_Scores(*(each.reshape(shape) for each in (values, counts, y))))

    def single_values(self, inputs: Sequence[Array], y: Array) -> Array:
        """One for each target."""
        return y

    def thresholds(self, level: Fraction, asked: Calibration) -> Array:
        """They broadcast to the targets of a row."""
        if asked.jointly:  # by each row's worst score
            scores = (np.where(each.counts, each.values, -np.inf) for each in self.batches)
            worst = np.concatenate([each.max(axis=(1, 2), initial=-np.inf) for each in scores])
            return np.full((1,) * len(self.pooled_shape), _by_rank(worst[worst > -np.inf], level))
        shape = self.head.target_shape()[1:]
        if None not in shape and all(each.counts.all() for each in self.batches):
            values = np.concatenate([each.values for each in self.batches])
            return _by_rank(values, level).reshape(shape)
        columns = range(self.batches[0].values.shape[-1])
        found, rows = zip(*(_pooled(self.batches, x, level) for x in columns), strict=True)
        _require_rows(min(rows), level)
        return np.reshape(found, self.pooled_shape)

    def by_group(self, level: Fraction, groups: Groups, keys: Sequence[Array]) -> Array:
        """Each group's `thresholds`, along the axis of the rows. `keys` are by batch."""
        found, own, asked = [], copy.copy(self), groups.calibration
        for key in asked.groups:
            pairs = zip(self.batches, keys, strict=True)
            own.batches = [_Scores(*(x[its == key] for x in scores)) for scores, its in pairs]
            try:
                found.append(own.thresholds(level, asked))
            except ValueError as error:  # as some targets are missing
                raise ValueError(f"Where {asked.by!r} is {groups.label(key)!r}: {error}") from None
        rank = len(self.head.target_shape()) + isinstance(self.head, CategoricalHead)
        return np.concatenate(np.broadcast_arrays(*(np.array(x, ndmin=rank) for x in found)))

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        """Of thresholds that all positions share: one for each column, if the targets have any."""
        has_columns = len(self.head.target_shape()) == len(self.head.output_shape)
        return self.batches[0].values.shape[-1:] if has_columns else ()

    def _unpadded(self, inputs: Sequence[Array]) -> Iterator[Array]:
        """For each chunk of rows, which positions of the outputs are no padding."""
        snapshot = self.ensemble.snapshots[0]
        for chunk in in_chunks(inputs, self.ensemble.chunk_rows(self.signature, inputs)):
            with snapshot.frozen():
                found = snapshot.inspector.outputs_at_means(self.signature, chunk)
            outputs = keras.tree.flatten(found)[self.index]
            mask = private_keras.get_mask(outputs)
            yield np.ones(len(outputs), bool) if mask is None else mask.numpy()


class _CensoredScorer(_Scorer):
    def single_values(self, inputs: Sequence[Array], y: Array) -> Array:
        """Each is drawn from the model, between the target's bounds."""
        alone, random = self.ensemble.narrowed(self.head.name), np.random.default_rng(points.SEED)
        rows = max(VALUES_PER_CHUNK // (points.POINTS * y[0].size), 1)
        parts = []
        for *chunk, bounds in in_chunks([*inputs, y], rows):
            members = alone.distributions(self.signature.pack(chunk))
            parts.append(points.values_between(bounds, points.points_of(members), random))
        return np.concatenate(parts)


class _LabelScorer(_Scorer):
    head: CategoricalHead

    def single_values(self, inputs: Sequence[Array], y: Array) -> Array:
        return self.head.labels("y", y)

    def thresholds(self, level: Fraction, asked: Calibration) -> Array:
        """They have a last axis for the classes. With `by_class`, each is from its own rows."""
        if not asked.by_class:
            return super().thresholds(level, asked)[..., None]
        found, rare = np.zeros((self.batches[0].values.shape[-1], self.head.classes)), set()
        for column, label in np.ndindex(found.shape):
            own = [x._replace(counts=x.counts & (x.targets == label)) for x in self.batches]
            value, rows = _pooled(own, column, level)
            if rows < _fewest_rows(level):
                rare.add(label)  # whose threshold stays 0, which every probability passes
            else:
                found[column, label] = value
        if rare:
            warnings.warn(
                f"`y` has fewer than {_fewest_rows(level)} rows of the classes {sorted(rare)}, "
                "so every prediction set will hold them. Pass more rows of those.",
                stacklevel=4,
            )
        return found.reshape(*self.pooled_shape, self.head.classes)


def _scorer_of(head: Head) -> type[_Scorer]:
    if isinstance(head, CategoricalHead):
        return _LabelScorer
    return _CensoredScorer if isinstance(head, CensoredHead) else _Scorer


def _by_rank(values: Array, level: Fraction) -> Array:
    """The threshold along the first axis."""
    _require_rows(len(values), level)
    return np.asarray(np.sort(values, axis=0)[math.ceil((len(values) + 1) * level) - 1])


def _pooled(batches: Sequence[_Scores], column: int, level: Fraction) -> tuple[float, int]:
    """A threshold for all positions, and the rows behind it. A row's positions share one vote."""
    values = np.concatenate([x.values[..., column][x.counts[..., column]] for x in batches])
    sizes = np.concatenate([x.counts[..., column].sum(axis=1) for x in batches])
    sizes = sizes[sizes > 0]
    if len(sizes) < _fewest_rows(level):
        return math.inf, len(sizes)
    order, votes = np.argsort(values), np.repeat(1 / sizes, sizes)
    place = np.searchsorted(np.cumsum(votes[order]), float((len(sizes) + 1) * level) - 1e-6)
    return float(values[order[min(int(place), len(order) - 1)]]), len(sizes)


def _fewest_rows(level: Fraction) -> int:
    return math.ceil(level / (1 - level))


def _require_rows(rows: int, level: Fraction, asked: float | None = None) -> None:
    if rows < _fewest_rows(level):
        raise ValueError(
            f"`level={asked or float(level):g}` needs at least {_fewest_rows(level)} rows, but `x` "
            f"has {rows}. Pass more held-out rows, or a lower level."
        )


def _large_groups(groups: Groups, keys: Sequence[Array], level: Fraction) -> tuple[Any, ...]:
    """The distinct keys. Files hold them, so even at a low level each needs `FEWEST_ROWS`."""
    found, counts = np.unique(np.concatenate(keys), return_counts=True)
    fewest, asked = max(_fewest_rows(level), FEWEST_ROWS), groups.calibration
    pairs = zip(found.tolist(), counts.tolist(), strict=True)
    if small := {groups.label(key): count for key, count in pairs if count < fewest}:
        raise ValueError(
            f"`by={asked.by!r}` needs at least {fewest} rows of each group at `level="
            f"{asked.level:g}`, but {len(small)} of {len(found)} have fewer: {small!s:.200}. Pass "
            "more rows of those, merge them into one group, or choose a column of fewer values."
        )
    return tuple(found.tolist())


def _require_possible(asked: Calibration, heads: list[Head], stream: Stream | None, y: Any) -> None:
    if asked.by_class and asked.jointly:
        raise ValueError("`by_class` and `jointly` cannot both be set. Choose one.")
    if asked.by_class and not any(isinstance(head, CategoricalHead) for head in heads):
        raise ValueError("`by_class` needs a classifier, but this is a regression. Leave it out.")
    if stream and (y is not None or stream.is_endless):
        raise ValueError(
            "`x` is a data set, so it must be finite, and yield (x, y). Leave `y` out, and use "
            "`x.take(n)` if it is endless."
        )


def _with_margin(values: Array) -> Array:
    return np.asarray(values + _MARGIN * np.abs(values), np.float32)
