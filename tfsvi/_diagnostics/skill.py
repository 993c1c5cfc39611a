"""Skill: the share of the best constant's error that a model, or a quick regression, removes."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist, squareform

from tfsvi._data.identities import Copies, identities
from tfsvi._heads import CategoricalHead, Head
from tfsvi._utils.arguments import Array
from tfsvi._utils.columns import principal_axes
from tfsvi._utils.numerics import spread_over
from tfsvi._utils.ridge import LeaveOutRidge

MOST_ROWS, _FEWEST_ROWS = 384, 8
_RIDGES = np.geomspace(1e-6, 1e2, 17)
_ORDERS, _LEVEL, _TESTED_COLUMNS = 1000, 0.005, 3  # of the permutation test
_FAR = 5.0  # standard deviations, at which an input is cut off


def targets_of(head: Head, y: Array, weights: ArrayLike) -> "Targets":
    """From checked targets, and the weights of their rows or of each."""
    values = head.as_expectation(y)
    weights = np.broadcast_to(spread_over(np.asarray(weights), values.ndim), values.shape)
    if isinstance(head, CategoricalHead):
        return Targets(values, weights)
    return RegressionTargets(values, weights).standardized()


@dataclasses.dataclass(frozen=True)
class Targets:
    """Each is in the shape of the model's means or probabilities."""

    values: Array  # a label is a 1 among 0s
    weights: Array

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
        """By the root mean square error."""
        return float(1 - np.sqrt(self.beside_constant((predictions - self.values) ** 2)))

    def best_skill(self, predictions: Array) -> float:
        """By whichever error suits the predictions best."""
        return self.skill(predictions)


class RegressionTargets(Targets):
    def standardized(self) -> "RegressionTargets":
        """With weights by which the outputs count alike, whatever their units."""
        squares = self.centered().reshape(-1, self.values.shape[-1]) ** 2
        variances, sizes = squares.mean(axis=0), np.abs(self.values).reshape(squares.shape).max(0)
        is_constant = variances <= (1e-7 * sizes) ** 2
        weights = self.weights / np.where(is_constant, np.inf, variances)
        return RegressionTargets(self.values, weights)

    def best_skill(self, predictions: Array) -> float:
        """A robust fit of outliers rightly has large squared errors."""
        return max(self.skill(predictions), self.absolute_skill(predictions))

    def absolute_skill(self, predictions: Array) -> float:
        """By the mean absolute error, beside each output's median, averaged over the outputs."""
        arrays, shares = (self.values, self.weights, predictions), []
        columns = (each.reshape(-1, self.values.shape[-1]).T for each in arrays)
        for values, weights, predicted in zip(*columns, strict=True):
            if weights.any():
                median = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
                ours, constants = (weights @ np.abs(each - values) for each in (predicted, median))
                shares.append(ours / constants)
        return 1 - np.mean(shares) if shares else np.nan


def reference_skill(inputs: Sequence[Array], targets: Targets) -> float:
    """That of kernel ridge regression, with each row left out in turn, or 0 if it could be chance.

    It shows how much there is to learn in these rows. Text inputs are not read.
    """
    numeric = [each.reshape(len(each), -1) for each in inputs if each.dtype.kind not in "OSU"]
    if not numeric:
        return 0.0
    x = np.hstack(numeric).astype(float)
    kept = Copies(identities([x, targets.values])).originals()
    if len(kept) < _FEWEST_ROWS:
        return 0.0
    y = targets.centered()[kept]
    y -= y.mean(axis=0)
    strengths, axes = np.linalg.eigh(_centered_kernel(x[kept]))
    if _could_be_chance(np.abs(strengths), axes, y):
        return 0.0
    rows, ones = np.arange(len(y)), np.ones(len(y))
    # The large constant feature leaves each row out of the level too.
    regression = LeaveOutRidge(np.c_[axes * np.abs(strengths) ** 0.5, 100 * ones], ones, rows, ones)
    best = min(np.sum((y - regression.fit(y, ridge).left_out) ** 2) for ridge in _RIDGES[:, None])
    of_constant = np.sum(y**2) / (1 - 1 / len(y)) ** 2
    return max(float(1 - np.sqrt(best / of_constant)), 0.0)


def _centered_kernel(x: Array) -> Array:
    """A Gaussian one on standardised columns, as wide as the rows' mean distance."""
    known = np.ma.masked_invalid(x)
    x = np.clip(((known - known.mean(axis=0)) / (known.std(axis=0) + 1e-30)).filled(0), -_FAR, _FAR)
    distances = squareform(pdist(x, "sqeuclidean"))
    kernel = np.exp(-distances / (2 * distances.mean() + 1e-30))
    kernel -= kernel.mean(axis=0)
    return kernel - kernel.mean(axis=1, keepdims=True)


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
