"""Conditions such a refinement on more rows, with its features and its scales as they are."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.observations import Observations, WorkingResponse, by_column
from tfsvi._refinement.fitting.update import Updated, update
from tfsvi._saving.migrations.format_3.refined import StagedPass
from tfsvi._saving.migrations.format_3.refinement import Novelty, Refinement
from tfsvi._saving.migrations.format_3.term import Readings, Term
from tfsvi._utils.arguments import Array

_STEPS, _HALVINGS = 50, 30
_CLOSE_ENOUGH = 1e-4  # nats that a further step would gain
_MOST_CENTERS = 512
_VIEW_WEIGHTS = {"inputs": 1.0, "channels": 1.0, "hidden": 2.0}
_UNFAMILIAR = 2.5  # on the scale of a view's score


class _Rows(NamedTuple):
    readings: Readings
    targets: Array
    weights: Array
    shares: Array  # of each target's weight in its row's, which average 1

    def counted(self) -> "_Rows":
        return tf.nest.map_structure(lambda each: each[self.weights > 0], self)


@update.register(Refinement)
def _update(
    refinement: Refinement, extractor: FeatureExtractor, chunks: Iterable[Batch]
) -> Updated:
    mean_pass = StagedPass(extractor, refinement.stages)
    terms, novelty, is_full = list(refinement.terms), refinement.novelty, False
    for batch in chunks:
        trace = mean_pass.trace(list(map(tf.constant, batch.inputs)))
        readings, views = mean_pass.read(trace)
        if refinement.opinion:
            readings = readings._replace(latent=refinement.opinion.logits(readings))
        readings = tf.nest.map_structure(np.asarray, readings)
        count, width = readings.latent.shape
        targets, by_target = extractor.targets(0, batch, trace, count)
        weights = by_target.mean(axis=1)
        shares = by_target / np.where(weights > 0, weights, 1)[:, None]
        rows = _Rows(readings, targets, weights, shares).counted()
        observe = extractor.response(0, width, mean_pass.activate)
        novelty, has_room = _with_centers(novelty, views, refinement.rank)
        is_full |= not has_room
        for index, term in enumerate(terms):
            own = rows
            if term.kernel:
                own = _of_term(rows, np.searchsorted(observe.columns, term.columns))
            if len(own.weights):
                term, missed = _conditioned(_grown(term, own, refinement.rank), own, observe)
                is_far = missed > 4 * term.familiar_variance
                is_full |= is_far and len(term.mean) >= refinement.rank
                terms[index] = term
    if not all(np.isfinite(each).all() for term in terms for each in (term.factor, term.mean)):
        raise np.linalg.LinAlgError("it is not finite")
    refinement = dataclasses.replace(refinement, terms=terms, novelty=novelty)
    return extractor.snapshot, refinement, is_full


def _of_term(rows: _Rows, places: Array) -> _Rows:
    if not np.allclose(rows.shares[:, places], rows.shares[:, places[:1]]):
        raise ValueError(
            "`y` has missing targets or weights for each, but the refinement treats its many "
            "targets together. Call `refine` on all the rows."
        )
    return rows._replace(weights=rows.weights * rows.shares[:, places].mean(axis=1)).counted()


def _with_centers(novelty: Novelty, views: dict[str, Any], rank: int) -> tuple[Novelty, bool]:
    """Adds a centre at each row that is far from all, and says whether there was room for all."""
    distances, has_room = [], True
    weights = np.sqrt([_VIEW_WEIGHTS[name] for name in views])
    limits = np.exp((weights * _UNFAMILIAR - novelty.intercepts) / novelty.slopes)
    for distance, view, limit in zip(novelty.distances, views.values(), limits, strict=True):
        placed = distance.coordinates(view)
        coordinates, length = map(np.asarray, placed)
        outside = length[:, 0] - np.sum(coordinates**2, axis=-1)
        far, added = distance.from_coordinates(*placed).numpy()[:, 0], list[int]()
        while far.max() > max(limit, 2 * distance.floor):
            if len(distance.centers) + len(added) >= min(_MOST_CENTERS, 2 * rank):
                has_room &= bool(far.max() < 4 * limit)
                break
            added.append(row := far.argmax())
            away = np.sum((coordinates - coordinates[row]) ** 2, axis=-1) + outside - outside[row]
            far = np.minimum(far, away)
        centers = np.concatenate([distance.centers, coordinates[added]])
        offsets = np.concatenate([distance.offsets, -outside[added]])
        distances.append(dataclasses.replace(distance, centers=centers, offsets=offsets))
    return dataclasses.replace(novelty, distances=distances), has_room


def _grown(term: Term, rows: _Rows, rank: int) -> Term:
    """With inducing points at those of `rows` that need one, each at its prior."""
    if term.kernel is None:
        return term
    known, placed = len(term.kernel.points), term.kernel.placed(rows.readings.location)
    kernel = term.kernel.grown(placed, known + rank - len(term.mean))
    prior = np.eye(added := len(kernel.points) - known) / term.amplitude
    mean = np.pad(term.mean, [(0, added), (0, 0)])
    if pattern := term.noise_pattern:
        coefficients = np.pad(pattern.coefficients, [(0, added), (0, 0)])
        pattern = dataclasses.replace(pattern, coefficients=coefficients)
    precision = scipy.linalg.block_diag(term.precision, prior)
    return dataclasses.replace(
        term, kernel=kernel, mean=mean, precision=precision, noise_pattern=pattern
    )


def _conditioned(term: Term, rows: _Rows, observe: WorkingResponse) -> tuple[Term, float]:
    """Newton's method on the rows' own latent values. Also gives the most that the points miss."""
    features = term.design(rows.readings).numpy()
    places = np.searchsorted(observe.columns, term.columns)
    spread = features @ term.factor
    missed = term.amplitude * (term.kernel.missed(features)[:, None] if term.kernel else 0.0)

    # A logit that is uncertain must move further before its probability is as sure.
    slope = 1.0 if term.kernel else 1 / np.sqrt(1 + np.pi / 8 * np.sum(spread**2, axis=1)[:, None])
    start = rows.readings.latent[:, term.columns] / term.scales + features @ term.mean
    start, features, spread = slope * start, slope * features, slope * spread
    covariance = spread @ spread.T

    def latent(pulls: Array) -> Array:
        values = rows.readings.latent.copy()
        values[:, term.columns] = (start + covariance @ pulls) * term.scales
        return values

    def objective(pulls: Array) -> float:
        by_target = observe.log_likelihood(latent(pulls), rows.targets).numpy()
        own = by_target[:, places] if term.kernel else rows.shares * by_target
        return np.sum(weights * own) - np.vdot(pulls, covariance @ pulls) / 2

    pulls = np.zeros_like(start)
    for step in range(_STEPS):
        observed = observe(latent(pulls), rows.targets)
        residuals, precisions, variances = _in_units(observed, places, term.scales)
        if not term.kernel:  # a missing label pulls nowhere
            residuals = residuals * by_column(rows.shares, pulls.shape[1])
        if step == 0:  # what the inducing points miss of a row is noise to them
            weights = rows.weights[:, None] / np.maximum(term.noise, missed / variances)
        precisions = weights * precisions
        wanted = covariance @ pulls + residuals
        root = scipy.linalg.cho_factor(covariance + np.diag(1 / precisions[:, 0]))
        direction = scipy.linalg.cho_solve(root, wanted) - pulls
        gradient = covariance @ (precisions * residuals - pulls)
        if np.vdot(gradient, direction) < _CLOSE_ENOUGH and step:
            break
        value, tries = objective(pulls), (pulls + direction / 2**n for n in range(_HALVINGS))
        if (better := next((each for each in tries if objective(each) > value), None)) is None:
            break
        pulls = better
    mean = term.mean + term.factor @ (spread.T @ pulls)
    weighted = features * np.sqrt(precisions)
    precision = term.precision + weighted.T @ weighted
    return dataclasses.replace(term, mean=mean, precision=precision), np.max(missed)


def _in_units(observations: Observations, places: Array, scales: Array) -> Observations:
    """A term's columns in its units, with one precision and one variance for each row."""
    residuals, precisions, variances = (each[:, places] for each in observations)
    precisions = precisions * scales**2
    shared = precisions.mean(axis=1, keepdims=True)
    residuals = residuals / scales * np.minimum(2 * precisions / shared, 1)
    return Observations(residuals, shared, np.mean(variances / scales**2, axis=1, keepdims=True))
