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

from tfsvi import _arguments

__all__ = ["Normal", "ScaleMixture"]


class _Prior(abc.ABC):
    @abc.abstractmethod
    def _kl(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        """KL(N(mean, stddev^2) || prior), summed over the kernel."""

    @abc.abstractmethod
    def _distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        """The prior of each weight, given the posterior that it may be learned from."""

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def _check_shape(self, kernel_shape: tuple[int, ...]) -> None:
        for name, value in self.get_config().items():
            try:
                np.broadcast_to(value, kernel_shape)
            except ValueError:
                raise ValueError(
                    f"The `prior` has a `{name}` of shape {np.shape(value)}, but the kernel has "
                    f"shape {kernel_shape}. Pass one number, or an array that broadcasts to it."
                ) from None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


@keras.saving.register_keras_serializable(package="tfsvi")
class Normal(_Prior):
    """An independent N(loc, scale^2) for each weight.

    Args:
        loc: A number, or an array that broadcasts to the kernel.
        scale: The standard deviation, likewise. `None` learns one for each layer: at every step it
            is the value that maximises the ELBO, so it needs no variable and no learning rate.
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike | None = 1.0) -> None:
        self.loc = _arguments.parameter("loc", loc)[()]
        self.scale = None
        if scale is not None:
            self.scale = _arguments.parameter("scale", scale, positive=True)[()]

    def _kl(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        return _normal_kl(mean, stddev, *self._loc_and_scale(mean, stddev))

    def _distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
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
class ScaleMixture(_Prior):
    """Two normals about 0: a narrow one that prunes weights, and a wide one that lets a few grow.

    Its KL has no closed form, and takes 48 evaluations of the density for each weight.

    Args:
        wide: The wide normal's standard deviation.
        narrow: The narrow one's.
        wide_weight: The wide one's probability.
    """

    def __init__(self, wide: float = 1.0, narrow: float = 0.1, wide_weight: float = 0.5) -> None:
        self.narrow = _arguments.number("narrow", narrow, minimum=0, inclusive=False)
        self.wide = _arguments.number("wide", wide, minimum=self.narrow, inclusive=False)
        self.wide_weight = _arguments.fraction("wide_weight", wide_weight)

    def _kl(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        # log p(w) = log(wide_weight * N(w; 0, wide)) + softplus(height - sharpness * w^2)
        height = math.log((1 - self.wide_weight) * self.wide / (self.wide_weight * self.narrow))
        sharpness = (self.narrow**-2 - self.wide**-2) / 2
        reach = math.sqrt((max(height, 0) + 14) / sharpness)
        bump = _expectation(
            lambda w: tf.nn.softplus(height - sharpness * tf.square(w)), reach, mean, stddev
        )
        to_wide = _normal_kl(mean, stddev, 0.0, self.wide)
        return to_wide - tf.reduce_sum(math.log(self.wide_weight) + bump)

    def _distribution(self, mean: tf.Tensor, stddev: tf.Tensor) -> tfd.Distribution:
        weights = tfd.Categorical(probs=[self.wide_weight, 1 - self.wide_weight])
        return tfd.MixtureSameFamily(weights, tfd.Normal(0.0, [self.wide, self.narrow]))

    def get_config(self) -> dict[str, Any]:
        return {"wide": self.wide, "narrow": self.narrow, "wide_weight": self.wide_weight}


def _checked(prior: Any) -> _Prior:
    """A layer's `prior` argument, or the default for `None`."""
    if prior is not None and not isinstance(prior, _Prior):
        raise TypeError(
            f"`prior` must come from `tfsvi.priors`. Received: {prior!r}. Pass, for example, "
            "`tfsvi.priors.Normal(scale=0.5)`."
        )
    return prior or Normal()


def _expectation(
    function: Callable[[tf.Tensor], tf.Tensor], reach: float, mean: tf.Tensor, stddev: tf.Tensor
) -> tf.Tensor:
    """E[function(w)] for w ~ N(mean, stddev^2), given that the function is 0 beyond +-reach.

    The nodes span only where both the function and the normal matter, so the narrower one is
    always resolved. Gauss-Hermite nodes would step over a narrow bump, or be trained to sit on it.
    """
    nodes, weights = (tf.constant(v, mean.dtype) for v in np.polynomial.legendre.leggauss(48))
    mean, stddev = mean[..., None], stddev[..., None]
    low, high = (
        tf.stop_gradient(tf.clip_by_value((edge - mean) / stddev, -6.0, 6.0))
        for edge in (-reach, reach)
    )
    z = (low + high) / 2 + (high - low) / 2 * nodes
    mass = (high - low) / 2 * weights * tf.exp(-tf.square(z) / 2) / math.sqrt(2 * math.pi)
    return tf.reduce_sum(mass * function(mean + stddev * z), axis=-1)


def _normal_kl(mean: tf.Tensor, stddev: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    distance = (mean - loc) / scale
    ratio = stddev / scale
    return tf.reduce_sum(0.5 * (tf.square(distance) + tf.square(ratio) - 1.0) - tf.math.log(ratio))
