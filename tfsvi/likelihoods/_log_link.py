"""What the likelihoods for counts and amounts share."""

import contextlib
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf

from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.numerics import softly_limited
from tfsvi.likelihoods._base import BuiltIn, Likelihood, TrainingTargets
from tfsvi.likelihoods._standardization import Tally

_LOG_RANGE = 30.0  # beyond which a variance would soon overflow float32
_MOST_DIGITS = 11
_DISPERSIONS = 1e-8, 1e3


class LogLink(BuiltIn):
    """The network's output is the logarithm of the target's mean, less a constant level."""

    accepts_float64 = True
    _has_dispersion = True

    def __init__(self, *, standardize: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.standardize = bool(standardize)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "standardize": self.standardize}

    def build(self, input_shape: Shape) -> None:
        shape, start = input_shape[-1:], keras.initializers.Constant(_LOG_RANGE)
        self._level = self.add_weight(shape, "zeros", name="level", trainable=False)
        self._adapted = self.add_weight((), "zeros", name="adapted", trainable=False)
        self._ceiling = self.add_weight(shape, start, name="ceiling", trainable=False)
        if self._has_dispersion:
            self._log_dispersion = self.add_weight(shape, "zeros", name="log_dispersion")

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, float]:
        mean = tf.exp(self._log_mean(outputs))
        return mean, self._variance(mean), 0.0

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        if self.standardize and not self._adapted.numpy():
            self._start_at(Tally().add(targets.read()), targets.outputs())
        return super().fitting(targets)

    def is_fitted(self) -> bool:
        return not self.standardize or bool(self._adapted.numpy())

    def grow_linearly_above(self, means: Array) -> None:
        """Past these, one for each target, the mean is no longer exponential in the output."""
        self._ceiling.assign(np.log(means))

    def _start_at(self, tally: Tally, outputs: Array) -> None:
        """Matches the targets' mean and variance. The outputs may hold an exposure already."""
        mean, spread = tally.mean_and_spread()
        mean = np.where(mean > 0, mean, 0.5 / tally.rows)
        if (np.abs(np.log10(mean)) > _MOST_DIGITS).any():
            raise ValueError(
                f"`y` has a mean of {mean}, whose variance float32 cannot carry. Change its units, "
                f"to between 1e-{_MOST_DIGITS} and 1e{_MOST_DIGITS}."
            )
        outputs = outputs.reshape(-1, len(mean))
        own = scipy.special.logsumexp(outputs, axis=0) - np.log(len(outputs))
        self._level.assign(np.log(mean) - np.minimum(own, outputs.mean(axis=0) + 1))
        if self._has_dispersion:
            squared_variation = np.where(spread > 0, (spread / mean) ** 2, 1.0)
            self._log_dispersion.assign(np.log(np.clip(squared_variation, *_DISPERSIONS)))
        self._adapted.assign(1.0)

    def _log_mean(self, outputs: tf.Tensor) -> tf.Tensor:
        level, ceiling = (tf.cast(each, outputs.dtype) for each in (self._level, self._ceiling))
        return softly_limited(outputs + level, -_LOG_RANGE, ceiling)

    def _dispersion(self, dtype: tf.DType) -> tf.Tensor:
        """The noise's variance, beside the squared mean."""
        return tf.exp(tf.cast(self._log_dispersion, dtype)) + _DISPERSIONS[0]

    def _variance(self, mean: tf.Tensor) -> tf.Tensor:
        return self._dispersion(mean.dtype) * tf.square(mean)


def log_link_of(likelihood: Likelihood) -> LogLink | None:
    """The likelihood, or the one that it is made of, if that is one."""
    inner = getattr(likelihood, "likelihood", likelihood)
    return inner if isinstance(inner, LogLink) else None
