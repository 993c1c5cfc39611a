"""Skill beside a constant: of a model, and of a quick regression that shows what is there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from tfsvi._data.identities import identities, without_copies
from tfsvi._heads import Head
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import principal_axes
from tfsvi._utils.numerics import spread_over

MOST_ROWS = 384
_RIDGES = np.geomspace(1e-6, 1e2, 17)
_ORDERS, _LEVEL, _TESTED_COLUMNS = 1000, 0.005, 3
_FAR = 5.0  # spreads, at which an input is cut off


class Targets(NamedTuple):
    """Each is in the shape of the model's means or probabilities."""

    values: Array  # a label is a 1 among 0s
    weights: Array

    @classmethod
    def of(cls, head: Head, y: Array, weights: Any = 1.0) -> "Targets":
        """The targets of a regression count alike, whatever their units."""
        values = head.as_expectation(y)
        weights = np.broadcast_to(spread_over(np.asarray(weights), values.ndim), values.shape)
        if not head.classifies:
            squares = cls(values, weights).centered().reshape(-1, values.shape[-1]) ** 2
            variances, sizes = (
                squares.mean(axis=0),
                np.abs(values).reshape(squares.shape).max(axis=0),
            )
            weights = weights / np.where(variances > (1e-7 * sizes) ** 2, variances, np.inf)
        return cls(values, weights)

    def centered(self) -> Array:
        """Less each output's mean, and scaled by the roots of the weights, `[rows, n]`."""
        axes = tuple(range(self.values.ndim - 1))
        mean = np.sum(self.weights * self.values, axes) / (self.weights.sum(axes) + 1e-30)
        return (np.sqrt(self.weights) * (self.values - mean)).reshape(len(self.values), -1)

    def beside_constant(self, squares: Array) -> float:
        """Squared errors, as a share of those of the best constant. NaN if that has none."""
        total = np.sum(self.centered() ** 2)
        return float(np.sum(self.weights * squares) / total) if total > 1e-12 else np.nan

    def skill(self, predictions: Array) -> float:
        """The share of a constant's root mean square error that `predictions` remove."""
        return 1 - np.sqrt(self.beside_constant((predictions - self.values) ** 2))

    def absolute_skill(self, predictions: Array) -> float:
        """Likewise of its mean absolute error, averaged over the outputs."""
        columns = (x.reshape(-1, self.values.shape[-1]).T for x in (*self, predictions))
        shares = []
        for values, weights, found in zip(*columns, strict=True):
            if weights.any():
                median = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
                shares.append(
                    weights @ np.abs(found - values) / (weights @ np.abs(median - values))
                )
        return 1 - np.mean(shares) if shares else np.nan


def reference_skill(inputs: Sequence[Array], targets: Targets) -> float:
    """That of kernel ridge regression, with each row left out in turn, or 0 if it could be chance.

    A model that falls far short of it has missed something. Text inputs are not read.
    """
    numeric = [each for each in inputs if each.dtype.kind not in "OSU"]
    y = targets.centered()[:MOST_ROWS]
    if not numeric:
        return 0.0
    x = np.hstack([each[:MOST_ROWS].reshape(len(y), -1) for each in numeric]).astype(float)
    kept = without_copies(identities([x, targets.values[:MOST_ROWS]]))
    if len(kept) < 8:
        return 0.0
    x, y = x[kept], y[kept]
    known = np.ma.masked_invalid(x)
    x = np.clip(((known - known.mean(axis=0)) / (known.std(axis=0) + 1e-30)).filled(0), -_FAR, _FAR)
    distances, y = squareform(pdist(x, "sqeuclidean")), y - y.mean(axis=0)
    kernel = np.exp(-distances / (2 * distances.mean() + 1e-30))
    kernel -= kernel.mean(axis=0)
    strengths, axes = np.linalg.eigh(kernel - kernel.mean(axis=1, keepdims=True))
    if _could_be_chance(np.abs(strengths), axes, y):
        return 0.0
    along_axes = axes.T @ y

    def left_out_squares(ridge: float) -> float:
        shares = strengths / (strengths + ridge)
        residuals = y - axes @ (shares[:, None] * along_axes)
        return np.sum(np.sum(residuals**2, axis=1) / (1 - axes**2 @ shares - 1 / len(y)) ** 2)

    best = min(map(left_out_squares, _RIDGES))
    return max(float(1 - np.sqrt(best / left_out_squares(np.inf))), 0.0)


def _could_be_chance(strengths: Array, axes: Array, y: Array) -> bool:
    """A permutation test of the marginal likelihood, whose level holds for noise of any shape."""
    y = y @ principal_axes(y, _TESTED_COLUMNS)[1]
    orders = np.random.default_rng(0).permuted(np.indices([_ORDERS, len(y)])[1], axis=1)
    orders[0] = np.arange(len(y))
    squares = sum((column[orders] @ axes) ** 2 for column in y.T)
    variances = 1 + strengths[:, None] / _RIDGES
    losses = (len(y) - 1) * np.log(squares @ (1 / variances) + 1e-30) + np.log(variances).sum(0)
    best = losses.min(axis=1)
    return bool(np.mean(best <= best[0] + 1e-6) > _LEVEL)
