"""Ridge regression, with what it would predict for each group of rows without that group."""

import functools
from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array

_RIDGES = np.geomspace(1e-6, 1e3, 19)


class RidgeFit(NamedTuple):
    slopes: Array  # `[features, columns]`
    intercepts: Array
    left_out: Array  # `[scored rows, columns]`, each as if its group had not been there


class LeaveOutRidge:
    """Minimises Σ weight (y - intercept - φᵀβ)² + ridge |β|², for any targets and any ridge.

    That is a Gaussian process with β ~ N(0, I) and a noise variance of ridge / weight. One
    eigendecomposition serves every fit, and leaving a group G out has a closed form:

        left-out g(G) = g(G) - (I - H)⁻¹ H (y(G) - g(G))        H is G's block of the hat matrix
    """

    def __init__(self, design: Array, weights: Array, groups: Array, scores: Array) -> None:
        """Each has a value for each row.

        Args:
            design: The features φ.
            weights: A row of weight 0 teaches nothing, but may still be scored.
            groups: Equal for rows that are left out together.
            scores: The weights of the left-out errors. They are 0 or above 0 for a whole group.
        """
        self._design, self._weights, self._scored = design, weights, np.flatnonzero(scores)
        self._scores = scores[self._scored]
        rooted = design * np.sqrt(weights)[:, None]
        eigenvalues, self._axes = np.linalg.eigh(rooted.T @ rooted)
        self._eigenvalues = np.maximum(eigenvalues, 0)
        self._rotated = design[self._scored] @ self._axes
        # The scored rows' places, as `[groups, size]` for each size of group.
        _, numbers, sizes = np.unique(groups[self._scored], return_inverse=True, return_counts=True)
        order = np.argsort(numbers, kind="stable")
        self._blocks = [order[sizes[numbers[order]] == n].reshape(-1, n) for n in np.unique(sizes)]
        self._influences = functools.cache(self._new_influences)

    def fit(self, targets: Array, ridges: Array = _RIDGES) -> RidgeFit:
        """With, for each column, the one of `ridges` that has the least squared error left out."""
        intercepts = self._intercepts(targets, ridges.max())
        centered = targets - intercepts
        moments = self._axes.T @ (self._design.T @ (centered * self._weights[:, None]))
        scored = centered[self._scored]
        errors = [self._scores @ (scored - self._left_out(scored, moments, x)) ** 2 for x in ridges]
        chosen, left_out = ridges[np.argmin(errors, axis=0)], np.empty_like(scored)
        for ridge in np.unique(chosen):
            these = chosen == ridge
            left_out[:, these] = self._left_out(scored[:, these], moments[:, these], ridge)
        slopes = self._axes @ (moments / (self._eigenvalues[:, None] + chosen))
        return RidgeFit(slopes, intercepts, intercepts + left_out)

    def draws(self, ridge: float, count: int) -> tuple[Array, Array]:
        """B `[features, count]`, so that |φᵀB|² estimates the posterior variance of φᵀβ.

        Also gives that estimate for each scored row, as if its group had been left out.
        """
        variances = ridge / (self._eigenvalues + ridge)
        signs = np.random.default_rng(0).choice([-1, 1], (len(variances), count))
        # By the symmetric root of the covariance, which does not depend on the eigenvectors' signs.
        draws = np.sqrt(variances / count)[:, None] * (self._axes.T @ signs)
        exact, left_out = self._rotated**2 @ variances, np.zeros(len(self._scored))
        for block, influence, covariance in self._influences(ridge):
            left_out[block] = exact[block] + ridge * np.sum(influence * covariance, axis=-1)
        return self._axes @ draws, left_out / exact * np.sum((self._rotated @ draws) ** 2, axis=1)

    def _intercepts(self, targets: Array, ridge: float) -> Array:
        """By generalised least squares, in which a crowd of rows counts little more than one."""
        moments = self._weights @ self._design @ self._axes
        fitted_ones = self._design @ (self._axes @ (moments / (self._eigenvalues + ridge)))
        return np.average(targets, axis=0, weights=self._weights * (1 - fitted_ones))

    def _left_out(self, targets: Array, moments: Array, ridge: float) -> Array:
        means = self._rotated @ (moments / (self._eigenvalues + ridge)[:, None])
        residuals = targets - means
        for block, influence, _ in self._influences(ridge):
            means[block] -= influence @ residuals[block]
        return means

    def _new_influences(self, ridge: float) -> list[tuple[Array, Array, Array]]:
        """For each block its places, (I - H)⁻¹ H, and its rows' covariance over the ridge."""
        found, scaled = [], self._rotated / np.sqrt(self._eigenvalues + ridge)
        for block in self._blocks:
            covariance = scaled[block] @ scaled[block].mT
            hat = covariance * self._weights[self._scored][block][:, None]
            found.append((block, np.linalg.solve(np.eye(block.shape[1]) - hat, hat), covariance))
        return found
