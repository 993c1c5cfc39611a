"""Priors over a layer's kernel."""

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow_probability import distributions as tfd

from tfsvi._utils import arguments

__all__ = ["FanIn", "Normal", "Prior", "ScaleMixture"]


class Prior(abc.ABC):
    """The prior of each weight of a kernel. A subclass needs only `distribution`.

    To be saved, it must be registered with Keras, and have a `get_config` if it takes arguments.

    Example:
        ```python
        class Logistic(tfsvi.priors.Prior):
            def distribution(self, mean, stddev):
                return tfp.distributions.Logistic(0.0, 0.5)


        layer = tfsvi.layers.DenseFlipout(8, prior=Logistic())
        ```
    """

    @abc.abstractmethod
    def distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        """A TFP distribution of one weight, whose batch shape broadcasts to the kernel's.

        Args:
            mean: The posterior's means, in the kernel's shape, for a prior that learns from them.
            stddev: Its standard deviations, likewise.
        """

    def kl_divergence(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        """KL(N(mean, stddev^2) || prior), summed over the kernel.

        It is an integral on 48 nodes, which suits a density without narrow peaks. Override it
        where there is a closed form.
        """
        cross = _expectation(self.distribution(mean, stddev).log_prob, math.inf, mean, stddev)
        return -tf.reduce_sum(tfd.Normal(mean, stddev).entropy() + cross)

    def for_kernel(self, fan_in: ArrayLike) -> "Prior":
        """The prior of a kernel whose units each sum `fan_in` inputs: by default this one."""
        return self

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({listed})"


@keras.saving.register_keras_serializable(package="tfsvi")
class Normal(Prior):
    """An independent N(loc, scale^2) for each weight.

    Args:
        loc: A number, or an array that broadcasts to the kernel.
        scale: The standard deviation, likewise. `None` learns one for each layer: at every step it
            is the value that maximises the ELBO, so it needs no variable and no learning rate.

    Example:
        ```python
        layer = tfsvi.layers.DenseFlipout(8, prior=tfsvi.priors.Normal(scale=0.5))
        ```
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike | None = 1.0) -> None:
        self.loc = arguments.parameter("loc", loc)[()]
        self.scale = None
        if scale is not None:
            self.scale = arguments.parameter("scale", scale, positive=True)[()]

    def kl_divergence(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        return _normal_kl(mean, stddev, *self._loc_and_scale(mean, stddev))

    def distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(*self._loc_and_scale(mean, stddev))

    def _loc_and_scale(self, mean: tf.Tensor, stddev: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loc = tf.constant(self.loc, mean.dtype)
        if self.scale is not None:
            return loc, tf.constant(self.scale, mean.dtype)
        best = tf.sqrt(tf.reduce_mean(tf.square(mean - loc) + tf.square(stddev)))
        return loc, tf.stop_gradient(best)  # at a minimum, the KL has no slope along it

    def get_config(self) -> dict[str, Any]:
        return {"loc": self.loc.tolist(), "scale": np.asarray(self.scale).tolist()}


@keras.saving.register_keras_serializable(package="tfsvi")
class FanIn(Prior):
    """N(0, gain / n) for each weight of a unit that sums n inputs.

    A draw then keeps values at about unit size through any width and depth. Under N(0, 1) they
    grow by a factor of about sqrt(n) in each layer.

    Args:
        gain: The variance of a unit's sum, for inputs of unit size. 2 makes up for a ReLU's zeros.
            It may be an array with one for each unit.

    Example:
        ```python
        layer = tfsvi.layers.DenseFlipout(128, "relu", prior=tfsvi.priors.FanIn())
        ```
    """

    def __init__(self, gain: ArrayLike = 2.0) -> None:
        self.gain = arguments.parameter("gain", gain, positive=True)[()]

    def for_kernel(self, fan_in: ArrayLike) -> Normal:
        return Normal(scale=np.sqrt(np.divide(self.gain, fan_in)))

    def distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        return self.for_kernel(math.prod(mean.shape[:-1])).distribution(mean, stddev)

    def get_config(self) -> dict[str, Any]:
        return {"gain": self.gain.tolist()}


@keras.saving.register_keras_serializable(package="tfsvi")
class ScaleMixture(Prior):
    """Two normals about 0: a narrow one that prunes weights, and a wide one that lets a few grow.

    Its KL has no closed form, and takes 48 evaluations of the density for each weight.

    Args:
        wide: The wide normal's standard deviation.
        narrow: The narrow one's.
        wide_weight: The wide one's probability.

    Example:
        ```python
        layer = tfsvi.layers.DenseFlipout(8, prior=tfsvi.priors.ScaleMixture(narrow=0.05))
        ```
    """

    def __init__(self, wide: float = 1.0, narrow: float = 0.1, wide_weight: float = 0.5) -> None:
        self.narrow = arguments.number("narrow", narrow, minimum=0, inclusive=False)
        self.wide = arguments.number("wide", wide, minimum=self.narrow, inclusive=False)
        self.wide_weight = arguments.fraction("wide_weight", wide_weight)

    def kl_divergence(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        # log p(w) = log(wide_weight * N(w; 0, wide)) + softplus(height - sharpness * w^2)
        height = math.log((1 - self.wide_weight) * self.wide / (self.wide_weight * self.narrow))
        sharpness = (self.narrow**-2 - self.wide**-2) / 2
        reach = math.sqrt((max(height, 0) + 14) / sharpness)
        bump = _expectation(
            lambda w: tf.nn.softplus(height - sharpness * tf.square(w)), reach, mean, stddev
        )
        to_wide = _normal_kl(mean, stddev, 0.0, self.wide)
        return to_wide - tf.reduce_sum(math.log(self.wide_weight) + bump)

    def distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        weights = tfd.Categorical(probs=[self.wide_weight, 1 - self.wide_weight])
        return tfd.MixtureSameFamily(weights, tfd.Normal(0.0, [self.wide, self.narrow]))

    def get_config(self) -> dict[str, Any]:
        return {"wide": self.wide, "narrow": self.narrow, "wide_weight": self.wide_weight}


def _expectation(
    function: Callable[[tf.Tensor], tf.Tensor], reach: float, mean: tf.Tensor, stddev: tf.Tensor
) -> tf.Tensor:
    """E[function(w)] for w ~ N(mean, stddev^2), given that the function is 0 beyond +-reach.

    The nodes span only where both the function and the normal matter, so the narrower one is
    always resolved. Gauss-Hermite nodes would step over a narrow bump, or be trained to sit on it.
    """
    rule = np.reshape(np.polynomial.legendre.leggauss(48), [2, -1, *[1] * mean.shape.rank])
    nodes, weights = tf.unstack(tf.constant(rule, mean.dtype))
    low, high = (
        tf.stop_gradient(tf.clip_by_value((edge - mean) / stddev, -6.0, 6.0))
        for edge in (-reach, reach)
    )
    z = (low + high) / 2 + (high - low) / 2 * nodes
    mass = (high - low) / 2 * weights * tf.exp(-tf.square(z) / 2) / math.sqrt(2 * math.pi)
    return tf.reduce_sum(mass * function(mean + stddev * z), axis=0)


def _normal_kl(mean: tf.Tensor, stddev: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    distance = (mean - loc) / scale
    ratio = stddev / scale
    return tf.reduce_sum(0.5 * (tf.square(distance) + tf.square(ratio) - 1.0) - tf.math.log(ratio))
