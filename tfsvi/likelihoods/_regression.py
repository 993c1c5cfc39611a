"""What the likelihoods for real-valued targets share."""

import itertools
import math
import warnings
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
_MOST_OUTSIDE = 0.25  # of the targets; noise may take some past a bound
_FAR, _FEWEST_ROWS = 10, 8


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
        self._measured_rows: float = math.inf  # unless `_adapt` found the units, they are final
        self._tally = _moments.Tally()  # of single batches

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

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["measured_rows"] = np.array(self._measured_rows)

    def load_own_variables(self, store: Any) -> None:
        values = {name: store[name] for name in store.keys()}  # noqa: SIM118 (a store is no dict)
        self._measured_rows = float(np.array(values.pop("measured_rows", math.inf)))
        super().load_own_variables(values)

    def _adapt(self, targets: WeightedChunks, rows: int, reach: Any, *, is_one_batch: bool) -> None:
        """Measures the targets' units, and again once there are twice the rows to go by."""
        if not self.standardize:
            return
        targets, is_first = iter(targets), not self._adapted.numpy()
        first, tally = next(targets), self._tally if is_one_batch else _moments.Tally()
        if is_first or rows >= 2 * self._measured_rows:
            tally.add(itertools.chain([first], targets))
        if not is_first and tally.rows < 2 * self._measured_rows:
            return self._warn_if_far(*first)
        mean, spread = self._units_within(*tally.mean_and_spread(), *reach(), first[0])
        scale = np.where(spread > 0, spread, 1.0)
        shift, ratio = (
            (self._target_mean.numpy() - mean) / scale,
            self._target_scale.numpy() / scale,
        )
        if is_first or (np.abs(shift) > 0.5).any() or (np.abs(np.log2(ratio)) > 1).any():
            self._standardize_by(mean, spread)
        self._measured_rows = tally.rows

    def _units_within(
        self, mean: Array, spread: Array, low: Array, high: Array, y: Array
    ) -> tuple[Array, Array]:
        """Units that leave the bounds of an output where they are in the target's own."""
        count, name = self._targets, type(self).__name__
        if np.isfinite(low[count:]).any():
            raise ValueError(
                f"{name} needs raw scales of any sign, but `network` keeps them above "
                f"{low[count:].max():.3g}. Remove the activation of its last layer."
            )
        low, high = low[:count], high[:count]
        is_free = np.isinf(low) & np.isinf(high)
        ends_at_zero = (np.isinf(low) ^ np.isinf(high)) & (np.minimum(abs(low), abs(high)) < 0.5)
        slack = 0.1 * spread + 1e-6 * np.abs(mean)
        outside = ((y < low - slack) | (y > high + slack)).reshape(-1, count).mean(axis=0)
        if outside[worst := outside.argmax()] > _MOST_OUTSIDE and len(y) >= _FEWEST_ROWS:
            raise ValueError(
                f"Output {worst} of `network` stays in [{low[worst]:.3g}, {high[worst]:.3g}], "
                f"but {outside[worst]:.0%} of `y` lies outside that. Remove the activation of its "
                f"last layer or, if the bound is meant, pass `{name}(standardize=False)`."
            )
        scale = np.select([is_free, ends_at_zero], [spread, np.hypot(mean, spread)], 1.0)
        return np.where(is_free, mean, 0.0), scale

    def _warn_if_far(self, y: Array, weights: Array) -> None:
        mean, scale = self._target_mean.numpy(), self._target_scale.numpy()
        distances = np.abs(y[weights > 0] - mean) / scale
        if len(distances) >= _FEWEST_ROWS and (np.median(distances, axis=0) > _FAR).any():
            warnings.warn(
                f"Most of `y` is over {_FAR} spreads from the targets that this model was first "
                f"fitted on (mean {mean}, spread {scale}), so it will fit badly. Use the same "
                "units, or make a new model with a new likelihood.",
                stacklevel=5,
            )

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

    def _has_no_spread(self, summary: dict[str, Array]) -> bool:
        variance, epistemic = summary["variance"], summary["epistemic_variance"]
        if (epistemic > 1e-10 * variance).any():
            return False
        return bool((epistemic <= (1e-6 * summary["mean"]) ** 2 + 1e-24 * variance).all())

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
