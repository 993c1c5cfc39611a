"""The network and the training that serve any standardised table. `docs/tables.md` says why."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi import priors, schedules
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.ramps import Ramps
from tfsvi.layers import DenseLocalReparameterization
from tfsvi.layers._activations import sharp_silu
from tfsvi.likelihoods import Bernoulli, Categorical, Likelihood

_HIDDEN_PRIOR, _MEAN_PRIOR, _NOISE_PRIOR, _LOGIT_PRIOR = 0.7, 0.25, 0.06, 0.7
_GAIN, _NOISE_GAIN = 2.0, 0.2  # of a steered network's `FanIn` priors
_INITIAL_STDDEV = 0.0025
_HIDDEN_GAIN, _LAST_GAIN = 1.7, 0.06  # so every row starts at the targets' mean and spread
_RATE, _SMALL_NETWORK = 0.02, 100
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
    has_groups: bool

    @property
    def is_steered(self) -> bool:
        """Whether alpha is "auto". If not it is annealed, which extrapolates better."""
        return self.has_groups or len(self.hidden) > 1

    @property
    def smallness(self) -> float:
        """1 for a small network, and then falling smoothly, with its width and its depth."""
        return _SMALL_NETWORK / max(sum(self.hidden) * len(self.hidden) ** 2, _SMALL_NETWORK)

    def optimizer(self, steps: tf.Variable) -> keras.Optimizer:
        return schedules.adam(steps, _RATE * self.smallness)

    def layers(self, likelihood: Likelihood, seed: int) -> list[keras.Layer]:
        inner, outer = self._priors(likelihood)
        *seeds, last = np.random.default_rng(seed).integers(2**31, size=len(self.hidden) + 1)
        layers = [Ramps(self.ramps)] if self.ramps else []
        for units, own in zip(self.hidden, seeds, strict=True):
            layers.append(_dense(units, sharp_silu, inner, _HIDDEN_GAIN, int(own)))
        return [*layers, _dense(self.outputs, None, outer, _LAST_GAIN, int(last))]

    def _priors(self, likelihood: Likelihood) -> tuple[priors.Prior, priors.Prior]:
        """Of the hidden layers and the last. That of the noise is narrow, so it varies little."""
        is_scale = np.zeros(self.outputs, bool)
        if likelihood.has_location_and_scale and likelihood.outputs_per_target == 2:
            is_scale[self.outputs // 2 :] = True
        if self.is_steered:
            return priors.FanIn(_GAIN), priors.FanIn(np.where(is_scale, _NOISE_GAIN, _GAIN))
        shrinkage = np.sqrt(self.smallness)
        if isinstance(likelihood, Categorical | Bernoulli):
            # A learned scale keeps it nearly linear, unless the data insists.
            return priors.Normal(scale=None), priors.Normal(scale=_LOGIT_PRIOR * shrinkage)
        scales = np.where(is_scale, _NOISE_PRIOR, _MEAN_PRIOR)
        return priors.Normal(scale=_HIDDEN_PRIOR), priors.Normal(scale=scales * shrinkage)


def batch_size_and_steps(rows: int) -> tuple[int, int]:
    if rows <= _SMALL_TABLE:
        return 64, 12_000
    return 128, max(30_000, 20 * rows // 128)


def automatic_sizes(rows: int) -> list[Size]:
    """What `hidden="auto"` tries, the simplest first."""
    if rows < _FEWEST_ROWS_FOR_RAMPS:
        return [Size((50,))]
    return [Size((50,)), Size((64, 64), has_ramps=True)]


def _dense(units: int, activation: Any, prior: priors.Prior, gain: float, seed: int) -> keras.Layer:
    start = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform", seed)
    return DenseLocalReparameterization(
        units, activation, True, start, prior=prior, init_stddev=_INITIAL_STDDEV, seed=seed
    )
