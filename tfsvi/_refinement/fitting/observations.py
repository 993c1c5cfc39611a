"""Any likelihood, seen as normal observations of the network's outputs near given values."""

import abc
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._heads import CategoricalHead, CensoredHead, Head, RegressionHead
from tfsvi._heads.point_masses import HurdleHead
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils.arguments import Array

_MOST_WEIGHT = 4.0  # of a row, beside its variance's inverse; Laplace noise would give any
_STEP, _FARTHEST = 0.2, 3.0  # deviations of the noise
_LEAST_KEPT = 1e-3
_LEAST_CURVATURE = 0.02  # of a hurdle's logit, or one surprise would outweigh many rows


class Observations(NamedTuple):
    """Each is `[rows, columns]`. residuals * precisions is the log-likelihood's gradient."""

    residuals: Array
    precisions: Array  # low for an outlier of a heavy-tailed likelihood
    variances: Array  # of the noise


class WorkingResponse(abc.ABC):
    """That of iteratively reweighted least squares, for a head's likelihood."""

    def __init__(self, snapshot: Snapshot, head: Head, width: int, activate: Any = None) -> None:
        """Its rows have `width` latent outputs, which `activate` turns into the network's."""
        self.head, self._frozen, self._width = head, snapshot.frozen, width
        self._activate = activate or (lambda latent: latent)
        self._dtype = tf.float64 if head.likelihood.accepts_float64 else tf.float32

    @abc.abstractmethod
    def __call__(self, latent: Array, targets: Array) -> Observations: ...

    @functools.cached_property
    def columns(self) -> Array:
        """The latent outputs to refine."""
        return np.arange(self._width)

    def log_likelihood(self, latent: Any, targets: Array) -> tf.Tensor:
        """`[rows, n]`."""
        outputs = self._outputs(latent)
        y = targets.reshape(*self.head.target_shape(outputs.shape), *targets.shape[2:])
        with self._frozen():
            logs = self.head.log_likelihoods(tf.constant(y), outputs)
        return tf.reshape(logs, targets.shape[:2])

    def own_shares(self, latent: Array, targets: Array) -> Array | float:
        """Of each target's noise variance, what is the likelihood's and not a known error's."""
        return 1.0

    def _score(self, latent: Array, targets: Array) -> Array:
        """The log-likelihood's gradient along the columns."""
        values = tf.constant(latent, self._dtype)
        with tf.GradientTape() as tape:
            tape.watch(values)
            log_likelihood = self.log_likelihood(values, targets)
        return np.asarray(tape.gradient(log_likelihood, values), float)[:, self.columns]

    def _outputs(self, latent: Any) -> tf.Tensor:
        outputs = self._activate(tf.cast(latent, self._dtype))
        return tf.reshape(outputs, [-1, self.head.output_shape[-1]])


class ClassResponse(WorkingResponse):
    """A row's logits share one precision, the mean of the log-likelihood's curvatures."""

    head: CategoricalHead

    def __call__(self, latent: Array, targets: Array) -> Observations:
        with self._frozen():
            probabilities = np.asarray(self.head.expectation(self._outputs(latent)), float)
        curvature = self.head.curvature(probabilities).reshape(len(latent), -1).mean(axis=1)
        precisions = np.broadcast_to(np.maximum(curvature, 1e-6)[:, None], latent.shape)
        return Observations(self._score(latent, targets) / precisions, precisions, 1 / precisions)

    def labels(self, targets: Array) -> Array:
        """As the probability of each logit's class, `[rows, width]`."""
        labels = targets if targets.ndim > 2 else self.head.as_expectation(targets.ravel())
        return labels.reshape(len(targets), -1)


class RegressionResponse(WorkingResponse):
    """Fisher's scoring if the likelihood gives its information, and else a secant to the target."""

    head: RegressionHead

    @functools.cached_property
    def columns(self) -> Array:
        """For each target, the output that most moves its mean."""
        width, likelihood = self.head.output_shape[-1], self.head.likelihood
        if likelihood.outputs_per_target == 1:
            return np.arange(self._width)
        with self._frozen():
            moved, same = (likelihood.moments(1 + step * tf.eye(width))[0] for step in (0.1, 0))
        own = np.abs(moved - same).argmax(axis=0)
        return (np.arange(0, self._width, width)[:, None] + own).ravel()

    @property
    def are_logarithms(self) -> Array:
        """Whether each column is taken as the logarithm of a mean."""
        support = self.head.support
        return np.full(len(self.columns), not support.is_real and support.high == math.inf)

    def __call__(self, latent: Array, targets: Array) -> Observations:
        values, likelihood = tf.constant(latent, self._dtype), self.head.likelihood
        with tf.GradientTape() as tape, self._frozen():
            tape.watch(values)
            mean, variance, offset = likelihood.moments(outputs := self._outputs(values))
            information = likelihood.information(outputs)
        slope = np.asarray(tape.gradient(mean, values), float)[:, self.columns]
        slope = np.where(np.abs(slope) > 1e-30, slope, 1e-30)

        def shaped(each: Any) -> Array:
            return np.broadcast_to(np.asarray(each, float), mean.shape).reshape(slope.shape)

        variances, score = shaped(variance), self._score(latent, targets)
        if self._has_error_bars(targets):
            targets, variances = targets[..., 0], variances + targets[..., 1] ** 2
        variances, is_censored = variances / slope**2, targets.ndim > 2
        if information is not None or is_censored:
            precisions = 1 / variances if information is None else shaped(information)
            if is_censored:
                precisions = precisions * self._kept_by_bounds(latent, targets, score, precisions)
            return Observations(score / precisions, precisions, 1 / precisions)
        residuals = (targets.reshape(slope.shape) - shaped(offset) - shaped(mean)) / slope
        # Skewed noise can pull the other way than the residual; then it is Fisher's scoring.
        agrees = (score * residuals > 0) & (residuals**2 > 1e-8 * variances)
        secant = np.minimum(score / np.where(agrees, residuals, 1), _MOST_WEIGHT / variances)
        precisions = np.where(agrees, secant, 1 / variances)
        return Observations(np.where(agrees, residuals, score * variances), precisions, variances)

    def own_shares(self, latent: Array, targets: Array) -> Array | float:
        if not self._has_error_bars(targets):
            return 1.0
        with self._frozen():
            mean, variance, _ = self.head.likelihood.moments(self._outputs(latent))
        own = np.broadcast_to(variance, mean.shape).reshape(targets.shape[:2])
        return own / (own + targets[..., 1] ** 2)

    def _has_error_bars(self, targets: Array) -> bool:
        return targets.ndim > 2 and not isinstance(self.head, CensoredHead)

    def _kept_by_bounds(
        self, latent: Array, bounds: Array, score: Array, precisions: Array
    ) -> Array:
        """The share of an observed value's information that each censored one still has."""
        steps, moved = _STEP / np.sqrt(precisions), np.array(latent)
        moved[:, self.columns] += steps
        curvatures = (score - self._score(moved, bounds)) / steps
        # Enough that no bound looks further off than a value can plausibly be.
        least = np.maximum(score**2 / precisions / _FARTHEST**2, _LEAST_KEPT)
        shares = np.minimum(np.maximum(curvatures / precisions, least), 1)
        return np.where(bounds[..., 0] == bounds[..., 1], 1, shares)


