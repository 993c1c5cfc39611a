"""Priors over a layer's kernel."""

import abc
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfsvi import _arguments

__all__ = ["Normal"]


class _Prior(abc.ABC):
    @abc.abstractmethod
    def _kl(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        """KL(N(mean, stddev^2) || prior), summed over the kernel."""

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
        scale: The standard deviation, likewise.
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc = _arguments.parameter("loc", loc)[()]
        self.scale = _arguments.parameter("scale", scale, positive=True)[()]

    def _kl(self, mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
        return _normal_kl(mean, stddev, *(tf.cast(v, mean.dtype) for v in (self.loc, self.scale)))

    def get_config(self) -> dict[str, Any]:
        return {"loc": self.loc.tolist(), "scale": self.scale.tolist()}


def _normal_kl(mean: tf.Tensor, stddev: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    distance = (mean - loc) / scale
    ratio = stddev / scale
    return tf.reduce_sum(0.5 * (tf.square(distance) + tf.square(ratio) - 1.0) - tf.math.log(ratio))
