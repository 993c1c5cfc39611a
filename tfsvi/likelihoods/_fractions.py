"""A likelihood for fractions."""

import contextlib
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.numerics import softly_limited
from tfsvi.likelihoods._base import BuiltIn, TrainingTargets
from tfsvi.likelihoods._point_mass import PointMass, with_point_mass
from tfsvi.likelihoods._standardization import Tally

LOGIT_RANGE = 10.0  # of an output, past which it counts by its logarithm
_UNSEEN, _RAREST = -18.0, -14.0  # the log-odds of an end that no row has had, and of any other
_PRECISIONS = 0.5, 1e6
_PACE = 4.0  # times the optimizer's steps, since the noise starts as wide as all the targets


@keras.saving.register_keras_serializable(package="tfsvi")
class Beta(BuiltIn):
    """Fractions from 0 to 1. The network outputs a logit for each target, with no sigmoid.

    Between the ends a target has a beta distribution, whose mean has that logit and whose precision
    is learned. An exact 0 or 1 has a probability of its own, which grows as the logit nears that
    end, much as in ordered beta regression. An end that `fit` never saw has next to none.

    Args:
        standardize: As for `Poisson`.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Beta())
        ```
    """

    accepts_float64 = True

    def __init__(self, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = bool(standardize)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "standardize": self.standardize}

    def build(self, input_shape: Shape) -> None:
        shape, unseen = input_shape[-1:], keras.initializers.Constant(_UNSEEN / _PACE)
        self._level = self.add_weight(shape, "zeros", name="level", trainable=False)
        self._adapted = self.add_weight((), "zeros", name="adapted", trainable=False)
        self._log_precision = self.add_weight(shape, "zeros", name="log_precision")
        self._end_logits = self.add_weight((2, *shape), unseen, name="end_logits")
        self._end_log_slopes = self.add_weight((2, *shape), "zeros", name="end_log_slopes")

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        (mean, rest, precision), (zero, one) = self._between(outputs), self._ends(outputs)
        return PointMass(
            0.0, zero, PointMass(1.0, one, tfd.Beta(mean * precision, rest * precision))
        )

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """In float64, since the terms cancel where the noise is small."""
        y, wide = (tf.cast(each, tf.float64) for each in (y, outputs))
        return tf.cast(-self.distribution(wide).log_prob(y), outputs.dtype)

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, float]:
        (mean, rest, precision), (zero, one) = self._between(outputs), self._ends(outputs)
        above_zero = with_point_mass(1.0, one, mean, mean * rest / (1 + precision))
        return *with_point_mass(0.0, zero, *above_zero), 0.0

    def information(self, outputs: tf.Tensor) -> tf.Tensor:
        """That of whether it is 0, of whether it is 1 if not, and of its value if neither."""
        mean, rest, precision = self._between(outputs)
        order = tf.ones((), outputs.dtype)
        trigammas = sum(tf.math.polygamma(order, each * precision) for each in (mean, rest))
        information = tf.square(precision * mean * rest) * trigammas
        slopes = tf.exp(_paced(self._end_log_slopes, outputs))
        for end, logits in reversed(list(enumerate(self._ends(outputs)))):
            information = tf.sigmoid(-logits) * (
                information + slopes[end] ** 2 * tf.sigmoid(logits)
            )
        return information

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        is_first = not self._adapted.numpy()
        if is_first:
            self._start_at(Tally().add(targets.read()), targets.outputs())
        chunks = targets.read() if is_first else [targets.first()]
        are_ends = ((np.concatenate([y == 0, y == 1], -1), np.tile(w, 2)) for y, w in chunks)
        shares = Tally().add(are_ends).means().reshape(2, -1)
        logits = _PACE * self._end_logits.numpy()
        seen = np.clip(scipy.special.logit(shares), _RAREST, -_RAREST)
        self._end_logits.assign(np.where((shares > 0) & (logits < _RAREST), seen, logits) / _PACE)
        return super().fitting(targets)

    def is_fitted(self) -> bool:
        return not self.standardize or bool(self._adapted.numpy())

    def _start_at(self, tally: Tally, outputs: Array) -> None:
        """Matches the targets' mean and variance."""
        mean, spread = tally.mean_and_spread()
        mean = np.where((mean > 0) & (mean < 1), mean, np.abs(mean - 0.5 / (tally.rows + 1)))
        precision = mean * (1 - mean) / np.maximum(spread**2, 1e-30) - 1
        self._log_precision.assign(np.log(np.clip(precision, *_PRECISIONS)) / _PACE)
        if self.standardize:
            self._level.assign(scipy.special.logit(mean) - outputs.reshape(-1, len(mean)).mean(0))
        self._adapted.assign(1.0)

    def _between(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Of a target that is at neither end: its mean, 1 less that, and the precision."""
        level = tf.cast(self._level, outputs.dtype)
        logits = softly_limited(outputs, -LOGIT_RANGE, LOGIT_RANGE) + level
        return tf.sigmoid(logits), tf.sigmoid(-logits), tf.exp(_paced(self._log_precision, outputs))

    def _ends(self, outputs: tf.Tensor) -> list[tf.Tensor]:
        """The log-odds of an exact 0, and failing that of an exact 1."""
        starts = _paced(self._end_logits, outputs)
        slopes = tf.exp(_paced(self._end_log_slopes, outputs))
        zero, one = starts[0] - slopes[0] * outputs, starts[1] + slopes[1] * outputs
        return [softly_limited(each, 2 * _UNSEEN, LOGIT_RANGE) for each in (zero, one)]


def _paced(weight: keras.Variable, like: tf.Tensor) -> tf.Tensor:
    return _PACE * tf.cast(weight, like.dtype)
