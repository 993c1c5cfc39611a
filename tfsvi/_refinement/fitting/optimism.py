"""Why a regression's left-out errors can look smaller than new rows' will, and the remedies."""

import numpy as np

from tfsvi._refinement.fitting.cross_validation import CrossValidation
from tfsvi._refinement.fitting.observations import Observations
from tfsvi._utils.arguments import Array
from tfsvi._utils.ridge import RidgeFit

_MOST_LEVERAGE = 0.5


class Cavity:
    """The network has seen the trained rows. This is what it would say of each without that row.

    As in expectation propagation, a residual grows by 1 / (1 - leverage), where the leverage is the
    variance of the network's draws over that of the noise.

    Attributes:
        shift: Of the network's means for the scored rows, which is 0 for fresh ones.
    """

    def __init__(self, validation: CrossValidation, observations: Observations) -> None:
        data, columns, scored = validation.data, validation.response.columns, validation.scored
        leverage = np.minimum(data.variance[:, columns] * observations.precisions, _MOST_LEVERAGE)
        leverage[validation.folds.is_fresh] = 0
        residuals = observations.residuals * validation.shares
        self.shift = (-residuals * leverage / (1 - leverage))[scored]
        self._network = data.mean[scored][:, columns]
        # The metric has about one of the network's degrees of freedom for each of its columns.
        width = data.location.shape[1]
        self._share_of_metric = width / np.maximum(leverage.sum(axis=0), width)

    def applied_to(self, fit: RidgeFit) -> RidgeFit:
        """The process has its metric from the network, so its left-out means move along."""
        network = self._network - self._network.mean(axis=0)
        slopes = np.mean(network * fit.left_out, axis=0).clip(0) / (network.var(axis=0) + 1e-30)
        return fit._replace(left_out=fit.left_out + self._share_of_metric * slopes * self.shift)


def error_ratio(validation: CrossValidation, errors: Array) -> Array:
    """How many times the process's `errors` are larger on all scored rows than on those that count.

    A few held-out rows can be easy by chance. This is a ratio estimator, held at 1 or more since
    the errors on trained rows may still be too small.
    """
    everywhere, counted = (
        np.sum(x * np.abs(errors), axis=0) / (x.sum(axis=0) + 1e-30)
        for x in (validation.data.weights[validation.scored], validation.score_weights)
    )
    return np.maximum(everywhere / (counted + 1e-30), 1)


def effective_groups(validation: CrossValidation) -> float:
    """Kish's effective number of the groups that count. Rows of one group share their luck."""
    _, numbers = np.unique(validation.folds.groups[validation.scored], return_inverse=True)
    by_group = np.bincount(numbers, validation.score_weights.sum(axis=1))
    return by_group.sum() ** 2 / np.sum(by_group**2)
