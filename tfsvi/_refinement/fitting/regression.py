"""Stacks a regression's network with a process of its residuals, and one of its targets."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._heads.regression import RegressionHead
from tfsvi._refinement.correction import Linear, NoisePattern, RegressionCorrection
from tfsvi._refinement.fitting.problem import FAMILIAR, Problem, combined
from tfsvi._refinement.fitting.stacking import Parameter, fixed, most_probable
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._for_tables import MeanSeekingGaussian

_MOST_VARIANCE = 3.0  # that the process adds, beside the targets' own
_NOISE_RANGE = 0.25, 9.0  # of the factor on a row's noise variance
_LOG_AMPLITUDES = 0.1, 1.0  # beyond which a logarithm's variance would blow up the mean
_HALVINGS = 6
_EVERYWHERE = 1e6  # a variance that no row reaches


class Choice(NamedTuple):
    """What the judges choose for each column. The logarithms are of factors on variances."""

    residual_share: Any  # the weight of the residuals' process
    target_share: Any  # and of the targets' process, in the network's place
    log_noise: Any
    log_network: Any
    log_process: Any
    log_far: Any  # on what the process's variance has beyond a familiar row's
    steepness: Any  # with which the noise follows the size of the residuals nearby


PRIORS = Choice(
    residual_share=Parameter(0.4, 0.2, 0, 1),
    target_share=Parameter(0.4, 0.2, 0, 1),
    log_noise=Parameter(0, 0.5, -14, 5),
    log_network=Parameter(0, 1, -14, 5),
    log_process=Parameter(-1, 1, -14, 5),
    log_far=Parameter(1.5, 1, -14, 5),
    steepness=Parameter(2.8, 2, 0, 6),
)


def fitted_regression(
    problem: Problem, *, interpolates: bool
) -> tuple[RegressionCorrection, float]:
    """Also gives the coverage of the judges. With `interpolates` it passes through each row."""
    stack, priors = _Stack(problem, interpolates=interpolates), PRIORS
    if not stack.is_real:
        priors = priors._replace(log_network=priors.log_network._replace(high=0))
    if interpolates:  # the targets' process alone
        priors = priors._replace(
            residual_share=fixed(0),
            target_share=fixed(1),
            log_noise=fixed(0),
            log_network=fixed(-math.log(1e12)),
        )
    values = most_probable(stack.log_likelihood, priors, len(problem.columns))
    if not problem.head.likelihood.has_location_and_scale:  # working residuals can overshoot
        values[:2] *= stack.best_step(Choice(*values))
    correction = stack.correction(Choice(*values))
    if isinstance(problem.head.likelihood, MeanSeekingGaussian):
        correction = _without_bias(correction, problem)
    return correction, stack.coverage(Choice(*values))


def _without_bias(correction: RegressionCorrection, problem: Problem) -> RegressionCorrection:
    """With the intercepts at which the training rows' residuals have a weighted average of 0.

    The process trusts quiet rows most, which draws the mean of skewed targets their way.
    """
    rows, columns = problem.rows, problem.columns
    coordinates = problem.features.coordinates(tf.constant(rows.location))
    mean, variance = rows.mean[:, columns], rows.variance[:, columns]
    weights = rows.weights * ~problem.roles.is_validation[:, None]

    def raised(step: Array | float) -> RegressionCorrection:
        process = Linear(correction.process.slopes, correction.process.intercepts + step)
        return dataclasses.replace(correction, process=process)

    def bias(step: float) -> Array:
        change = raised(step).change(coordinates, tf.constant(mean), variance, closeness=1)
        errors = mean + problem.observations.residuals - change.mean.numpy()
        return np.average(errors, axis=0, weights=weights)

    before, after = bias(0), bias(1)  # it is linear in the step
    return raised(before / (before - after))


class _Stack:
    """What a `RegressionCorrection` would predict for each judge, had it not seen that one."""

    def __init__(self, problem: Problem, *, interpolates: bool) -> None:
        head, process, judges = problem.head, problem.process, problem.judges
        assert isinstance(head, RegressionHead)
        likelihood: Any = head.likelihood
        self._problem, self._targets = problem, head.target_shape()[-1]
        self.is_real = head.support.is_real
        self._is_free = likelihood.has_location_and_scale and likelihood.noise_is_free
        self._noise_varies = self._is_free and likelihood.has_additive_noise
        self._df = min(likelihood.df if likelihood.has_location_and_scale else math.inf, 1e6)
        self._judging_df = min(self._df, problem.voting_groups() + 2)

        residuals, precisions, noise = problem.observations
        network = problem.rows.mean[:, problem.columns]
        # An outlier counts as far as a heavy-tailed likelihood lets it, and a missing target for 0.
        pulls = residuals * np.minimum(2 * precisions * noise, 1) * problem.shares
        targets, sizes = network + pulls, np.sqrt(np.abs(pulls))
        spreads = targets.var(axis=0), problem.variance_off_a_plane(targets)
        self._spread, self._amplitude = np.maximum(spreads, np.median(noise, axis=0))
        if not self.is_real:
            least, most = _LOG_AMPLITUDES
            self._spread = self._amplitude = np.minimum(network.var(axis=0) + least, most)

        ridge = max(float(np.median(noise / self._amplitude)), 1e-9)
        self._of_residuals, self._of_targets = (
            process.fit(each, np.array([ridge]))
            if interpolates
            else problem.without_optimism(process.fit(each))
            for each in (pulls, targets)
        )
        self._of_sizes = process.fit(sizes / (sizes.mean(axis=0) + 1e-30) - 1)
        self._extreme_sizes = np.quantile(self._of_sizes.left_out, [0.02, 0.98], axis=0)
        self._draws, own = process.draws(ridge)
        self._familiar = max(float(np.quantile(own, FAMILIAR)), 1e-12)
        if interpolates:  # which never falls back on the network
            self._familiar = _EVERYWHERE

        self._own, self._noise = own[:, None], noise[judges]
        self._trust = RegressionCorrection.trust(self._own / self._familiar).numpy()
        self._means = network[judges] + problem.cavity
        self._errors = residuals[judges] - problem.cavity
        self._variance = problem.rows.variance[judges][:, problem.columns]
        self._luck = problem.luck(self._of_targets.left_out - targets[judges])

    def log_likelihood(self, *values: Array) -> Array:
        """Up to a constant. Few groups give it heavy tails, so that one wild one sets no width."""
        (errors, variance), df = self._predictive(Choice(*values)), self._judging_df
        losses = np.log(variance) + (df + 1) * np.log1p(errors**2 / variance / (df - 2))
        return -np.sum(self._problem.votes * losses, axis=0) / 2

    def best_step(self, choice: Choice) -> Array:
        """For each column, the share of the shift that the likelihood itself finds best."""
        steps, shift = np.array([*0.5 ** np.arange(_HALVINGS), 0]), self._shift(choice)
        scores = [self._problem.log_likelihood(self._means + x * shift).sum(axis=0) for x in steps]
        return steps[np.argmax(np.nan_to_num(scores, nan=-np.inf), axis=0)]

    def coverage(self, choice: Choice) -> float:
        (errors, variance), df = self._predictive(choice), self._df
        is_covered = errors**2 <= scipy.stats.t.ppf(0.95, df) ** 2 * (df - 2) / df * variance
        return float(np.average(is_covered, weights=self._problem.votes))

    def correction(self, choice: Choice) -> RegressionCorrection:
        features, process_factor = self._problem.features, np.exp(choice.log_process)
        pattern = NoisePattern(
            combined(features, (choice.steepness, self._of_sizes.function)),
            self._noise_bounds(choice),
        )
        by_target = choice.log_noise.reshape(-1, self._targets).mean(axis=0)
        widest = np.maximum(process_factor, _MOST_VARIANCE) if self.is_real else 1
        fields = self._problem.shared_fields(self._variance)
        if self._familiar == _EVERYWHERE:
            fields["familiar_network_variance"] += _EVERYWHERE
        process = combined(
            features,
            (choice.residual_share, self._of_residuals.function),
            (choice.target_share, self._of_targets.function),
        )
        return RegressionCorrection(
            **fields,
            process=Linear(process.slopes, process.intercepts - self._jensen_gap(choice)),
            network_share=1 - choice.target_share,
            most_variance=widest * self._spread,
            draws=combined(features, (1, Linear(self._draws, np.zeros(1)))).slopes,
            familiar_variance=self._familiar,
            process_factor=process_factor * self._amplitude,
            far_factor=np.exp(choice.log_far) * self._amplitude,
            network_factor=np.exp(choice.log_network),
            noise=np.exp(by_target) if self._is_free else None,
            noise_pattern=pattern if self._noise_varies else None,
        )

    def _predictive(self, choice: Choice) -> tuple[Array, Array]:
        """The judges' errors, and their variance."""
        noise = self._noise * (np.exp(choice.log_noise) if self._is_free else 1)
        if self._noise_varies:
            logs = np.clip(choice.steepness * self._of_sizes.left_out, *self._noise_bounds(choice))
            noise = noise * np.exp(self._trust * logs)
        excess = np.maximum(self._own - self._familiar, 0)
        own = np.exp(choice.log_process) * self._own + np.exp(choice.log_far) * excess
        variance = noise + np.exp(choice.log_network) * self._variance + self._amplitude * own
        return self._luck * (self._errors - self._shift(choice)), variance

    def _jensen_gap(self, choice: Choice) -> Any:
        """By which the spread of the shifts of a logarithm would raise the mean."""
        if self.is_real:
            return 0
        shift, problem = self._shift(choice), self._problem
        added = np.exp(choice.log_process) * self._amplitude * self._own
        weights = (problem.observations.precisions * problem.shares)[problem.judges] + 1e-30
        raised = np.log(np.average(np.exp(shift + added / 2), axis=0, weights=weights))
        return raised - np.average(shift, axis=0, weights=weights)

    def _shift(self, choice: Choice) -> Array:
        in_its_place = choice.target_share * (self._of_targets.left_out - self._means)
        return self._trust * (choice.residual_share * self._of_residuals.left_out + in_its_place)

    def _noise_bounds(self, choice: Choice) -> Array:
        return np.clip(choice.steepness * self._extreme_sizes, *np.log(_NOISE_RANGE))
