"""The head for targets that have a mean and a variance."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.base import Head, Summary
from tfsvi._heads.cdf import cdf
from tfsvi._heads.distributions import mixture
from tfsvi._heads.support import Support
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import average
from tfsvi.likelihoods._regression import LocationScale

_IF_MISSING = (
    "Drop, fill or rescale those rows, or mark targets as missing with `np.ma.masked_invalid`."
)
_MOMENTS = "mean", "variance", "epistemic_variance", "aleatoric_variance"


class RegressionHead(Head):
    """k numbers at each position: real values, amounts or counts."""

    target_dtype = tf.float32
    output_names = *_MOMENTS, "quantiles", "lower", "upper"

    @functools.cached_property
    def support(self) -> Support:
        with tf.init_scope():
            return Support.of(self.marginals(self._example))

    @functools.cached_property
    def is_skewed(self) -> bool:
        if self.likelihood.has_location_and_scale or not self._has_cdf:
            return False
        with tf.init_scope():
            example = self.marginals(self._example)
            below = cdf(example, self.expectation(self._varied_outputs)).numpy()
        return not (self.support.is_real and np.allclose(below, 0.5, atol=1e-3))

    @property
    def lowest(self) -> Array:
        """Of each target's quantiles and intervals, or of all."""
        floor = getattr(self.likelihood, "floor", None)
        return np.array(self.support.low if floor is None else floor, np.float32)

    @property
    def highest(self) -> float:
        """Of all quantiles and intervals."""
        return getattr(self.likelihood, "ceiling", None) or self.support.high

    def value_at(self, place: tf.Tensor) -> tf.Tensor:
        """The targets, `[..., k]`, for places on the support's line."""
        value = self.support.value_at(place)
        if (self.lowest == np.float32(self.support.low)).all():
            return value
        return self._limited(value)

    def _limited(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.maximum(values, tf.constant(self.lowest, values.dtype))
        if self.highest == np.inf:
            return values
        return self.highest - tf.nn.relu(self.highest - values)  # Micro lacks a clip from 0 to 1

    @functools.cached_property
    def is_joint(self) -> bool:
        """Whether the targets of a row are one event."""
        return bool(self._example.event_shape.rank)

    @functools.cached_property
    def _has_cdf(self) -> bool:
        with tf.init_scope(), contextlib.suppress(NotImplementedError):
            cdf(self.marginals(self._example), self.expectation(self._varied_outputs))
            return True
        return False

    @property
    def _varied_outputs(self) -> tf.Tensor:
        values = np.random.default_rng(0).uniform(0.2, 0.9, (4, self.output_shape[-1] or 0))
        return tf.constant(values, tf.float32)

    @property
    def _example(self) -> tfd.Distribution:
        with tf.init_scope():
            return self.likelihood.distribution(self._varied_outputs)

    def marginals(self, distribution: tfd.Distribution) -> tfd.Distribution:
        """Of each target on its own."""
        if isinstance(distribution, tfd.MultivariateNormalTriL):
            squares = tf.reduce_sum(tf.square(distribution.scale_tril), axis=-1)
            return tfd.Normal(distribution.loc, tf.sqrt(squares))
        return distribution

    def require_cdf(self, purpose: str) -> None:
        if not self._has_cdf:
            raise ValueError(
                f"{purpose} needs a distribution with a `cdf`, but the likelihood gives a "
                f"{self.family}. Choose another."
            )

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        start = f"{type(self.likelihood).__name__}.distribution must return a TFP distribution"
        width, wanted = self.output_shape[-1], (2, 3, self.target_shape()[-1])
        is_distribution = isinstance(example, tfd.Distribution)
        is_joint = isinstance(example, tfd.MultivariateNormalTriL)
        shapes = (wanted[:-1], wanted[-1:]) if is_joint else (wanted, ())
        if not is_distribution or (example.batch_shape, example.event_shape) != shapes:
            raise ValueError(
                f"{start} of batch shape {wanted} for outputs of shape {(2, 3, width)}. Received: "
                f"{example}. Keep the last axis, and set `outputs_per_target`."
            )
        with contextlib.suppress(NotImplementedError):
            moments = self.likelihood.moments(tf.ones((2, 3, width)))
            if not any(np.isnan(each).any() for each in moments):
                return
        raise ValueError(
            f"{start} with a mean and a variance. Received a {self.family}. Choose another, or "
            "define `moments`."
        )

    def has_error_bars(self, y: Any, outputs: Any = None) -> bool:
        shape = tuple(getattr(y, "shape", None) or ())
        axes = len(self.output_shape if outputs is None else outputs.shape)
        return shape[axes - 1 :] == (self.target_shape()[-1], 2)

    def target_spec(self, y: Any) -> tf.TensorSpec:
        shape = self.target_shape()
        return tf.TensorSpec((*shape, 2) if self.has_error_bars(y) else shape)

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return super().targets(y[..., 0] if self.has_error_bars(y) else y, outputs)

    def as_expectation(self, y: Array) -> Array:
        return super().as_expectation(y[..., 0] if self.has_error_bars(y) else y)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not (self.has_error_bars(y) and isinstance(self.likelihood, LocationScale)):
            return super().losses(y, outputs)
        values, stddev = tf.unstack(tf.cast(y, tf.float32), axis=-1)
        return self.likelihood.noisy_loss(values, tf.cast(outputs, tf.float32), stddev)

    def log_likelihoods(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not (self.has_error_bars(y, outputs) and isinstance(self.likelihood, LocationScale)):
            return self.log_probabilities(self.likelihood.distribution(outputs), y)
        values, stddev = tf.unstack(tf.cast(y, outputs.dtype), axis=-1)
        return self.log_probabilities(self.likelihood.distribution(outputs, stddev), values)

    def log_probabilities(self, distribution: tfd.Distribution, y: Any) -> tf.Tensor:
        """Of each target on its own."""
        return self.marginals(distribution).log_prob(tf.cast(y, distribution.dtype))

    def shaped(self, name: str, y: Array) -> Array:
        remedy = (
            f"{type(self.likelihood).__name__} needs {self.likelihood.outputs_per_target} network "
            f"output(s) for each column of `{name}`: change the last layer's units, or the columns."
        )
        return arguments.with_shape(name, y, self.target_shape(), remedy)

    def placeholder(self, y: Array) -> Any:
        return self.support.inner_value

    def checked_targets(self, name: str, y: Array) -> Array:
        rounded = arguments.rows(name, y, np.float32, _IF_MISSING)
        self.support.require(name, rounded, self.family)
        return y.astype(np.float64)  # so that standardisation can see what float32 would lose

    def require_separable(self, name: str, weights: Array) -> None:
        if self.is_joint:
            problem = "is a weight above that of the target before it, on which its noise depends"
            remedy = "Leave out only a row's last targets, or use `Gaussian`."
            rises = np.diff(weights, prepend=np.inf) > 0
            arguments.refuse_rows(name, weights, rises, problem, remedy)

    def class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        raise ValueError(
            f"`class_weight` needs classes, but the likelihood gives a {self.family}. "
            f"Received: {class_weight}. Use `sample_weight`."
        )

    def expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        deviation, _, offset = self.likelihood.moments(outputs)
        return deviation + offset

    def expectation_in(self, summary: Summary) -> Any:
        return summary["mean"]

    def statistics(self, draws: tf.Tensor) -> tuple[tf.Tensor, ...]:
        deviations, variances, offset = self.likelihood.moments(draws)
        offset = tf.cast(offset, deviations.dtype)  # which also reads a variable while it is frozen
        deviation = tf.reduce_mean(deviations, axis=0)
        epistemic = tf.reduce_mean(tf.square(deviations - deviation), axis=0)
        if variances.shape.rank == deviations.shape.rank:
            return deviation, offset, epistemic, tf.reduce_mean(variances, axis=0)
        return deviation, offset, epistemic, variances + tf.zeros_like(deviation)

    def summarize(self, members: Sequence[Any]) -> Summary:
        deviation, offset, epistemic, aleatoric = members[0]
        if len(members) > 1:  # by the law of total variance
            *_, within, noises = zip(*members, strict=True)
            means = [each + (its_offset - offset) for each, its_offset, *_ in members]
            deviation, aleatoric = average(means), average(noises)
            between = [tf.square(mean - deviation) for mean in means]
            epistemic = average(list(map(tf.add, within, between)))
        return {
            "mean": deviation + offset,
            "variance": epistemic + aleatoric,
            "epistemic_variance": epistemic,
            "aleatoric_variance": aleatoric,
        }

    def predictive(self, members: Sequence[tfd.Distribution]) -> tfd.Distribution:
        axes_of_a_row = len(self.output_shape) - 1
        return mixture(members, axes_of_a_row - 1 if self.is_joint else axes_of_a_row)

    def has_no_spread(self, summary: Summary) -> bool:
        variance, epistemic = summary["variance"], summary["epistemic_variance"]
        if (epistemic > 1e-10 * variance).any():
            return False
        return bool((epistemic <= (1e-6 * summary["mean"]) ** 2 + 1e-24 * variance).all())

    def nonconformity(self, y: Array, summary: Summary) -> Array:
        if not self.is_skewed:
            return np.abs(y - summary["mean"]) / np.sqrt(summary["variance"])
        center, half_width = _center_and_half_width(summary)
        ends = y, y + 1 if self.support.is_discrete else y  # a count stands for all up to the next
        first, last = (self.support.to_line(tf.constant(each, tf.float64)) for each in ends)
        return np.abs(np.clip(center, first, last) - center) / np.asarray(half_width)

    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        """A skewed head's `lower` and `upper` arrive as two quantiles, on the support's line."""
        if self.is_skewed:
            center, half_width = _center_and_half_width(summary)
            ends = center - half_width * threshold, center + half_width * threshold
            lower, upper = map(self.value_at, ends)
            return {"lower": lower, "upper": upper}
        half_width = tf.sqrt(summary["variance"]) * threshold
        ends = summary["mean"] - half_width, summary["mean"] + half_width
        if (self.lowest > -np.inf).any():
            ends = tuple(map(self._limited, ends))
        return {"lower": ends[0], "upper": ends[1]}


def _center_and_half_width(summary: Summary) -> tuple[Any, Any]:
    lower, upper = summary["lower"], summary["upper"]
    return (lower + upper) / 2, (upper - lower) / 2 + 1e-12
