"""What the built-in likelihoods for real-valued targets share."""

import contextlib
import math
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array, Shape
from tfsvi.likelihoods._base import Likelihood, TrainingTargets
from tfsvi.likelihoods._standardization import FEWEST_ROWS, Tally, require_float32, units_within

SMALLEST_SCALE = 1e-6  # keeps the loss finite on noiseless data
_FAR = 10  # spreads


class LocationScale(Likelihood):
    """y = target_mean + target_scale * (location + noise_scale * noise).

    The network works in the standardised units inside the bracket. The noise is a standard normal,
    or Student's t if it has `df` degrees of freedom.
    """

    accepts_float64 = True
    has_location_and_scale = True
    noise_is_free = True  # or the user has fixed it
    noise_factors: Array | None = None  # of its variance, in a refined predictor's copy

    def __init__(self, *, standardize: bool, df: float = math.inf, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = bool(standardize)
        self.df = df if df == math.inf else arguments.number("df", df, minimum=2, inclusive=False)
        self._noise_variance = 1 / (1 - 2 / self.df)  # at a scale of 1
        self._measured_rows: float = math.inf  # unless `fit` found the units, they are final
        self._single_batches = Tally()

    def build(self, input_shape: Shape) -> None:
        self._targets = (input_shape[-1] or 0) // self.outputs_per_target
        self._target_mean = self._add_state("target_mean", 0.0)
        self._target_scale = self._add_state("target_scale", 1.0)
        self._adapted = self.add_weight(
            name="adapted", shape=(), initializer="zeros", trainable=False
        )

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        deviation, scale, offset = self._in_target_units(outputs)
        return self._family(offset + deviation, scale)

    def pooled(self, draws: tf.Tensor) -> tfd.Distribution:
        """One distribution with the mean and the variance of all `[batch, draws, ...]`.

        Where draws spread far wider than the noise, their mixture would be a comb.
        """
        deviations, scales, offset = self._in_target_units(draws)
        deviation, spread = tf.nn.moments(deviations, [1], keepdims=True)
        squares = tf.reduce_mean(tf.square(scales) + 0 * deviations, axis=1, keepdims=True)
        return self._family(offset + deviation, tf.sqrt(squares + spread / self._noise_variance))

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        standardized = (y - self._target_mean) / self._target_scale
        log_density = self._family(*self._location_and_scale(outputs)).log_prob(standardized)
        return tf.math.log(self._target_scale) - log_density

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        deviation, scale, offset = self._in_target_units(outputs)
        return deviation, tf.square(scale) * self._noise_variance, offset

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        if self.standardize:
            self._measure_units(targets)
        return super().fitting(targets)

    def set_units(self, mean: Array, spread: Array) -> None:
        """Standardises each target by this mean and spread."""
        require_float32("y", mean, spread)
        self._target_mean.assign(mean)
        self._target_scale.assign(np.where(spread > 0, spread, 1.0))
        self._adapted.assign(1.0)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["measured_rows"] = np.array(self._measured_rows)

    def load_own_variables(self, store: Any) -> None:
        values = {name: store[name] for name in store.keys()}  # noqa: SIM118 (a store is no dict)
        self._measured_rows = float(np.array(values.pop("measured_rows", math.inf)))
        super().load_own_variables(values)

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """In standardised units. The scale broadcasts to the location."""
        raise NotImplementedError

    def _in_target_units(self, outputs: tf.Tensor) -> list[tf.Tensor]:
        """The location less the targets' mean, the scale, and that mean."""
        parts = *self._location_and_scale(outputs), self._target_scale, self._target_mean
        location, scale, unit, mean = (tf.cast(each, outputs.dtype) for each in parts)
        if self.noise_factors is not None:
            scale *= tf.constant(np.sqrt(self.noise_factors), scale.dtype)
        return [location * unit, scale * unit, mean]

    def _family(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(loc, scale) if self.df == math.inf else tfd.StudentT(self.df, loc, scale)

    def _add_state(self, name: str, value: float, *, trainable: bool = False) -> keras.Variable:
        initializer = keras.initializers.Constant(float(value))
        return self.add_weight(
            name=name, shape=(self._targets,), initializer=initializer, trainable=trainable
        )

    def _measure_units(self, targets: TrainingTargets) -> None:
        """Measures the targets' units, and again once there are twice the rows to go by."""
        is_first = not self._adapted.numpy()
        enough = 0 if is_first else 2 * self._measured_rows
        tally = self._single_batches if targets.is_one_batch else Tally()
        if targets.rows < enough or tally.add(targets.read()).rows < enough:
            return self._warn_if_far(*targets.first())
        mean, spread = units_within(*tally.mean_and_spread(), targets)
        scale = np.where(spread > 0, spread, 1.0)
        shift = (self._target_mean.numpy() - mean) / scale
        ratio = self._target_scale.numpy() / scale
        if is_first or (np.abs(shift) > 0.5).any() or (np.abs(np.log2(ratio)) > 1).any():
            self.set_units(mean, spread)
        self._measured_rows = tally.rows

    def _warn_if_far(self, y: Array, weights: Array) -> None:
        mean, scale = self._target_mean.numpy(), self._target_scale.numpy()
        distances = np.abs(y[weights > 0] - mean) / scale
        if len(distances) >= FEWEST_ROWS and (np.median(distances, axis=0) > _FAR).any():
            warnings.warn(
                f"Most of `y` is over {_FAR} spreads from the targets that this model was first "
                f"fitted on (mean {mean}, spread {scale}), so it will fit badly. Use the same "
                "units, or make a new model with a new likelihood.",
                stacklevel=6,
            )
