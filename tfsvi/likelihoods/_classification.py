"""Likelihoods for class labels."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._utils import arguments
from tfsvi.likelihoods._base import BuiltIn


@keras.saving.register_keras_serializable(package="tfsvi")
class Categorical(BuiltIn):
    """One class out of several.

    The network outputs logits, `[batch, classes]`, and labels are integers from 0, `[batch]`.
    Soft labels, `[batch, classes]`, are each class's probability.

    Args:
        ignore_class: A label that stands for none, such as 255 in a segmentation's masks.

    Example:
        ```python
        logits = keras.Sequential([keras.Input((4,)), tfsvi.layers.DenseFlipout(3)])
        classifier = tfsvi.BayesianModel(logits, tfsvi.likelihoods.Categorical())
        ```
    """

    accepts_float64 = True

    def __init__(self, *, ignore_class: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_class = arguments.optional_integer(
            "ignore_class", ignore_class, minimum=-(2**31)
        )

    def get_config(self) -> dict[str, Any]:
        own = {} if self.ignore_class is None else {"ignore_class": self.ignore_class}
        return {**super().get_config(), **own}

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Categorical(logits=outputs)

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)  # with no broadcasting


@keras.saving.register_keras_serializable(package="tfsvi")
class Bernoulli(BuiltIn):
    """Yes or no, for each of the network's k logits. Labels are 0 and 1, `[batch, k]`.

    A soft label, between those, is the probability of a 1.
    `probabilities` holds P(0) and P(1): it is `[batch, 2]` for one logit, `[batch, k, 2]` for k.
    `model(x)` and `draws` give P(1) alone, as Keras' binary metrics expect.

    Example:
        ```python
        classifier = tfsvi.BayesianModel(network, tfsvi.likelihoods.Bernoulli())
        ```
    """

    accepts_float64 = True

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Bernoulli(logits=outputs)
