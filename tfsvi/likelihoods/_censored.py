"""A likelihood for targets that are only known to lie between two bounds."""

import contextlib
from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi.likelihoods._base import Likelihood, TrainingTargets, Wrapper


@keras.saving.register_keras_serializable(package="tfsvi")
class Censored(Wrapper):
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
        super().__init__(likelihood, "the uncensored values", **kwargs)

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return self.likelihood.distribution(outputs)

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | float]:
        return self.likelihood.moments(outputs)

    def information(self, outputs: tf.Tensor) -> tf.Tensor | None:
        return self.likelihood.information(outputs)

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        return self.likelihood.fitting(targets)
