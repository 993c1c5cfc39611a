"""A likelihood for amounts that are often exactly 0."""

import contextlib
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.numerics import softly_limited
from tfsvi.likelihoods._base import Likelihood, TrainingTargets, Wrapper
from tfsvi.likelihoods._fractions import LOGIT_RANGE
from tfsvi.likelihoods._point_mass import PointMass, with_point_mass
from tfsvi.likelihoods._standardization import Tally


@keras.saving.register_keras_serializable(package="tfsvi")
class Hurdle(Wrapper):
    """Targets that are exactly 0, or else an amount, such as claims, rainfall or spending.

    For k targets the network gives the outputs of `likelihood`, and then k logits of a value above
    0, with no activation. So the inputs can move the chance and the amount apart.

    Args:
        likelihood: That of the values above 0, such as `Gamma()`, `LogNormal()` or `Beta()`. Not
            one of counts, which has zeros of its own.

    Example:
        ```python
        both = keras.Sequential([keras.Input((1,)), tfsvi.layers.DenseFlipout(2)])
        model = tfsvi.BayesianModel(both, tfsvi.likelihoods.Hurdle(tfsvi.likelihoods.Gamma()))
        ```
    """

    def __init__(self, likelihood: Likelihood, **kwargs: Any) -> None:
        super().__init__(likelihood, "the values above 0", **kwargs)
        self.outputs_per_target = likelihood.outputs_per_target + 1

    def build(self, input_shape: Shape) -> None:
        *positions, width = input_shape
        self._targets = (width or 0) // self.outputs_per_target
        super().build((*positions, self._targets * self.likelihood.outputs_per_target))
        self._level = self.add_weight([self._targets], "zeros", name="odds_level", trainable=False)
        self._adapted = self.add_weight((), "zeros", name="odds_adapted", trainable=False)

    def parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The inner likelihood's outputs, and the log-odds that each target is above 0."""
        sizes = [self._targets * self.likelihood.outputs_per_target, self._targets]
        inner, raw = tf.split(outputs, sizes, axis=-1)
        return inner, softly_limited(raw, -LOGIT_RANGE, LOGIT_RANGE) + tf.cast(
            self._level, raw.dtype
        )

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        inner, logits = self.parts(outputs)
        rest = self.likelihood.distribution(inner)
        has_zeros = isinstance(rest, PointMass) and rest.point == 0  # which it has never seen
        return PointMass(0.0, -logits, rest.rest if has_zeros else rest)

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        (inner, logits), is_zero = self.parts(outputs), tf.equal(y, 0)
        of_amount = self.likelihood.data_loss(tf.where(is_zero, 0.5, y), inner)
        return tf.where(is_zero, tf.nn.softplus(logits), tf.nn.softplus(-logits) + of_amount)

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, float]:
        inner, logits = self.parts(outputs)
        deviation, variance, offset = self.likelihood.moments(inner)
        return *with_point_mass(0.0, -logits, deviation + offset, variance), 0.0

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        if not self._adapted.numpy():
            tally = Tally().add((y > 0, weights) for y, weights in targets.read())
            if not (shares := tally.means()).all():
                raise ValueError(
                    f"Target {shares.argmin()} of `y` is 0 in all {tally.rows} rows, so Hurdle "
                    "cannot tell the size of an amount. Start with rows that have some."
                )
            if getattr(self.likelihood, "standardize", True):
                own = targets.outputs()[..., -self._targets :].reshape(-1, self._targets).mean(0)
                odds = scipy.special.logit(np.minimum(shares, 1 - 0.5 / (tally.rows + 1)))
                self._level.assign(odds - own)
            self._adapted.assign(1.0)

        def amounts(y: Array, weights: Array) -> tuple[Array, Array]:
            return y, weights * (y > 0)

        inner = targets._replace(
            first=lambda: amounts(*targets.first()),
            read=lambda: (amounts(*each) for each in targets.read()),
            outputs=lambda: targets.outputs()[..., : -self._targets],
        )
        return self.likelihood.fitting(inner)
