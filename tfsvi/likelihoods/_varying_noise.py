"""Regression with noise whose size the network predicts."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfsvi.likelihoods._regression import LocationScale, positive_scale


class _VaryingNoise(LocationScale):
    outputs_per_target = 2

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        location, raw = tf.split(outputs, 2, axis=-1)
        return location, positive_scale(raw)


@keras.saving.register_keras_serializable(package="tfsvi")
class HeteroscedasticGaussian(_VaryingNoise):
    """Normal noise whose size depends on the inputs.

    For k targets the network outputs k means and then k raw scales, `[batch, 2 * k]`, with no
    activation.

    Args:
        standardize: As for `Gaussian`.

    Example:
        ```python
        both = keras.Sequential([keras.Input((1,)), tfsvi.layers.DenseFlipout(2)])
        model = tfsvi.BayesianModel(both, tfsvi.likelihoods.HeteroscedasticGaussian())
        ```
    """

    def __init__(self, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(df=math.inf, standardize=standardize, **kwargs)


@keras.saving.register_keras_serializable(package="tfsvi")
class HeteroscedasticStudentT(_VaryingNoise):
    """Heavy-tailed noise whose size depends on the inputs, which `BayesianRegressor` uses.

    The network's outputs are as for `HeteroscedasticGaussian`, and the arguments as for `StudentT`.

    Example:
        ```python
        both = keras.Sequential([keras.Input((1,)), tfsvi.layers.DenseFlipout(2)])
        model = tfsvi.BayesianModel(both, tfsvi.likelihoods.HeteroscedasticStudentT(df=7))
        ```
    """

    def __init__(self, df: float = 4.0, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(df=df, standardize=standardize, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "df": self.df}
