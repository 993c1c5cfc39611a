"""Regression with noise that is the same for every row."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array, Shape
from tfsvi.likelihoods._base import TrainingTargets, WeightedChunks
from tfsvi.likelihoods._regression import SMALLEST_SCALE, LocationScale
from tfsvi.likelihoods._standardization import SPREAD_RANGE, Tally

_INITIAL_LOG_SCALE = np.float32(math.log(0.5))


class ConstantNoise(LocationScale):
    """Noise with one scale for each target, which is either given or found from the data."""

    has_additive_noise = True
    _learns_noise = True

    def __init__(self, stddev: ArrayLike | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._given_stddev: Array | None = None
        if stddev is not None:
            self._given_stddev = arguments.parameter("stddev", stddev, positive=True)
        self.noise_is_free = stddev is None

    @property
    def stddev(self) -> Array:
        """The noise's standard deviation for each target, in the target's units."""
        if not self.built:
            raise ValueError("The likelihood has no noise yet. Call `fit` on its model first.")
        self._measure_noise()
        return (self._scale() * self._target_scale * math.sqrt(self._noise_variance)).numpy()

    def build(self, input_shape: Shape) -> None:
        shape = () if self._given_stddev is None else self._given_stddev.shape
        if shape not in [(), (input_shape[-1],)]:
            raise ValueError(
                f"`stddev` has shape {shape}, but the network has {input_shape[-1]} outputs. Pass "
                "one number, or one for each output."
            )
        super().build(input_shape)
        if self._given_stddev is None:
            start = float(_INITIAL_LOG_SCALE)
            self._log_scale = self._add_state("log_scale", start, trainable=self._learns_noise)

    def _scale(self) -> tf.Tensor:
        if self._given_stddev is not None:
            return tf.constant(self._given_stddev, tf.float32) / self._target_scale
        return tf.exp(self._log_scale) + (SMALLEST_SCALE if self._learns_noise else 0.0)

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return outputs, self._scale()

    def _stddev_config(self) -> dict[str, Any]:
        return {"stddev": None if self._given_stddev is None else self._given_stddev.tolist()}

    def _measure_noise(self) -> None:
        """Brings up to date a noise that is measured instead of learned."""

    def is_fitted(self) -> bool:
        if self._given_stddev is not None:
            return super().is_fitted()
        return bool((self._log_scale.numpy() != _INITIAL_LOG_SCALE).any())

    def prepare_to_predict(self) -> None:
        self._measure_noise()
        if self._given_stddev is None and not self.is_fitted():
            warnings.warn(
                f"{type(self).__name__} has not seen any data, so `aleatoric_variance` is a "
                "placeholder. Call `fit` first or, for a network trained elsewhere, use "
                "`Gaussian(stddev=..., standardize=False)`.",
                stacklevel=4,
            )


@keras.saving.register_keras_serializable(package="tfsvi")
class Gaussian(ConstantNoise):
    """Normal noise of constant size around the network's outputs, `[batch, k]` for k targets.

    Args:
        stddev: The noise in the target's units, as one number or one for each output. `None`
            learns it for each output.
        standardize: Lets the network work on targets of mean 0 and spread 1, as measured by the
            first `fit`. Turn it off for a network that already predicts in the target's units.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
        ```
    """

    def __init__(
        self, stddev: ArrayLike | None = None, *, standardize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(stddev, standardize=standardize, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._stddev_config()}


@keras.saving.register_keras_serializable(package="tfsvi")
class SquaredError(ConstantNoise):
    """Trains on the plain squared error, in the target's units, and predicts with normal noise.

    The objective is the ELBO, up to scale, when `alpha` is twice the noise variance.

    Args:
        stddev: The noise that predictions report; training ignores it. `None` takes the root mean
            square of the training residuals.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.SquaredError(), alpha=0.02)
        ```
    """

    _learns_noise = False

    def __init__(self, stddev: ArrayLike | None = None, **kwargs: Any) -> None:
        super().__init__(stddev, standardize=False, **kwargs)
        self._residuals: Callable[[], WeightedChunks] | None = None

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self._stddev_config()}
        del config["standardize"]  # which it never does
        return config

    def save_own_variables(self, store: Any) -> None:
        self._measure_noise()  # a checkpoint taken during `fit` needs the noise of its own weights
        super().save_own_variables(store)

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.square(y - outputs)

    @contextlib.contextmanager
    def fitting(self, targets: TrainingTargets) -> Iterator[None]:
        """Keeps the data at hand, and measures the noise at the end, after Ctrl-C too."""
        self._residuals = None if targets.is_one_batch else targets.residuals
        try:
            yield
            self._measure_noise()
        except KeyboardInterrupt:
            self._measure_noise()
            raise
        finally:
            self._residuals = None

    def _measure_noise(self) -> None:
        if self._given_stddev is None and self._residuals is not None:
            root_mean_square = np.hypot(*Tally().add(self._residuals()).mean_and_spread())
            self._log_scale.assign(np.log(np.clip(root_mean_square, *SPREAD_RANGE)))


@keras.saving.register_keras_serializable(package="tfsvi")
class StudentT(ConstantNoise):
    """Heavy-tailed noise of a learned, constant size, which outliers barely move.

    Args:
        df: The degrees of freedom: the fewer, the heavier the tails. Above 2, so that the noise
            has a variance.
        standardize: As for `Gaussian`, as are the shapes.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.StudentT(df=3))
        ```
    """

    def __init__(self, df: float = 4.0, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(None, df=df, standardize=standardize, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "df": self.df}
