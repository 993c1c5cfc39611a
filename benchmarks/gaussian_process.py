"""The exact Gaussian process that several benchmarks compare with."""

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.spatial.distance import cdist

TUNING_ROWS = 1000


class GaussianProcess:
    """Matérn 5/2 with a length for each input, tuned by marginal likelihood on up to 1,000 rows.

    It is scikit-learn's model, whose gradient takes ten times as long.
    """

    def __init__(self, x, y, noise=None, restarts=0):
        self.x_units = x.mean(0), np.where(x.std(0) > 1e-9, x.std(0), 1)
        self.y_units = y.mean(), y.std()
        self.x, y = (x - self.x_units[0]) / self.x_units[1], (y - y.mean()) / y.std()
        random = np.random.default_rng(0)
        rows = random.permutation(len(x))[:TUNING_ROWS]
        noises = (1e-6, 1) if noise is None else [(noise / self.y_units[1]) ** 2] * 2
        bounds = np.log([(1e-2, 1e3)] * x.shape[1] + [(1e-3, 1e3), noises])
        start = np.log([np.sqrt(x.shape[1])] * x.shape[1] + [1, 0.1])
        starts = [start, *(start + random.normal(size=(restarts, len(start))))]
        options = {"jac": True, "bounds": bounds, "options": {"maxiter": 50}}
        fits = [
            scipy.optimize.minimize(_loss, s, (self.x[rows], y[rows]), **options) for s in starts
        ]
        *self.lengths, self.signal, self.noise = np.exp(min(fits, key=lambda fit: fit.fun).x)
        covariance = self._kernel(self.x)
        covariance[np.diag_indices(len(x))] += self.noise + 1e-10 * self.signal
        self.factor = scipy.linalg.cholesky(covariance, lower=True, overwrite_a=True)
        self.weights = scipy.linalg.cho_solve((self.factor, True), y)

    def predict(self, x):
        """The mean, and the standard deviations of the function and of a new target."""
        cross = self._kernel((x - self.x_units[0]) / self.x_units[1])
        explained = scipy.linalg.solve_triangular(self.factor, cross.T, lower=True)
        variance = np.maximum(self.signal - np.sum(explained**2, axis=0), 1e-12)
        mean, scale = self.y_units
        stddevs = scale * np.sqrt([variance, variance + self.noise])
        return mean + scale * (cross @ self.weights), *stddevs

    def _kernel(self, x):
        r = np.sqrt(5) * cdist(x / self.lengths, self.x / self.lengths)
        return self.signal * (1 + r + r**2 / 3) * np.exp(-r)


def _loss(logs, x, y):
    """The negative log marginal likelihood, and its gradient."""
    *lengths, signal, noise = np.exp(logs)
    z = np.sqrt(5) * x / lengths
    r = cdist(z, z)
    decay = signal * np.exp(-r)
    kernel = (1 + r + r**2 / 3) * decay
    factor = scipy.linalg.cho_factor(kernel + (noise + 1e-10 * signal) * np.eye(len(y)))
    inverse = scipy.linalg.cho_solve(factor, np.eye(len(y)))
    weights = inverse @ y
    slope = (inverse - np.outer(weights, weights)) / 2
    pull = slope * (1 + r) * decay / 3
    by_length = 2 * (pull.sum(axis=0) @ z**2 - np.sum(z * (pull @ z), axis=0))
    value = y @ weights / 2 + np.log(np.diag(factor[0])).sum()
    return value, np.array([*by_length, np.sum(slope * kernel), noise * np.trace(slope)])
