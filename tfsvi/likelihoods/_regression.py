"""What the likelihoods for real-valued targets share."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi import _arguments
from tfsvi._arguments import Array, Shape, with_shape
from tfsvi.likelihoods import _moments
from tfsvi.likelihoods._base import Draws, Likelihood, WeightedChunks
from tfsvi.likelihoods._distributions import mixture_over_draws

SMALLEST_SCALE = 1e-6  # keeps the loss finite on noiseless data


class Regression(Likelihood):
    """y = target_mean + target_scale * (location + noise_scale * noise).

    The network works in the standardised units inside the bracket. The noise is a standard normal,
    or Student's t if it has `df` degrees of freedom.
    """

    _target_dtype = tf.float32

    def __init__(self, *, standardize: bool, df: float = math.inf, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = bool(standardize)
        self.df = df if df == math.inf else _arguments.number("df", df, minimum=2, inclusive=False)
        self._noise_variance = 1 / (1 - 2 / self.df)  # at a scale of 1

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self._targets = self._target_shape(input_shape)[-1]
        self._target_mean = self._add_state("target_mean", 0.0)
        self._target_scale = self._add_state("target_scale", 1.0)
        self._adapted = self.add_weight(
            name="adapted", shape=(), initializer="zeros", trainable=False
        )

    def _add_state(self, name: str, value: float, *, trainable: bool = False) -> keras.Variable:
        initializer = keras.initializers.Constant(float(value))
        return self.add_weight(
            name=name, shape=(self._targets,), initializer=initializer, trainable=trainable
        )

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """In standardised units. The scale broadcasts to the location."""
        raise NotImplementedError

    def _family(self, loc: tf.Tensor, scale: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(loc, scale) if self.df == math.inf else tfd.StudentT(self.df, loc, scale)

    def _kind(self) -> str:
        return "normal noise" if self.df == math.inf else f"Student's t noise with df={self.df}"

    def _target_shape(self, output_shape: Any) -> Any:
        return (*output_shape[:-1], output_shape[-1] // self._outputs_per_target)

    def _clean_targets(self, name: str, y: Any, output_shape: Shape) -> Array:
        array = _arguments.numeric(name, y)
        _arguments.rows(name, array, np.float32)
        remedy = (
            f"{type(self).__name__} needs {self._outputs_per_target} network output(s) for each "
            f"column of `{name}`: change the last layer's units, or the columns."
        )
        # Still float64, so that `_adapt` can see what float32 would lose.
        return with_shape(name, array.astype(np.float64), self._target_shape(output_shape), remedy)

    def _adapt(self, targets: WeightedChunks) -> None:
        if self.standardize and not self._adapted.numpy():
            self._standardize_by(*_moments.mean_and_spread(targets))

    def _standardize_by(self, mean: Array, spread: Array) -> None:
        _moments.require_float32("y", mean, spread)
        self._target_mean.assign(mean)
        self._target_scale.assign(np.where(spread > 0, spread, 1.0))
        self._adapted.assign(1.0)

    def _data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        standardized = (y - self._target_mean) / self._target_scale
        log_density = self._family(*self._location_and_scale(outputs)).log_prob(standardized)
        return tf.reduce_sum(tf.math.log(self._target_scale) - log_density, axis=-1)

    def _expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        return self._target_mean + self._target_scale * self._location_and_scale(outputs)[0]

    def _draws(self, outputs: tf.Tensor) -> Draws:
        location, scale = self._location_and_scale(outputs)
        # The offset stays apart: added now, a large one would round away the draws' differences.
        return {
            "offset": tf.convert_to_tensor(self._target_mean),
            "deviation": location * self._target_scale,
            "scale": tf.zeros_like(location) + scale * self._target_scale,
        }

    def _pool(self, members: list[Draws]) -> Draws:
        offset = members[0]["offset"]
        rebased = [
            {"deviation": each["deviation"] + (each["offset"] - offset), "scale": each["scale"]}
            for each in members
        ]
        return {**super()._pool(rebased), "offset": offset}

    def _summarize(self, draws: Draws) -> dict[str, tf.Tensor]:
        deviation = tf.reduce_mean(draws["deviation"], axis=0)
        epistemic = tf.reduce_mean(tf.square(draws["deviation"] - deviation), axis=0)
        aleatoric = tf.reduce_mean(tf.square(draws["scale"]), axis=0) * self._noise_variance
        return {
            "mean": deviation + draws["offset"],
            "variance": epistemic + aleatoric,
            "epistemic_variance": epistemic,
            "aleatoric_variance": aleatoric,
        }

    def _distribution(self, draws: Draws) -> tfd.Distribution:
        loc = draws["deviation"] + draws["offset"]
        return mixture_over_draws(self._family, loc.shape.rank - 2, loc=loc, scale=draws["scale"])

    def _error_scales(self, summary: dict[str, Array], threshold: Array | None) -> dict[str, Any]:
        # The share of the mean allows for float32's rounding where the spread is tiny beside it.
        spread = np.sqrt(summary["variance"]) + 0.01 * np.abs(summary["mean"])
        floor = 1e-4 * spread**2
        return {
            name: value + floor if name.endswith("variance") else spread
            for name, value in summary.items()
        }

    def _checked_moments(self, summary: dict[str, Array]) -> tuple[Array, Array, Array]:
        variance = summary["variance"]
        return summary["mean"], variance, summary["epistemic_variance"] + 1e-10 * variance

    def _nonconformity(self, y: Array, summary: dict[str, Array]) -> Array:
        return np.abs(y - summary["mean"]) / np.sqrt(summary["variance"])

    def _conformal(self, summary: dict[str, tf.Tensor], threshold: Array) -> dict[str, tf.Tensor]:
        half_width = tf.sqrt(summary["variance"]) * threshold
        return {"lower": summary["mean"] - half_width, "upper": summary["mean"] + half_width}