class HurdleResponse(RegressionResponse):
    """A target counts as two, each with its own output: its amount, and whether it has one."""

    head: HurdleHead

    def __init__(self, snapshot: Snapshot, head: HurdleHead, width: int) -> None:
        super().__init__(snapshot, head, width)
        self._inner_width = head.amounts.output_shape[-1] or 0
        self._amounts = RegressionResponse(snapshot, head.amounts, self._inner_width)
        self._positions, self._targets = (
            width // (head.output_shape[-1] or 1),
            head.target_shape()[-1],
        )

    @staticmethod
    def in_parts(head: HurdleHead, y: Array, weights: Array) -> tuple[Array, Array]:
        """k targets and their weights as 2k. A zero leaves its amount missing."""
        amounts = np.where(y > 0, y, head.support.inner_value)
        return np.concatenate([amounts, y > 0], -1), np.concatenate(
            [weights * (y > 0), weights], -1
        )

    @functools.cached_property
    def columns(self) -> Array:
        own = np.r_[self._amounts.columns, self._inner_width + np.arange(self._targets)]
        return np.arange(self._width).reshape(self._positions, -1)[:, own].ravel()

    @property
    def are_logarithms(self) -> Array:
        return np.tile(
            np.r_[self._amounts.are_logarithms, [False] * self._targets], self._positions
        )

    def log_likelihood(self, latent: Any, targets: Array) -> tf.Tensor:
        inner, logits, amounts, has_amount = self._parts(latent, targets)
        of_odds = tf.math.log_sigmoid(logits * (2 * has_amount - 1))
        logs = tf.concat([self._amounts.log_likelihood(inner, amounts), of_odds], axis=-1)
        return tf.reshape(logs, targets.shape)

    def __call__(self, latent: Array, targets: Array) -> Observations:
        inner, logits, amounts, has_amount = self._parts(latent, targets)
        chances = np.asarray(tf.sigmoid(logits), float)
        precisions = np.maximum(chances * (1 - chances), _LEAST_CURVATURE)
        of_odds = (has_amount - chances) / precisions, precisions, 1 / precisions
        pairs = zip(self._amounts(inner.numpy(), amounts), of_odds, strict=True)
        return Observations(*(np.hstack(each).reshape(targets.shape) for each in pairs))

    def scores_of_means(self, latent: Array, variance: Array, targets: Array) -> Array:
        """The log-likelihood's gradient where each part has the mean that this `variance` gives it.

        To second order, that is half the variance further along a logarithm, and (1 - 2p) times
        that along a logit. Each counts by its amount's size, so that for Gamma they sum to 0 when
        the predictions sum to the targets.
        """
        inner, logits, *_ = self._parts(latent, targets)
        with self._frozen():
            sizes = np.asarray(self.head.amounts.expectation(inner), float)
        sizes = np.tile(np.minimum(sizes / sizes.mean(axis=0), _MOST_WEIGHT), 2)
        chances = np.asarray(tf.sigmoid(logits), float)
        bends = np.hstack([np.ones_like(chances) * self._amounts.are_logarithms, 1 - 2 * chances])
        moved = np.array(latent)
        moved[:, self.columns] += bends.reshape(variance.shape) * variance / 2
        return self._score(moved, targets) * sizes.reshape(variance.shape)

    def _parts(self, latent: Any, targets: Array) -> tuple[tf.Tensor, tf.Tensor, Array, Array]:
        """With a row for each position."""
        with self._frozen():
            inner, logits = self.head.likelihood.parts(self._outputs(latent))
        amounts, has_amount = np.split(targets.reshape(len(logits), -1), 2, axis=-1)
        return inner, logits, amounts, has_amount


def by_column(weights: Array, columns: int) -> Array:
    """The targets' weights `[rows, n]` for each of their columns, since a label has many logits."""
    return weights.repeat(columns // weights.shape[1], axis=1)
