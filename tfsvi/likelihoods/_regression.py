"""Likelihoods for real-valued targets."""

import math
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd
from numpy.typing import ArrayLike

from tfsvi import _arguments
from tfsvi._arguments import Array, Shape, with_shape
from tfsvi.likelihoods import _moments
from tfsvi.likelihoods._base import Draws, Likelihood, WeightedChunks
from tfsvi.likelihoods._distributions import mixture_over_draws


_INITIAL_LOG_SCALE = np.float32(math.log(0.5))
_SMALLEST_SCALE = 1e-6  # keeps the loss finite on noiseless data


class _Regression(Likelihood):
    """y = target_mean + target_scale * (location + noise_scale * noise).

    The network works in the standardised units inside the bracket.
    """

    _target_dtype = tf.float32
    _outputs_per_target = 1
    _noise_variance = 1.0  # at a scale of 1

    def __init__(self, *, standardize: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = bool(standardize)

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
        return tfd.Normal(loc, scale)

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
            mean, spread = _moments.mean_and_spread(targets)
            _moments.require_float32(mean, spread)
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

    def _error_scales(self, summary: dict[str, Array]) -> dict[str, Any]:
        # The share of the mean allows for float32's rounding where the spread is tiny beside it.
        spread = np.sqrt(summary["variance"]) + 0.01 * np.abs(summary["mean"])
        floor = 1e-4 * spread**2
        return {name: value + floor for name, value in summary.items()} | {"mean": spread}


class _ConstantNoise(_Regression):
    """Noise with one scale for each target, which is either given or found from the data."""

    _learns_noise = True

    def __init__(self, stddev: ArrayLike | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._given_stddev = None
        if stddev is not None:
            self._given_stddev = _arguments.parameter("stddev", stddev, positive=True)

    @property
    def stddev(self) -> Array:
        """The noise's standard deviation for each target, in the target's units."""
        if not self.built:
            raise ValueError("The likelihood has no noise yet. Call `fit` on its model first.")
        self._measure_noise()
        return (self._scale() * self._target_scale * math.sqrt(self._noise_variance)).numpy()

    def build(self, input_shape: Shape) -> None:
        if self._given_stddev is not None and self._given_stddev.shape not in [
            (),
            (input_shape[-1],),
        ]:
            raise ValueError(
                f"`stddev` has shape {self._given_stddev.shape}, but the network has "
                f"{input_shape[-1]} outputs. Pass one number, or one for each output."
            )
        super().build(input_shape)
        if self._given_stddev is None:
            self._log_scale = self._add_state(
                "log_scale", float(_INITIAL_LOG_SCALE), trainable=self._learns_noise
            )

    def _scale(self) -> tf.Tensor:
        if self._given_stddev is not None:
            return tf.constant(self._given_stddev, tf.float32) / self._target_scale
        return tf.exp(self._log_scale) + (_SMALLEST_SCALE if self._learns_noise else 0.0)

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return outputs, self._scale()

    def _stddev_config(self) -> dict[str, Any]:
        return {"stddev": None if self._given_stddev is None else self._given_stddev.tolist()}

    def _warn_if_untrained(self) -> None:
        if self._given_stddev is None and (self._log_scale.numpy() == _INITIAL_LOG_SCALE).all():
            warnings.warn(
                f"{type(self).__name__} has not seen any data, so `aleatoric_variance` is a "
                "placeholder. Call `fit` first or, for a network trained elsewhere, use "
                "`Gaussian(stddev=..., standardize=False)`.",
                stacklevel=4,
            )


@keras.saving.register_keras_serializable(package="tfsvi")
class Gaussian(_ConstantNoise):
    """Normal noise of constant size around the network's outputs.

    Args:
        stddev: The noise in the target's units, as one number or one for each output. `None`
            learns it for each output.
        standardize: Lets the network work on targets of mean 0 and spread 1, as measured by the
            first `fit`. Turn it off for a network that already predicts in the target's units.
    """

    def __init__(
        self, stddev: ArrayLike | None = None, *, standardize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(stddev, standardize=standardize, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._stddev_config(), "standardize": self.standardize}


@keras.saving.register_keras_serializable(package="tfsvi")
class SquaredError(_ConstantNoise):
    """Trains on the plain squared error, in the target's units, and predicts with normal noise.

    The objective is the ELBO, up to scale, when `alpha` is twice the noise variance.

    Args:
        stddev: The noise that predictions report; training ignores it. `None` takes the root mean
            square of the training residuals.
    """

    _learns_noise = False

    def __init__(self, stddev: ArrayLike | None = None, **kwargs: Any) -> None:
        super().__init__(stddev, standardize=False, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._stddev_config()}

    def save_own_variables(self, store: Any) -> None:
        self._measure_noise()  # a checkpoint taken during `fit` needs the noise of its own weights
        super().save_own_variables(store)

    def _data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(y - outputs), axis=-1)

    def _measure_noise(self) -> None:
        if self._given_stddev is None and self._residuals is not None:
            root_mean_square = np.hypot(*_moments.mean_and_spread(self._residuals()))
            self._log_scale.assign(np.log(np.clip(root_mean_square, *_moments.SPREAD_RANGE)))
