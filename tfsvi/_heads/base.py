"""What every head does."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._compat import private_keras
from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.numerics import spread_over
from tfsvi.likelihoods import Likelihood

Summary = dict[str, Any]  # a predictor's outputs, as tensors or arrays


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """One output of a network, with its likelihood.

    `outputs` are the network's, `[batch, ..., width]`, where the dots are the positions of a
    sequence or an image. `draws` have a further axis in front, for the posterior's samples.
    """

    name: str  # empty for a model's only head
    likelihood: Likelihood
    output_shape: Shape
    family: str  # of the likelihood's distribution

    target_dtype: ClassVar[tf.DType]
    classifies: ClassVar[bool] = False

    def label(self, output: str) -> str:
        return f"{self.name}_{output}" if self.name else output

    def target_shape(self, output_shape: Any = None) -> Any:
        """The shape of `y`, for outputs of this shape or else of the declared one."""
        *positions, width = output_shape or self.output_shape
        return (*positions, (width or 0) // self.likelihood.outputs_per_target)

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Reshapes `y`, so that one of the wrong size is an error and is never broadcast."""
        shape = self.target_shape(keras.ops.shape(outputs))
        return tf.reshape(tf.cast(y, self.target_dtype), shape)

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """The mean over the batch of each row's weighted loss, summed over its positions."""
        losses = self.weighted(self.losses(y, outputs), outputs, weights)
        return tf.reduce_sum(losses) / tf.cast(tf.shape(losses)[0], tf.float32)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Of each target, in the shape of `y`."""
        return self.likelihood.data_loss(self.targets(y, outputs), tf.cast(outputs, tf.float32))

    def weighted(self, values: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> Any:
        """Each target's value, times its weight and any mask that `outputs` carry."""
        for factor in (weights, private_keras.get_mask(outputs)):
            if factor is not None:
                values *= spread_over(tf.cast(factor, tf.float32), values.shape.rank)
        return values

    @abc.abstractmethod
    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        """Checks the network's last op, and the distribution of outputs `[2, 3, width]`."""

    @abc.abstractmethod
    def checked_targets(self, name: str, y: Any) -> Array:
        """`y` as an array of the target shape."""

    @abc.abstractmethod
    def class_weights(self, y: Array, class_weight: dict[int, float]) -> Array: ...

    @abc.abstractmethod
    def expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        """The mean or the probabilities, given the weights. Any leading axes pass through."""

    @abc.abstractmethod
    def expectation_in(self, summary: Summary) -> Any:
        """A predictor's mean or probabilities, in the shape of `expectation`."""

    def as_expectation(self, y: Array) -> Array:
        """The `expectation` that would be exactly right for these targets."""
        return y.astype(float)

    @abc.abstractmethod
    def statistics(self, draws: tf.Tensor) -> Any:
        """What `summarize` needs of one model's draws."""

    @abc.abstractmethod
    def summarize(self, members: Sequence[Any]) -> Summary:
        """The outputs of the equal mixture of models, from each one's `statistics`."""

    @abc.abstractmethod
    def predictive(self, members: Sequence[tfd.Distribution]) -> tfd.Distribution:
        """That mixture's distribution, from each model's, of batch shape `[batch, draws, ...]`."""

    @abc.abstractmethod
    def has_no_spread(self, summary: Summary) -> bool:
        """Whether the draws differ by no more than rounding, in every row."""

    @abc.abstractmethod
    def nonconformity(self, y: Array, summary: Summary) -> Array:
        """A score for each target, which is high where the prediction missed."""

    @abc.abstractmethod
    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        """The outputs that hold every target whose score is at most `threshold`."""

    @abc.abstractmethod
    def error_scales(self, summary: Summary, threshold: Array | None) -> Summary:
        """For each output, the size against which an exported file's error is judged."""

    @abc.abstractmethod
    def checked_moments(self, summary: Summary) -> tuple[Array, Array, Array]:
        """A mean, and its total and epistemic variances, floored where their errors do no harm."""
