"""Distribution functions in ops that TFLite has. TFP's need erf, igamma or betainc."""

import functools
import math
from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads.support import is_discrete

# Hastings' polynomial for the normal tail.
_TAIL_SLOPE = 0.2316419
_TAIL_TERMS = [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0.0]
_ENDLESS = 1e12  # a shape at which a gamma variable no longer varies
_SHIFT = 4
_SMALL = 0.2  # below which a series replaces a difference that cancels
_SERIES = [2 * (-1) ** power / power for power in range(9, 2, -1)]


@functools.singledispatch
def cdf(distribution: tfd.Distribution, y: tf.Tensor) -> tf.Tensor:
    """P(Y < y). For counts it rises steadily between whole numbers."""
    if not is_discrete(distribution):
        return distribution.cdf(y)
    whole = tf.floor(y)
    return distribution.cdf(whole) - (whole + 1 - y) * distribution.prob(whole)


@cdf.register
def _(distribution: tfd.Normal, y: tf.Tensor) -> tf.Tensor:
    return _normal_cdf((y - distribution.loc) / distribution.scale)


@cdf.register
def _(distribution: tfd.LogNormal, y: tf.Tensor) -> tf.Tensor:
    return _normal_cdf((tf.math.log(y) - distribution.loc) / distribution.scale)


@cdf.register
def _(distribution: tfd.StudentT, y: tf.Tensor) -> tf.Tensor:
    t = (y - distribution.loc) / (distribution.scale * tf.sqrt(distribution.df))
    root = tf.abs(t) + tf.sqrt(1 + tf.square(t))
    half = distribution.df / 2
    return _ratio_cdf(tf.square(tf.where(t < 0, 1 / root, root)), half, half)


@cdf.register
def _(distribution: tfd.Gamma, y: tf.Tensor) -> tf.Tensor:
    rate = tf.exp(distribution.log_rate) if distribution.rate is None else distribution.rate
    return _ratio_cdf(y * rate / _ENDLESS, distribution.concentration, _ENDLESS)


@cdf.register
def _(distribution: tfd.Beta, y: tf.Tensor) -> tf.Tensor:
    odds = y / tf.maximum(1 - y, 1e-30)
    return _ratio_cdf(odds, distribution.concentration1, distribution.concentration0)


@cdf.register
def _(distribution: tfd.Poisson, y: tf.Tensor) -> tf.Tensor:
    return _ratio_cdf(_ENDLESS / distribution.rate_parameter(), _ENDLESS, y)


@cdf.register
def _(distribution: tfd.NegativeBinomial, y: tf.Tensor) -> tf.Tensor:
    return _ratio_cdf(tf.exp(-distribution.logits_parameter()), distribution.total_count, y)


@cdf.register
def _(distribution: tfd.MixtureSameFamily, y: tf.Tensor) -> tf.Tensor:
    shares = distribution.mixture_distribution.probs_parameter()
    for_each = tf.expand_dims(y, -1)  # `y[..., None]` is a slice of more axes than Micro takes
    return tf.reduce_sum(shares * cdf(distribution.components_distribution, for_each), -1)


def _normal_cdf(z: tf.Tensor) -> tf.Tensor:
    tail = _normal_density(z) * _polynomial(_TAIL_TERMS, 1 / (1 + _TAIL_SLOPE * tf.abs(z)))
    return tf.where(z < 0, tail, 1 - tail)


def _normal_density(z: tf.Tensor) -> tf.Tensor:
    return tf.exp(-0.5 * tf.square(z)) / math.sqrt(2 * math.pi)


def _ratio_cdf(ratio: tf.Tensor, a: Any, b: Any) -> tf.Tensor:
    """P(A / B < ratio) for gamma variables of shapes a and b: the incomplete beta function.

    The saddlepoint formula of Lugannani and Rice is poor for small shapes. So it is taken at
    larger ones, and the function's recurrences lead back. The result is within 0.0004.
    """
    given_a, given_b = (tf.cast(each, ratio.dtype) + 1e-20 for each in (a, b))
    a, b = given_a + _SHIFT, given_b + _SHIFT
    total, rho = a + b, tf.clip_by_value(ratio * (b / a), 1e-30, 1e18)
    of_a, of_b = a / total, b / total
    mixed = of_b + of_a * rho
    excess = (rho - 1) / mixed
    # The beta variable and its complement, beside their means.
    log_x, log_rest = tf.math.log(rho / mixed), -tf.math.log(mixed)
    deviance_a, skew_a = _deviance(of_b * excess, log_x)
    deviance_b, skew_b = _deviance(-of_a * excess, log_rest)
    size = tf.sqrt(of_a * b)
    stretch = tf.sqrt(of_b * deviance_a + of_a * deviance_b)
    z = size * excess * stretch
    skew = (tf.square(of_b) * skew_a - tf.square(of_a) * skew_b) / size
    shifted = _normal_cdf(z) - _normal_density(z) * skew / (stretch * (1 + stretch))

    # The logarithm of x^a (1 - x)^b / B(a, b), and of what it becomes as each shape comes down.
    log_term = tf.math.log(size / math.sqrt(2 * math.pi)) - 0.5 * tf.square(z)
    log_term += _stirling(total) - _stirling(a) - _stirling(b)
    for left in reversed(range(_SHIFT)):
        shape = given_b + left
        log_term += tf.math.log(shape / (a + shape) / of_b) - log_rest
        shifted -= tf.exp(log_term) / shape
    for left in reversed(range(_SHIFT)):
        shape = given_a + left
        log_term += tf.math.log(shape / (shape + given_b) / of_a) - log_x
        shifted += tf.exp(log_term) / shape
    return shifted


def _deviance(d: tf.Tensor, log_1p: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """H = 2 (d - log(1 + d)) / d^2, and (H - 1) / d."""
    is_small = tf.abs(d) < _SMALL
    small, large = tf.where(is_small, d, tf.zeros((), d.dtype)), tf.where(is_small, d + 1, d)
    series, whole = _polynomial(_SERIES, small), 2 * (1 - log_1p / large) / large
    deviance = tf.where(is_small, 1 + d * series, whole)
    return deviance, tf.where(is_small, series, (whole - 1) / large)


def _stirling(z: tf.Tensor) -> tf.Tensor:
    """What Stirling's formula leaves of log gamma(z)."""
    return (1 / 12 - 1 / (360 * tf.square(z))) / z


def _polynomial(terms: list[float], x: tf.Tensor) -> tf.Tensor:
    """From the highest power down. TensorFlow's own takes the terms as float32."""
    return functools.reduce(lambda total, term: total * x + term, terms)
