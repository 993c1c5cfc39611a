"""The kernel's lengths, from the marginal likelihood of an exact Gaussian process on a few rows."""

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.spatial.distance import cdist

from tfsvi._refinement.kernel import Kernel, matern
from tfsvi._refinement.readings import column_scales, principal_axes
from tfsvi._utils.arguments import Array

_ROWS = 300
MOST_COORDINATES, _PRINCIPAL_AXES = 64, 32
_LOG_SIGNALS, _LOG_NOISES = (-9, 6), (np.log(1e-6), 1)  # beside the targets' variance


def fitted_kernel(location: Array, targets: Array, jitter: float) -> tuple[Kernel, float, float]:
    """A kernel with no points yet, and the variances of the signal and the noise that suit it.

    The lengths are fitted to the targets, not to the network's residuals: those are mostly noise,
    and would not say along which inputs a gap matters. The `jitter` counts as noise that grows with
    the signal, which keeps the lengths to what the features can resolve.
    """
    center = location.mean(axis=0)
    if len(center) <= MOST_COORDINATES:
        projection = np.diag(1 / column_scales(location))
    else:
        variances, axes = principal_axes(location - center, _PRINCIPAL_AXES)
        projection = axes / np.sqrt(variances.mean() + 1e-30)
    x, y = (location[:_ROWS] - center) @ projection, targets[:_ROWS] - targets.mean(axis=0)
    unit, count = np.mean(y**2) or 1.0, x.shape[1]
    y, typical = y / np.sqrt(unit), np.log(count) / 2
    bounds = [(typical - 5, typical + 6)] * count + [_LOG_SIGNALS, _LOG_NOISES, (0, 1)]
    found = scipy.optimize.minimize(
        _loss,
        [*[typical] * count, *_start(x / np.exp(typical), y, jitter)],
        (x, y, typical, jitter),
        jac=True,
        bounds=bounds,
        options={"maxfun": max(25, 4000 // len(x))},
    ).x
    *lengths, signal, noise = np.exp(found[:-1])
    kernel = Kernel(center, projection / lengths, float(found[-1]), jitter, np.zeros((0, count)))
    return kernel, signal * unit, noise * unit


def _start(x: Array, y: Array, jitter: float) -> tuple[float, float, float]:
    """The log signal, log noise and smoothness that suit these coordinates best, on a grid.

    From one fixed start, a faint but nearly exact signal is taken for noise.
    """
    signals, noises = np.meshgrid(
        np.linspace(-1, _LOG_SIGNALS[1], 8), np.linspace(*_LOG_NOISES, 16)
    )
    strengths, axes = np.linalg.eigh(matern(cdist(x, x), 1))
    strengths = np.abs(strengths) + jitter
    variances = np.exp(signals).reshape(-1, 1) * strengths + np.exp(noises).reshape(-1, 1)
    squares = np.mean((axes.T @ y) ** 2, axis=1)
    best = np.argmin(np.sum(squares / variances + np.log(variances), axis=1))
    return signals.flat[best], noises.flat[best], 1.0


def _loss(
    parameters: Array, x: Array, y: Array, typical: float, jitter: float
) -> tuple[float, Array]:
    """The negative log posterior, and its gradient. The log lengths are normal about `typical`."""
    log_lengths, (signal, noise), smoothness = (
        parameters[:-3],
        np.exp(parameters[-3:-1]),
        parameters[-1],
    )
    z, columns = x * np.exp(-log_lengths), y.shape[1]
    r = cdist(z, z)
    decay = signal * np.exp(-r)
    kernel = matern(r, smoothness, lambda _: decay) + jitter * signal * np.eye(len(x))
    root = scipy.linalg.cholesky(kernel + noise * np.eye(len(x)))
    inverse = scipy.linalg.lapack.dpotri(root)[0]
    inverse += np.triu(inverse, 1).T
    weights, excess = inverse @ y, log_lengths - typical
    slope = (inverse - weights @ weights.T / columns) / 2  # along the covariance
    pull = slope * (1 + smoothness / 3 * (r - 2)) * decay
    by_length = 2 * (pull.sum(axis=0) @ z**2 - np.sum(z * (pull @ z), axis=0)) + excess
    others = np.vdot(slope, kernel), noise * np.trace(slope), np.vdot(slope * decay, r * r) / 3
    value = np.vdot(y, weights) / (2 * columns) + np.log(np.diag(root)).sum() + excess @ excess / 2
    return value, np.array([*by_length, *others])
