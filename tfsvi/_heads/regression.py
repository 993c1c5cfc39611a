"""The head for targets that have a mean and a variance."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.base import Head, Summary
from tfsvi._heads.distributions import mixture
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import average


class RegressionHead(Head):
    target_dtype = tf.float32

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        start = f"{type(self.likelihood).__name__}.distribution must return a TFP distribution"
        width, wanted = self.output_shape[-1], (2, 3, self.target_shape()[-1])
        is_distribution = isinstance(example, tfd.Distribution)
        if not is_distribution or (example.batch_shape, example.event_shape) != (wanted, ()):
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

    def checked_targets(self, name: str, y: Any) -> Array:
        arguments.rows(name, array := arguments.numeric(name, y), np.float32)
        remedy = (
            f"{type(self.likelihood).__name__} needs {self.likelihood.outputs_per_target} network "
            f"output(s) for each column of `{name}`: change the last layer's units, or the columns."
        )
        # Still float64, so that standardisation can see what float32 would lose.
        return arguments.with_shape(name, array.astype(np.float64), self.target_shape(), remedy)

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
        return mixture(members, event_rank=len(self.output_shape) - 1)

    def has_no_spread(self, summary: Summary) -> bool:
        variance, epistemic = summary["variance"], summary["epistemic_variance"]
        if (epistemic > 1e-10 * variance).any():
            return False
        return bool((epistemic <= (1e-6 * summary["mean"]) ** 2 + 1e-24 * variance).all())

    def nonconformity(self, y: Array, summary: Summary) -> Array:
        return np.abs(y - summary["mean"]) / np.sqrt(summary["variance"])

    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        half_width = tf.sqrt(summary["variance"]) * threshold
        return {"lower": summary["mean"] - half_width, "upper": summary["mean"] + half_width}

    def error_scales(self, summary: Summary, threshold: Array | None) -> Summary:
        # The share of the mean allows for float32's rounding where the spread is tiny beside it.
        spread = np.sqrt(summary["variance"]) + 0.01 * np.abs(summary["mean"])
        floor = 1e-4 * spread**2
        return {
            name: value + floor if name.endswith("variance") else spread
            for name, value in summary.items()
        }

    def checked_moments(self, summary: Summary) -> tuple[Array, Array, Array]:
        variance = summary["variance"]
        return summary["mean"], variance, summary["epistemic_variance"] + 1e-10 * variance
