"""Learning from labels."""

import numpy as np
import scipy.special
import tensorflow as tf

from tfsvi._heads import BernoulliHead, CategoricalHead, Head
from tfsvi._heads.base import Summary
from tfsvi._online.filters import Observation
from tfsvi._online.outcomes.base import LARGEST_SHIFT, Experts, Lesson, Outcomes
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import limited

_LEAST_PROBABILITY = 1e-12  # which the largest shift can still overcome


class ClassOutcomes(Outcomes):
    """A shift adds to a class's logit. Two classes share one."""

    _head: CategoricalHead

    def __init__(self, head: CategoricalHead, units: Array, summary: Summary, experts: Experts):
        super().__init__(head, units, summary, experts)
        targets, _ = self.sizes(head)
        shifts = limited(experts.shifts, -LARGEST_SHIFT, LARGEST_SHIFT)
        shifts = shifts[..., None] * [-0.5, 0.5] if head.classes == 2 else tf.expand_dims(shifts, 2)
        self._before = tf.reshape(summary["probabilities"], [-1, 1, targets, head.classes])
        self._before += _LEAST_PROBABILITY
        self._probabilities = _normalized(self._before * tf.exp(shifts))
        self._mixture = self._mixed(self._probabilities)
        # On the scale of this score, one step of a threshold suits sure and unsure models alike.
        logits = tf.math.log(self._mixture / (1 + 1e-6 - self._mixture))
        self._scores = tf.math.log((1 + tf.nn.relu(-logits)) / (1 + tf.nn.relu(logits))) / 2

    @staticmethod
    def sizes(head: Head) -> tuple[int, int]:
        assert isinstance(head, CategoricalHead)
        targets = head.target_shape()[-1] if isinstance(head, BernoulliHead) else 1
        return targets, targets if head.classes == 2 else head.classes

    @staticmethod
    def units(head: Head, summary: Summary) -> Array:
        return np.ones(ClassOutcomes.sizes(head)[1])

    @staticmethod
    def threshold_range(level: float) -> tuple[float, float]:
        return -1.4, 1.8  # which are past the scores of the probabilities 1 and 0

    @staticmethod
    def least_probability(threshold: Array) -> Array:
        """Of a class in the set."""
        return scipy.special.expit(-np.sign(threshold) * np.expm1(2 * np.abs(threshold)))

    def outputs(self, threshold: tf.Tensor, has_limits: tf.Tensor) -> Summary:
        summary, shape = self.summary, [-1, *self.summary["probabilities"].shape[1:]]
        probabilities = tf.reshape(self._mixture, shape)
        entropy = -tf.reduce_sum(probabilities * tf.math.log(probabilities + 1e-30), axis=-1)
        information = summary["mutual_information"]
        margins = tf.reshape(self._scores - tf.expand_dims(threshold, -1), shape)
        outputs = {
            "probabilities": probabilities,
            "entropy": tf.abs(entropy),
            "mutual_information": information - tf.nn.relu(information - tf.abs(entropy)),
            "prediction_set": margins <= 0,
        }
        if "draws" in summary:
            draws, factors = summary["draws"], tf.expand_dims(self._mixture, 1) / self._before
            if isinstance(self._head, BernoulliHead):
                both = tf.stack([1 - draws, draws], axis=-1)
                outputs["draws"] = _normalized(both * factors)[..., 1]
            else:
                outputs["draws"] = _normalized(draws * factors[:, 0])
        return outputs

    def lesson(self, target: tf.Tensor, outlier: float) -> Lesson:
        classes = self._head.classes
        target = tf.where(tf.abs(target) < classes, target, -1.0)
        distances = tf.expand_dims(target, -1) - np.arange(classes, dtype=np.float32)
        is_label = tf.cast(tf.abs(distances) < 1e-3, tf.float32)
        by_expert = tf.expand_dims(is_label, 1)

        def columns(values: tf.Tensor) -> tf.Tensor:
            return values[..., 1] if classes == 2 else tf.squeeze(values, 2)

        gradient, chances = columns(by_expert - self._probabilities), columns(self._probabilities)
        curvature = tf.nn.relu(chances * (1 - chances))
        return Lesson(
            tf.reduce_sum(is_label, axis=-1),
            Observation(gradient, curvature, trust=tf.ones((1, 1, 1)), reach=2.0),
            noise_excess=tf.zeros_like(gradient),
            log_likelihoods=tf.math.log(tf.reduce_sum(by_expert * self._probabilities, -1) + 1e-30),
            errors=(gradient * tf.math.rsqrt(curvature + 1e-6))[:, 0],
            scores=tf.reduce_sum(is_label * self._scores, axis=-1),
        )


def _normalized(weights: tf.Tensor) -> tf.Tensor:
    return weights / tf.reduce_sum(weights, axis=-1, keepdims=True)
