"""What every head does: it reads targets, gives their loss, and summarises draws."""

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
    output_names: ClassVar[tuple[str, ...]]  # all that a predictor may give

    @abc.abstractmethod
    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        """Checks the network's last op, and the distribution of outputs `[2, 3, width]`."""

    # Names. A head called "price" gives `price_mean`, and a model's only head gives `mean`.

    def label(self, output: str) -> str:
        return f"{self.name}_{output}" if self.name else output

    def labelled(self, summary: Summary) -> Summary:
        return {self.label(name): value for name, value in summary.items()}

    def summary_in(self, outputs: Summary) -> Summary:
        """This head's part of a predictor's outputs, under the plain names."""
        return {x: outputs[self.label(x)] for x in self.output_names if self.label(x) in outputs}

    # Reading a user's targets, in NumPy. `name` is what an error calls them.

    def target_shape(self, output_shape: Any = None) -> Any:
        """That of the targets' losses, for outputs of this shape or else of the declared one.

        It is the shape of `y` too, unless each target is a pair of bounds or a soft label.
        """
        *positions, width = output_shape or self.output_shape
        return (*positions, (width or 0) // self.likelihood.outputs_per_target)

    @abc.abstractmethod
    def shaped(self, name: str, y: Array) -> Array:
        """`y` in the target shape, or with one more axis if a target has several values."""

    def says_nothing(self, y: Array) -> Array | bool:
        """Which of these `shaped` targets count as missing, such as an ignored class."""
        return False

    @abc.abstractmethod
    def placeholder(self, y: Array) -> Any:
        """A valid value in the place of a missing one of `y`."""

    @abc.abstractmethod
    def checked_targets(self, name: str, y: Array) -> Array:
        """`shaped` targets in their type, if the likelihood can give them."""

    def require_separable(self, name: str, weights: Array) -> None:
        """Refuses weights of single targets that the loss cannot honour."""
        return

    @abc.abstractmethod
    def class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        """The weight of each target under the `class_weight` of `fit`."""

    def has_error_bars(self, y: Any, outputs: Any = None) -> bool:
        """Whether checked targets have a last axis of a value and the stddev of its known noise.

        Their other axes are those of any `outputs`, or else the declared ones.
        """
        return False

    def target_spec(self, y: Any) -> tf.TensorSpec:
        """Of checked targets like these."""
        return tf.TensorSpec(self.target_shape(), self.target_dtype)

    # Training, on one draw of the weights.

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Reshapes `y`, so that one of the wrong size is an error and is never broadcast."""
        shape = self.target_shape(keras.ops.shape(outputs))
        return tf.reshape(tf.cast(y, self.target_dtype), shape)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Of each target."""
        return self.likelihood.data_loss(self.targets(y, outputs), tf.cast(outputs, tf.float32))

    def weighted(self, values: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> Any:
        """Each target's value, times its weight and any mask that `outputs` carry."""
        for factor in (weights, private_keras.get_mask(outputs)):
            if factor is not None:
                values *= spread_over(tf.cast(factor, tf.float32), values.shape.rank)
        return values

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """The mean over the batch of each row's weighted loss, summed over its positions."""
        losses = self.weighted(self.losses(y, outputs), outputs, weights)
        return tf.reduce_sum(losses) / tf.cast(tf.shape(losses)[0], tf.float32)

    @abc.abstractmethod
    def log_likelihoods(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Of each target on its own, in the type of `outputs`."""

    def for_metrics(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """What Keras' metrics take as the truth."""
        return self.targets(y, outputs)

    # Point predictions.

    @abc.abstractmethod
    def expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        """The mean or the probabilities, given the weights. Any leading axes pass through."""

    @abc.abstractmethod
    def expectation_in(self, summary: Summary) -> Any:
        """A predictor's mean or probabilities, in the shape of `expectation`."""

    def as_expectation(self, y: Array) -> Array:
        """The `expectation` that would be exactly right for these targets."""
        return y.astype(float)

    # Prediction, from many draws.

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

    # Conformal intervals and sets.

    @abc.abstractmethod
    def nonconformity(self, y: Array, summary: Summary) -> Array:
        """A score for each single value or label, which is high where the prediction missed."""

    @abc.abstractmethod
    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        """The outputs that hold every target whose score is at most `threshold`."""

    @property
    def is_skewed(self) -> bool:
        """Whether its intervals grow from two quantiles, and not from the mean and the variance."""
        return False
