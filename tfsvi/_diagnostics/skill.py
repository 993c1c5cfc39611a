"""Skill: the share of the best constant's error that a model's predictions remove."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from tfsvi._heads import CategoricalHead, Head
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over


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
