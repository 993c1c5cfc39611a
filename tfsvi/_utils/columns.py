"""The scales and the principal axes of a matrix's columns."""

import numpy as np
import scipy.sparse.linalg

from tfsvi._utils.anonymity import differ_in_few_rows
from tfsvi._utils.arguments import Array

_WIDEST_DENSE = 256


def principal_axes(centered: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` leading variances of `[rows, width]`, and their axes as columns.

    A column in which only a few rows differ counts as uncorrelated with the others, since its
    covariances would be those rows.
    """
    rows, width = centered.shape
    is_lone = differ_in_few_rows(centered)
    shared = centered * ~is_lone if is_lone.any() else centered
    diagonal = np.zeros(width)
    diagonal[is_lone] = np.mean(centered[:, is_lone] ** 2, axis=0)
    generic = np.cos(np.arange(width))  # a direction that no data singles out

    if width <= max(4 * count, _WIDEST_DENSE):
        variances, axes = np.linalg.eigh(shared.T @ shared / rows + np.diag(diagonal))
    else:  # by Lanczos' method, which on a singular matrix would fail, or restart at random
        diagonal += (1e-10 * np.mean(centered**2) + 1e-100) * np.linspace(1, 2, width)
        covariance = scipy.sparse.linalg.LinearOperator(
            (width, width), lambda x: shared @ x @ shared / rows + diagonal * x, dtype=float
        )
        variances, axes = scipy.sparse.linalg.eigsh(covariance, count, v0=generic, tol=0.05)
    leading = np.argsort(variances)[::-1][:count]
    axes = axes[:, leading]
    # Rounding can flip an eigenvector, so its sign is chosen here.
    return np.maximum(variances[leading], 0), np.where(generic @ axes < 0, -axes, axes)


def are_constant(values: Array) -> Array:
    return np.ptp(values, axis=0) <= 1e-6 * np.abs(values).max(axis=0)


def column_scales(values: Array) -> Array:
    """Each column's spread. A rare value is at most ten of them out, and any change is far."""
    size = np.maximum(np.abs(values).max(axis=0), 1)
    spread = np.maximum(values.std(axis=0), np.ptp(values, axis=0) / 10)
    return np.where(are_constant(values), size / 10, spread)
