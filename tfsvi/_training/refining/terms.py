"""Solves for one term: chooses its features on a sample, and sums over all the rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from tfsvi._refinement.kernel import Kernel, float32_jitter
from tfsvi._refinement.term import Term, design
from tfsvi._training.refining import leave_one_out
from tfsvi._training.refining.lengths import fitted_kernel
from tfsvi._training.refining.logits import matched_precision
from tfsvi._training.refining.noise_pattern import fitted_pattern
from tfsvi._training.refining.observations import Observations
from tfsvi._training.refining.rows import Rows
from tfsvi._training.refining.weights import Included
from tfsvi._utils.anonymity import made_up_rows
from tfsvi._utils.arguments import Array

_JUDGED_ROWS = 2048
_POINTS_PER_ROW = 4
_CANDIDATES = 4  # made-up rows for each point, of which those that add the most are taken
_MOST_AMPLITUDE = 20.0  # beside the targets' variance
_AMPLITUDES = np.geomspace(1e-5, 1, 26)  # beside the most
_LEAST_TRUST = 0.5
_FEW_ROWS = 10  # which the network may fit by chance, so the amplitude has a floor that fades
_ROUNDS = 4  # of choosing the noise, and solving with it
_MOST_OPTIMISM = 2.0
_MOST_WIDENING = 4.0  # beside the targets' variance: a guess may be as far off as they span
_FEWEST_ROWS_WITHOUT_NETWORK = 64  # with a free noise, which on fewer rows the kernel would fit
_MOST_ROWS_WITHOUT_NETWORK = 200
_LEAST_LOG_VARIANCE, _MOST_LOG_VARIANCE = 0.1, 1.0  # of the kernel term, under a log link


class Setting(NamedTuple):
    """What all the terms of a model share."""

    df: float  # of the likelihood's Student's t
    is_whole: bool  # whether the weights' terms include all that the network has learned
    kernel_may_stand_alone: bool  # with the network set aside
    noise_may_vary: bool  # from row to row, although the likelihood's does not
    held_out: Any  # the identities of any rows that training left out


class _Solution(NamedTuple):
    term: Term
    choice: leave_one_out.Choice
    problem: leave_one_out.Problem


class _Prior(NamedTuple):
    means: Array  # of all the coefficients
    precisions: Array  # of those before the kernel's


class TermSolver:
    """With no inducing `points`, it solves for a covariance alone, and leaves the mean as it is."""

    def __init__(
        self,
        included: Included,
        columns: Array,
        places: Array,
        sample: Any,
        points: int,
        *,
        is_free: bool,
        has_log_link: bool,
        holds_rows: bool,
    ) -> None:
        """`places` are those of `columns` in the observations, and `sample` is rows with those.

        `is_free` says that the noise is to be chosen too, and `holds_rows` that the inducing points
        may be rows.
        """
        self._is_free = is_free
        self.included, self._columns, self._places = included, columns, places
        self._has_kernel, self._has_log_link = bool(points), has_log_link
        self._rows, observations = self._known(*sample)
        if len(self._rows.weights) < 2:
            raise ValueError(
                f"`refine` needs each target in at least 2 rows, but found target {places[0]} in "
                "fewer. Pass more rows that have it."
            )
        self._scales = np.ones(len(columns))
        self.kernel: Kernel | None = None
        if points:
            self._scales = np.sqrt(np.median(observations.variances[:, places], axis=0))
        self._observations = self._own(observations)
        if points:
            residuals, precisions, variances = self._observations
            latent = self._rows.readings.latent[:, columns] / self._scales
            self._targets = latent + residuals * np.minimum(2 * precisions * variances, 1)
            location = self._rows.readings.location
            points = min(points, len(location) * (1 if holds_rows else _POINTS_PER_ROW))
            jitter = float32_jitter(points)
            if not is_free:  # nearly exact targets need a jitter that stays below their noise
                jitter = np.clip(1e-3 / (1 + self._targets.var()), 1e-3 * jitter, jitter)
            kernel, self._signal, self._noise = fitted_kernel(location, self._targets, jitter)
            rows = kernel.placed(location[:_JUDGED_ROWS])
            rows = rows if holds_rows else made_up_rows(rows, _CANDIDATES * points)
            self.kernel = kernel.grown(rows, points)
        size = len(included.prior_means) + (len(self.kernel.points) if self.kernel else 0)
        self._gram, self._moments = np.zeros((size, size)), np.zeros((size, len(columns)))
        self._count = 0

    def add(self, rows: Rows, observations: Observations) -> None:
        rows, observations = self._known(rows, observations)
        residuals, precisions, _ = self._own(observations)
        roots = np.sqrt(precisions * rows.weights[:, None])
        features = design(self.included.linearization, self.kernel, rows.readings)
        features *= roots
        self._gram += features.T @ features
        self._moments += features.T @ (roots * residuals)
        self._count += len(features)

    def solve(self, setting: Setting) -> tuple[Term, leave_one_out.Choice | None]:
        if self.kernel is None:
            return self._term_of_logits(), None
        # The other layers have seen each row. By how much shows in the noise that they learned.
        residuals, _, variances = self._observations
        shortfall = np.mean(variances) / (np.mean(residuals**2) + 1e-30)
        by_layers = 1.0 if setting.is_whole else max(shortfall, 1.0)
        # So have the lengths, which can take a free noise for signal. The factor is Akaike's.
        by_lengths = 1 + 2 * self._is_free * self.kernel.points.shape[1] / self._count
        optimism = min(by_layers * math.sqrt(by_lengths), _MOST_OPTIMISM)
        best = self._solved(self.included, setting.held_out, df=setting.df, optimism=optimism)
        if self._can_try_without_network(setting, is_measured=best.problem.is_fresh.any()):
            included = self.included.without_network()
            alone = self._solved(included, (), df=setting.df, optimism=by_lengths)
            gain = alone.choice.log_likelihood - best.choice.log_likelihood
            if gain > leave_one_out.price(self._count):
                best = alone
        term, choice, problem = best
        pattern = fitted_pattern(problem, choice, setting.df) if setting.noise_may_vary else None
        return dataclasses.replace(term, noise_pattern=pattern), choice

    def _can_try_without_network(self, setting: Setting, *, is_measured: Any) -> bool:
        """`is_measured` says that held-out rows show the errors of the layers that are left out."""
        fewest = _FEWEST_ROWS_WITHOUT_NETWORK if self._is_free else 0
        most = _JUDGED_ROWS if is_measured and not setting.is_whole else _MOST_ROWS_WITHOUT_NETWORK
        is_possible = setting.kernel_may_stand_alone and self.included.last_kernel is not None
        return is_possible and fewest <= self._count <= most

    def _solved(self, included: Included, held_out: Any, **options: float) -> _Solution:
        assert self.kernel
        prior, uses_network = self._prior(included), included is self.included
        problem = self._problem(prior, held_out)
        variance = self._targets.var(axis=0).mean()
        most = max(_MOST_AMPLITUDE * variance, 2 * self._signal)
        widening = _MOST_WIDENING * variance
        if self._has_log_link:  # where a wide latent value would blow up the mean
            variance = problem.signal + _LEAST_LOG_VARIANCE / np.mean(self._scales**2)
            variance = min(variance, _MOST_LOG_VARIANCE / np.mean(self._scales**2))
            most = widening = variance
        amplitudes = _AMPLITUDES * most
        amplitudes = amplitudes[amplitudes >= variance * min(_FEW_ROWS / self._count, 1) ** 2]
        noise = min(1.0, self._noise) if self._is_free else 1.0
        choose = functools.partial(
            leave_one_out.choose,
            problem,
            amplitudes,
            is_free=self._is_free,
            most_widening=widening,
            **options,
        )
        choice = choose(noise=noise)
        for _ in range(_ROUNDS - 1):
            if not self._is_free or abs(math.log(choice.scatter / noise)) < 0.4:
                break
            # For nearly exact targets the scatter is mostly jitter, and solving with it adds more.
            following = choose(noise=choice.scatter)
            if leave_one_out.is_clearly_better(choice, following, self._count):
                break
            noise, choice = choice.scatter, following
        points = np.full(len(self.kernel.points), 1 / choice.amplitude)
        precision = self._gram / noise + np.diag([*prior.precisions, *points])
        change = scipy.linalg.cho_solve(scipy.linalg.cho_factor(precision), problem.moments / noise)
        mean = prior.means + change
        if uses_network and (self._is_free or self._has_log_link):
            mean *= _trust(problem, problem.design @ mean, choice.variances, noise)
        variances = choice.narrowing * np.array([choice.amplitude, noise, choice.familiar_variance])
        term = self._term(mean, precision / choice.narrowing, *variances, widening)
        return _Solution(term, choice._replace(uses_network=uses_network), problem)

    def _term(self, *posterior: Any) -> Term:
        parts = self._columns, self._scales, self.included.linearization, self.kernel
        return Term(*parts, *posterior)

    def _prior(self, included: Included) -> _Prior:
        means = np.zeros_like(self._moments)
        means[: len(included.prior_means)] = included.prior_means / self._scales
        return _Prior(means, 1 / np.mean(included.prior_variances / self._scales**2, axis=1))

    def _term_of_logits(self) -> Term:
        features = design(self.included.linearization, None, self._rows.readings)
        parts = self._prior(self.included).precisions, features, self.included.replaced_variance
        return self._term(0 * self._moments, matched_precision(self._gram, *parts))

    def _problem(self, prior: _Prior, held_out: Array) -> leave_one_out.Problem:
        assert self.kernel
        judged = np.sort(np.argsort(~self._rows.are_among(held_out), stable=True)[:_JUDGED_ROWS])
        rows = self._rows.take(judged)
        residuals, precisions, variances = (each[judged] for each in self._observations)
        features = design(self.included.linearization, self.kernel, rows.readings)
        return leave_one_out.Problem(
            self._gram,
            self._moments - self._gram @ prior.means,
            prior.precisions,
            self._count,
            np.mean(np.var(rows.readings.latent[:, self._columns] / self._scales, axis=0)),
            features,
            residuals - features @ prior.means,
            self.kernel.missed(features),
            precisions[:, 0] * rows.weights,
            variances[:, 0],
            rows.weights,
            rows.are_among(held_out),
        )

    def _known(self, rows: Rows, observations: Observations) -> tuple[Rows, Observations]:
        """Those that have this term's targets."""
        if not self._has_kernel:
            return rows, observations
        rows = rows.of_targets(self._places)
        if (is_known := rows.weights > 0).all():
            return rows, observations
        return rows.take(is_known), Observations(*(each[is_known] for each in observations))

    def _own(self, observations: Observations) -> Observations:
        return in_units(observations, self._places, self._scales)


def _trust(problem: leave_one_out.Problem, changes: Array, variances: Array, noise: float) -> Array:
    """For each column, the share of the mean's change that is more than fitted noise would give.

    It is the James-Stein factor. Even a change of that size is worth half, as a second opinion.
    """
    weights = problem.precisions / noise
    by_chance = np.sum(weights * variances / (1 + weights * variances))
    return np.clip(1 - by_chance / (weights @ changes**2 + 1e-30), _LEAST_TRUST, 1)


def in_units(observations: Observations, places: Array, scales: Array) -> Observations:
    """A term's columns in its units, with one precision and one variance for each row."""
    residuals, precisions, variances = (each[:, places] for each in observations)
    precisions = precisions * scales**2
    shared = precisions.mean(axis=1, keepdims=True)
    # An outlier in one column must not get the weight of the others.
    residuals = residuals / scales * np.minimum(2 * precisions / shared, 1)
    return Observations(residuals, shared, np.mean(variances / scales**2, axis=1, keepdims=True))


def require_finite(terms: Sequence[Term]) -> None:
    if not all(np.isfinite(each).all() for term in terms for each in (term.factor, term.mean)):
        raise np.linalg.LinAlgError("it is not finite")
