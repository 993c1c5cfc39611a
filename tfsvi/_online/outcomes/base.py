"""One batch under several experts: first the predictor as it is, and then each filter.

Tensors are `[batch, experts, columns]`, or `[batch, experts, targets]`.
"""

import abc
from typing import NamedTuple

import tensorflow as tf

from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._online.filters import Observation
from tfsvi._utils.arguments import Array

LARGEST_SHIFT = 30.0  # of a logarithm or a logit


class Experts(NamedTuple):
    shifts: tf.Tensor
    variances: tf.Tensor  # of the shifts
    noise_factors: tf.Tensor
    weights: tf.Tensor  # for each target


class Lesson(NamedTuple):
    """What a batch's targets say."""

    is_known: tf.Tensor  # `[batch, targets]`, 1 or 0
    observation: Observation  # for each expert and column
    noise_excess: tf.Tensor  # the squared error over its expectation, less 1
    log_likelihoods: tf.Tensor
    errors: tf.Tensor  # of the predictor as it is, in its deviations, `[batch, columns]`
    scores: tf.Tensor  # `[batch, targets]`: the least threshold at which the answer holds each
    has_limits: tf.Tensor | float = 1.0  # or else the target is past `lowest` or `highest`


class Outcomes(abc.ABC):
    """`units` are those of each column's shift."""

    def __init__(self, head: Head, units: Array, summary: Summary, experts: Experts) -> None:
        self._head, self._units, self.summary, self.experts = head, units, summary, experts

    @staticmethod
    @abc.abstractmethod
    def sizes(head: Head) -> tuple[int, int]:
        """How many targets a row has, and how many columns are shifted."""

    @staticmethod
    @abc.abstractmethod
    def units(head: Head, summary: Summary) -> Array:
        """Those that suit rows with these outputs."""

    @staticmethod
    @abc.abstractmethod
    def threshold_range(level: float) -> tuple[float, float]:
        """Outside which a threshold would only take longer to come back."""

    @abc.abstractmethod
    def outputs(self, threshold: tf.Tensor, has_limits: tf.Tensor) -> Summary:
        """The predictor's under the mixture of the experts, with an interval or a set."""

    @abc.abstractmethod
    def lesson(self, target: tf.Tensor, outlier: float) -> Lesson:
        """A target that is NaN, or that the likelihood cannot give, is not known.

        Past `outlier` deviations, a number counts for less and less.
        """

    def _mixed(self, values: tf.Tensor) -> tf.Tensor:
        weights = self.experts.weights
        return tf.reduce_sum(
            values * (weights if values.shape.rank == 3 else tf.expand_dims(weights, -1)), axis=1
        )
