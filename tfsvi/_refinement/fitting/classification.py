"""Stacks a classifier's logits with those of a process, which regresses on the labels."""

from typing import Any

import numpy as np

from tfsvi._refinement.correction import Linear, LogitCorrection
from tfsvi._refinement.fitting.problem import Problem, combined
from tfsvi._refinement.fitting.stacking import Parameter, most_probable
from tfsvi._utils.arguments import Array

PRIORS = [
    Parameter(-0.8, 0.4, -4, 1),  # the logarithm of the network's share; base rates get the rest
    Parameter(0.45, 0.2, 0, 3),  # the weight of the labels' process
]
_FAR_VARIANCE = 4.0  # of a logit


def fitted_classifier(problem: Problem) -> LogitCorrection:
    rows, judged = problem.rows, problem.judges
    labels = problem.observer.labels(rows.targets)
    weights = np.repeat(rows.weights, labels.shape[1] // rows.weights.shape[1], axis=1)
    weights = weights * (~problem.roles.is_validation[:, None]) / weights.max(axis=0).clip(1e-30)
    rates = (np.sum(weights * labels, axis=0) + 0.5) / (weights.sum(axis=0) + 1)
    is_yes_or_no = labels.shape == rows.weights.shape
    base = np.log(rates / (1 - rates) if is_yes_or_no else rates)

    # As in discriminant analysis, a logit is a regression over the variance that it leaves.
    of_labels = problem.process.fit((labels - rates) * problem.shares)
    left = np.average((labels[judged] - rates - of_labels.left_out) ** 2, 0, problem.votes.sum(1))
    units = 1 / np.sqrt((left.mean() + 0.03) * rates * (1 - rates))
    units *= 1 if is_yes_or_no else 1 - 1 / (problem.head.output_shape[-1] or 2)

    network, variance = rows.mean[judged], rows.variance[judged]
    doubt = np.pi / 8 * (variance if is_yes_or_no else 2 * variance.mean(axis=1, keepdims=True))

    def log_likelihood(log_share: Array, weight: Array) -> Any:
        """With the probit approximation of the average over the network's draws."""
        share = np.exp(log_share)
        logits = base + share * (network - base) + weight * units * of_labels.left_out
        return np.sum(problem.log_likelihood(logits / np.sqrt(1 + share * doubt)))

    log_share, weight = np.zeros((2, 1))
    if problem.roles.is_fresh.any():  # labels that the network has learned cannot judge it
        log_share, weight = most_probable(log_likelihood, PRIORS, columns=1)
    own = combined(problem.features, (weight * units, of_labels.function))
    fields = problem.shared_fields(variance)
    # A network that is sure of its weights must still be able to learn from `update`.
    fields["familiar_network_variance"] += _FAR_VARIANCE / 16
    return LogitCorrection(
        **fields,
        process=Linear(own.slopes, own.intercepts + (1 - np.exp(log_share)) * base),
        network_share=np.exp(log_share),
        most_variance=np.array([_FAR_VARIANCE]),
    )
