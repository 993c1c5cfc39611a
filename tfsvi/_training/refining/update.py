"""Conditions a refinement on more rows, with its features and its scales as they are."""

import dataclasses
import warnings

import numpy as np
import scipy.linalg
from scipy.spatial.distance import pdist, squareform

from tfsvi._refinement.kernel import Kernel
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.term import Term
from tfsvi._training.refining.familiarity import with_familiar_rows
from tfsvi._training.refining.observations import Observer
from tfsvi._training.refining.rows import Reader, Rows
from tfsvi._training.refining.terms import in_units, require_finite
from tfsvi._utils.anonymity import on_grid
from tfsvi._utils.arguments import Array

_ROWS_AT_ONCE = 512
_POINTS_IN_A_CELL = 4
_STEPS, _HALVINGS = 50, 30
_CLOSE_ENOUGH = 1e-4  # nats that a further step would gain


def update(reader: Reader, refinement: Refinement) -> Refinement:
    terms, novelty, is_full = list(refinement.terms), refinement.novelty, False
    for rows, views, _ in reader.chunks(refinement.stages):
        observe = Observer(reader.mean_pass, refinement.stages, rows.readings.latent.shape[1])
        if refinement.opinion:
            latent = refinement.opinion.logits(rows.readings).numpy()
            rows = rows._replace(readings=rows.readings._replace(latent=latent))
        novelty, has_room = with_familiar_rows(novelty, views, refinement.rank)
        is_full |= not has_room
        for index, term in enumerate(terms):
            own = rows
            if term.kernel:
                own = _of_term(rows, np.searchsorted(observe.columns, term.columns))
            # Only these rows touch the new points, so the precision could single them out.
            is_masked = _are_missed(term, own.readings.location) & (not refinement.holds_rows)
            term = _grown(term, own, refinement) if len(own.weights) else term
            for start in range(0, len(own.weights), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                term, missed = _conditioned(term, own.take(part), observe, is_masked[part])
                is_far = missed > 4 * term.familiar_variance
                is_full |= is_far and len(term.mean) >= refinement.rank
            terms[index] = term
    require_finite(terms)
    if is_full:
        warnings.warn(
            f"The refinement has no room left in its `rank` of {refinement.rank}, so some of these "
            "rows still count as unfamiliar. Call `refine` or `fit` on all the rows.",
            stacklevel=4,
        )
    return dataclasses.replace(refinement, terms=terms, novelty=novelty)


def _of_term(rows: Rows, places: Array) -> Rows:
    if not np.allclose(rows.shares[:, places], rows.shares[:, places[:1]]):
        raise ValueError(
            "`y` has missing targets or weights for each, but the refinement treats its many "
            "targets together. Call `refine` on all the rows."
        )
    own = rows.of_targets(places)
    return own.take(own.weights > 0)


def _grown(term: Term, rows: Rows, refinement: Refinement) -> Term:
    """With inducing points for those of `rows` that need some, each at its prior."""
    if term.kernel is None:
        return term
    known, location = len(term.kernel.points), rows.readings.location
    most = known + refinement.rank - len(term.mean)
    if refinement.holds_rows:
        kernel = term.kernel.grown(term.kernel.placed(location), most)
    else:
        kernel = _grown_near(term, location, most)
    prior = np.eye(added := len(kernel.points) - known) / term.amplitude
    mean = np.pad(term.mean, [(0, added), (0, 0)])
    pattern = term.noise_pattern and term.noise_pattern.mapped(np.eye(len(mean), len(term.mean)))
    precision = scipy.linalg.block_diag(term.precision, prior)
    return dataclasses.replace(
        term, kernel=kernel, mean=mean, precision=precision, noise_pattern=pattern
    )


def _grown_near(term: Term, location: Array, most: int) -> Kernel:
    """With points in the cell of a grid around each row that is missed, and none at a row.

    A row is about half as far from its cell's middle as the points are from one another.
    """
    kernel = term.kernel
    assert kernel
    gaps = squareform(pdist(kernel.points)) + np.eye(len(kernel.points))  # at most one length
    width = kernel.points.shape[1]
    side = np.median(gaps.min(axis=1)) * np.sqrt(3 / width)
    cells = on_grid(kernel.placed(location), side)
    others = np.random.default_rng(0).uniform(-side / 2, side / 2, (_POINTS_IN_A_CELL - 1, width))
    for place in (0, *others):
        is_missed = _are_missed(dataclasses.replace(term, kernel=kernel), location)
        kernel = kernel.grown(np.unique(cells[is_missed], axis=0) + place, most)
    return kernel


def _are_missed(term: Term, location: Array) -> Array:
    """Whether the inducing points miss more of each row than a familiar one's whole variance."""
    if term.kernel is None:
        return np.zeros(len(location), bool)
    missed = term.kernel.missed(term.kernel.feature_array(location))
    return term.amplitude * missed > term.familiar_variance


def _conditioned(term: Term, rows: Rows, observe: Observer, is_masked: Array) -> tuple[Term, float]:
    """Newton's method on the rows' own latent values. Also gives the most that the points miss.

    A masked row enters the precision rounded, which leaves it up to a familiar row's variance.
    """
    features, places = term.design(rows.readings), np.searchsorted(observe.columns, term.columns)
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
        observed = in_units(observe(latent(pulls), rows.targets), places, term.scales)
        if not term.kernel:  # a missing label pulls nowhere
            observed = observed._replace(
                residuals=observed.residuals * _by_column(rows.shares, pulls)
            )
        if step == 0:  # what the inducing points miss of a row is noise to them
            weights = rows.weights[:, None] / np.maximum(term.noise, missed / observed.variances)
        precisions = weights * observed.precisions
        wanted = covariance @ pulls + observed.residuals
        root = scipy.linalg.cho_factor(covariance + np.diag(1 / precisions[:, 0]))
        direction = scipy.linalg.cho_solve(root, wanted) - pulls
        if observe.is_exact:
            pulls = direction
            break
        gradient = covariance @ (precisions * observed.residuals - pulls)
        if np.vdot(gradient, direction) < _CLOSE_ENOUGH and step:
            break
        value, tries = objective(pulls), (pulls + direction / 2**n for n in range(_HALVINGS))
        if (better := next((each for each in tries if objective(each) > value), None)) is None:
            break
        pulls = better
    mean = term.mean + term.factor @ (spread.T @ pulls)
    if is_masked.any():
        rounded = on_grid(spread[is_masked], 2 * np.sqrt(term.familiar_variance / len(mean)))
        features[is_masked] = scipy.linalg.solve_triangular(term.factor, rounded.T, trans="T").T
    weighted = features * np.sqrt(precisions)
    precision = term.precision + weighted.T @ weighted
    return dataclasses.replace(term, mean=mean, precision=precision), np.max(missed)


def _by_column(shares: Array, like: Array) -> Array:
    return shares.repeat(like.shape[1] // shares.shape[1], axis=1)
