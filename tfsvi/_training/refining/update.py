"""Conditions a refined model on more rows: its embeddings item by item, and then its patches."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf
from scipy.spatial.distance import cdist

from tfsvi._network.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.patch import JITTER, Patch, matern
from tfsvi._refinement.refinement import Refinement
from tfsvi._training.refining.embeddings import with_items_learned
from tfsvi._training.refining.evidence import Evidence, Examiner
from tfsvi._utils.anonymity import on_grid
from tfsvi._utils.arguments import Array

PATCH_LENGTH = 0.9  # where familiar rows have a variance of 1, and the process's coordinates 2 more
CELL_RADIUS = 0.3  # in lengths: about how far a row is from the middle of its cell
_POINTS_IN_A_CELL = 4
_WELL_HELD = 0.005  # the share of a row's variance that the points may miss
_STEPS, _HALVINGS = 30, 20


class Updated(NamedTuple):
    snapshot: Snapshot  # with the embeddings' new posteriors
    refinement: Refinement


def update(
    snapshot: Snapshot, signature: Signature, refinement: Refinement, batches: Iterable[Batch]
) -> Updated:
    examiner, is_full = Examiner(snapshot, signature, refinement), False
    for batch in examiner.reader.chunks(batches):
        examiner = with_items_learned(examiner, batch)
        patches = list(examiner.refinement.patches)
        for index, evidence in enumerate(examiner.evidence(batch)):
            if len(evidence.places):
                before = patches[index] or _empty(evidence)
                most = int(refinement.rank / 2 / np.sqrt(len(before.precisions)))
                patch = _grown(before, evidence.places, max(most, _POINTS_IN_A_CELL))
                patches[index], missed = _conditioned(patch, evidence)
                is_full |= bool(np.any((missed > 0.5) & evidence.is_unfamiliar))
        examiner = examiner.changed(patches=patches)
    if is_full:
        warnings.warn(
            f"The refinement has no room left in its `rank` of {refinement.rank}, so some of these "
            "rows still count as unfamiliar. Call `refine` or `fit` on all the rows.",
            stacklevel=3,
        )
    return Updated(examiner.reader.snapshot, examiner.refinement)


def _empty(evidence: Evidence) -> Patch:
    columns, sharing = evidence.prior.shape[1], evidence.deviations.shape[1]
    return Patch(evidence.places[:0], np.zeros((0, columns)), np.zeros((sharing, 0, 0)))


def _grown(patch: Patch, places: Array, most: int) -> Patch:
    """With inducing points, each at its prior, in the cells of the rows that it holds least of.

    It is a pivoted Cholesky factorisation, over fixed places in each cell.
    """
    side, known = CELL_RADIUS * np.sqrt(12 / places.shape[1]), len(patch.points)
    offsets = np.random.default_rng(0).uniform(
        -side / 2, side / 2, (_POINTS_IN_A_CELL, places.shape[1])
    )
    offsets[0] = 0
    cells, points = on_grid(places, side), patch.points
    features, tried = patch.features(places), np.zeros(len(places), int)
    whitening = patch.whitening
    while len(points) < most:
        missed = (1 - np.sum(features**2, axis=1)) * (tried < _POINTS_IN_A_CELL)
        if missed[row := missed.argmax()] < _WELL_HELD:
            break
        point = cells[row] + offsets[tried[row]]
        tried[(cells == cells[row]).all(axis=1)] += 1
        own = matern(cdist([point], points)[0]) @ whitening
        if (rest := 1 - own @ own) > 2 * JITTER:
            root = np.sqrt(rest + JITTER)
            feature = (matern(cdist(places, [point])[:, 0]) - features @ own) / root
            features, points = np.column_stack([features, feature]), np.vstack([points, point])
            column = np.append(-whitening @ own, 1) / root
            whitening = np.column_stack([np.pad(whitening, [(0, 1), (0, 0)]), column])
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
