"""The rule that moves alpha: a proportional-integral controller of log alpha, on overfitting.

With H and T the held-out and the training loss, H* the lowest H so far, T* the T of that moment,
and d a tolerance for chance,

    excess = min(H - T - 0.7 (H* - T*) - d,  T* - T + max(d - (H - H*), 0))

The first term is the gap beyond most of what it was at the best moment, in which the luck of the
held-out rows cancels. The second keeps hard held-out rows from driving the model to a constant.
"""

import math
from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array

_FIRST_ALPHA = 0.03
_LEAST_KL_TERM = 0.15  # alpha * KL / N, so that a network which cannot overfit keeps a posterior
_SETTLING, _MOST_SLOWNESS = 100, 4
_SMOOTHING = 0.5  # the share of a new measurement
_KEPT_GAP = 0.7  # of the gap at the best moment; the rest is put down to overfitting
_TOLERANCE = 0.7  # in standard errors of the held-out loss
_SPREADS = 1e-3, 0.7  # the limits of a row's loss' deviation; normal noise gives the upper one
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN, _FULL_EXCESS = 0.2, 3.0, 0.57  # the last is in spreads


class Controller(NamedTuple):
    """What is remembered between measurements. Files hold these fields."""

    log_base: float = math.log(_FIRST_ALPHA)  # the integral term
    alpha: float = _FIRST_ALPHA
    held_out: float = math.inf  # H and T, which are smoothed
    trained: float = math.inf
    best_held_out: float = math.inf
    trained_at_best: float = math.inf
    spread_at_best: float = _SPREADS[1]
    measurements: float = 0

    @property
    def slowness(self) -> int:
        """How many times more seldom than at first to measure, now that less changes."""
        return min(1 + int(self.measurements) // _SETTLING, _MOST_SLOWNESS)

    def after(self, held_out: Array, trained: Array, kl_per_row: float) -> "Controller":
        """Takes in the losses of held-out rows and of trained ones, and sets `alpha`."""
        excess, new = 0.0, self
        if len(held_out) and len(trained) and np.isfinite([*held_out, *trained]).all():
            new = self._measured(held_out, trained)
            excess = new.overfitting(len(held_out))
        least = math.log(_LEAST_KL_TERM / max(kl_per_row, _LEAST_KL_TERM))
        log_base = float(np.clip(self.log_base + _INTEGRAL_GAIN * excess, least, 0))
        alpha = math.exp(np.clip(log_base + _PROPORTIONAL_GAIN * excess, least, 0))
        return new._replace(log_base=log_base, alpha=alpha)

    def overfitting(self, rows: int) -> float:
        """The excess, scaled to lie between -1, where alpha falls fastest, and 1."""
        tolerance_nats = _TOLERANCE * self.spread_at_best / math.sqrt(rows)
        usual_gap = _KEPT_GAP * (self.best_held_out - self.trained_at_best)
        excess_gap = self.held_out - self.trained - usual_gap - tolerance_nats
        harm = self.held_out - self.best_held_out
        room = self.trained_at_best + max(tolerance_nats - harm, 0) - self.trained
        return float(np.clip(min(excess_gap, room) / (_FULL_EXCESS * self.spread_at_best), -1, 1))

    def _measured(self, held_out: Array, trained: Array) -> "Controller":
        new = self._replace(
            held_out=_smoothed(self.held_out, held_out.mean()),
            trained=_smoothed(self.trained, trained.mean()),
            measurements=self.measurements + 1,
        )
        if new.held_out >= self.best_held_out:
            return new
        spread = float(np.clip(held_out.std(), *_SPREADS))
        return new._replace(
            best_held_out=new.held_out, trained_at_best=new.trained, spread_at_best=spread
        )


def _smoothed(old: float, new: float) -> float:
    return _SMOOTHING * new + (1 - _SMOOTHING) * old if math.isfinite(old) else new
