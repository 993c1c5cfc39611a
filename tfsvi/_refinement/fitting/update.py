"""The steps of `update`: new rows reach any embeddings item by item, and then each head's patch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.linalg
import tensorflow as tf
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from tfsvi._data.batch import Batch
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.exact import ExactCorrection
from tfsvi._refinement.fitting.embeddings import with_items_familiar, with_items_learned
from tfsvi._refinement.fitting.exact import with_rows
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.new_rows import NewRows, read_new_rows
from tfsvi._refinement.fitting.observations import by_column
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.patch import JITTER, Patch, matern
from tfsvi._utils.anonymity import FEWEST_ROWS, on_grid
from tfsvi._utils.arguments import Array

Updated = tuple[Snapshot, AnyRefinement, bool]
LENGTH = 0.6  # where familiar rows have a variance of 1, and the process's coordinates 2 more
CELL_RADIUS = 0.15  # in lengths: how far a row is from the middle of a cell of three coordinates
_WELL_HELD = 0.001  # the share of a row's variance that the points may miss
_STEPS, _HALVINGS = 30, 20


@functools.singledispatch
def update(refinement: Any, extractor: FeatureExtractor, chunks: Iterable[Batch]) -> Updated:
    """Conditions `refinement` on more rows. Another kind of refinement registers its own.

    Gives a snapshot with the embeddings' new posteriors, the refinement, and whether that is full.
    """
    is_full = False
    for batch in chunks:
        refinement = with_items_familiar(extractor, refinement, batch)
        if not refinement.holds_rows:  # which would be left behind where their items were
            extractor = with_items_learned(extractor, refinement, batch)
        corrections, patches = list(refinement.corrections), list(refinement.patches)
        for index, rows in enumerate(map(in_cells, read_new_rows(extractor, refinement, batch))):
            if not len(rows.numbers):
                continue
            patch = grown(patches[index], rows, refinement.rank)
            if isinstance(rows.correction, ExactCorrection):
                corrections[index], patches[index] = with_rows(rows.correction, rows), patch
            else:
                patches[index] = conditioned(patch, rows)
            is_full |= bool(np.any((missed_shares(patch, rows) > 0.5) & rows.is_unfamiliar))
        refinement = dataclasses.replace(refinement, corrections=corrections, patches=patches)
    return extractor.snapshot, refinement, is_full and not refinement.holds_rows


def in_cells(rows: NewRows) -> NewRows:
    """With each row in the middle of its cell of a grid, so that the patch gives none away.

    The grid is finer where rows crowd, and coarser where many coordinates would pin a row down.
    """
    places = rows.places
    distances, _ = KDTree(np.unique(places.round(6), axis=0)).query(places, [FEWEST_ROWS])
    radii = np.where(distances > 2 * CELL_RADIUS, CELL_RADIUS, CELL_RADIUS / 3)
    sides = 2 * radii * (3 / places.shape[1]) ** 0.25
    return dataclasses.replace(rows, places=on_grid(places, sides))


def grown(patch: Patch | None, rows: NewRows, rank: int) -> Patch:
    """With points at the places that it holds least of, by a pivoted Cholesky factorisation."""
    places, columns, precisions = rows.places, rows.prior_mean.shape[1], rows.deviations.shape[1]
    patch = patch or Patch(places[:0], np.zeros((0, columns)), np.zeros((precisions, 0, 0)))
    room = math.ceil(rank / 2 / math.sqrt(precisions)) - len(patch.points)
    features = patch.features(places)
    missed = matern(cdist(places, places)) - features @ features.T
    if missed.diagonal().max() < _WELL_HELD:
        return patch
    _, pivots, needed, _ = scipy.linalg.lapack.dpstrf(
        missed + JITTER * np.eye(len(places)), tol=_WELL_HELD + JITTER
    )
    added = places[pivots[: min(needed, room)] - 1]
    return Patch(
        np.vstack([patch.points, added]),
        np.pad(patch.mean, [(0, len(added)), (0, 0)]),
        np.array([scipy.linalg.block_diag(x, np.eye(len(added))) for x in patch.precisions]),
    )


def missed_shares(patch: Patch, rows: NewRows) -> Array:
    """Of each row's prior variance, what the points cannot represent."""
    return np.maximum(1 - np.sum(patch.features(rows.places) ** 2, axis=1), 0)


def conditioned(patch: Patch, rows: NewRows) -> Patch:
    """The Laplace approximation of its posterior, by Newton's method with backtracking."""
    features, deviations = patch.features(rows.places), rows.deviations

    def means(coefficients: Array) -> Array:
        return rows.prior_mean + deviations * (features @ coefficients)

    _, kept, _ = patch.effect(tf.constant(rows.places))
    missed = missed_shares(patch, rows)[:, None] * deviations**2
    weights = rows.robust_weights(means(patch.mean), kept.numpy() * deviations**2, missed)

    def log_posterior(coefficients: Array) -> float:
        step = coefficients - patch.mean
        penalty = np.vdot(step, _paired(np.matmul, patch.precisions, step)) / 2
        return np.sum(weights * rows.log_likelihood(means(coefficients))) - penalty

    coefficients, best = patch.mean, log_posterior(patch.mean)
    for _ in range(_STEPS):
        residuals, precisions, _ = rows.observe(means(coefficients))
        precisions = precisions * by_column(weights, precisions.shape[1])
        shared = precisions.reshape(len(features), deviations.shape[1], -1).mean(axis=-1)
        hessians = patch.precisions + features.T * (shared * deviations**2).T[:, None] @ features
        gradient = features.T @ (deviations * precisions * residuals)
        gradient -= _paired(np.matmul, patch.precisions, coefficients - patch.mean)
        step = _paired(np.linalg.solve, hessians, gradient)
        if np.vdot(gradient, step) < 1e-4:
            break
        for tried in (coefficients + step / 2**n for n in range(_HALVINGS)):
            if (value := log_posterior(tried)) > best:
                coefficients, best = tried, value
                break
        else:
            break
    if not (np.isfinite(coefficients).all() and np.isfinite(hessians).all()):
        raise np.linalg.LinAlgError("it is not finite")
    return Patch(patch.points, coefficients, hessians)


def _paired(operation: Callable[..., Array], matrices: Array, vectors: Array) -> Array:
    """Each column of `vectors` meets its own matrix, or all meet the only one."""
    stacked = vectors.T.reshape(len(matrices), -1, len(vectors)).mT
    return operation(matrices, stacked).mT.reshape(-1, len(vectors)).T
