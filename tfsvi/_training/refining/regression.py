"""Stacks a regression's network with a process of its residuals, and one of its targets."""

import math
from typing import Any

import numpy as np
import scipy.stats

from tfsvi._heads.regression import RegressionHead
from tfsvi._refinement.correction import Linear, NoisePattern, RegressionCorrection
from tfsvi._training.refining.problem import FAMILIAR, Problem, combined
from tfsvi._training.refining.stacking import Parameter, most_probable
from tfsvi._utils.arguments import Array

_PARAMETERS = [
    Parameter(0.4, 0.2, 0, 1),  # the weight of the residuals' process
    Parameter(0.4, 0.2, 0, 1),  # and of the targets' process, in the network's place
    Parameter(0, 0.5, -14, 5),  # these four are logarithms of factors on the noise's variance,
    Parameter(0, 1, -14, 5),  # the network's,
    Parameter(-1, 1, -14, 5),  # the process's,
    Parameter(1.5, 1, -14, 5),  # and the part of that which is beyond a familiar row's
    Parameter(2.8, 2, 0, 6),  # how steeply the noise follows the size of the residuals nearby
]
_MOST_VARIANCE = 3.0  # that the process adds, beside the targets' own
_NOISE_RANGE = 0.25, 9.0  # of the factor on a row's noise variance
_LOG_AMPLITUDES = 0.1, 1.0  # beyond which a logarithm's variance would blow up the mean
_HALVINGS = 6


def fitted_regression(
    problem: Problem, *, interpolates: bool
) -> tuple[RegressionCorrection, float]:
    """Also gives the coverage of the judges. With `interpolates` it passes through each row."""
    head, rows, process, columns = problem.head, problem.rows, problem.process, problem.columns
    assert isinstance(head, RegressionHead)
    likelihood: Any = head.likelihood
    residuals, precisions, noise = problem.observations
    network = rows.mean[:, columns]
    # An outlier counts as far as a heavy-tailed likelihood lets it, and a missing target for 0.
    pulls = residuals * np.minimum(2 * precisions * noise, 1) * problem.shares
    spreads = np.var(network + pulls, axis=0), problem.variance_off_a_plane(network + pulls)
    spread, amplitude = np.maximum(spreads, np.median(noise, axis=0))
    if not head.support.is_real:
        spread = amplitude = np.minimum(
            network.var(axis=0) + _LOG_AMPLITUDES[0], _LOG_AMPLITUDES[1]
        )

    ridge = max(float(np.median(noise / amplitude)), 1e-9)
    draws, own = process.draws(ridge)
    ridges = [np.array([ridge])] if interpolates else []
    of_residuals, of_targets = (process.fit(x, *ridges) for x in (pulls, network + pulls))
    of_residuals, of_targets = map(problem.without_optimism, (of_residuals, of_targets))
    sizes = np.sqrt(np.abs(pulls))
    of_sizes = process.fit(sizes / (sizes.mean(axis=0) + 1e-30) - 1)
    is_free = likelihood.has_location_and_scale and likelihood.noise_is_free
    noise_varies = is_free and likelihood.has_additive_noise

    judged = problem.judges
    cavity, errors = network[judged] + problem.cavity, residuals[judged] - problem.cavity
    luck = problem.luck(of_targets.left_out - (network + pulls)[judged])
    variance = rows.variance[judged][:, columns]
    familiar = max(float(np.quantile(own, FAMILIAR)), 1e-12)
    trust = np.maximum(own / familiar, 1)[:, None] ** -0.5
    excess = np.maximum(own - familiar, 0)[:, None]
    extremes = np.quantile(of_sizes.left_out, [0.02, 0.98], axis=0)
    df = min(likelihood.df if likelihood.has_location_and_scale else math.inf, 1e6)
    robust_df = min(df, problem.voting_groups + 2)  # so that one wild group sets no width

    def noise_bounds(steepness: Array) -> Array:
        return np.clip(steepness * extremes, *np.log(_NOISE_RANGE))

    def shift(residual_share: Array, target_share: Array) -> Array:
        in_its_place = of_targets.left_out - cavity
        return trust * (residual_share * of_residuals.left_out + target_share * in_its_place)

    def predictive(*values: Array) -> tuple[Array, Array]:
        """The judges' errors, and their variance."""
        noise_factor, network_factor, process_factor, far_factor = np.exp(values[2:6])
        pattern = np.clip(values[6] * of_sizes.left_out, *noise_bounds(values[6]))
        total = noise[judged] * (noise_factor if is_free else 1)
        total = total * (np.exp(trust * pattern) if noise_varies else 1)
        total = total + network_factor * variance
        total = total + amplitude * (process_factor * own[:, None] + far_factor * excess)
        return luck * (errors - shift(*values[:2])), total

    def log_likelihood(*values: Array) -> Array:
        """Of Student's t, up to a constant."""
        left, total = predictive(*values)
        losses = np.log(total) + (robust_df + 1) * np.log1p(left**2 / total / (robust_df - 2))
        return -np.sum(problem.votes * losses, axis=0) / 2

    parameters = _PARAMETERS
    if not head.support.is_real:
        parameters = [*parameters[:3], parameters[3]._replace(high=0), *parameters[4:]]
    if interpolates:  # the targets' process alone
        fixed = [Parameter(x, 1, x, x) for x in (0, 1, 0, -math.log(1e12))]
        parameters = [*fixed, *parameters[4:]]
    values = most_probable(log_likelihood, parameters, len(columns))
    if not likelihood.has_location_and_scale:  # whose working residuals can overshoot
        values[:2] *= _best_step(problem, cavity, shift(*values[:2]))
    residual_share, target_share, *logarithms, steepness = values
    noise_factor, network_factor, process_factor, far_factor = np.exp(logarithms)

    pattern = None
    if noise_varies:
        logarithm = combined(problem.features, (steepness, of_sizes.function))
        pattern = NoisePattern(logarithm, noise_bounds(steepness))
    parts = (residual_share, of_residuals.function), (target_share, of_targets.function)
    by_target = np.log(noise_factor).reshape(-1, head.target_shape()[-1])
    correction = RegressionCorrection(
        **problem.shared_fields(variance),
        process=combined(problem.features, *parts),
        network_share=1 - target_share,
        most_variance=spread
        * (np.maximum(process_factor, _MOST_VARIANCE) if head.support.is_real else 1),
        draws=combined(problem.features, (1, Linear(draws, np.zeros(1)))).slopes,
        familiar_variance=familiar,
        process_factor=process_factor * amplitude,
        far_factor=far_factor * amplitude,
        network_factor=network_factor,
        noise=np.exp(by_target.mean(axis=0)) if is_free else None,
        noise_pattern=pattern,
    )
    left, total = predictive(*values)
    is_covered = left**2 <= scipy.stats.t.ppf(0.95, df) ** 2 * (df - 2) / df * total
    return correction, float(np.average(is_covered, weights=problem.votes))


def _best_step(problem: Problem, means: Array, shift: Array) -> Array:
    """For each column, the share of `shift` that the likelihood itself finds best."""
    steps = np.array([*0.5 ** np.arange(_HALVINGS), 0])
    scores = [np.sum(problem.log_likelihood(means + each * shift), axis=0) for each in steps]
    return steps[np.argmax(np.nan_to_num(scores, nan=-np.inf), axis=0)]
