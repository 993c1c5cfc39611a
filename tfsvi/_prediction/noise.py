"""The noise that a predictor draws once, and that its exports hold as constants."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.stats
import tensorflow as tf

from tfsvi._heads import CategoricalHead, Head
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import safe_sqrt

_ROUNDS, _SHIFTS = 4, 8  # of two iterations, which have then converged
_MOST_WORK = 2**28  # in one decomposition; with so many samples there is little to gain


def baked_noise(samples: int, importances: Sequence[Array], seed: Sequence[int]) -> list[Array]:
    """Noise `[samples, *shape]` for each array of importances, with mean 0 across the samples.

    The sources that matter also get variance 1, and are as nearly uncorrelated as their number
    allows. So many small ones would only lose their tails by that, which are where a unit that
    rarely fires has its variance. The last array gets variance 1 throughout.
    """
    weights = np.concatenate([each.ravel() for each in importances])
    noise = independent_noise(samples, weights.shape, seed)
    if samples > 1:
        noise -= noise.mean(axis=0)
        noise *= math.sqrt(samples / (samples - 1))
        major = (weights > weights.sum() / (8 * samples)) | (len(weights) < samples)
        if major.any():
            noise[:, major] = _decorrelated(noise[:, major], weights[major])
        _standardize(noise[:, -importances[-1].size :])
    parts = np.split(noise, np.cumsum([each.size for each in importances[:-1]], dtype=int), axis=1)
    return [part.reshape(-1, *each.shape) for part, each in zip(parts, importances, strict=True)]


def added_noise(
    head: Head, count: int, width: int, seed: Sequence[int], *, balanced: bool, stddev: float
) -> Array:
    """Standard noise `[count, 1, width]` for a refinement to add to a head's outputs.

    At a size of `stddev`, balanced noise favours no class.
    """
    if not balanced:
        return independent_noise(count, (1, width), seed)
    if count <= 2:
        return np.resize(np.linspace(1 - count, count - 1, count), (width, 1, count)).T
    (noise,) = baked_noise(count, [np.ones((1, width))], seed)
    return _favouring_no_class(head, noise, stddev) if isinstance(head, CategoricalHead) else noise


def _favouring_no_class(head: CategoricalHead, noise: Array, stddev: float) -> Array:
    """Shifts each logit's noise until the probabilities average to what logits of 0 give."""
    for _ in range(_SHIFTS):
        logits = np.reshape(stddev * noise, (len(noise), -1, head.output_shape[-1] or 0))
        found, even = (head.expectation(each) for each in (logits, 0 * logits))
        noise -= np.log(np.mean(found / even, axis=0)).reshape(1, -1) / stddev
    return noise


def moment_matched(mean: tf.Tensor, variance: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Draws from normals `[samples, ...]`, with exactly the mean and variance of their mixture."""
    centre = tf.reduce_mean(mean, axis=0)
    spread = mean - centre
    wanted = tf.reduce_mean(tf.square(spread) + variance, axis=0)
    draws = spread + tf.multiply(safe_sqrt(variance), noise, name="noise")
    return centre + rescaled(draws, wanted, axis=0)


def rescaled(draws: tf.Tensor, variance: tf.Tensor, axis: int) -> tf.Tensor:
    """With mean 0 and this variance along `axis`."""
    deviations = draws - tf.reduce_mean(draws, axis, keepdims=True)
    found = tf.reduce_mean(tf.square(deviations), axis, keepdims=True)
    return deviations * (safe_sqrt(variance) / safe_sqrt(found))


def even_noise(count: int, width: int, seed: Sequence[int]) -> Array:
    """Sobol's points, with each source's values moved to the normal's own quantiles."""
    sobol = scipy.stats.qmc.Sobol(width, seed=np.random.default_rng(seed))
    ranks = scipy.stats.rankdata(sobol.random_base2(math.ceil(math.log2(count)))[:count], axis=0)
    return _standardize(scipy.stats.norm.ppf((ranks - 0.5) / count)).astype(np.float32)


def white_points(count: int, width: int, seed: Sequence[int]) -> Array:
    """`even_noise` with a covariance of exactly the identity, if `count` exceeds `width`."""
    return _decorrelated(even_noise(count, width, seed), np.ones(width, np.float32))


def independent_noise(samples: int, shape: tuple[int, ...], seed: Sequence[int]) -> Array:
    return np.random.default_rng(seed).standard_normal((samples, *shape), np.float32)


def _decorrelated(noise: Array, weights: Array) -> Array:
    """Exactly so for fewer sources than samples; of more, the heaviest come closest."""
    rank = len(noise) - 1
    for _ in range(_ROUNDS if min(noise.shape) * noise.size <= _MOST_WORK else 0):
        left, _, right = np.linalg.svd(_standardize(noise) * weights, full_matrices=False)
        noise = left[:, :rank] @ right[:rank]
    return _standardize(noise)


def _standardize(noise: Array) -> Array:
    noise -= noise.mean(axis=0)
    noise /= np.maximum(noise.std(axis=0), 1e-12)
    return noise
