"""Where the noise is larger or smaller than usual, from the errors of rows left out in turn."""

import numpy as np
import scipy.linalg

from tfsvi._refinement.term import NoisePattern
from tfsvi._training.refining.leave_one_out import Choice, Problem
from tfsvi._utils.arguments import Array

_PRIOR_VARIANCE = 0.1  # of the logarithm of a row's factor
_MOST_DF = 30.0  # so that an outlier's pull is bounded
_CLEAR = 10.0  # nats of evidence
_STEPS = 15
_EXTREMES = 0.01, 0.99
_LEAST_FACTOR = 0.25  # since a quiet place can hide rare large errors


def fitted_pattern(problem: Problem, choice: Choice, df: float) -> NoisePattern | None:
    """A ridge regression of the log variance on a term's features, if a column clearly needs it."""
    # The weights say which rows matter, but a heavy row shows its noise no better than another.
    weights = problem.weights * min(problem.weights.sum() / np.sum(problem.weights**2), 1)
    center = np.average(problem.design, axis=0, weights=weights)
    features = problem.design - center
    deviations = _prior_deviations(features, len(problem.prior_precisions))
    scaled, df = features * deviations, min(df, _MOST_DF)
    noises = choice.noises * problem.variances[:, None]

    def fit(design: Array) -> tuple[Array, Array]:
        return _mode_and_evidence(design, choice.squares, choice.spreads, noises, weights, df)

    (slopes, evidence), (_, of_constant) = fit(scaled), fit(scaled[:, :0])
    if not (is_clear := evidence - of_constant > _CLEAR).any():
        return None
    coefficients = deviations[:, None] * slopes * is_clear
    logs = features @ coefficients
    bounds = np.quantile(logs, _EXTREMES, axis=0)
    level = np.log(np.average(np.exp(np.clip(logs, *bounds)), axis=0, weights=weights))
    coefficients[0] = -center[1:] @ coefficients[1:] - level
    least, most = bounds - level
    return NoisePattern(coefficients, np.maximum(least, np.log(_LEAST_FACTOR)), most)


def _prior_deviations(features: Array, of_weights: int) -> Array:
    """Of the coefficients, such that the weights' features and the kernel's have equal shares."""
    parts = np.split(features.var(axis=0), [of_weights])
    variances = [np.full(len(x), _PRIOR_VARIANCE / 2 / max(x.sum(), 1e-12)) for x in parts]
    return np.sqrt(np.concatenate(variances))


def _mode_and_evidence(
    design: Array, squares: Array, spreads: Array, noises: Array, weights: Array, df: float
) -> tuple[Array, Array]:
    """Each column's slopes under standard normal priors, and Laplace's log marginal likelihood.

    An error is Student's t, of variance `spreads + noises * exp(a level + design @ slopes)`. The
    steps take the information to be that of noise alone, which is its most, so they share a matrix.
    """
    information = df / (df + 3) / 2
    weighted = design * np.sqrt(information * weights[:, None])
    root = scipy.linalg.cholesky(weighted.T @ weighted + np.eye(design.shape[1]))
    slopes, level = np.zeros((design.shape[1], squares.shape[1])), np.zeros(squares.shape[1])
    for _ in range(_STEPS):
        noise = noises * np.exp(level + design @ slopes)
        total = spreads[:, None] + noise
        scores = ((df + 1) * squares / ((df - 2) * total + squares) - 1) * noise / total / 2
        level += np.average(scores, axis=0, weights=weights) / information
        slopes += scipy.linalg.cho_solve((root, False), (design.T * weights) @ scores - slopes)
    total = spreads[:, None] + noises * np.exp(level + design @ slopes)
    losses = weights @ (np.log(total) + (df + 1) * np.log1p(squares / total / (df - 2)))
    return slopes, -(losses + np.sum(slopes**2, axis=0)) / 2 - np.log(np.diag(root)).sum()
