"""What the corrections of a regression and of a classifier both start from."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._heads import Head
from tfsvi._refinement.correction import FourierFeatures, Linear
from tfsvi._refinement.fitting.judging import Roles
from tfsvi._refinement.fitting.observations import Observer
from tfsvi._refinement.fitting.process import (
    Fit,
    Process,
    amplitudes_of,
    design_of,
    fitted_features,
)
from tfsvi._refinement.fitting.rows import Rows
from tfsvi._utils.arguments import Array

FAMILIAR = 0.9  # the share of the judges whose variances count as familiar
_MOST_LEVERAGE = 0.5
_ROWS_OF_DOUBT = 4  # as many as the prior counts for, that a plane explains nothing


class Problem:
    """One head's rows, with a process on them.

    Attributes:
        shares: Of each target's weight in its row's greatest, `[rows, columns]` or `[rows, 1]`.
        judges: The numbers of the rows that judge, and `votes` their weights, `[judges, n]`.
        cavity: How far the network's outputs for those would move if it had not seen them. That is
            the cavity distribution of expectation propagation, and 0 for fresh rows.
    """

    def __init__(
        self,
        head: Head,
        observer: Observer,
        rows: Rows,
        roles: Roles,
        rank: int,
        bounds: Array | None,
    ) -> None:
        self.head, self.observer, self.rows, self.roles = head, observer, rows, roles
        self.columns, self._bounds = observer.columns, bounds
        self.observations = residuals, precisions, _ = observer(rows.mean, rows.targets)
        shares = rows.weights / rows.weights.max(axis=1, keepdims=True)
        self.shares = shares.repeat(len(self.columns) // shares.shape[1], axis=1)

        weights, is_judge = rows.weights.max(axis=1), roles.judges()
        judges = weights * is_judge
        if not head.classifies:  # a quiet row says more
            weights = weights * np.mean(precisions / np.median(precisions, axis=0), axis=1)
        weights = weights * ~roles.is_validation
        teachers = rows.location[weights > 0], rows.slopes[weights > 0]
        self.features = fitted_features(*teachers, rank, len(self.columns))
        design = design_of(self.features, rows.location)
        self.process = Process(design, weights / weights[weights > 0].mean(), roles.groups, judges)

        self.judges, own = np.flatnonzero(is_judge), roles.take(is_judge)
        self.votes = own.votes(rows.weights[is_judge])
        leverage = np.minimum(rows.variance[:, self.columns] * precisions, _MOST_LEVERAGE)
        leverage *= ~roles.is_fresh[:, None]
        self.cavity = (-residuals * self.shares * leverage / (1 - leverage))[is_judge]
        self._degrees_of_freedom = leverage.sum(axis=0)

    def voting_groups(self) -> float:
        """Kish's effective number of them."""
        _, numbers = np.unique(self.roles.groups[self.judges], return_inverse=True)
        by_group = np.bincount(numbers, self.votes.sum(axis=1))
        return by_group.sum() ** 2 / np.sum(by_group**2)

    def variance_off_a_plane(self, targets: Array) -> Array:
        """Of each column. Targets that are linear so far are likelier to go on so."""
        coordinates = self.features.coordinates(tf.constant(self.rows.location)).numpy()
        plane = np.column_stack([coordinates, np.ones(len(targets))])
        slopes, _, rank, _ = np.linalg.lstsq(plane, targets)
        squares = np.sum((targets - plane @ slopes) ** 2, axis=0)
        doubt = _ROWS_OF_DOUBT * targets.var(axis=0)
        return (squares + doubt) / (len(targets) - rank + _ROWS_OF_DOUBT)

    def without_optimism(self, fit: Fit) -> Fit:
        """Moves its left-out means along with the cavity, since the network gave it its metric.

        The metric has about one of the network's degrees of freedom for each of its columns.
        """
        width, network = self.rows.location.shape[1], self.rows.mean[self.judges][:, self.columns]
        network = network - network.mean(axis=0)
        slopes = np.mean(network * fit.left_out, axis=0).clip(0) / (network.var(axis=0) + 1e-30)
        share = width / np.maximum(self._degrees_of_freedom, width)
        return fit._replace(left_out=fit.left_out + share * slopes * self.cavity)

    def luck(self, errors: Array) -> Array:
        """How many times the process's `errors` are larger on all judges than on those that vote.

        A few held-out rows can be easy by chance. This is a ratio estimator, held at 1 or more
        since the errors on trained rows may still be too small.
        """
        everywhere, by_vote = (
            np.sum(x * np.abs(errors), axis=0) / (x.sum(axis=0) + 1e-30)
            for x in (self.rows.weights[self.judges], self.votes)
        )
        return np.maximum(everywhere / (by_vote + 1e-30), 1)

    def log_likelihood(self, means: Array) -> Array:
        """Of each of the judges' targets times its vote, with these in the refined columns."""
        outputs = self.rows.mean[self.judges]
        outputs[:, self.columns] = means if self._bounds is None else np.clip(means, *self._bounds)
        logs = self.observer.log_likelihood(outputs, self.rows.targets[self.judges]).numpy()
        return np.where(self.votes > 0, logs, 0) * self.votes

    def shared_fields(self, variance: Array) -> dict[str, Any]:
        """Of a `Correction`, given the variance of the network's draws for the judges."""
        return {
            "head": self.head.name,
            "columns": self.columns,
            "features": self.features,
            "familiar_network_variance": np.quantile(variance, FAMILIAR, axis=0) + 1e-20,
            "bounds": self._bounds,
        }


def combined(features: FourierFeatures, *terms: tuple[Any, Linear]) -> Linear:
    """The weighted sum of functions of the design, as one of the unscaled features."""
    slopes = sum(weight * each.slopes for weight, each in terms)
    intercepts = np.sum([weight * each.intercepts for weight, each in terms], axis=0)
    return Linear(amplitudes_of(features)[:, None] * slopes, intercepts)
