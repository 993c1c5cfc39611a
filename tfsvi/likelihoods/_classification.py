"""Likelihoods for class labels."""

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi.likelihoods._base import Likelihood


@keras.saving.register_keras_serializable(package="tfsvi")
class Categorical(Likelihood):
    """One class out of several.

    The network outputs logits, `[batch, classes]`, and labels are integers from 0, `[batch]`.

    Example:
        ```python
        logits = keras.Sequential([keras.Input((4,)), tfsvi.layers.DenseFlipout(3)])
        classifier = tfsvi.BayesianModel(logits, tfsvi.likelihoods.Categorical())
        ```
    """

    accepts_float64 = True

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Categorical(logits=outputs)

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)  # with no broadcasting


@keras.saving.register_keras_serializable(package="tfsvi")
class Bernoulli(Likelihood):
    """Yes or no, for each of the network's k logits. Labels are 0 and 1, `[batch, k]`.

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
