"""How the errors of rows depend on the uncertainty that was predicted for them."""

import numpy as np
import scipy.stats

from tfsvi._utils.arguments import Array


def risk_curve(loss: Array, uncertainty: Array) -> Array:
    """The mean loss of the 1, 2, ... surest rows. Rows of equal uncertainty share their loss."""
    _, group, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, loss) / sizes, sizes)
    return np.cumsum(ordered) / np.arange(1, len(loss) + 1)


def reliability(loss: Array, uncertainty: Array, bins: int) -> tuple[Array, Array, Array]:
    """For each filled bin of confidence: its mean confidence, its accuracy and its rows."""
    means = scipy.stats.binned_statistic(
        np.clip(1 - uncertainty, 0, 1), [1 - uncertainty, 1 - loss], bins=bins, range=(0, 1)
    )
    rows = np.bincount(means.binnumber - 1, minlength=bins)
    confidence, accuracy = means.statistic[:, rows > 0]
    return confidence, accuracy, rows[rows > 0]
