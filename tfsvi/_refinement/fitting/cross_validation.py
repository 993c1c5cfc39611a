"""What a regression and a classifier both start from: a process whose groups can be left out."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._refinement.correction import Linear
from tfsvi._refinement.fitting.extraction import HeadData
from tfsvi._refinement.fitting.features import amplitudes_of, fit_metric, fourier_features
from tfsvi._refinement.fitting.observations import WorkingResponse, by_column
from tfsvi._utils.arguments import Array
from tfsvi._utils.ridge import LeaveOutRidge, RidgeFit

_MOST_SCORED = 1536
_LARGEST_GROUP = 256  # more rows say little more of a new group, and cost their number cubed


class Folds(NamedTuple):
    """Which rows are left out together, and whose left-out errors count. Each is `[rows]`."""

    is_fresh: Array  # the network was not trained on it
    is_validation: Array  # nor may the refinement learn from it
    groups: Array  # equal for rows that must be left out together

    def take(self, index: Array) -> "Folds":
        return Folds(*(each[index] for each in self))

    def renumbered(self) -> "Folds":
        """With the groups counted from 0, in the order of their first rows."""
        _, firsts, numbers = np.unique(self.groups, return_index=True, return_inverse=True)
        return self._replace(groups=np.argsort(np.argsort(firsts))[numbers])

    def thinned(self) -> Array:
        """The numbers of the rows that are left once the largest groups are cut down."""
        order = np.random.default_rng(0).permutation(len(self.groups))
        order = order[np.argsort(self.groups[order], kind="stable")]
        places = np.arange(len(order)) - np.searchsorted(self.groups[order], self.groups[order])
        return np.sort(order[places < _LARGEST_GROUP])

    def is_scored(self) -> Array:
        """Whether each row's left-out error is found: whole groups, those with fresh rows first."""
        _, numbers, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        order = np.random.default_rng(0).permutation(len(sizes))
        order = order[np.argsort(np.bincount(numbers, self.is_fresh)[order] == 0, kind="stable")]
        return np.isin(numbers, order[np.cumsum(sizes[order]) - sizes[order] < _MOST_SCORED])

    def effective_weights(self, weights: Array) -> Array:
        """These `[rows, n]`, scaled to sum to Kish's effective number of rows, (Σw)² / Σw².

        So large or uneven weights do not pass for more evidence. Trained rows count only for a
        target that no fresh row has.
        """
        weights = weights * (self.is_fresh[:, None] | ~weights[self.is_fresh].any(axis=0))
        return weights * weights.sum(axis=0) / (np.sum(weights**2, axis=0) + 1e-30)


class CrossValidation:
    """One head's rows, with a Gaussian process on random features of them.

    Attributes:
        shares: Of each target's weight in its row's greatest, `[rows, columns]`.
        scored: The numbers of the rows whose left-out errors are found.
        score_weights: Of those errors in the objective, `[scored, n]`.
    """

    def __init__(
        self,
        response: WorkingResponse,
        data: HeadData,
        folds: Folds,
        rank: int,
        precisions: Array | float = 1.0,
        reliabilities: Array | float = 1.0,
    ) -> None:
        """`precisions` say how much each row tells, beside its weight.

        `reliabilities` are their part that is known beforehand, by which left-out errors count too.
        """
        self.response, self.data, self.folds = response, data, folds
        columns, weights, is_scored = len(response.columns), data.weights.max(1), folds.is_scored()
        self.shares = by_column(data.weights / weights[:, None], columns)
        self.scored = np.flatnonzero(is_scored)
        self.score_weights = folds.take(is_scored).effective_weights(data.weights[is_scored])

        teaching = np.where(folds.is_validation, 0, weights * precisions)
        teachers = data.take(teaching > 0)
        metric = fit_metric(teachers.location, teachers.gradients, rank, columns)
        self.features = fourier_features(metric, rank)
        self.coordinates = metric.coordinates(tf.constant(data.location))
        self.amplitudes = amplitudes_of(self.features)[:, None]
        design = self.features(self.coordinates).numpy() * self.amplitudes.T
        teaching /= teaching[teaching > 0].mean()
        self.process = LeaveOutRidge(
            design, teaching, folds.groups, weights * reliabilities * is_scored
        )

    def function(self, fit: RidgeFit, factor: Array, offset: Array | float = 0.0) -> Linear:
        """factor times a fit of the process, plus offset, as a function of the stored features."""
        return Linear(self.amplitudes * (factor * fit.slopes), factor * fit.intercepts + offset)

    def log_likelihood(self, means: Array, bounds: Array | None) -> Array:
        """Of the scored rows, with these in the refined columns. Weighted and summed, `[n]`."""
        outputs = self.data.mean[self.scored]
        outputs[:, self.response.columns] = means if bounds is None else np.clip(means, *bounds)
        logs = self.response.log_likelihood(outputs, self.data.targets[self.scored]).numpy()
        return np.sum(np.where(self.score_weights > 0, logs, 0) * self.score_weights, axis=0)


def familiar_level(variances: Array) -> Array:
    """That which nine in ten of these rows stay below."""
    return np.quantile(variances, 0.9, axis=0) + 1e-20
