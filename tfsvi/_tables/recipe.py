"""The network and the training that serve any standardised table. `docs/tables.md` says why."""

import functools
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi import priors, schedules
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.ramps import Ramps
from tfsvi.layers import DenseLocalReparameterization
from tfsvi.layers._activations import sharp_silu
from tfsvi.likelihoods import Likelihood

_PRIOR_GAIN, _NOISE_PRIOR_GAIN = 2.0, 0.2
_INITIAL_STDDEV = 0.0025
_BIASES = 2.0
_LAST_GAIN = 0.06  # so every row starts at the targets' mean and spread
_RATE, _SMALL_NETWORK = 0.02, 50
_SMALL_TABLE = 5_000
_FEWEST_ROWS_FOR_RAMPS = 2_000


class Size(NamedTuple):
    hidden: tuple[int, ...]
    has_ramps: bool = False


class Architecture(NamedTuple):
    """All that a compiled training loop depends on."""

    features: int
    ramps: int
    hidden: tuple[int, ...]
    outputs: int
    likelihood: Blueprint

    def layers(self, likelihood: Likelihood, seed: int) -> list[keras.Layer]:
        dense = functools.partial(DenseLocalReparameterization, init_stddev=_INITIAL_STDDEV)
        random = np.random.default_rng(seed)
        layers = [Ramps(self.ramps)] if self.ramps else []
        for units in self.hidden:
            own, other = random.integers(2**31, size=2).tolist()
            # With biases of 0, the units of a few inputs would all bend at one place.
            biases = keras.initializers.RandomUniform(-_BIASES, _BIASES, other)
            prior = priors.FanIn(_PRIOR_GAIN)
            start = {"kernel_initializer": "he_uniform", "bias_initializer": biases}
            layers.append(dense(units, sharp_silu, prior=prior, seed=own, **start))
        gains = np.full(self.outputs, _PRIOR_GAIN)
        if likelihood.has_location_and_scale and likelihood.outputs_per_target == 2:
            gains[self.outputs // 2 :] = _NOISE_PRIOR_GAIN  # so it varies only if the data insists
        small = keras.initializers.VarianceScaling(_LAST_GAIN**2, "fan_avg", "uniform", seed)
        last = dense(self.outputs, kernel_initializer=small, prior=priors.FanIn(gains), seed=seed)
        return [*layers, last]

    def optimizer(self, steps: tf.Variable) -> keras.Optimizer:
        """Its rate falls with the network's width and depth."""
        size = max(sum(self.hidden) * len(self.hidden), _SMALL_NETWORK)
        return schedules.adam(steps, _RATE * _SMALL_NETWORK / size)


def batch_size_and_steps(rows: int) -> tuple[int, int]:
    if rows <= _SMALL_TABLE:
        return 64, 8_000
    return 128, max(30_000, 20 * rows // 128)


def automatic_sizes(rows: int) -> list[Size]:
    """What `hidden="auto"` tries, the simplest first."""
    if rows < _FEWEST_ROWS_FOR_RAMPS:
        return [Size((50,))]
    return [Size((50,)), Size((64, 64), has_ramps=True)]
