"""The scores of predictions on a task's test rows. A regression's are in standardised units."""

import numpy as np
import scipy.stats

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
BINS, LEAST_PROBABILITY = 10, 1e-7


def of_quantiles(task, quantiles, log_likelihoods=None):
    """`quantiles` is `[rows, LEVELS]`, and the loss is their mean pinball loss."""
    errors, levels = task.y_test - np.float64(quantiles), np.array(LEVELS)
    scores = {
        "loss": np.maximum(levels * errors, (levels - 1) * errors).mean(),
        "coverage": np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0)),
    }
    if log_likelihoods is not None:
        scores["log_likelihood"] = float(np.mean(log_likelihoods))
    return scores


def of_normal(task, mean, stddev):
    """Both are `[rows, 1]`."""
    normal = scipy.stats.norm(mean, stddev)
    return of_quantiles(task, normal.ppf(LEVELS), normal.logpdf(task.y_test))


def of_probabilities(task, probabilities):
    """The loss is the log loss, and the calibration error is that of the likeliest class."""
    probabilities, y = np.float64(probabilities), task.y_test
    loss = -np.log(np.maximum(probabilities[np.arange(len(y)), y], LEAST_PROBABILITY)).mean()
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), confidence - is_right)
    return {
        "loss": loss,
        "log_likelihood": -loss,
        "calibration_error": np.abs(gaps).sum() / len(y),
        "accuracy": is_right.mean(),
    }
