"""What training, prediction and export ask of a likelihood."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._arguments import Array, Shape
from tfsvi._named_weights import NamedWeightsLayer

# The parameters of p(y | x, theta_s) for each draw s, `[samples, batch, ...]`.
Draws = dict[str, tf.Tensor]
# Pairs of values `[rows, ..., k]` and their weights `[rows, ...]`.
WeightedChunks = Iterable[tuple[Array, Array]]


class Likelihood(NamedWeightsLayer):
    """A data loss, a distribution, and a summary of posterior draws.

    `outputs` always means the network's raw outputs, `[batch, ..., width]`. The dots are the
    positions of a sequence or an image, and are usually empty.
    """

    _target_dtype: ClassVar[tf.DType]
    _takes_logits: ClassVar[bool] = False
    _outputs_per_target: ClassVar[int] = 1
    _summarizes_by_moments: ClassVar[bool] = False  # reads only each output's mean and variance

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._width: int | None = None
        # While `fit` runs, this yields the training rows' targets minus the predicted means.
        self._residuals: Callable[[], WeightedChunks] | None = None

    def build(self, input_shape: Shape) -> None:
        self._width = input_shape[-1]

    def _attach(self, output_shape: Shape) -> None:
        if not self.built:
            self.build(output_shape)
        elif self._width != output_shape[-1]:
            raise ValueError(
                f"`likelihood` belongs to a network with {self._width} outputs, but this one has "
                f"{output_shape[-1]}. Give each model a likelihood of its own."
            )

    # Targets

    def _target_shape(self, output_shape: Any) -> Any:
        """The shape of `y` for outputs of this shape."""
        raise NotImplementedError

    def _clean_targets(self, name: str, y: Any, output_shape: Shape) -> Array:
        """`y` as a checked array of the target shape."""
        raise NotImplementedError

    def _class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        raise ValueError(
            f"`class_weight` needs classes, but the likelihood is {type(self).__name__}. "
            f"Received: {class_weight}. Use `sample_weight`."
        )

    # Training

    def _adapt(self, targets: WeightedChunks, rows: int, reach: Any, *, is_one_batch: bool) -> None:
        """Sees the training targets before each `fit`. `reach()` is the outputs' range."""

    def _measure_noise(self) -> None:
        """Brings up to date any noise that is measured from `_residuals` instead of learned."""

    def _data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """`[batch, ...]`: the loss of each position."""
        raise NotImplementedError

    def _expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        """The mean or the probabilities, given the weights. Any leading axes pass through."""
        raise NotImplementedError

    # Prediction

    def _warn_if_untrained(self) -> None:
        """Warns when the noise is still its starting value, which says nothing about the data."""

    def _draws(self, outputs: tf.Tensor) -> Draws:
        """`outputs` is `[samples, batch, ..., width]`."""
        raise NotImplementedError

    def _has_no_spread(self, summary: dict[str, Array]) -> bool:
        """Whether the draws differ by no more than rounding, in every row."""
        raise NotImplementedError

    def _kind(self) -> str:
        """Likelihoods of one kind can pool their draws."""
        return type(self).__name__

    def _pool(self, members: list[Draws]) -> Draws:
        """The draws of several models, as if one had made them all."""
        return {name: tf.concat([each[name] for each in members], axis=0) for name in members[0]}

    def _summarize(self, draws: Draws) -> dict[str, tf.Tensor]:
        raise NotImplementedError

    def _distribution(self, draws: Draws) -> tfp.distributions.Distribution:
        """The predictive distribution, with one batch member for each row."""
        raise NotImplementedError

    def _error_scales(self, summary: dict[str, Array], threshold: Array | None) -> dict[str, Any]:
        """For each output, the size against which an exported file's error is judged."""
        raise NotImplementedError

    def _checked_moments(self, summary: dict[str, Array]) -> tuple[Array, Array, Array]:
        """A mean, and its total and epistemic variances, floored where their errors do no harm."""
        raise NotImplementedError

    # Conformal prediction

    def _nonconformity(self, y: Array, summary: dict[str, Array]) -> Array:
        """`[batch, ...]`: a score for each target, which is high where the prediction missed."""
        raise NotImplementedError

    def _conformal(self, summary: dict[str, tf.Tensor], threshold: Array) -> dict[str, tf.Tensor]:
        """The outputs that hold every target whose score is at most `threshold`."""
        raise NotImplementedError
