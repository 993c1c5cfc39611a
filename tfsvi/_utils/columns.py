"""The scales and the principal axes of a matrix's columns."""

import numpy as np
import scipy.linalg

from tfsvi._utils.anonymity import differ_in_few_rows
from tfsvi._utils.arguments import Array


def principal_axes(centered: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` leading variances of `[rows, width]`, and their axes as columns.

    A column in which only a few rows differ counts as uncorrelated with the others, since its
    covariances would be those rows.
    """
    rows, width = centered.shape
    is_lone = differ_in_few_rows(centered)
    shared = centered * ~is_lone if is_lone.any() else centered
    lone_variances = np.zeros((width, 1))
    lone_variances[is_lone, 0] = np.mean(centered[:, is_lone] ** 2, axis=0)

    def covariance_times(basis: Array) -> Array:
        return shared.T @ (shared @ basis) / rows + lone_variances * basis

    if width <= 4 * count:
        basis = np.eye(width)
    else:  # a few rounds of subspace iteration are then much quicker
        basis = np.random.default_rng(0).normal(size=(width, 2 * count))
        for _ in range(3):
            basis = scipy.linalg.qr(covariance_times(basis), mode="economic")[0]
    variances, axes = np.linalg.eigh(basis.T @ covariance_times(basis))
    return np.maximum(variances[::-1][:count], 0), basis @ axes[:, ::-1][:, :count]


def are_constant(values: Array) -> Array:
    return np.ptp(values, axis=0) <= 1e-6 * np.abs(values).max(axis=0)


def column_scales(values: Array) -> Array:
    """Each column's spread. A rare value is at most ten of them out, and any change is far."""
    size = np.maximum(np.abs(values).max(axis=0), 1)
    spread = np.maximum(values.std(axis=0), np.ptp(values, axis=0) / 10)
    return np.where(are_constant(values), size / 10, spread)
