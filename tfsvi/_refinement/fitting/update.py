"""Conditions a refined model on more rows: its embeddings item by item, and then its patches."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from tfsvi._data.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.exact import ExactCorrection
from tfsvi._refinement.fitting.embeddings import with_items_learned
from tfsvi._refinement.fitting.evidence import Evidence, Examiner
from tfsvi._refinement.fitting.exact import with_rows
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.patch import JITTER, Patch, matern
from tfsvi._utils.anonymity import FEWEST_ROWS, on_grid
from tfsvi._utils.arguments import Array

PATCH_LENGTH = 0.6  # where familiar rows have a variance of 1, and the process's coordinates 2 more
CELL_RADIUS = 0.15  # in lengths: how far a row is from the middle of a cell of three coordinates
_WELL_HELD = 0.001  # the share of a row's variance that the points may miss
_STEPS, _HALVINGS = 30, 20


class Updated(NamedTuple):
    snapshot: Snapshot  # with the embeddings' new posteriors
    refinement: AnyRefinement


@functools.singledispatch
def update(
    refinement: Any, snapshot: Snapshot, signature: Signature, batches: Iterable[Batch]
) -> Updated:
    examiner, is_full = Examiner(snapshot, signature, refinement), False
    for batch in examiner.reader.chunks(batches):
        if not refinement.holds_rows:  # which would be left behind where their items were
            examiner = with_items_learned(examiner, batch)
        patches, corrections = [*examiner.refinement.patches], [*examiner.refinement.corrections]
        for index, evidence in enumerate(map(in_cells, examiner.evidence(batch))):
            if len(evidence.places):
                before = patches[index] or _empty(evidence)
                most = math.ceil(refinement.rank / 2 / math.sqrt(len(before.precisions)))
                patch = _grown(before, evidence.places, most)
                if isinstance(exact := corrections[index], ExactCorrection):
                    targets = evidence.prior + evidence.observe(evidence.prior).residuals
                    rows = evidence.coordinates, targets, evidence.weights
                    patches[index], corrections[index] = patch, with_rows(exact, *rows)
                    continue
                patches[index], missed = _conditioned(patch, evidence)
                is_full |= bool(np.any((missed > 0.5) & evidence.is_unfamiliar))
        examiner = examiner.changed(patches=patches, corrections=corrections)
    if is_full:
        warnings.warn(
            f"The refinement has no room left in its `rank` of {refinement.rank}, so some of these "
            "rows still count as unfamiliar. Call `refine` or `fit` on all the rows.",
            stacklevel=4,
        )
    return Updated(examiner.reader.snapshot, examiner.refinement)


def _empty(evidence: Evidence) -> Patch:
    columns, sharing = evidence.prior.shape[1], evidence.deviations.shape[1]
    return Patch(evidence.places[:0], np.zeros((0, columns)), np.zeros((sharing, 0, 0)))


def in_cells(evidence: Evidence) -> Evidence:
    """With each row in the middle of its cell of a grid, so that the patch gives none away.

    The grid is finer where rows crowd, and coarser where many coordinates would pin a row down.
    """
    places = evidence.places
    distances, _ = KDTree(np.unique(places.round(6), axis=0)).query(places, [FEWEST_ROWS])
    radii = np.where(distances > 2 * CELL_RADIUS, CELL_RADIUS, CELL_RADIUS / 3)
    sides = 2 * radii * (3 / places.shape[1]) ** 0.25
    return dataclasses.replace(evidence, places=on_grid(places, sides))


def _grown(patch: Patch, candidates: Array, most: int) -> Patch:
    """With the inducing points that it holds least of, by a pivoted Cholesky factorisation."""
    features, points, known = patch.features(candidates), patch.points, len(patch.points)
    while len(points) < most:
        missed = 1 - np.sum(features**2, axis=1)
        if missed[best := missed.argmax()] < _WELL_HELD:
            break
        point = candidates[best]
        rest = matern(cdist(candidates, [point])[:, 0]) - features @ features[best]
        features = np.column_stack([features, rest / np.sqrt(missed[best] + JITTER)])
        points = np.vstack([points, point])
    prior = np.eye(len(points) - known)
    precisions = np.array([scipy.linalg.block_diag(each, prior) for each in patch.precisions])
    return Patch(points, np.pad(patch.mean, [(0, len(prior)), (0, 0)]), precisions)


def _conditioned(patch: Patch, evidence: Evidence) -> tuple[Patch, Array]:
    """Laplace's approximation, by Newton's method. Also gives what the points miss of each row."""
    features, deviations = patch.features(evidence.places), evidence.deviations
    missed = np.maximum(1 - np.sum(features**2, axis=1), 0)

    def means(coefficients: Array) -> Array:
        return evidence.prior + deviations * (features @ coefficients)

    def by_column(matrices: Array, vectors: Array, operation: Callable[..., Array]) -> Array:
        """Each column of `vectors` meets its own matrix, or all meet the only one."""
        stacked = vectors.T.reshape(len(matrices), -1, len(vectors)).mT
        return operation(matrices, stacked).mT.reshape(-1, len(vectors)).T

    spread = patch.effect(tf.constant(evidence.places)).kept_variance.numpy() * deviations**2
    weights = evidence.weights_at(means(patch.mean), spread, missed[:, None] * deviations**2)

    def objective(coefficients: Array) -> float:
        step = coefficients - patch.mean
        penalty = np.vdot(step, by_column(patch.precisions, step, np.matmul)) / 2
        return np.sum(weights * evidence.log_likelihood(means(coefficients))) - penalty

    coefficients, value = patch.mean, objective(patch.mean)
    for _ in range(_STEPS):
        residuals, precisions, _ = evidence.observe(means(coefficients))
        precisions = precisions * weights.repeat(precisions.shape[1] // weights.shape[1], axis=1)
        shared = precisions.reshape(len(features), deviations.shape[1], -1).mean(axis=-1)
        hessians = patch.precisions + features.T * (shared * deviations**2).T[:, None] @ features
        slopes = features.T @ (deviations * precisions * residuals)
        slopes -= by_column(patch.precisions, coefficients - patch.mean, np.matmul)
        direction = by_column(hessians, slopes, np.linalg.solve)
        if np.vdot(slopes, direction) < 1e-4:
            break
        tries = (coefficients + direction / 2**n for n in range(_HALVINGS))
        better = next(((x, found) for x in tries if (found := objective(x)) > value), None)
        if better is None:
            break
        coefficients, value = better
    if not (np.isfinite(coefficients).all() and np.isfinite(hessians).all()):
        raise np.linalg.LinAlgError("it is not finite")
    return dataclasses.replace(patch, mean=coefficients, precisions=hessians), missed
