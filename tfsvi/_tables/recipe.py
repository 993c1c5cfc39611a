"""The network and the schedules that serve any standardised table. `docs/tables.md` says why."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi import likelihoods, priors, schedules
from tfsvi._data.identities import identities
from tfsvi._data.subsets import MOST_COPIES
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.ramps import Ramps
from tfsvi._utils.arguments import Array
from tfsvi.layers import DenseLocalReparameterization
from tfsvi.layers._activations import sharp_silu

# Pickles hold only the weights, so a change to these needs a new format version.
ACTIVATION = sharp_silu
DEGREES_OF_FREEDOM = 7.0
_HIDDEN_PRIOR, _MEAN_PRIOR, _NOISE_PRIOR, _LOGIT_PRIOR = 0.7, 0.25, 0.06, 0.7
_FORMAT_1_LOGIT_PRIOR = 1.0

_GAIN, _NOISE_GAIN = 2.0, 0.2  # of a steered network's `FanIn` priors

_INITIAL_STDDEV = 0.0025
_HIDDEN_GAIN, _LAST_GAIN = 1.7, 0.06
_MOST_SMALL_UNITS, _FEWEST_STEERED_ROWS = 100, 20
_STEERED_RATE = 0.003
_SMALL_TABLE = 5_000
_FEWEST_ROWS_FOR_RAMPS = 2_000

# For each layer the kernel's means, its standard deviations, and the bias.
Weights = list[tuple[Array, Array, Array]]


class Size(NamedTuple):
    hidden: tuple[int, ...]
    has_ramps: bool = False


class Architecture(NamedTuple):
    widths: tuple[int, ...]  # of the inputs, each hidden layer, and the outputs
    classifies: bool
    df: float = DEGREES_OF_FREEDOM  # of a regression's noise
    noise: tuple[float, ...] | None = None  # its deviations, if they are fixed and not outputs
    is_steered: bool = False  # by `alpha="auto"`
    blueprint: Blueprint | None = None  # of a likelihood other than the recipe's own
    learns_prior: bool = False  # of its hidden layers, as a classifier does
    ramps: int = 0  # that are added to the inputs

    def network(self, dtype: str = "float32") -> keras.Sequential:
        inputs = keras.Input(self.widths[:1], dtype=dtype, name="features")
        return keras.Sequential([inputs, *self.layers(dtype)])

    def layers(self, dtype: str = "float32") -> list[keras.Layer]:
        _, *hidden, outputs = self.widths
        # The noise has a narrow prior, so it varies only where the data insists.
        kinds = [_GAIN, _NOISE_GAIN] if self.is_steered else [_MEAN_PRIOR, _NOISE_PRIOR]
        if self.classifies and not self.is_steered:
            kinds = [_LOGIT_PRIOR if self.learns_prior else _FORMAT_1_LOGIT_PRIOR]
        likelihood = self.likelihood()
        has_scales = likelihood.has_location_and_scale and likelihood.outputs_per_target == 2
        by_unit = np.repeat(kinds[: 1 + has_scales], outputs // (1 + has_scales))
        inner: priors.Prior = priors.Normal(scale=None if self.learns_prior else _HIDDEN_PRIOR)
        outer: priors.Prior = priors.Normal(scale=by_unit)
        if self.is_steered:
            inner, outer = priors.FanIn(_GAIN), priors.FanIn(by_unit)
        layers = [_dense(units, inner, ACTIVATION, dtype) for units in hidden]
        ramps = [Ramps(self.ramps, dtype=dtype)] if self.ramps else []
        return [*ramps, *layers, _dense(outputs, outer, None, dtype)]

    def likelihood(self, *, for_training: bool = False, unit: Any = 1.0) -> Any:
        """Without a blueprint, training sees standardised targets, and `unit` is their spread."""
        if self.blueprint:
            return self.blueprint.build()
        if self.classifies:
            return likelihoods.Categorical()
        if self.noise:
            return likelihoods.Gaussian(np.multiply(self.noise, unit))
        if self.df < math.inf:
            return likelihoods.HeteroscedasticStudentT(self.df, standardize=not for_training)
        kind = _MeanSeekingGaussian if for_training else likelihoods.HeteroscedasticGaussian
        return kind(standardize=not for_training)

    def optimizer_and_alpha(self, steps: tf.Variable) -> tuple[keras.Optimizer, Any]:
        if self.is_steered:
            return schedules.adam(steps, _STEERED_RATE), "auto"
        return schedules.adam(steps), schedules.RisingAlpha(steps)

    def initial_weights(self, random: np.random.Generator) -> Weights:
        """Random weights. A small last layer starts every row at the targets' mean and spread."""
        gains = [_HIDDEN_GAIN] * (len(self.widths) - 2) + [_LAST_GAIN]
        widths = self.widths[0] + self.ramps, *self.widths[1:]
        return [
            (
                gain * math.sqrt(6 / (inputs + units)) * random.uniform(-1, 1, (inputs, units)),
                np.full((inputs, units), _INITIAL_STDDEV),
                np.zeros(units),
            )
            for inputs, units, gain in zip(widths[:-1], widths[1:], gains, strict=True)
        ]


