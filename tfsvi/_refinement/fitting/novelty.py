"""Finds the distances behind `novelty`, and their scale on rows that were left out."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfsvi._refinement.fitting.cross_validation import Folds
from tfsvi._refinement.novelty import Distance, Novelty, Scaling, score
from tfsvi._refinement.views import VIEWS, View, is_sequence, token_views
from tfsvi._utils.anonymity import FEWEST_ROWS, group_means
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import column_scales, principal_axes

_VALUES_PER_FEATURE = 48  # that a file may hold for novelty, for each of the refinement's `rank`
_MOST_CENTERS, _ROWS_PER_CENTER = 128, 8
_FOLDS, _SCORED_ROWS = 8, 1500
_OFFSET = 2.0  # standard deviations below the typical row, from which a distance counts
_SHARES = np.concatenate([np.linspace(0, 0.9, 19), [0.925, 0.95, 0.975, 0.99, 0.997]])
_BEYOND = {1.5: 0.999, 3: 0.9997, 10: 0.9999, 30: 1}  # by multiples of the last knot


def fit_novelty(
    activations: Mapping[str, Array], tokens: Sequence[Array], folds: Folds, rank: int
) -> Novelty:
    """From distinct rows in a random order. The scale is by k-fold cross-validation on groups."""
    budget, count = _VALUES_PER_FEATURE * rank, len(folds.groups)
    most_centers = min(_MOST_CENTERS, rank, -(-count // _ROWS_PER_CENTER))
    fold_of = (folds.renumbered().groups if np.ptp(folds.groups) else np.arange(count)) % _FOLDS

    def fitted(rows: Array) -> tuple[list[Array], list[Distance], dict[str, Array]]:
        """The tokens' surprisals and the distances from these rows, and the views of all rows."""
        tables = [_surprisals(each[rows], budget // 4 // len(tokens)) for each in tokens]
        summaries = token_views(tokens, tables, tf.float64)
        views = {**activations, **{name: each.numpy() for name, each in summaries.items()}}
        share = (budget - sum(map(len, tables))) // len(views)
        distances = [_distance(name, x, rows, share, most_centers) for name, x in views.items()]
        return tables, distances, views

    left_out: list[Array] = []
    for fold in np.unique(fold_of):
        if sum(map(len, left_out)) < _SCORED_ROWS:
            _, distances, views = fitted(fold_of != fold)
            measures = [each(tf.constant(views[each.view][fold_of == fold])) for each in distances]
            left_out.append(np.hstack([each.with_excess for each in measures]))
    measured, (tables, distances, _) = np.concatenate(left_out), fitted(np.ones(count, bool))
    is_fresh = folds.is_fresh[np.argsort(fold_of, kind="stable")[: len(measured)]]
    return _calibrated(tables, distances, measured, is_fresh, count)


def _surprisals(tokens: Array, most: int) -> Array:
    """-log(frequency) of each token below `most`, and last of all others. Rare ones are alike."""
    found = tokens[tokens > 0] if is_sequence(tokens) else tokens.ravel()
    size = int(min(found.max(initial=0) + 1, most))
    counts = np.bincount(np.clip(found, 0, size).astype(int), minlength=size + 1).astype(float)
    counts[size] /= max(len(np.unique(found[found >= size])), 1)
    return -np.log(np.where(counts < FEWEST_ROWS, 1, counts) / max(found.size, 1))


def _calibrated(
    tables: list[Array], distances: list[Distance], measured: Array, is_fresh: Array, count: int
) -> Novelty:
    """`measured` are the distances of rows that were left out, of `count` in all."""
    views, logs = [VIEWS[each.view] for each in distances], np.log(measured)
    if is_fresh.any() and not is_fresh.all():  # training has drawn its own rows together
        gaps = np.maximum(logs[is_fresh].mean(axis=0) - logs[~is_fresh].mean(axis=0), 0)
        logs[~is_fresh] += np.where([each.favours_trained_rows for each in views], gaps, 0)
    measured, weights = np.exp(logs), np.sqrt([each.weight for each in views])
    slopes = weights / np.maximum(logs.std(axis=0), 0.25)
    intercepts = weights * _OFFSET - slopes * logs.mean(axis=0)

    knots = np.quantile(score(tf.constant(measured), slopes, intercepts), _SHARES, method="weibull")
    steps = 0.02 * np.arange(len(knots))  # so rows that tie with a knot stay below its ramp
    knots = np.maximum.accumulate(knots - steps) + steps + 0.01
    # Few rows say little about where they end, and no edge is nearer than a fifth of the spread.
    edges = np.maximum((1.2 + 60 / count) * np.quantile(measured, 0.99, axis=0), 0.05)
    return Novelty(
        surprisals=tables,
        distances=distances,
        typical=np.exp(logs.mean(axis=0)),
        slopes=slopes,
        intercepts=intercepts,
        knots=np.r_[knots, knots[-1] * np.array([*_BEYOND])],
        shares=np.r_[_SHARES, [*_BEYOND.values()]],
        reaches=np.where([each.fades_corrections for each in views], 1 / edges, 0),
    )


def _distance(name: str, values: Array, rows: Array, budget: int, most_centers: int) -> Distance:
    """From these `rows` of a view's values, in about `budget` numbers."""
    view = VIEWS[name]
    scaling = _scaling(view, values, rows, budget)
    columns = scaling(tf.constant(values[rows])).numpy()
    width, per_column, ranges = columns.shape[1], 2, None
    if not view.is_learned:  # to half a spread, which gives no row's own extreme away
        ends = np.floor(2 * columns.min(axis=0)), np.ceil(2 * columns.max(axis=0))
        per_column, ranges = 4, np.array(ends) / 2
    count = max((budget - per_column * width) // (width + most_centers), 1)
    variances, axes = principal_axes(columns, count)
    # Halfway to whitening: the small directions tell much, but are also the noisiest.
    stretches = (variances / max(variances.mean(), 1e-6) + 1e-3) ** -0.25
    unexplained = np.sum(columns.var(axis=0)) - variances.sum()
    # A view that never varies must not magnify float32's rounding.
    stretches /= np.sqrt(max(stretches**2 @ variances + stretches[-1] ** 2 * unexplained, 0.01))
    centers = group_means(columns @ (axes * stretches), most_centers)
    explained = stretches**-2 if len(variances) < width else None
    return Distance(name, scaling, axes * stretches, explained, stretches[-1] ** 2, centers, ranges)


def _scaling(view: View, values: Array, rows: Array, budget: int) -> Scaling:
    """Columns that mean something alone each get a spread of 1, and learned ones do on average."""
    stride = -(-6 * values.shape[1] // budget)  # a column takes at least this many numbers
    takes_roots = view.is_learned and bool(np.all(values >= 0))
    scaling = Scaling(stride, takes_roots, view.is_direction, np.zeros(1), np.ones(1))
    columns = scaling(tf.constant(values[rows])).numpy()
    if view.is_learned:
        scales = np.sqrt([max(columns.var(axis=0).mean(), 1e-6 * np.mean(columns**2), 1e-30)])
    else:
        scales = column_scales(columns)
    return dataclasses.replace(scaling, center=columns.mean(axis=0), factors=1 / scales)
