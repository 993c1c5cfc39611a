"""The one objective: the judges' log-likelihood, under a normal prior on a few parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from tfsvi._utils.arguments import Array


class Parameter(NamedTuple):
    prior_mean: float
    prior_stddev: float
    low: float
    high: float


def fixed(value: float) -> Parameter:
    return Parameter(value, 1, value, value)


def most_probable(
    log_likelihood: Callable[..., Array], parameters: Sequence[Parameter], columns: int
) -> Array:
    """`[parameters, columns]`. `log_likelihood` takes each as `[columns]`, and gives that shape.

    The columns are separate problems, so one step of a parameter gives its slope in all of them.
    """
    mean, stddev, low, high = np.transpose(parameters)[..., None]
    steps = 1e-5 * np.eye(len(parameters))[..., None]

    def losses(values: Array) -> Array:
        return np.sum(((values - mean) / stddev) ** 2, axis=0) / 2 - log_likelihood(*values)

    def loss_and_slopes(flat: Array) -> tuple[float, Array]:
        here = losses(values := flat.reshape(-1, columns))
        return here.sum(), np.ravel([(losses(values + each) - here) / each.sum() for each in steps])

    start, *bounds = (np.repeat(each, columns) for each in (mean, low, high))
    found = scipy.optimize.minimize(
        loss_and_slopes, start, jac=True, bounds=np.transpose(bounds), options={"ftol": 1e-6}
    )
    return found.x.reshape(-1, columns)
