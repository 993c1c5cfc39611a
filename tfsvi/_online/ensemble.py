"""An ensemble with a learner behind it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._network.signature import Signature
from tfsvi._online.learner import Learner
from tfsvi._online.replay import replay
from tfsvi._prediction.costs import decide
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.mixture import MixtureDraws
from tfsvi._refinement.mean_pass import MeanPass, channel_means
from tfsvi._utils.arguments import Array

_MOST_COLUMNS = 1024  # of a layer that are read, evenly spaced


@dataclasses.dataclass(eq=False)
class OnlineEnsemble(Ensemble):
    """Its summary holds a row's readings: the predictor's outputs, `hidden` and `inputs`.

    It has a `calibration` without thresholds, so a skewed head also gives its interval's quantiles.
    """

    learner: Learner | None = None  # which is fitted to the readings

    @property
    def lone_head(self) -> Head:
        return self.head(self.snapshots[0].signature)

    def step(self, readings: Summary, state: tf.Tensor, target: tf.Tensor) -> Summary:
        """The online outputs, computed or traced in place."""
        assert self.learner
        outputs = self.learner.step(self.lone_head, readings, state, target).outputs
        (index,) = self.heads(self.snapshots[0].signature)
        if costs := self.costs.get(index):
            outputs |= decide(outputs["probabilities"], costs["matrix"])
        return outputs

    def answers(self, readings: Summary, state: Array, target: Array) -> dict[str, Array]:
        """`step` on arrays."""
        return self._run("step", self.step, readings, state, target)

    def answers_in_order(self, readings: Summary, state: Array, targets: Array) -> dict[str, Array]:
        """`replay` on arrays, from one state."""
        function, starts = functools.partial(replay, self.step), np.zeros(len(targets), bool)
        return self._run("replay", function, readings, state, targets, starts)

    def _run(self, name: str, function: Any, *arrays: Any) -> dict[str, Array]:
        """Traces the function once, for any number of rows."""
        if (key := (self.snapshots[0].signature, name)) not in self._graphs:
            specs = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), arrays
            )
            self._graphs[key] = tf.function(function, autograph=False).get_concrete_function(*specs)
        outputs = self._graphs[key](*tf.nest.map_structure(tf.constant, arrays))
        return {name: each.numpy() for name, each in outputs.items()}

    def _summary(self, signature: Signature, draws: MixtureDraws, inputs: Sequence[Any]) -> Summary:
        """A mixture's layers are those of its first member."""
        (index,) = self.heads(signature)
        mean_pass = MeanPass(self.snapshots[0], signature, tf.float32)
        trace = mean_pass.trace(inputs)
        sources, join = mean_pass.location(trace, index)
        hidden = mean_pass.as_rows(channel_means(mean_pass.hidden(trace)))
        layers = {"hidden": _thinned(hidden), "inputs": _thinned(join(sources))}
        return super()._summary(signature, draws, inputs) | layers


def _thinned(rows: tf.Tensor) -> tf.Tensor:
    stride = math.ceil(rows.shape[-1] / _MOST_COLUMNS)
    return rows if stride == 1 else rows[:, ::stride]