class _MeanSeekingGaussian(likelihoods.HeteroscedasticGaussian):
    """Fits the mean by plain squared error, so that quiet rows cannot pull it their way."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        # Not the rows' own scales: a few wide draws of those would take the data's weight away.
        self._log_typical = self.add_weight([input_shape[-1] // 2], "zeros", name="log_typical")

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        mean, scale = self._location_and_scale(outputs)
        of_mean = self._family(mean, tf.exp(self._log_typical)).log_prob(y)
        return -of_mean - self._family(tf.stop_gradient(mean), scale).log_prob(y)


def misses_the_mean(y: Array, fitted: Array, variance: Array) -> bool:
    """Whether skewed noise has drawn a fit with Student's t away from a standardised column's mean.

    The residuals' average, over all rows or by quarters of the fitted values, must be both large
    and beyond chance. Chance is judged on the part of each residual that the fit discounted.
    """
    df, residuals = DEGREES_OF_FREEDOM, y - fitted
    squares = residuals**2 / variance / (df - 2)
    slope = np.mean((1 - squares) / (1 + squares) ** 2)
    discounted = residuals - residuals / (1 + squares) / slope
    for count, share in ((1, 0.1), (4, 0.15)):
        groups = np.array_split(np.argsort(fitted), min(count, len(y)))
        bias = np.sqrt(np.mean([residuals[rows].mean() ** 2 for rows in groups]))
        scores = [
            discounted[rows].sum() ** 2 / (discounted[rows] ** 2 + 1e-30).sum() for rows in groups
        ]
        is_beyond_chance = scipy.stats.chi2.sf(sum(scores), count) < 0.02
        if is_beyond_chance and bias > max(share * residuals.std(), 0.02):
            return True
    return False


def batch_size_and_steps(rows: int) -> tuple[int, int]:
    if rows <= _SMALL_TABLE:
        return 64, 12_000
    return 128, max(30_000, 20 * rows // 128)


def automatic_sizes(rows: int) -> list[Size]:
    """What `hidden="auto"` tries, the simplest first."""
    return [Size((50,)), Size((64, 64), has_ramps=True)][: 1 + (rows >= _FEWEST_ROWS_FOR_RAMPS)]


def is_steered(hidden: Sequence[int], x: Array) -> bool:
    """Whether the layers are too large for alpha to rise to 1, and rows can be held out."""
    if sum(hidden) <= _MOST_SMALL_UNITS:
        return False
    copies = np.unique(identities([x]), return_counts=True)[1]
    return bool(np.sum(copies <= MOST_COPIES) >= _FEWEST_STEERED_ROWS)


def _dense(units: int, prior: priors.Prior, activation: Any, dtype: str) -> keras.Layer:
    return DenseLocalReparameterization(units, activation, prior=prior, seed=0, dtype=dtype)
