"""`likelihood="auto"`: short fits under each likelihood that the targets allow."""

from collections.abc import Callable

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


def chosen(rows: Rows, trial: Callable[[Rows, Likelihood | None], Fitted]) -> Likelihood | None:
    """The first whose pinball loss on a fifth of the rows is within a standard error of the best.

    `None` stands for the estimator's own heavy-tailed noise.
    """
    options = _candidates(rows.y)
    rows = rows.take(slice(_MOST_ROWS))
    count = min(len(rows.y) // 5, _MOST_HELD_OUT)
    if len(options) == 1 or count < _FEWEST_HELD_OUT:
        return options[0]
    held_out, rest = rows.take(slice(count)), rows.take(slice(count, None))
    losses = np.array(
        [_pinball(trial(rest, each), held_out, rows.y.std(axis=0)) for each in options]
    )
    excess = losses - losses[losses.mean(axis=1).argmin()]
    return options[np.argmax(excess.mean(axis=1) <= excess.std(axis=1) / np.sqrt(count))]


def _candidates(y: Array) -> list[Likelihood | None]:
    """Those that keep intervals in the targets' support come first."""
    options: list[Likelihood | None] = []
    if (y == np.round(y)).all() and 0 <= y.min() < _SMALL_COUNT:
        options.append(likelihoods.NegativeBinomial())
    if y.min() > 0:
        options += [likelihoods.Gamma()] * (not options) + [likelihoods.LogNormal()]
    options.append(None)
    if len(y) >= _FEWEST_FOR_MODES:
        options.append(likelihoods.GaussianMixture())
    return options if np.ptp(y, axis=0).all() else [None]


def _pinball(fitted: Fitted, rows: Rows, spread: Array) -> Array:
    errors = rows.y[..., None] - fitted.quantiles(rows.x, tuple(_LEVELS))
    losses = np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean(axis=-1)
    return rows.weights * np.mean(losses / (spread + 1e-30), axis=1)
