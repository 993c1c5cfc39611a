"""Stacks a regression's network with a process of its residuals, and one of its targets.

With m and v the moments of the network's draws and σ² its noise, g and h the two processes, q a
third of the residuals' sizes, s their variance, and A its amplitude:

    mean     = m + trust (w₁ g + w₂ (h - m))
    noise    = c₁ σ² exp(trust k q), to which a scored row's known error adds its variance
    variance = c₂ v + A (c₃ s + c₄ max(s - s₀, 0))

The w, c and k of each column maximise the posterior given the left-out errors.
"""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._refinement.correction import Linear, NoisePattern, RegressionCorrection
from tfsvi._refinement.fitting import optimism
from tfsvi._refinement.fitting.cross_validation import CrossValidation, Folds, familiar_level
from tfsvi._refinement.fitting.extraction import HeadData
from tfsvi._refinement.fitting.observations import HurdleResponse, Observations, RegressionResponse
from tfsvi._refinement.fitting.stacking import Prior, most_probable
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Hurdle
from tfsvi.likelihoods._for_tables import MeanSeekingGaussian
from tfsvi.likelihoods._regression import LocationScale

_DRAWS = 32  # of the process's coefficients
_MOST_VARIANCE = 3.0  # that the process adds, beside the targets' own
_NOISE_RANGE = 0.25, 9.0  # of the factor on a row's noise variance
_LOG_AMPLITUDES = 0.1, 1.0  # beyond which a logarithm's variance would blow up the mean
_ROWS_OF_DOUBT = 4  # as many as the prior counts for, that a plane explains nothing
_SECANT = 0.1
_STEPS = np.array([*0.5 ** np.arange(6), 0])

T = TypeVar("T")


class Hyperparameters(NamedTuple, Generic[T]):
    residual_share: T  # w₁
    target_share: T  # w₂
    log_noise: T  # of c₁
    log_network: T  # of c₂
    log_process: T  # of c₃
    log_far: T  # of c₄
    steepness: T  # k


PRIORS = Hyperparameters(
    residual_share=Prior(0.4, 0.2, 0, 1),
    target_share=Prior(0.4, 0.2, 0, 1),
    log_noise=Prior(0, 0.5, -14, 5),
    log_network=Prior(0, 1, -14, 5),
    log_process=Prior(-1, 1, -14, 5),
    log_far=Prior(1.5, 1, -14, 5),
    steepness=Prior(2.8, 2, 0, 6),
)


def fit_regression(
    response: RegressionResponse, data: HeadData, folds: Folds, rank: int, bounds: Array | None
) -> tuple[RegressionCorrection, float]:
    """Also gives how often 90% intervals cover the left-out rows."""
    observed = response(data.mean, data.targets)
    quietness = np.mean(observed.precisions / np.median(observed.precisions, axis=0), axis=1)
    own = np.broadcast_to(response.own_shares(data.mean, data.targets), observed.variances.shape)
    validation = CrossValidation(response, data, folds, rank, quietness, own.mean(axis=1))
    stack = _Stack(validation, observed, own, bounds)
    priors = PRIORS
    if not response.head.support.is_real:  # a wider logarithm would blow up the mean
        priors = priors._replace(log_network=priors.log_network._replace(high=0))
    values = most_probable(stack.log_likelihood, priors, len(response.columns))
    if not response.head.likelihood.has_location_and_scale:  # working residuals can overshoot
        values[:2] *= stack.best_step(Hyperparameters(*values))
    chosen = Hyperparameters(*values)
    correction = stack.correction(chosen)
    if isinstance(response.head.likelihood, MeanSeekingGaussian | Hurdle):
        correction = stack.without_bias(correction)
    return correction, stack.coverage(chosen)


