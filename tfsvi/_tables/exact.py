"""The exact Gaussian process that answers for a regressor with `noise=0`, which keeps its rows.

Random features and a metric from a network of a few rows are too coarse to close in on an optimum.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from tfsvi._data.streams import in_chunks
from tfsvi._utils.arguments import Array

_MOST_ROWS, _MOST_FEATURES = 2048, 64  # past which the refinement answers
_TUNING_ROWS, _CHUNK_ROWS = 128, 4096
_PRIOR_STDDEV = 1.5  # of the logarithms of the amplitude and the lengths


def suits(x: Array) -> bool:
    return len(x) <= _MOST_ROWS and x.shape[1] <= _MOST_FEATURES


class ExactProcess:
    """Matérn 5/2, with the most probable length for each standardised feature and target."""

    def __init__(self, x: Array, y: Array, noise: Array) -> None:
        """`y` is `[rows, targets]`, and `noise` has each target's deviation."""
        self._processes = [_fitted(x, own, each) for own, each in zip(y.T, noise, strict=True)]

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The function's mean and variance, `[rows, targets]`."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rounding below 0
            parts = [
                [each.predict(rows, return_std=True) for each in self._processes]
                for (rows,) in in_chunks([x], _CHUNK_ROWS)
            ]
        mean, stddev = np.concatenate(parts, axis=-1).transpose(1, 2, 0)
        return mean, stddev**2


def _fitted(x: Array, y: Array, noise: float) -> GaussianProcessRegressor:
    lengths = np.full(x.shape[1], 2 * math.sqrt(x.shape[1]))
    level = kernels.ConstantKernel(constant_value_bounds="fixed")
    kernel = level + kernels.ConstantKernel() * kernels.Matern(lengths, nu=2.5)
    # Later targets may be far past the scale that `noise` was given in.
    options: Any = {"alpha": max(noise**2 / (y.var() or 1), 1e-10), "normalize_y": True}
    some = np.random.default_rng(0).permutation(len(x))[:_TUNING_ROWS]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        tuned = GaussianProcessRegressor(kernel, optimizer=_most_probable, **options)
        kernel = tuned.fit(x[some], y[some]).kernel_
    return GaussianProcessRegressor(kernel, optimizer=None, **options).fit(x, y)


def _most_probable(
    loss: Callable[[Array], tuple[float, Array]], start: Array, bounds: Array
) -> tuple[Array, float]:
    """Under a normal prior around `start`, which a handful of rows need."""

    def with_prior(logs: Array) -> tuple[float, Array]:
        (value, slopes), z = loss(logs), (logs - start) / _PRIOR_STDDEV
        return value + z @ z / 2, slopes + z / _PRIOR_STDDEV

    # Without these bounds, a steep start throws the lengths to where no two rows are alike.
    near = np.column_stack([start - 3 * _PRIOR_STDDEV, start + 3 * _PRIOR_STDDEV])
    found = scipy.optimize.minimize(with_prior, start - 1, jac=True, bounds=near)
    return found.x, found.fun
