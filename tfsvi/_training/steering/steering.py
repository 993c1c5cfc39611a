"""Measures the model between the blocks of a fit, and sets alpha."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfsvi import priors
from tfsvi._data.held_out import Survey
from tfsvi._data.sources import Data
from tfsvi._saving.state import ModelState
from tfsvi._training.distributed.cluster import Solo
from tfsvi._training.objective import Objective
from tfsvi._training.steering.best import BestWeights
from tfsvi._training.steering.controller import Controller
from tfsvi._training.steering.held_out_loss import HeldOutLoss, Measurement, is_squared_error
from tfsvi._training.steering.history import History
from tfsvi._training.steering.split import Split
from tfsvi._utils.arguments import Array


class Steering:
    """Runs `alpha="auto"`, and keeps what it learns in the model's state."""

    def __init__(
        self, objective: Objective, state: ModelState, cluster: Solo, traces: dict[Any, Any]
    ) -> None:
        """`traces` is emptied whenever something that was traced has changed."""
        self._objective, self._state = objective, state
        self._cluster, self._traces = cluster, traces
        self.is_on = False
        self.least_interval = 1  # in steps; a fit that is known to be long can measure less often
        self._split: Split | None = None  # while a fit has held-out rows
        self._best: BestWeights | None = None
        self._measurements = 0  # in this fit
        self._is_fitting = False

    @property
    def controller(self) -> Controller | None:
        return self._state.controller

    @property
    def held_out(self) -> Array:
        """The identities of rows that training left out, and is known never to have seen."""
        return self._state.history.held_out

    def held_out_among(self, data: Data) -> Array:
        """`held_out`, which a loaded model finds again among these rows. It uses none up."""
        if not self._state.history.is_loaded:
            return self.held_out
        data.read_ahead()
        survey = Survey.of(data)
        chosen = survey.choose()
        return chosen[self._state.history.recognizing(survey).is_unseen(chosen)]

    def split(
        self, data: Data, validation: Data | None, count: int, *, uses_weights: bool
    ) -> Split | None:
        """The rows of a fit, if it is to be steered."""
        if not self.is_on:
            return None
        # Only a layer that was neither trained nor converted has one scale for all its weights.
        layers = (x for x in self._objective.inspector.layers if x.built and x.trainable)
        is_new = not any(np.ptp(layer.kernel_rho.numpy()) for layer in layers)
        history = History.of_new_network() if is_new else self._state.history
        return Split(data, validation, count, history, uses_weights)

    @contextlib.contextmanager
    def during_fit(self, split: Split | None) -> Iterator[None]:
        state = self._state
        state.history = split.history if split else History()
        # Too few or augmented rows allow none to be held out.
        self._split = split if split and len(split.monitored.held_out) else None
        if self._split:
            self._scale_priors()
            state.controller = state.controller or Controller()
            if self._split.monitored.checksum != state.monitored_rows:  # so forget the losses
                state.controller = Controller(state.controller.log_base, state.controller.alpha)
                state.monitored_rows = self._split.monitored.checksum
        else:
            self._best = None
        self._is_fitting, self._measurements = True, 0
        try:
            yield
        finally:
            self._split, self._is_fitting = None, False

    def begin(self) -> None:
        """Follows the loading of any backup, which only the chief reads."""
        if self._split and self.controller and self.is_on:
            self._adopt(self.controller, self._state.error_variance)
            self._watch_for_best(self._split)
            if not self.controller.measurements:
                self._steer(self._split, self.controller)

    def steps_left(self, step: int) -> int:
        """Until the next measurement, which falls on the same steps however a fit is cut up."""
        if not (self._split and self.controller and self.is_on):
            return 2**31
        interval = max(self._split.interval(self._objective.steps_per_update), self.least_interval)
        interval *= self.controller.slowness
        return interval - step % interval

    def steer(self) -> None:
        if self._split and self.controller and self.is_on and not self._stops_at_a_leak():
            measured = self._steer(self._split, self.controller)
            self._measurements += 1
            if self._best:
                self._best.offer(measured.held_out, measured.groups)

    def finish(self, *, may_restore: bool) -> bool:
        """Goes back to the best weights if the last are worse beyond chance, and says whether."""
        self._stops_at_a_leak()
        split, best = self._split, self._best
        if split and best and self.is_on and not self._cluster.any(not may_restore):
            is_short = self._measurements < 2
            return best.finish(lambda: self._measure(split).held_out, is_short=is_short)
        self._best = None
        return False

    def after_loading(self, before: ModelState) -> None:
        """Follows a state that has just replaced `before`."""
        self._best = None
        if self._is_fitting:  # a fit under way has found its rows itself
            self._state.history = before.history
        if self._split and not self.controller:  # and goes on from the loaded weights
            self._state.controller, self._state.monitored_rows = Controller(), before.monitored_rows
        if self.controller and self.is_on:
            self._scale_priors()
        self.set_alpha()

    def set_alpha(self) -> None:
        """If steering is on, gives the objective the controller's, or 1 until there is one.

        The ELBO of a squared error has an alpha of twice the noise variance. A variance above 1 is
        of targets in larger units than the priors are for, and counts as 1.
        """
        if self.is_on:
            is_squared = all(map(is_squared_error, self._objective.inspector.likelihoods.values()))
            variance = self._state.error_variance
            unit = 2 * min(variance, 1.0) if is_squared and variance else 1.0
            self._objective.set_alpha(unit * self.controller.alpha if self.controller else 1.0)

    def _stops_at_a_leak(self) -> bool:
        """From then on the fit is as one without held-out rows."""
        if not (self._split and self._split.has_leaked()):
            return False
        self._split, self._state.history, self._best = None, History(), None
        if self.controller:
            self._state.controller = Controller(log_base=0.0, alpha=1.0)
        self.set_alpha()
        return True

    def _watch_for_best(self, split: Split) -> None:
        if not split.is_fair:  # the best would be the weights that know those rows best
            self._best = None
            return
        inspector = self._objective.inspector
        # The noise of `SquaredError` is measured after the fit, from the weights that it ends with.
        learned = [x for x in inspector.likelihoods.values() if not is_squared_error(x)]
        variables = [each for part in (inspector.network, *learned) for each in part.weights]
        task = split.monitored.fingerprint, [(id(each), each.trainable) for each in variables]
        is_same = self._best is not None and self._best.task == task
        if self._cluster.any(not is_same) or not (self._best and self._best.resume()):
            self._best = BestWeights(variables, task, self._cluster)

    def _steer(self, split: Split, controller: Controller) -> Measurement:
        likelihoods = self._objective.inspector.likelihoods.values()
        if not controller.measurements and any(map(is_squared_error, likelihoods)):
            self._state.error_variance = self._measure(split).variance
        held_out, _, trained, kl, variance = measured = self._measure(split)
        self._adopt(controller.after(held_out, trained, kl / split.count), variance)
        return measured

    def _measure(self, split: Split) -> Measurement:
        if (key := (HeldOutLoss, split.data.signature)) not in self._traces:
            self._traces[key] = HeldOutLoss(self._objective, split.data.signature)
        return self._traces[key](split.monitored, self._state.error_variance)

    def _adopt(self, controller: Controller, variance: float) -> None:
        *fields, variance = self._cluster.from_chief(np.array([*controller, variance])).tolist()
        self._state.controller, self._state.error_variance = Controller(*fields), variance
        self.set_alpha()

    def _scale_priors(self) -> None:
        for layer in self._objective.inspector.layers:
            if not layer.has_prior:
                layer.prior = priors.FanIn()
                self._traces.clear()
