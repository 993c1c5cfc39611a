"""Trains a model in a compiled twin, which is kept, since compiling costs more than a small fit."""

import functools
import math
import threading
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._tables.recipe import Architecture, batch_size_and_steps
from tfsvi._tables.rows import Rows
from tfsvi._utils.copying import copy_state
from tfsvi.model import BayesianModel
from tfsvi.schedules import RisingAlpha

_MOST_MEASUREMENTS = 80  # of the held-out loss, which would take longer than the steps


def train(
    model: BayesianModel, architecture: Architecture, rows: Rows, steps: int, verbose: int
) -> None:
    """The result depends on the arguments alone, and not on the twin's earlier fits."""
    twin = _twin(architecture)
    with twin.lock:
        twin.start_from(model, steps)
        # One long epoch has one batch shape for any number of rows.
        twin.fit(
            rows.features,
            rows.y,
            batch_size_and_steps(len(rows.y))[0],
            verbose=verbose,
            sample_weight=rows.weights,
            steps_per_epoch=steps,
            groups=rows.groups,
            noise_stddev=rows.noise_stddev,
        )
        _copy_weights(twin, model)
        copy_training(twin, model)


def copy_training(source: BayesianModel, target: BayesianModel) -> None:
    """All but the weights: the step, the seeds of the noise, and what steering has learned."""
    source.save_own_variables(store := dict[str, Any]())
    target.load_own_variables(store)
    target.load_state(source.state.copy())  # with the held-out rows, which no store holds


def _copy_weights(source: BayesianModel, target: BayesianModel) -> None:
    target.network.set_weights(source.network.get_weights())
    copy_state(source.likelihood, target.likelihood)


class _Twin(BayesianModel):
    """It takes the features."""

    def __init__(self, architecture: Architecture) -> None:
        likelihood = architecture.likelihood.build()
        layers = [keras.Input((architecture.features,)), *architecture.layers(likelihood, seed=0)]
        super().__init__(keras.Sequential(layers), likelihood, refine=False)
        self._trainer.least_passes = math.inf  # or earlier fits would decide how this one rounds
        self._trainer.standardizes_inputs = False  # the features are scaled already
        self.lock = threading.Lock()
        self._steps = tf.Variable(1.0, trainable=False)
        if not architecture.is_steered:
            self.alpha = RisingAlpha(self._steps)
        self.compile(architecture.optimizer(self._steps))

    def _warn_of_bad_fit(self, data: Any) -> None:
        """An estimator's user could not follow the remedy, and refining mends a tiny table."""

    def start_from(self, model: BayesianModel, steps: int) -> None:
        _copy_weights(model, self)
        copy_training(model, self)
        self._steps.assign(steps)
        self._trainer.steering.least_interval = steps // _MOST_MEASUREMENTS
        for variable in self.optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))


_twin = functools.lru_cache(maxsize=16)(_Twin)
