"""Compiled models that are reset and used again, since compiling costs more than a small fit."""

import functools
import math
import threading
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._network.inspector import Inspector
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._saving.state import ModelState
from tfsvi._tables import recipe
from tfsvi._tables.ramps import Ramps
from tfsvi._tables.recipe import Architecture, Weights
from tfsvi._tables.rows import Rows
from tfsvi._training.steering.steering import Steering
from tfsvi._utils.anonymity import rounded_range
from tfsvi._utils.arguments import Array
from tfsvi.layers._base import variational_layers
from tfsvi.likelihoods._log_link import log_link_of
from tfsvi.model import BayesianModel


class Trained(NamedTuple):
    weights: Weights
    held_out: Array  # the identities of any rows that it held out
    likelihood_weights: list[Array]


def train(
    architecture: Architecture,
    ramps: list[Array] | None,
    rows: Rows,
    *,
    steps: int,
    seed: int,
    verbose: Any,
) -> Trained:
    """Trains new weights, which depend on the arguments alone, not on earlier fits."""
    batch_size, _ = recipe.batch_size_and_steps(len(rows.x))
    worker = _worker(architecture)
    with worker.lock:
        worker.reset(ramps, steps, seed)
        # One long epoch has one batch shape for any number of rows.
        options = {"sample_weight": rows.weights, "steps_per_epoch": steps, "verbose": verbose}
        worker.model.fit(rows.x, rows.y, batch_size, groups=rows.labels, **options)
        if link := log_link_of(worker.model.likelihood):
            link.grow_linearly_above(_largest(rows.y))
        layers = [
            (layer.posterior(), layer.bias) for layer in variational_layers(worker.model.network)
        ]
        weights = [(each.mean.numpy(), each.stddev.numpy(), bias.numpy()) for each, bias in layers]
        return Trained(
            weights, worker.model.steering.held_out, worker.model.likelihood.get_weights()
        )


def _largest(y: Array) -> Array:
    """Of each target, or of its finite bounds, rounded up. Counts that are all 0 get 1."""
    finite = (np.where(np.isfinite(each), each, 0) for each in np.moveaxis(y, 1, 0))
    largest = np.array([rounded_range(np.unique(each)).max for each in finite])
    return np.where(largest > 0, largest, 1.0)


def set_weights(network: keras.Model, weights: Weights, ramps: list[Array] | None) -> None:
    for layer in network.layers:
        if isinstance(layer, Ramps):
            layer.set_weights(ramps)
    for layer, (mean, stddev, bias) in zip(variational_layers(network), weights, strict=True):
        layer.set_kernel_posterior(mean, stddev)
        layer.bias.assign(bias)


class _QuietModel(BayesianModel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainer.least_passes = math.inf  # or earlier fits would decide how this one rounds
        self._trainer.standardizes_inputs = False  # the features are scaled already

    @property
    def steering(self) -> Steering:
        return self._trainer.steering

    def _warn_of_bad_fit(self, data: Any) -> None:
        """An estimator's user could not follow the remedy, and refining mends a tiny table."""


class _Worker:
    def __init__(self, architecture: Architecture) -> None:
        self.lock = threading.Lock()
        self._architecture = architecture
        self._steps = tf.Variable(1.0, trainable=False)
        optimizer, alpha = architecture.optimizer_and_alpha(self._steps)
        likelihood = architecture.likelihood(for_training=True)
        self.model = _QuietModel(architecture.network(), likelihood, alpha=alpha, refine=False)
        self.model.compile(optimizer)
        self._first_noise = likelihood.get_weights()

    def reset(self, ramps: list[Array] | None, steps: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._steps.assign(steps)
        step = [each for each in self.model.weights if each.name == "step"]
        for variable in (*step, *self.model.optimizer.variables):
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self.model.load_state(ModelState())
        self.model.likelihood.set_weights(self._first_noise)
        set_weights(self.model.network, self._architecture.initial_weights(random), ramps)
        for layer in variational_layers(self.model.network):
            layer.seed_generator.state.assign([random.integers(2**31), 0])


def float64_snapshot(
    architecture: Architecture,
    weights: Weights,
    ramps: list[Array] | None,
    likelihood_weights: list[Array] | None,
) -> Snapshot:
    """A snapshot of a network with these weights."""
    lock, inspector = _float64_network(architecture)
    with lock:
        set_weights(inspector.network, weights, ramps)
        if likelihood_weights:
            inspector.likelihoods[""].set_weights(likelihood_weights)
        return Snapshot(inspector)


@functools.lru_cache(maxsize=16)
def _float64_network(architecture: Architecture) -> tuple[threading.Lock, Inspector]:
    network = architecture.network(dtype="float64")
    return threading.Lock(), Inspector(network, {"": architecture.likelihood()})


_worker = functools.lru_cache(maxsize=16)(_Worker)
