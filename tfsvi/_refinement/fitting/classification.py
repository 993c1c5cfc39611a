"""Stacks a classifier's logits with those of a process, which regresses on the labels.

With m the network's logits, b those of the base rates, and h the process's:

    logits = b + share (m - b) + weight h
"""

import numpy as np

from tfsvi._refinement.correction import LogitCorrection
from tfsvi._refinement.fitting.cross_validation import CrossValidation, Folds, familiar_level
from tfsvi._refinement.fitting.extraction import HeadData
from tfsvi._refinement.fitting.observations import ClassResponse, by_column
from tfsvi._refinement.fitting.stacking import Prior, most_probable
from tfsvi._utils.arguments import Array

PRIORS = [Prior(-0.8, 0.4, -4, 1), Prior(0.45, 0.2, 0, 3)]  # of log(share), and of the weight
_FAR_VARIANCE = 4.0  # of a logit


def fit_classification(
    response: ClassResponse, data: HeadData, folds: Folds, rank: int, bounds: Array | None
) -> LogitCorrection:
    validation, labels = CrossValidation(response, data, folds, rank), response.labels(data.targets)
    weights = by_column(data.weights / data.weights.max(axis=0).clip(1e-30), labels.shape[1])
    weights[folds.is_validation] = 0
    rates = (np.sum(weights * labels, axis=0) + 0.5) / (weights.sum(axis=0) + 1)
    scored = validation.scored
    network, variance = data.mean[scored], data.variance[scored]
    if labels.shape == data.weights.shape:  # each logit is a yes or a no
        base, logit_variance, unit = np.log(rates / (1 - rates)), variance, 1.0
    else:  # what counts is the difference between two logits
        base, logit_variance = np.log(rates), 2 * variance.mean(axis=1, keepdims=True)
        unit = 1 - 1 / response.head.classes

    # As in discriminant analysis, a logit is a regression over the variance that it leaves.
    fit = validation.process.fit((labels - rates) * validation.shares)
    squares = (labels[scored] - rates - fit.left_out) ** 2
    left = np.average(squares, axis=0, weights=validation.score_weights.sum(axis=1)).mean()
    units = unit / np.sqrt((left + 0.03) * rates * (1 - rates))

    def log_likelihood(log_share: Array, weight: Array) -> Array:
        """With the probit approximation of the average over the network's draws."""
        share = np.exp(log_share)
        logits = base + share * (network - base) + weight * units * fit.left_out
        tempered = logits / np.sqrt(1 + np.pi / 8 * share * logit_variance)
        return validation.log_likelihood(tempered, bounds).sum()

    log_share, weight = np.zeros((2, 1))
    if folds.is_fresh.any():  # labels that the network has learned cannot test it
        log_share, weight = most_probable(log_likelihood, PRIORS, columns=1)
    return LogitCorrection(
        response.head.name,
        response.columns,
        validation.features,
        most_variance=np.array([_FAR_VARIANCE]),
        bounds=bounds,
        process=validation.function(fit, weight * units, (1 - np.exp(log_share)) * base),
        network_share=np.exp(log_share),
        # A network that is sure of its weights must still be able to learn from `update`.
        familiar_network_variance=familiar_level(variance) + _FAR_VARIANCE / 16,
    )
