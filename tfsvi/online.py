"""A predictor that goes on learning from outcomes, and says when the world has moved."""

import dataclasses
import math
from typing import Any

import numpy as np

from tfsvi._data.groups import read_groups, require_one_each
from tfsvi._diagnostics.predictors import predictor_of
from tfsvi._heads import CensoredHead, Head
from tfsvi._online import reading
from tfsvi._online.ensemble import OnlineEnsemble
from tfsvi._online.fitting import Options, Rows, fitted_learner
from tfsvi._online.learner import Learner
from tfsvi._online.outcomes import outcomes_of
from tfsvi._prediction import chunks
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._saving.predictor import loaded_ensemble, saved_ensemble
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.predictor import Predictor

__all__ = ["OnlinePredictor"]

_FEWEST_ROWS, _MOST_ROWS = 20, 3000
_MOST_COLUMNS = 1000
_MOST_OUTPUTS = 300_000  # of the rows that are read, since every candidate filter answers each
_MOST_COVARIANCES = 10_000  # of one filter's coefficients, over all columns


class OnlinePredictor:
    """A predictor with a Bayesian last layer that learns from each outcome, in closed form.

    It never changes itself. All that is learned is in a `state`, a vector that the caller keeps:
    one for a series, or one for each user. Both exports take it.

    Args:
        predictor: A `Predictor` of one head, or a fitted estimator.
        x: At least 20 rows in order of time, best of all ones that training has not seen. The
            last 3,000 choose the rates of learning, and are what `drift` compares with.
        y: Their targets. A missing one is NaN.
        level: The share of outcomes that intervals or sets are to hold, over time.
        groups: Each row's user, if each user is to have a state. Then `x` should be of users that
            training has not seen, and each one's rows in order of time.
        memory: The number of outcomes over which the certainty of what it has learned falls
            to 1/e. `None` chooses it, and `math.inf` forgets nothing.
        slopes: How many principal components of the last hidden layer it learns from.
            By default, as many as keep the state under 2 kB.
        learn_noise: Also learns a factor on a regression's variance.

    Attributes:
        ensemble: What does the work. It is for tfsvi's exports, and may change.

    Example:
        ```python
        online = tfsvi.OnlinePredictor(predictor, x_held_out, y_held_out, level=0.9)
        state = online.predict(x_test[:1], target=y_test[:1])["next_state"]
        print(online.predict(x_test[1:2], state)["mean"])
        ```
    """

    def __init__(
        self,
        predictor: Predictor | Any,
        x: Any,
        y: Any,
        level: float = 0.9,
        *,
        groups: Any = None,
        memory: float | None = None,
        slopes: int | None = None,
        learn_noise: bool = True,
    ) -> None:
        level = arguments.fraction("level", level)
        if memory not in (None, math.inf):
            memory = arguments.number("memory", memory, minimum=1)
        arguments.choice("learn_noise", learn_noise, [True, False])
        ensemble = _online(predictor_of(predictor).ensemble, level)
        _require_suitable(head := ensemble.lone_head)
        if slopes is not None:
            most = math.isqrt(_MOST_COVARIANCES // outcomes_of(head).sizes(head)[1]) - 2
            slopes = arguments.integer("slopes", slopes, minimum=0, maximum=most)
        rows = _rows_in_order(ensemble, x, y, groups)
        ensemble.learner = fitted_learner(head, rows, Options(level, memory, slopes, learn_noise))
        self.ensemble = ensemble

    def __getstate__(self) -> dict[str, Any]:
        return {"predictor": saved_ensemble(self.ensemble), "learner": self._learner.to_bytes()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        learner = Learner.from_bytes(saved["learner"])
        self.ensemble = _online(loaded_ensemble(saved["predictor"]), learner.level)
        self.ensemble.learner = learner

    @property
    def level(self) -> float:
        """The share of outcomes that its intervals or sets hold."""
        return self._learner.level

    @property
    def state_size(self) -> int:
        """How many float32 numbers a state has."""
        return self._learner.state_size

    @property
    def mark(self) -> int:
        """The first number of each of its states, by which it knows them."""
        return self._learner.mark

    @property
    def memory(self) -> float:
        """That of the filter which predicted the rows best."""
        return float(self._learner.rates[-1].memory)

    def predict(self, x: Any, state: Any = None, target: Any = None) -> dict[str, Array]:
        """Answers each row from its own state, and learns from its target. No row affects another.

        Args:
            x: Rows, in any form that `Predictor.predict` takes but a data set.
            state: A `next_state` for each row, `[batch, state_size]`, or one for all. `None`, or
                zeros, gives the predictor's own answers.
            target: Each row's outcome as in `y`, or NaN. It changes only `next_state`. If it comes
                late, call again with its row. A file takes a class by its index instead.

        Returns:
            The predictor's outputs, and `next_state`, `lower` and `upper` or `prediction_set`, and
            `drift`, `[batch]`. That is the evidence, from 0 to 1, that the inputs or the errors of
            the state's last rows are unlike those of `x` and `y`. Over 0.5 it is an alarm.

        Example:
            ```python
            online = tfsvi.OnlinePredictor(predictor, x_held_out, y_held_out)
            states = online.predict(x_test[:3], target=y_test[:3])["next_state"]  # of three users
            ```
        """
        inputs, targets = reading.rows(self.ensemble, x, target, "target")
        states = reading.states(self._learner, state, len(targets))
        return self.ensemble.answers(chunks.predict(self.ensemble, inputs), states, targets)

    def replay(self, x: Any, y: Any = None, state: Any = None) -> dict[str, Array]:
        """Takes rows through one state in order, as a loop over `predict` would, but quicker.

        Args:
            x: Rows in order of time.
            y: Their outcomes, with NaN where one is not known.
            state: The one to start from.

        Returns:
            Each row's outputs from before its outcome, and the last `next_state`, `[1, n]`.

        Example:
            ```python
            online = tfsvi.OnlinePredictor(predictor, x_held_out, y_held_out)
            alarms = online.replay(x_test, y_test)["drift"] > 0.5
            ```
        """
        inputs, targets = reading.rows(self.ensemble, x, y, "y")
        start = reading.states(self._learner, state, 1)
        return self.ensemble.answers_in_order(chunks.predict(self.ensemble, inputs), start, targets)

    @property
    def _learner(self) -> Learner:
        assert self.ensemble.learner
        return self.ensemble.learner


def _online(ensemble: Ensemble, level: float) -> OnlineEnsemble:
    """Its own level replaces any calibration."""
    fields = {each.name: getattr(ensemble, each.name) for each in dataclasses.fields(Ensemble)}
    fields["calibration"] = Calibration(level)
    return OnlineEnsemble(**fields)


def _require_suitable(head: Head) -> None:
    if isinstance(head, CensoredHead):
        raise ValueError(
            "`predictor` has a Censored likelihood, but a target here is one number, and learning "
            "from the observed ones alone would be biased. Use `model.update` with their bounds."
        )
    if len(head.output_shape) > 2 or (head.output_shape[-1] or 0) > _MOST_COLUMNS:
        raise ValueError(
            f"`predictor` must give one vector of up to {_MOST_COLUMNS:,} outputs for each row. "
            f"Received the shape {head.output_shape}. End its network with `Flatten` or a dense "
            "layer, or use `model.update`."
        )


def _rows_in_order(ensemble: OnlineEnsemble, x: Any, y: Any, groups: Any) -> Rows:
    if y is None:
        raise ValueError("`y` is missing. Pass the targets of `x`.")
    inputs, targets = reading.rows(ensemble, x, y, "y")
    labels = np.zeros(len(targets), int) if groups is None else read_groups(groups)
    require_one_each(labels, len(targets))
    _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
    most = min(_MOST_ROWS, _MOST_OUTPUTS // (ensemble.lone_head.output_shape[-1] or 1))
    order = np.argsort(firsts[places], kind="stable")[-most:]
    if (count := np.isfinite(targets[order]).sum(axis=0).min()) < _FEWEST_ROWS:
        raise ValueError(
            f"`y` must have at least {_FEWEST_ROWS} outcomes of each target, from which the rates "
            f"of learning are chosen. Received {count}. Pass more rows; a few hundred are best."
        )
    readings = chunks.predict(ensemble, reading.taken(inputs, order))
    return Rows(readings, targets[order], np.diff(places[order], prepend=-1) != 0)
