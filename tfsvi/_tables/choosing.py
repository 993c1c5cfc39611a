"""`likelihood="auto"` and `hidden="auto"`: short fits of each option, with rows held out."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tfsvi import likelihoods
from tfsvi._tables.fitted import Fitted
from tfsvi._tables.rows import Rows
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods import Likelihood

_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_MOST_ROWS, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 20_000, 10, 2_000
_SMALL_COUNT = 100  # whole numbers that are all larger are as good as amounts
_FEWEST_FOR_MODES = 1_000

Option = TypeVar("Option")


def chosen(
    options: Sequence[Option], rows: Rows, trial: Callable[[Rows, Option], Fitted]
) -> Option:
    """The first whose loss on a fifth of the rows is within a standard error of the best."""
    if len(options) == 1:
        return options[0]
    rows = rows.take(slice(_MOST_ROWS))
    count = min((rows.groups().max() + 1) // 5, _MOST_HELD_OUT)
    if count < _FEWEST_HELD_OUT:
        return options[0]
    held_out, rest = rows.split(count)
    fits = [trial(rest, each) for each in options]
    loss = _log_loss if fits[0].architecture.classifies else _pinball
    losses = held_out.weights * np.array([loss(each, held_out) for each in fits])
    excess = losses - losses[losses.mean(axis=1).argmin()]
    return options[int(np.argmax(excess.mean(axis=1) <= excess.std(axis=1) / np.sqrt(count)))]


def likelihoods_for(y: Array) -> list[Likelihood | None]:
    """Those that keep intervals in the targets' support come first. None is the recipe's own."""
    options: list[Likelihood | None] = []
    if (y == np.round(y)).all() and 0 <= y.min() < _SMALL_COUNT:
        options.append(likelihoods.NegativeBinomial())
    if y.min() > 0:
        options += [likelihoods.Gamma()] * (not options) + [likelihoods.LogNormal()]
    options.append(None)
    if len(y) >= _FEWEST_FOR_MODES:
        options.append(likelihoods.GaussianMixture())
    return options if np.ptp(y, axis=0).all() else [None]


def _pinball(fitted: Fitted, rows: Rows) -> Array:
    """A censored target counts by the distance to its bounds."""
    quantiles = fitted.quantiles(rows.x, tuple(_LEVELS))
    y = rows.y.reshape(*quantiles.shape[:2], -1)
    errors = np.clip(quantiles, y[..., :1], y[..., -1:]) - quantiles
    losses = np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean(axis=-1)
    return np.mean(losses / (y.std(axis=(0, 2), where=np.isfinite(y)) + 1e-30), axis=1)


def _log_loss(fitted: Fitted, rows: Rows) -> Array:
    own = np.take_along_axis(fitted.outputs(rows.x)["probabilities"], rows.y[..., None], axis=-1)
    return -np.log(own + 1e-30).reshape(len(own), -1).mean(axis=1)
