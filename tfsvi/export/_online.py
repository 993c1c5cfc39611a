"""The two further inputs of an online file, and made-up values with which to check it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._heads import CategoricalHead
from tfsvi._heads.base import Summary
from tfsvi._online.drift import ALARM
from tfsvi._online.ensemble import OnlineEnsemble
from tfsvi._online.outcomes import ClassOutcomes
from tfsvi._utils.arguments import Array

_LESSONS = 3  # behind the states that check a file


class OnlineInputs:
    """For the rows with these `readings`. Every third has a state of zeros, and no target.

    Attributes:
        rows: The states and the targets, under names that none of the network's inputs has.
    """

    def __init__(self, ensemble: OnlineEnsemble, readings: Summary, taken: Collection[str]) -> None:
        assert ensemble.learner
        self._ensemble, self._learner, self._readings = ensemble, ensemble.learner, readings
        self._names = [_free_name(name, taken) for name in ("state", "target")]
        count = len(readings["hidden"])
        self.rows, is_blank = self.blank(count), np.arange(count)[:, None] % 3 == 2
        for _ in range(_LESSONS + 1):
            outputs = self.answers(readings)
            target = np.where(is_blank, np.nan, self._surprises(outputs))
            state = np.where(is_blank, 0, outputs["next_state"])
            self.rows = dict(zip(self._names, (state, target.astype(np.float32)), strict=True))

    @property
    def description(self) -> dict[str, Any]:
        state, target = self._names
        return {"state": state, "target": target, "mark": self._learner.mark, "alarm": ALARM}

    def blank(self, count: int) -> dict[str, Array]:
        """So many states of zeros, without targets."""
        state = np.zeros((count, self._learner.state_size), np.float32)
        target = np.full((count, self._learner.thresholds.shape[1]), np.nan, np.float32)
        return dict(zip(self._names, (state, target), strict=True))

    def answers(self, readings: Summary, *given: Array) -> dict[str, Array]:
        """For the `given` states and targets, or else for `rows`."""
        inputs = readings, *(given or self.rows.values())
        outputs = self._ensemble.step(*tf.nest.map_structure(tf.constant, inputs))
        return {name: each.numpy() for name, each in outputs.items()}

    def expectations_after(self, states: Array, places: Array) -> Array:
        """The means or the probabilities that these states give to the rows at `places`."""
        readings = {x: each.take(places, 0, mode="wrap") for x, each in self._readings.items()}
        outputs = self.answers(readings, states, self.blank(len(places))[self._names[1]])
        return outputs["mean" if "mean" in outputs else "probabilities"]

    def thresholds(self, places: Array) -> dict[int, Array]:
        """Of a classifier's sets, as `Ensemble.thresholds` gives those of `calibrate`."""
        ((index, head),) = self._ensemble.heads(self._ensemble.snapshots[0].signature).items()
        if not isinstance(head, CategoricalHead):
            return {}
        learner, states = self._learner, self.rows[self._names[0]].take(places, 0, mode="wrap")
        found = learner.thresholds_in(learner.unpacked(learner.own(states))).numpy()
        shape = -1, *head.target_shape()[1:], 1
        return {index: -ClassOutcomes.least_probability(found).reshape(shape)}

    def _surprises(self, outputs: Summary) -> Array:
        """Targets that the likelihood can give."""
        if "upper" in outputs:
            return outputs["upper"]
        return outputs["probabilities"].argmin(axis=-1).reshape(len(outputs["drift"]), -1)


def _free_name(name: str, taken: Collection[str]) -> str:
    is_taken = name in (each.lower() for each in taken)
    return _free_name(f"online_{name}", taken) if is_taken else name
