"""Finds the distances behind `novelty`, and their scale on rows that were left out."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._refinement.fitting.judging import Roles
from tfsvi._refinement.novelty import (
    Distance,
    Novelty,
    Scaling,
    View,
    is_sequence,
    with_tokens_summarized,
)
from tfsvi._utils.anonymity import FEWEST_ROWS, group_moments
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import column_scales, principal_axes

_VALUES_PER_FEATURE = 48  # that a file may hold for novelty, for each of the refinement's `rank`
_MOST_CENTERS, _ROWS_PER_CENTER = 128, 8
_FOLDS, _SCORED_ROWS = 8, 1500
_OFFSET = 2.0  # standard deviations below the typical row, from which a distance counts
_SHARES = np.concatenate([np.linspace(0, 0.9, 19), [0.925, 0.95, 0.975, 0.99, 0.997]])


def fitted_novelty(views: Sequence[View], roles: Roles, rank: int) -> Novelty:
    """From distinct rows in a random order. Each fold of groups is scored by the other folds."""
    budget, count = _VALUES_PER_FEATURE * rank, len(roles.groups)
    _, firsts, numbers = np.unique(roles.groups, return_index=True, return_inverse=True)
    folds = np.argsort(np.argsort(firsts))[numbers] if len(firsts) > 1 else np.arange(count)
    folds = folds % _FOLDS

    def fitted(rows: Array) -> tuple[Novelty, list[View]]:
        """One without a scale, and all the rows as it sees them."""
        tokens = [view.values[rows] for view in views if view.kind == "tokens"]
        surprisals = [token_surprisals(each, budget // 4 // len(tokens)) for each in tokens]
        tensors = [view._replace(values=tf.constant(view.values)) for view in views]
        seen = with_tokens_summarized(tensors, surprisals)
        share = (budget - sum(map(len, surprisals))) // len(seen)
        most = min(_MOST_CENTERS, rank, -(-count // _ROWS_PER_CENTER))
        distances = [_distance(view, rows, share, most) for view in seen]
        ones = np.ones(len(seen))
        return Novelty(surprisals, distances, ones, ones, ones, _SHARES, _SHARES, ones), seen

    left_out: list[Array] = []
    for fold in np.unique(folds):
        if sum(map(len, left_out)) < _SCORED_ROWS:
            novelty, seen = fitted(np.flatnonzero(folds != fold))
            rows = [view._replace(values=view.values[folds == fold]) for view in seen]
            left_out.append(novelty.measure(rows).distances.numpy())
    measured, (novelty, seen) = np.concatenate(left_out), fitted(np.arange(count))
    is_fresh = roles.is_fresh[np.argsort(folds, kind="stable")[: len(measured)]]
    return _calibrated(novelty, seen, _as_if_fresh(measured, is_fresh, seen), count)


def _as_if_fresh(measured: Array, is_fresh: Array, views: Sequence[View]) -> Array:
    """A hidden layer has drawn together the rows that trained it, so their distances grow."""
    if is_fresh.all() or not is_fresh.any():
        return measured
    logs = np.log(measured)
    gaps = np.maximum(logs[is_fresh].mean(axis=0) - logs[~is_fresh].mean(axis=0), 0)
    return measured * np.exp(np.outer(~is_fresh, gaps * [x.kind == "hidden" for x in views]))


def token_surprisals(tokens: Array, most: int) -> Array:
    """-log(frequency) of each token below `most`, and last of all others. Rare ones are alike."""
    found = tokens[tokens > 0] if is_sequence(tokens) else tokens.ravel()
    size = int(min(found.max(initial=0) + 1, most))
    counts = np.bincount(np.clip(found, 0, size).astype(int), minlength=size + 1).astype(float)
    counts[size] /= max(len(np.unique(found[found >= size])), 1)
    return -np.log(np.where(counts < FEWEST_ROWS, 1, counts) / max(found.size, 1))


def _calibrated(novelty: Novelty, views: Sequence[View], measured: Array, count: int) -> Novelty:
    """`measured` are the distances of rows that were left out, of `count` in all."""
    logs = np.log(measured)
    weights = np.sqrt([1 + (view.kind in ("hidden", "text")) for view in views])
    slopes = weights / np.maximum(logs.std(axis=0), 0.25)
    # Few rows say little about where they end, and no edge is nearer than a fifth of the spread.
    edges = np.maximum((1.2 + 60 / count) * np.quantile(measured, 0.99, axis=0), 0.05)
    novelty = dataclasses.replace(
        novelty,
        typical=np.exp(logs.mean(axis=0)),
        slopes=slopes,
        intercepts=weights * _OFFSET - slopes * logs.mean(axis=0),
        # An embedding has its own doubt of a new item.
        reaches=np.where([view.kind == "items" for view in views], 0, 1 / edges),
    )
    knots = np.quantile(novelty.score(tf.constant(measured)), _SHARES, method="weibull")
    # Rows that tie with a knot, as repeated ones do, stay below its ramp.
    knots = np.maximum.accumulate(knots - (steps := 0.02 * np.arange(len(knots)))) + steps + 0.01
    knots = np.concatenate([knots, knots[-1] * np.array([1.5, 3, 10, 30])])  # so far rows rank too
    shares = np.concatenate([_SHARES, [0.999, 0.9997, 0.9999, 1]])
    return dataclasses.replace(novelty, knots=knots, shares=shares)


def _distance(view: View, rows: Array, budget: int, most_centers: int) -> Distance:
    """Of these `rows`, in about `budget` numbers."""
    scaling, has_columns = _scaling(view, rows, budget), view.kind not in ("channels", "hidden")
    columns = scaling(tf.gather(view.values, rows)).numpy()
    width = columns.shape[1]
    count = max((budget - (2 + 2 * has_columns) * width) // (width + most_centers), 1)
    variances, axes = principal_axes(columns, count)
    # Halfway to whitening: the small directions tell much, but are also the noisiest.
    stretches = (variances / max(variances.mean(), 1e-6) + 1e-3) ** -0.25
    unexplained = np.sum(columns.var(axis=0)) - variances.sum()
    # A view that never varies must not magnify float32's rounding.
    stretches /= np.sqrt(max(stretches**2 @ variances + stretches[-1] ** 2 * unexplained, 0.01))
    centers, *_ = group_moments(columns @ (axes * stretches), most_centers)
    ranges = None
    if has_columns:  # to half a spread, which gives no row's own extreme away
        ranges = np.array([np.floor(2 * columns.min(axis=0)), np.ceil(2 * columns.max(axis=0))]) / 2
    explained = stretches**-2 if len(variances) < width else None
    return Distance(scaling, axes * stretches, explained, stretches[-1] ** 2, centers, ranges, 1e-4)


def _scaling(view: View, rows: Array, budget: int) -> Scaling:
    """Columns that mean something alone each get a spread of 1, and others do on average."""
    values, is_learned = tf.gather(view.values, rows), view.kind in ("channels", "hidden")
    stride = -(-6 * values.shape[1] // budget)  # a column takes at least this many numbers
    takes_roots = is_learned and bool(np.all(view.values >= 0))
    scaling = Scaling(stride, takes_roots, view.kind == "hidden", np.zeros(1), np.ones(1))
    columns = scaling(values).numpy()
    scales = column_scales(columns)
    if is_learned:
        scales = np.sqrt([max(columns.var(axis=0).mean(), 1e-6 * np.mean(columns**2), 1e-30)])
    return dataclasses.replace(scaling, center=columns.mean(axis=0), factors=1 / scales)
