"""A likelihood for targets that are only known to lie between two bounds."""

import contextlib
from typing import Any, Self

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils.arguments import Shape
from tfsvi.likelihoods._base import BuiltIn, Likelihood, TrainingTargets


@keras.saving.register_keras_serializable(package="tfsvi")
class Censored(BuiltIn):
    """Targets of which some are known only by bounds, such as lifetimes that have not ended.

    `y` is `[rows, 2]`, or `[rows, k, 2]`: a lower and an upper bound, which are equal for a value
    that was observed, and infinite on an open side. Predictions are of the value itself.

    Args:
        likelihood: That of the values. Its distribution needs a `cdf`.

    Example:
        ```python
        lifetimes = tfsvi.likelihoods.Censored(tfsvi.likelihoods.LogNormal())
        model = tfsvi.BayesianModel(network, lifetimes)
        ```
    """

    def __init__(self, likelihood: Likelihood, **kwargs: Any) -> None:
        if not isinstance(likelihood, Likelihood) or isinstance(likelihood, Censored):
            raise TypeError(
                f"`likelihood` must be that of the uncensored values. Received: {likelihood!r}. "
                "Pass, for example, `tfsvi.likelihoods.LogNormal()`."
            )
        super().__init__(**kwargs)
        self.likelihood = likelihood
        self.outputs_per_target = likelihood.outputs_per_target
        self.accepts_float64 = likelihood.accepts_float64

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.likelihood)
        return {**super().get_config(), "likelihood": inner}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        inner = keras.saving.deserialize_keras_object(config["likelihood"])
        return cls(**{**config, "likelihood": inner})

    def build(self, input_shape: Shape) -> None:
        if not self.likelihood.built:
            self.likelihood.build(input_shape)

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return self.likelihood.distribution(outputs)

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | float]:
        return self.likelihood.moments(outputs)

    def information(self, outputs: tf.Tensor) -> tf.Tensor | None:
        return self.likelihood.information(outputs)

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        return self.likelihood.fitting(targets)

    def is_fitted(self) -> bool:
        return self.likelihood.is_fitted()

    def prepare_to_predict(self) -> None:
        self.likelihood.prepare_to_predict()