class _Stack:
    """What a `RegressionCorrection` would predict for each scored row, had it not seen that one."""

    def __init__(
        self,
        validation: CrossValidation,
        observations: Observations,
        own: Array,
        bounds: Array | None,
    ) -> None:
        """`own` is the likelihood's share of each target's noise variance."""
        self._validation, self._observations = validation, observations
        response, data = validation.response, validation.data
        assert isinstance(response, RegressionResponse)
        process, scored = validation.process, validation.scored
        self._head, self._bounds, likelihood = response.head, bounds, response.head.likelihood
        self._df, self._noise_is_free, self._are_logarithms = 1e6, False, response.are_logarithms
        if likelihood.has_location_and_scale and isinstance(likelihood, LocationScale):
            self._df, self._noise_is_free = min(likelihood.df, 1e6), likelihood.noise_is_free
        self._noise_varies = self._noise_is_free and likelihood.has_additive_noise

        # An outlier counts as far as a heavy-tailed likelihood lets it, and a missing target for 0.
        residuals, precisions, noise = observations
        damped = residuals * np.minimum(2 * precisions * noise, 1) * validation.shares
        network = data.mean[:, response.columns]
        # Where sizes count, rows with known errors are scaled to the noise of a typical one.
        evening = np.sqrt(own / own.mean(axis=0))
        targets, evened, typical = network + damped, network + evening * damped, noise * evening**2
        sizes = np.sqrt(np.abs(evening * damped))
        cavity = optimism.Cavity(validation, observations)
        self._of_residuals = cavity.applied_to(process.fit(damped))
        self._of_targets = cavity.applied_to(process.fit(targets))
        self._of_sizes = process.fit(sizes / (sizes.mean(axis=0) + 1e-30) - 1)
        self._extreme_sizes = np.quantile(self._of_sizes.left_out, [0.02, 0.98], axis=0)

        if self._head.support.is_real:
            spreads = evened.var(axis=0), variance_off_a_plane(validation.coordinates, evened)
            self._spread, self._amplitude = np.maximum(spreads, np.median(typical, axis=0))
        else:
            least, most = _LOG_AMPLITUDES
            self._spread = self._amplitude = np.minimum(network.var(axis=0) + least, most)
        ridge = max(float(np.median(typical / self._amplitude)), 1e-9)
        self._draws, process_variance = process.draws(ridge, _DRAWS)
        self._familiar = max(float(familiar_level(process_variance)), 1e-12)

        # From here on, of the scored rows.
        self._process_variance, self._noise = process_variance[:, None], (own * noise)[scored]
        self._known_noise = ((1 - own) * noise)[scored]
        self._network_variance = data.variance[scored][:, response.columns]
        self._trust = RegressionCorrection.trust(self._process_variance / self._familiar).numpy()
        self._means, self._errors = network[scored] + cavity.shift, residuals[scored] - cavity.shift
        left_out_errors = evening[scored] * (self._of_targets.left_out - targets[scored])
        self._ratio = optimism.error_ratio(validation, left_out_errors)
        # Few groups give the objective heavy tails, so that one wild group does not set the width.
        self._objective_df = min(self._df, optimism.effective_groups(validation) + 2)

    def log_likelihood(self, *values: Array) -> Array:
        """Student's t, up to a constant."""
        (errors, variance), df = self._predictive(Hyperparameters(*values)), self._objective_df
        losses = np.log(variance) + (df + 1) * np.log1p(errors**2 / variance / (df - 2))
        return -np.sum(self._validation.score_weights * losses, axis=0) / 2

    def best_step(self, chosen: Hyperparameters[Array]) -> Array:
        """For each column, the share of the shift that the likelihood itself finds best.

        By backtracking, which serves all columns at once, and survives a step that overflows.
        """
        tried = (self._means + step * self._shift(chosen) for step in _STEPS)
        scores = [self._validation.log_likelihood(each, self._bounds) for each in tried]
        return _STEPS[np.argmax(np.nan_to_num(scores, nan=-np.inf), axis=0)]

    def coverage(self, chosen: Hyperparameters[Array]) -> float:
        (errors, variance), df = self._predictive(chosen), self._df
        is_covered = errors**2 <= scipy.stats.t.ppf(0.95, df) ** 2 * (df - 2) / df * variance
        return float(np.average(is_covered, weights=self._validation.score_weights))

    def correction(self, chosen: Hyperparameters[Array]) -> RegressionCorrection:
        validation, process_factor = self._validation, np.exp(chosen.log_process)
        sizes = validation.function(self._of_sizes, chosen.steepness)
        pattern = NoisePattern(sizes, self._noise_bounds(chosen))
        log_noise = chosen.log_noise.reshape(-1, self._head.target_shape()[-1]).mean(axis=0)
        widest = np.maximum(process_factor, _MOST_VARIANCE) if self._head.support.is_real else 1
        g = validation.function(self._of_residuals, chosen.residual_share)
        h = validation.function(self._of_targets, chosen.target_share, -self._jensen_gap(chosen))
        return RegressionCorrection(
            self._head.name,
            validation.response.columns,
            validation.features,
            most_variance=widest * self._spread,
            bounds=self._bounds,
            process=Linear(g.slopes + h.slopes, g.intercepts + h.intercepts),
            network_share=1 - chosen.target_share,
            familiar_network_variance=familiar_level(self._network_variance),
            draws=validation.amplitudes * self._draws,
            familiar_variance=self._familiar,
            process_factor=process_factor * self._amplitude,
            far_factor=np.exp(chosen.log_far) * self._amplitude,
            network_factor=np.exp(chosen.log_network),
            noise=np.exp(log_noise) if self._noise_is_free else None,
            noise_pattern=pattern if self._noise_varies else None,
        )

    def without_bias(self, correction: RegressionCorrection) -> RegressionCorrection:
        """With the intercepts at which the training rows' residuals have a weighted average of 0.

        The process trusts quiet rows most, which draws the mean of skewed targets their way. And
        few rows tell a hurdle's amounts, so the doubt about their logarithm inflates the mean.
        """
        validation, data = self._validation, self._validation.data
        mean, variance = data.mean[:, correction.columns], data.variance[:, correction.columns]
        weights = np.where(validation.folds.is_validation[:, None], 0, data.weights)

        def raised(step: Array | float) -> RegressionCorrection:
            process = Linear(correction.process.slopes, correction.process.intercepts + step)
            return dataclasses.replace(correction, process=process)

        def bias(step: float) -> Array:
            change = raised(step).change(validation.coordinates, tf.constant(mean), variance, 1)
            if isinstance(response := validation.response, HurdleResponse):
                (outputs := data.mean.copy())[:, correction.columns] = change.mean
                doubt = change.network_factor * variance + change.added_variance
                scores = response.scores_of_means(outputs, doubt.numpy(), data.targets)
                return np.sum(scores * weights, axis=0)
            errors = mean + self._observations.residuals - change.mean.numpy()
            return np.average(errors, axis=0, weights=weights)

        before, after = bias(0), bias(_SECANT)  # it is linear in the step, or nearly so
        return raised(_SECANT * before / (before - after + 1e-30))

    def _predictive(self, chosen: Hyperparameters[Array]) -> tuple[Array, Array]:
        """The scored rows' errors, and the variance that they are predicted to have."""
        noise = self._noise * (np.exp(chosen.log_noise) if self._noise_is_free else 1)
        if self._noise_varies:
            logs = np.clip(chosen.steepness * self._of_sizes.left_out, *self._noise_bounds(chosen))
            noise = noise * np.exp(self._trust * logs)
        network = np.exp(chosen.log_network) * self._network_variance
        near = np.exp(chosen.log_process) * self._process_variance
        far = np.exp(chosen.log_far) * np.maximum(self._process_variance - self._familiar, 0)
        errors = self._ratio * (self._errors - self._shift(chosen))
        return errors, noise + self._known_noise + network + self._amplitude * (near + far)

    def _shift(self, chosen: Hyperparameters[Array]) -> Array:
        in_its_place = chosen.target_share * (self._of_targets.left_out - self._means)
        return self._trust * (chosen.residual_share * self._of_residuals.left_out + in_its_place)

    def _jensen_gap(self, chosen: Hyperparameters[Array]) -> Array | float:
        """log E exp(shift) - E shift: by how much the spread of a logarithm raises its mean."""
        if not self._are_logarithms.any():
            return 0.0
        shift, validation = self._shift(chosen), self._validation
        added = np.exp(chosen.log_process) * self._amplitude * self._process_variance
        added = np.minimum(added, self._spread)  # as in the correction
        weights = (self._observations.precisions * validation.shares)[validation.scored] + 1e-30
        raised = np.log(np.average(np.exp(shift + added / 2), axis=0, weights=weights))
        return self._are_logarithms * (raised - np.average(shift, axis=0, weights=weights))

    def _noise_bounds(self, chosen: Hyperparameters[Array]) -> Array:
        return np.clip(chosen.steepness * self._extreme_sizes, *np.log(_NOISE_RANGE))


def variance_off_a_plane(coordinates: tf.Tensor, targets: Array) -> Array:
    """Of each column. Targets that are linear so far are likelier to go on so."""
    plane = np.column_stack([coordinates, np.ones(len(targets))])
    slopes, _, rank, _ = np.linalg.lstsq(plane, targets)
    squares = np.sum((targets - plane @ slopes) ** 2, axis=0)
    doubt = _ROWS_OF_DOUBT * targets.var(axis=0)
    return (squares + doubt) / (len(targets) - rank + _ROWS_OF_DOUBT)
