"""Finds the distances behind `novelty`, and their scale on rows that were left out."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._refinement.novelty import Distance, Novelty, prepared
from tfsvi._refinement.readings import View, column_scales, principal_axes
from tfsvi._utils.anonymity import group_moments, on_grid
from tfsvi._utils.arguments import Array

_CENTERS, _AXES = 128, 64
_ROWS_PER_CENTER = 8  # at least, so that few groups merge, and a fold has as many as all the rows
_FOLDS, _SCORED_ROWS = 8, 1500
_OFFSET = 2.0  # standard deviations below the typical row, from which a distance counts
_WEIGHTS = {"inputs": 1.0, "channels": 1.0, "hidden": 2.0}
_SHARES = np.concatenate([np.linspace(0, 0.9, 19), [0.925, 0.95, 0.975, 0.99, 0.997]])
_FARTHER = np.array([1.5, 3, 10, 30])  # times the last of those scores, so that far rows rank too


def fitted_novelty(views: Sequence[View], rank: int) -> Novelty:
    """From a sample in a random order. Each fold is scored by distances fitted on the others."""
    count = len(views[0].values)
    fitted = functools.partial(_fitted, rank=rank, most=-(-count // _ROWS_PER_CENTER))
    left_out: list[Array] = []
    for fold in np.array_split(np.arange(count), min(_FOLDS, count)):
        if sum(map(len, left_out)) < _SCORED_ROWS:
            fits = [fitted(view, np.delete(view.values, fold, axis=0)) for view in views]
            pairs = zip(fits, views, strict=True)
            left_out.append(np.hstack([fit(tf.constant(view.values[fold])) for fit, view in pairs]))
    measured, distances = np.concatenate(left_out), [fitted(v, v.values) for v in views]

    logs, weights = np.log(measured), np.sqrt([_WEIGHTS[view.kind] for view in views])
    slopes = weights / np.maximum(logs.std(axis=0), 0.25)
    intercepts = weights * _OFFSET - slopes * logs.mean(axis=0)
    # The data's edge is no nearer than a fifth of its spread, however dense it is.
    sizes = [0.05 * np.mean(np.sum(each.centers**2, axis=-1)) for each in distances]
    margin = 1.2 + 60 / count  # few rows say little about where they end
    edges = np.maximum(margin * np.quantile(measured, 0.99, axis=0), sizes)
    novelty = Novelty(distances, slopes, intercepts, _SHARES, _SHARES, edges)
    knots = np.quantile(novelty.score(tf.constant(measured)), _SHARES, method="weibull")
    # Rows that tie with a knot, as repeated ones do, stay below its ramp.
    knots = np.maximum.accumulate(knots - (steps := 0.02 * np.arange(len(knots)))) + steps + 0.01
    knots = np.concatenate([knots, knots[-1] * _FARTHER])
    shares = np.concatenate([_SHARES, [0.999, 0.9997, 0.9999, 1]])
    return dataclasses.replace(novelty, knots=knots, shares=shares)


def with_familiar_rows(novelty: Novelty, views: Sequence[View], rank: int) -> tuple[Novelty, bool]:
    """Adds a centre near each row that is far from all, and says whether there was room."""
    distances, has_room = [], True
    # Half a standard deviation above the typical row.
    weights = np.sqrt([_WEIGHTS[view.kind] for view in views])
    limits = np.exp((weights * (_OFFSET + 0.5) - novelty.intercepts) / novelty.slopes)
    for distance, view, limit in zip(novelty.distances, views, limits, strict=True):
        placed = distance.coordinates(tf.constant(view.values))
        coordinates, length = map(np.asarray, placed)
        outside = length[:, 0] - np.sum(coordinates**2, axis=-1)
        far, added = distance.from_coordinates(*placed).numpy()[:, 0], list[int]()
        limit = max(limit, 2 * distance.floor)
        # The coarsest grid on which each row is within the limit of its cell's middle.
        cells = on_grid(coordinates, 2 * np.sqrt((limit - distance.floor) / coordinates.shape[1]))
        while far.max() > limit:
            if len(distance.centers) + len(added) >= min(4 * _CENTERS, 2 * rank):
                has_room &= bool(far.max() < 4 * limit)
                break
            added.append(row := far.argmax())
            away = np.sum((coordinates - cells[row]) ** 2, axis=-1) + outside - outside[row]
            far = np.minimum(far, away)
        centers = np.concatenate([distance.centers, cells[added]])
        offsets = np.concatenate([distance.offsets, -outside[added]])
        distances.append(dataclasses.replace(distance, centers=centers, offsets=offsets))
    return dataclasses.replace(novelty, distances=distances), has_room


def _fitted(view: View, values: Array, rank: int, most: int) -> Distance:
    """With at `most` this many centres."""
    takes_roots = view.kind != "inputs" and bool((view.values >= 0).all())
    is_direction = view.kind == "hidden"
    values = prepared(tf.constant(values), takes_roots, is_direction).numpy()
    center = values.mean(axis=0)
    scales = column_scales(values) if view.kind == "inputs" else np.ones(len(center))
    variances, axes = principal_axes((values - center) / scales, min(_AXES, rank))
    typical = max(variances.mean(), 1e-6 * np.mean((values / scales) ** 2), 1e-30)
    # Halfway to whitening: the small directions tell much, but are also the noisiest.
    stretches = (variances / typical + 1e-3) ** -0.25 / np.sqrt(typical)
    axes = axes * stretches / scales[:, None]
    coordinates = (values - center) @ axes
    centers, *_ = group_moments(coordinates, min(_CENTERS, rank, most))
    floor = 1e-4 * max(np.mean(np.sum(coordinates**2, axis=-1)), 1)
    offsets = np.zeros(len(centers))
    distance = Distance(
        takes_roots, is_direction, center, axes, None, None, centers, offsets, floor
    )
    if len(variances) == len(center):
        return distance
    explained = (stretches[-1] / stretches[:, None]) ** 2
    return dataclasses.replace(distance, scales=scales / stretches[-1], explained=explained)
