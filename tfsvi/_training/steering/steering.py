"""Measures the model between the blocks of a fit, and sets alpha."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfsvi import likelihoods, priors
from tfsvi._network.batch import Batch
from tfsvi._training.data.sources import Data
from tfsvi._training.data.subsets import choose_held_out
from tfsvi._training.distributed.cluster import Solo
from tfsvi._training.objective import Objective
from tfsvi._training.steering.controller import Controller
from tfsvi._training.steering.gauge import Gauge
from tfsvi._training.steering.split import NO_ROWS, Split
from tfsvi._utils.arguments import Array

_MOST_RISE = 1.0  # of the held-out loss above its best, in nats for each row
_UNSAVED_BITS = 2**46 - 1


class Steering:
    """All that `alpha="auto"` keeps. What it has learned of a fit is saved with the weights."""

    def __init__(self, objective: Objective, cluster: Solo, traces: dict[Any, Any]) -> None:
        """`traces` is emptied whenever something that was traced has changed."""
        self._objective, self._cluster, self._traces = objective, cluster, traces
        self.is_on = False
        self.controller: Controller | None = None  # until a fit has been steered
        self.held_out = NO_ROWS  # the identities of rows that training has never seen
        self._bound = -1  # of those identities, which is all that a file keeps of them
        self._judges = 0  # a checksum of the rows that the controller's losses are of
        self._split: Split | None = None
        self._is_fitting = False

    def may_have_seen_every_row(self) -> bool:
        """Whether the network was trained, or converted, with none held out.

        Only a new layer has one scale for all its weights.
        """
        layers = (
            each for each in self._objective.inspector.layers if each.built and each.trainable
        )
        return self._saved_bound() < 0 and any(np.ptp(x.kernel_rho.numpy()) for x in layers)

    def held_out_among(self, data: Data, batches: Iterable[Batch]) -> Array:
        """`held_out`, which a loaded model finds again among these rows."""
        if self._bound < 0:
            return self.held_out
        chosen = choose_held_out(data, batches)
        return chosen[chosen <= self._bound]

    @property
    def progress(self) -> tuple[Any, ...]:
        """All that a fit changes."""
        return self.controller, self.held_out, self._bound, self._judges

    @progress.setter
    def progress(self, values: tuple[Any, ...]) -> None:
        self.controller, self.held_out, self._bound, self._judges = values

    def turn_on(self) -> None:
        if self._is_fitting and not self._split:
            raise ValueError(
                '`alpha` cannot become "auto" during a fit, which has chosen its rows already. Set '
                "it before `fit`."
            )
        for likelihood in self._objective.inspector.likelihoods.values():
            if isinstance(likelihood, likelihoods.SquaredError):
                raise ValueError(
                    '`alpha="auto"` needs a loss that is a log-likelihood. Received SquaredError. '
                    "Use `tfsvi.likelihoods.Gaussian()`, which fits the same mean, or a number."
                )
        self.is_on = True
        self._objective.set_alpha((self.controller or Controller()).alpha)

    @contextlib.contextmanager
    def during_fit(self, split: Split | None) -> Iterator[None]:
        self._split, self.held_out, self._bound = split, split.held_out if split else NO_ROWS, -1
        if split:
            self._scale_priors()
            self.controller = self.controller or Controller()
            if split.checksum != self._judges:
                self.controller, self._judges = self.controller.for_other_rows(), split.checksum
        self._is_fitting = True
        try:
            yield
        finally:
            self._split, self._is_fitting = None, False

    def begin(self) -> None:
        """Follows the loading of any backup, which only the chief reads."""
        if self._split and self.controller and self.is_on:
            self._adopt(self.controller)
            if not self.controller.measurements:
                self.steer()

    def steps_left(self, step: int) -> int:
        """Until the next measurement, which falls on the same steps however a fit is cut up."""
        if not (self._split and self.controller and self.is_on):
            return 2**31
        interval = self._split.interval(self._objective.steps_per_update) * self.controller.slowness
        return interval - step % interval

    def steer(self) -> None:
        if self._split and self.controller and self.is_on:
            self._adopt(self.controller.after(*self._measure(self._split)))

    def finding(self) -> str | None:
        """Says so if the model has overfitted although alpha is at its top."""
        if not (self._split and self.controller and self.is_on and self.controller.alpha == 1):
            return None
        held_out, *_ = self._measure(self._split)  # anew: a callback may have restored weights
        if not len(held_out):
            return None
        rise = held_out.mean() - self.controller.best_held_out
        if not rise > _MOST_RISE + 2 * held_out.std() / np.sqrt(len(held_out)):
            return None
        return (
            f"The model has overfitted: its loss on unseen rows is {rise:.3g} above its best, and "
            "alpha can rise no further. The KL term does not hold back plain layers. Make every "
            "layer that trains variational, or use `EarlyStopping` with `validation_split`."
        )

    def save(self, store: Any) -> None:
        if self.controller:
            store["steering"] = np.array([*self.controller, self._judges])
            store["held_out_bound"] = np.array(self._saved_bound())

    def load(self, store: Any) -> None:
        if "steering" in store.keys():  # noqa: SIM118 (a store is no dict)
            *fields, judges = np.array(store["steering"]).tolist()
            self.controller, self._judges = Controller(*fields), int(judges)
            if "held_out" in store.keys():  # noqa: SIM118 (format 3)
                self.held_out, self._bound = np.array(store["held_out"]), -1
            elif not self._split:  # a fit under way has found them itself
                self.held_out, self._bound = NO_ROWS, int(np.array(store["held_out_bound"]))
            if self.is_on:
                self._scale_priors()
        elif self._split:  # the fit under way goes on from these weights
            self.controller = Controller()
        else:
            self.forget()
        if self.is_on:
            self.turn_on()

    def forget(self) -> None:
        self.controller, self.held_out, self._bound = None, NO_ROWS, -1

    def _saved_bound(self) -> int:
        """Rounded up, since an identity gives away a row of few values."""
        return int(self.held_out.max()) | _UNSAVED_BITS if len(self.held_out) else self._bound

    def _measure(self, split: Split) -> tuple[Array, Array, float]:
        """The losses of the judges and of trained rows, and the KL for each row."""
        if (key := (Gauge, signature := split.data.signature)) not in self._traces:
            self._traces[key] = Gauge(self._objective, signature)
        losses, weights, kl = self._traces[key](split.measured)
        sides = split.is_judge & (weights > 0), ~split.is_judge & (weights > 0)
        held_out, trained = (_per_weight(losses[side], weights[side]) for side in sides)
        return held_out, trained, kl / split.count

    def _adopt(self, controller: Controller) -> None:
        self.controller = Controller(*self._cluster.from_chief(np.array(controller)).tolist())
        self._objective.set_alpha(self.controller.alpha)

    def _scale_priors(self) -> None:
        for layer in self._objective.inspector.layers:
            if not layer.has_prior:
                layer.prior = priors.FanIn()
                self._traces.clear()


def _per_weight(losses: Array, weights: Array) -> Array:
    """Values whose mean is the weighted mean loss, and whose spread is that of its terms."""
    if not len(losses):
        return losses
    mean = losses.sum() / weights.sum()
    return mean + (losses - mean * weights) / weights.mean()
