"""Learning from numbers: real values, amounts, counts and fractions."""

import math

import numpy as np
import scipy.special
import tensorflow as tf

from tfsvi._heads import Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._heads.support import Support
from tfsvi._online.filters import Observation
from tfsvi._online.outcomes.base import LARGEST_SHIFT, Experts, Lesson, Outcomes
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, limited, safe_sqrt

_ABSURD = 1e6  # deviations, past which all targets are alike


class RegressionOutcomes(Outcomes):
    """A shift moves the mean on the support's line: itself, its logarithm or its logit.

    Only means and variances are used, as in a quasi-likelihood, so it serves any distribution.
    """

    _head: RegressionHead

    def __init__(self, head: RegressionHead, units: Array, summary: Summary, experts: Experts):
        super().__init__(head, units, summary, experts)
        line = _line(head)
        mean, variance = (tf.expand_dims(summary[x], 1) for x in ("mean", "variance"))
        self._slope: tf.Tensor = constant(units, tf.float32)  # of the mean, along the shift
        self._moved, self._noise, self._skew = experts.shifts * self._slope, variance, 0.0
        if not line.is_real:
            shift = limited(self._moved, -LARGEST_SHIFT, LARGEST_SHIFT)
            shifted = line.from_line(line.to_line(mean) + shift)
            slope, before = _slope(line, shifted), _slope(line, mean)
            # The noise of an amount grows as its square, and that of a count or a share as itself.
            share = tf.minimum(mean / variance, 1) if head.support.is_discrete else 0.0
            share = 1.0 if line.high < math.inf else share
            self._noise = variance * slope / before * (share + (1 - share) * slope / before)
            self._moved, self._slope = shifted - mean, self._slope * slope
            self._skew = tf.sqrt(self._noise) / slope  # in proportion to the skewness
        self._doubt = experts.noise_factors * tf.square(self._slope) * experts.variances
        self._variances = experts.noise_factors * self._noise + self._doubt

        moved = self._mixed(self._moved)
        between = tf.square(self._moved - tf.expand_dims(moved, 1))
        self._growth = self._mixed(experts.noise_factors * self._noise) / summary["variance"]
        self._added = self._mixed(self._doubt + between)
        self._mean = summary["mean"] + moved
        self._variance = self._growth * summary["variance"] + self._added
        self._stretch = tf.sqrt(self._variance / summary["variance"])
        self._below, self._above = self._reaches()

    @staticmethod
    def sizes(head: Head) -> tuple[int, int]:
        return (head.target_shape()[-1],) * 2

    @staticmethod
    def units(head: Head, summary: Summary) -> Array:
        """The typical deviation, but no more than 1 of a logarithm or a logit."""
        assert isinstance(head, RegressionHead)
        line, stddev = _line(head), np.sqrt(summary["variance"])
        if line.is_real:
            return np.median(stddev, axis=0)
        return np.minimum(np.median(stddev / _slope(line, summary["mean"]), axis=0), 1)

    @staticmethod
    def threshold_range(level: float) -> tuple[float, float]:
        normal = math.log(scipy.special.ndtri((1 + level) / 2))
        return min(normal, 0) - 1.5, max(normal, 0) + 2

    def outputs(self, threshold: tf.Tensor, has_limits: tf.Tensor) -> Summary:
        summary, factor = self.summary, tf.exp(threshold)
        epistemic = self._growth * summary["epistemic_variance"] + self._added
        outputs = {
            "mean": self._mean,
            "variance": self._variance,
            "epistemic_variance": epistemic,
            "aleatoric_variance": self._growth * summary["aleatoric_variance"],
            "lower": self._possible(self._mean - factor * self._below, has_limits),
            "upper": self._possible(self._mean + factor * self._above, has_limits),
        }
        if "quantiles" in summary:
            old, new, stretch = (
                tf.expand_dims(x, -1) for x in (summary["mean"], self._mean, self._stretch)
            )
            moved = new + stretch * self._past_any_atom(summary["quantiles"], old)
            outputs["quantiles"] = self._possible(moved, tf.expand_dims(has_limits, -1))
        if "draws" in summary:
            stretch = safe_sqrt(epistemic) / safe_sqrt(summary["epistemic_variance"])
            old, new = (tf.expand_dims(x, 1) for x in (summary["mean"], self._mean))
            outputs["draws"] = new + tf.expand_dims(stretch, 1) * (summary["draws"] - old)
        return outputs

    def lesson(self, target: tf.Tensor, outlier: float) -> Lesson:
        support, mean = self._head.support, self.summary["mean"]
        is_known = tf.abs(target) < 3e38
        if not support.is_real:
            is_known &= (target >= support.low) & (target <= min(support.high, 3e38))
        target, stddev = tf.where(is_known, target, mean), tf.sqrt(self.summary["variance"])
        errors = limited((target - mean) / stddev, -_ABSURD, _ABSURD)
        residuals = tf.expand_dims(errors * stddev, 1) - self._moved

        squares = tf.square(residuals * tf.math.rsqrt(self._variances))
        limit = tf.square(outlier * (1 + self._skew))
        trust = limit / tf.maximum(squares, limit)
        capped = tf.minimum(squares, limit)
        # Normal up to the limit, and with tails like Student's past it.
        deviance = capped - limit * tf.math.log(trust + 1e-8) + tf.math.log(self._variances)
        precision = self._slope / self._noise
        reach = None if support.is_real else 1 / self._units

        half = 0.5 * support.is_discrete  # since the interval's ends are rounded
        away = target - self._mean
        away = tf.maximum((away - half) / self._above, (-half - away) / self._below)
        return Lesson(
            tf.cast(is_known, tf.float32),
            Observation(precision * residuals, precision * self._slope, trust, reach),
            noise_excess=(capped - 1) / (1 + self._skew**2),
            log_likelihoods=-0.5 * deviance,
            errors=errors,
            scores=tf.math.log(tf.maximum(away, 1e-6)),
            has_limits=self._has_limits(target, is_known),
        )

    def _has_limits(self, target: tf.Tensor, is_known: tf.Tensor) -> tf.Tensor | float:
        """An estimator cuts intervals off at 0, or at 1, if no target was past. That may change."""
        head = self._head
        if (head.lowest <= head.support.low).all():
            return 1.0
        is_past = (target < constant(head.lowest, tf.float32)) | (target > min(head.highest, 1e30))
        return 1 - tf.cast(is_known & is_past, tf.float32)

    def _reaches(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Of the interval, below and above the mean, at a threshold of 0."""
        summary, stddev = self.summary, tf.sqrt(self._variance)
        if not self._head.is_skewed:
            return stddev, stddev
        ends = (self._head.value_at(summary[x]) for x in ("lower", "upper"))
        low, high = (self._stretch * self._past_any_atom(x, summary["mean"]) for x in ends)
        return tf.maximum(-low, 0.1 * stddev), tf.maximum(high, 0.1 * stddev)

    def _past_any_atom(self, quantile: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
        """How far it is from the mean. One at a point mass stays there, whatever the stretch."""
        distance = quantile - mean
        for bound in self._head.support.point_masses:
            distance *= tf.where(tf.abs(quantile - bound) > 0, 1.0, 1e6)
        return distance

    def _possible(self, values: tf.Tensor, has_limits: tf.Tensor) -> tf.Tensor:
        """The nearest that a target can be. A NaN stays one, which a limit alone might hide."""
        head = self._head
        if (head.lowest == -np.inf).all():
            return values
        size, room = tf.square(values * 1e-20), 1e30 * tf.nn.relu(1 - has_limits)
        values = tf.floor(values + 0.5) if head.support.is_discrete else values
        lowest = np.maximum(head.lowest, -1e30).reshape(-1, *[1] * (values.shape.rank - 2))
        values = limited(
            values, constant(lowest, tf.float32) - room, min(head.highest, 1e30) + room
        )
        return values + (size - tf.abs(size))


def _line(head: RegressionHead) -> Support:
    """That of the mean, which need not be a whole number."""
    return Support(head.support.low, head.support.high)


def _slope(line: Support, mean: tf.Tensor) -> tf.Tensor:
    """Of the mean along its line."""
    room = 1 if line.high == math.inf else (line.high - mean) / (line.high - line.low) + 1e-7
    return (mean - line.low + 1e-30) * room
