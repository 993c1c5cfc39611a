"""The one objective of refining: the left-out log-likelihood, under a prior on a few numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from tfsvi._utils.arguments import Array

_STEP = 1e-5  # of the finite differences


class Prior(NamedTuple):
    """A normal distribution, cut off at two bounds."""

    mean: float
    stddev: float
    low: float
    high: float


def most_probable(
    log_likelihood: Callable[..., Array], priors: Sequence[Prior], columns: int
) -> Array:
    """The MAP estimate, `[priors, columns]`. `log_likelihood` takes each row, and gives one such.

    The columns are separate problems, so one step of a parameter gives its slope in all of them.
    """
    mean, stddev, low, high = np.transpose(priors)[..., None]
    steps = _STEP * np.eye(len(priors))[..., None]

    def losses(values: Array) -> Array:
        return np.sum(((values - mean) / stddev) ** 2, axis=0) / 2 - log_likelihood(*values)

    def loss_and_slopes(flat: Array) -> tuple[float, Array]:
        here = losses(values := flat.reshape(-1, columns))
        return here.sum(), np.ravel([losses(values + each) - here for each in steps]) / _STEP

    start, *bounds = (np.repeat(each, columns) for each in (mean, low, high))
    found = scipy.optimize.minimize(
        loss_and_slopes, start, jac=True, bounds=np.transpose(bounds), options={"ftol": 1e-6}
    )
    return found.x.reshape(-1, columns)
