"""Fits a classifier's second opinion, and weighs it on the rows that training left out."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from tfsvi._refinement.opinion import Opinion
from tfsvi._training.refining.lengths import fitted_kernel
from tfsvi._training.refining.observations import Observer
from tfsvi._training.refining.rows import Rows
from tfsvi._utils.anonymity import made_up_rows
from tfsvi._utils.arguments import Array

_MOST_LOGITS, _FEWEST_FRESH_ROWS = 32, 8
_FEWEST_ROWS, _FEWEST_POINTS = 3, 6  # of each class
_ERRORS = 4  # standard ones, of a class's count
_JITTER = 1e-3  # which keeps the coefficients small enough for float32
_AMPLITUDES = np.geomspace(0.3, 1000, 8)  # prior variances of a logit
_SCORED_ROWS, _MOST_FOLDS = 400, 6
_SHARES = np.linspace(0.025, 0.975, 20)
_MOST_SHARE = 0.9  # past which the opinion is not worth its size
_LOG_SHARPNESSES, _SHARPNESS_SPREAD = np.linspace(-0.3, 0.3, 7), 0.1


def fitted_opinion(rows: Rows, observe: Observer, held_out: Array, points: int) -> Opinion | None:
    """None unless it can be compared fairly: the network has seen all but the `held_out` rows."""
    is_fresh, latent = rows.are_among(held_out), rows.readings.latent
    if latent.shape[1] > _MOST_LOGITS or min(sum(is_fresh), sum(~is_fresh)) < _FEWEST_FRESH_ROWS:
        return None
    if _could_lose_a_class(rows, observe, points):
        return None
    location, labels = rows.readings.location, observe(0 * latent, rows.targets).residuals
    kernel, *_ = fitted_kernel(location, labels, _JITTER)
    kernel = kernel.grown(made_up_rows(kernel.placed(location), points), points)
    process = _Process(np.insert(kernel.feature_array(location), 0, 1, axis=1), rows, observe)

    # The first fold is the network's own, so the two are compared on equal terms.
    others = np.array_split(np.flatnonzero(~is_fresh), math.ceil(len(latent) / is_fresh.sum()) - 1)
    folds = [np.flatnonzero(is_fresh), *others][:_MOST_FOLDS]
    amplitude, mode = process.cross_validated(folds[: math.ceil(_SCORED_ROWS / len(folds[0]))])
    share, sharpness = _weighed(rows.take(is_fresh), process.design[is_fresh] @ mode, observe)
    if share > _MOST_SHARE:
        return None
    return Opinion(kernel, process.axes @ process.mode(amplitude, [], mode), share, sharpness)


def _could_lose_a_class(rows: Rows, observe: Observer, points: int) -> bool:
    """Whether one is too rare for the inducing points, or the network was taught another rate.

    The held-out rows would show neither. A `class_weight` teaches another rate on purpose.
    """
    both = observe.labels_and_probabilities(rows.readings.latent, rows.targets)
    labels, chances = (np.concatenate([each, 1 - each], axis=-1) for each in both)
    weights = rows.target_weights[..., None]
    rarest = np.sum(labels * (weights > 0), axis=0).min()
    is_rare = rarest < max(_FEWEST_ROWS, _FEWEST_POINTS * len(labels) / points)
    found, expected = (np.sum(weights * each, axis=0) for each in (labels, chances))
    chance = _ERRORS * np.sqrt(np.sum(weights**2 * chances * (1 - chances), axis=0))
    is_other = np.abs(found - expected) > np.maximum(chance, np.minimum(found, expected) / 2)
    return bool(is_rare or is_other.any())


class _Process:
    """A Gaussian process classifier, on features that are turned to be uncorrelated."""

    def __init__(self, features: Array, rows: Rows, observe: Observer) -> None:
        self._weights, self._width = rows.target_weights, len(observe.columns)
        self._strengths, self.axes = np.linalg.eigh(features.T * rows.weights @ features)
        self.design = features @ self.axes

        def loss(logits: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            by_label = tf.cast(observe.log_likelihood(logits, rows.targets), weights.dtype)
            value = -tf.reduce_sum(weights * by_label)
            return value, tf.gradients(value, logits)[0]

        examples = map(tf.constant, (rows.readings.latent, self._weights))
        self._loss = tf.function(loss, autograph=False).get_concrete_function(*examples)

    def cross_validated(self, folds: Sequence[Array]) -> tuple[float, Array]:
        """The amplitude that predicts the folds best, and the mode without the first of them."""
        modes = [np.zeros((len(self.axes), self._width))] * len(folds)
        least, best = np.inf, (_AMPLITUDES[0], modes[0])
        for amplitude in _AMPLITUDES:
            loss = 0.0
            for at, fold in enumerate(folds):
                modes[at] = self.mode(amplitude, fold, modes[at])
                loss += self._measured(modes[at], self._weights - self._without(fold))[0]
            if loss >= least:
                break
            least, best = loss, (amplitude, modes[0])
        return best

    def mode(self, amplitude: float, left_out: Array | list[int], start: Array) -> Array:
        """The most probable coefficients."""
        weights = self._without(left_out)
        # About their posterior deviations, in which units the search is quick.
        units = 1 / np.sqrt(0.2 / self._width * np.abs(self._strengths[:, None]) + 1 / amplitude)

        def objective(flat: Array) -> tuple[float, Array]:
            coefficients = units * flat.reshape(start.shape)
            loss, slopes = self._measured(coefficients, weights)
            gradient = units * (self.design.T @ slopes + coefficients / amplitude)
            return loss + np.sum(coefficients**2) / (2 * amplitude), gradient.ravel()

        options = {"ftol": 1e-5, "maxfun": 200}
        found = scipy.optimize.minimize(
            objective, (start / units).ravel(), method="L-BFGS-B", jac=True, options=options
        )
        return units * found.x.reshape(start.shape)

    def _measured(self, coefficients: Array, weights: Array) -> tuple[float, Array]:
        loss, slopes = self._loss(tf.constant(self.design @ coefficients), tf.constant(weights))
        return float(loss), slopes.numpy()

    def _without(self, rows: Array | list[int]) -> Array:
        weights = self._weights.copy()
        weights[rows] = 0
        return weights


def _weighed(fresh: Rows, logits: Array, observe: Observer) -> tuple[float, float]:
    """The posterior means of the network's share, and of a factor on the blended logits."""
    shares, logs = (each.ravel() for each in np.meshgrid(_SHARES, _LOG_SHARPNESSES))
    blends = logits + shares[:, None, None] * (fresh.readings.latent - logits)
    blends = np.concatenate(np.exp(logs)[:, None, None] * blends)
    by_label = observe.log_likelihood(blends, np.concatenate([fresh.targets] * len(shares))).numpy()
    weights = fresh.target_weights / fresh.weights.mean()
    evidence = by_label.reshape(len(shares), -1) @ weights.ravel()
    prior = 2 * np.log(shares * (1 - shares)) - (logs / _SHARPNESS_SPREAD) ** 2 / 2
    posterior = scipy.special.softmax(evidence + prior)
    return float(posterior @ shares), math.exp(posterior @ logs)
