"""What training, prediction and export ask of a likelihood."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.named_weights import NamedWeightsLayer

# Pairs of values `[rows, ..., k]` and their weights, in that shape or in its first axes.
WeightedChunks = Iterable[tuple[Array, Array]]


class TrainingTargets(NamedTuple):
    """What a likelihood may learn of the data. Each function reads or computes when called."""

    rows: int  # N
    is_one_batch: bool  # of those N, as in `train_on_batch`
    first: Callable[[], tuple[Array, Array]]  # the first batch, or all of an array
    read: Callable[[], WeightedChunks]
    residuals: Callable[[], WeightedChunks]  # the targets less the predicted means
    output_range: Callable[[], tuple[Array, Array]]
    outputs: Callable[[], Array]  # the network's at its mean weights, on a few rows


class Likelihood(NamedWeightsLayer):
    """How targets arise from a network's outputs. A subclass needs only `distribution`.

    The loss, the predictor's outputs, metrics, conformal intervals and exports follow from it. It
    is a Keras layer, so it can have weights, and must be registered with Keras to be saved.

    Attributes:
        outputs_per_target: How many of the network's outputs each of the k targets takes.

    Example:
        ```python
        class Logistic(tfsvi.likelihoods.Likelihood):
            def distribution(self, outputs):
                return tfp.distributions.Logistic(outputs, scale=0.1)


        model = tfsvi.BayesianModel(network, Logistic())
        ```
    """

    outputs_per_target: int = 1
    accepts_float64: bool = False  # in which metrics then run
    has_additive_noise: ClassVar[bool] = False  # its mean is linear, and its variance constant
    has_location_and_scale: ClassVar[bool] = False  # it is a `LocationScale`, with that family

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def build(self, input_shape: Shape) -> None:
        """Creates any weights. `input_shape` is that of the network's outputs."""

    def distribution(self, outputs: tf.Tensor) -> tfp.distributions.Distribution:
        """The targets' distribution, given one draw of the weights.

        Args:
            outputs: The network's, in float32, `[..., outputs_per_target * k]`. The dots are any
                number of axes: samples, rows, and the positions of a sequence.

        Returns:
            A TFP distribution of batch shape `[..., k]`, with a mean and a variance. A
            `Categorical`, of batch shape `[...]`, or a `Bernoulli` makes the model a classifier.
            For related noise it may be a `MultivariateNormalTriL`, whose event is the k targets.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `distribution(outputs)`.")

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """What training minimises for each target: by default its negative log-likelihood."""
        distribution = self.distribution(outputs)
        losses = -distribution.log_prob(y)
        if distribution.event_shape.rank:  # the targets of one event share its loss
            return losses[..., None] * tf.ones_like(y) / y.shape[-1]
        return losses

    def moments(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | float]:
        """The targets' mean less an offset, their variance, and that offset.

        By default they are the distribution's, with an offset of 0. Override it if TFLite lacks
        their ops, or if a large offset would round away the differences between draws.
        """
        distribution = self.distribution(outputs)
        return distribution.mean(), distribution.variance(), 0.0

    def information(self, outputs: tf.Tensor) -> tf.Tensor | None:
        """Each target's Fisher information about the output that moves its mean, for `refine`.

        With `None`, it follows from the mean and the variance, as in an exponential family.
        """
        return None

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        """Is entered for as long as `fit` runs."""
        return contextlib.nullcontext()

    def is_fitted(self) -> bool:
        """Whether it knows the targets' units, without which `refine` cannot read the network."""
        return True

    def prepare_to_predict(self) -> None:
        """Is called before a predictor copies the weights."""


class BuiltIn(Likelihood):
    """The base of tfsvi's own likelihoods, which have shortcuts: closed forms, and flags.

    A shortcut is right only for the distribution that it was worked out for. So a subclass that
    replaces an inherited `distribution` goes back to the general methods of `Likelihood`, except
    for those that it defines itself.
    """

    _SHORTCUTS = (
        *("data_loss", "moments", "information"),
        *("accepts_float64", "has_additive_noise", "has_location_and_scale"),
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        inherited = super(cls, cls).distribution
        if "distribution" not in vars(cls) or inherited is Likelihood.distribution:
            return
        for name in cls._SHORTCUTS:
            owner = next(each for each in cls.__mro__ if name in vars(each))
            if owner is not cls and issubclass(owner, BuiltIn):
                setattr(cls, name, getattr(Likelihood, name))


class Wrapper(BuiltIn):
    """The base of those that are made of another likelihood."""

    def __init__(self, likelihood: Likelihood, values: str, **kwargs: Any) -> None:
        """`values` is what a message calls those that the inner one describes."""
        if not isinstance(likelihood, Likelihood) or isinstance(likelihood, Wrapper):
            raise TypeError(
                f"`likelihood` must be that of {values}, and neither Censored nor Hurdle. "
                f"Received: {likelihood!r}. Pass, for example, `tfsvi.likelihoods.LogNormal()`."
            )
        super().__init__(**kwargs)
        self.likelihood = likelihood
        self.outputs_per_target = likelihood.outputs_per_target
        self.accepts_float64 = likelihood.accepts_float64

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.likelihood)
        return {**super().get_config(), "likelihood": inner}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        inner = keras.saving.deserialize_keras_object(config["likelihood"])
        return cls(**{**config, "likelihood": inner})

    def build(self, input_shape: Shape) -> None:
        if not self.likelihood.built:
            self.likelihood.build(input_shape)

    def is_fitted(self) -> bool:
        return self.likelihood.is_fitted()

    def prepare_to_predict(self) -> None:
        self.likelihood.prepare_to_predict()
