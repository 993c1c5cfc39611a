"""Signs of overfitting that need no new rows. They hold only for a small table."""

from collections.abc import Sequence

import numpy as np
import scipy.stats
from scipy.spatial.distance import cdist

from tfsvi._compat import private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._refinement.kernel import matern
from tfsvi._training.data.identities import identities, without_copies
from tfsvi._training.refining.lengths import MOST_COORDINATES, fitted_kernel
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import kl_divergence

_NATS_PER_TARGET = 10.0  # to store one, which a plain weight is taken to do too
_JITTER = 1e-6


def could_memorise(inspector: Inspector, rows: int) -> bool:
    """Whether the weights hold enough information. The KL measures that of the variational ones.

    Frozen weights have learned from other rows, so with them a network can rightly do far better.
    """
    variational = {id(x) for layer in inspector.layers for x in layer.variables}
    learned = private_keras.learned_variables(inspector.network)
    if {*map(id, learned)} - {*map(id, inspector.network.trainable_variables)}:
        return False
    plain = sum(np.prod(x.shape) for x in learned if x.ndim > 1 and id(x) not in variational)
    return plain + float(kl_divergence(inspector.network)) / _NATS_PER_TARGET > rows


def as_table(inputs: Sequence[Array]) -> Array | None:
    """None for images, sequences, ids or many columns, where a network can be far the better."""
    if not all(each.ndim <= 2 and each.dtype.kind in "fb" for each in inputs):
        return None
    table = np.column_stack(inputs).astype(float)
    return table if table.shape[1] <= MOST_COORDINATES and np.isfinite(table).all() else None


def coverage_of_left_out_errors(x: Array, y: Array, variances: Array) -> float:
    """The share of a Gaussian process's errors that 90% intervals of these variances would hold."""
    kept = without_copies(identities([x, y]))
    errors = left_out_errors(x[kept], y[kept].astype(float))
    optimism = 1 + 2 * x.shape[1] / len(errors)  # Akaike's, for the lengths
    return np.mean(optimism * errors**2 <= scipy.stats.chi2.ppf(0.9, 1) * variances[kept])


def left_out_errors(x: Array, y: Array) -> Array:
    """Of an exact Gaussian process with a length for each column, at each row left out in turn."""
    kernel, signal, noise = fitted_kernel(x, y[:, None], _JITTER)
    coordinates = x @ kernel.projection
    correlations = matern(cdist(coordinates, coordinates), kernel.smoothness)
    precision = np.linalg.inv(correlations + (_JITTER + noise / signal) * np.eye(len(x)))
    return precision @ (y - y.mean()) / np.diag(precision)
