"""Likelihoods for class labels."""

import math
import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import _arguments
from tfsvi._arguments import Array, Shape, with_shape
from tfsvi.likelihoods._base import Draws, Likelihood
from tfsvi.likelihoods._distributions import RowCategorical, mixture_over_draws


class _Classification(Likelihood):
    """Labels 0 to classes - 1. The draws hold `logits`, `[samples, batch, ..., classes]`."""

    _target_dtype = tf.int32
    _takes_logits = True
    _classes: int
    _shape_remedy: str

    def _clean_targets(self, name: str, y: Any, output_shape: Shape) -> Array:
        labels = _arguments.rows(name, y, np.int32)
        labels = with_shape(name, labels, self._target_shape(output_shape), self._shape_remedy)
        _arguments.refuse_rows(
            name,
            labels,
            (labels < 0) | (labels >= self._classes),
            f"is not a label from 0 to {self._classes - 1}",
            "Number the classes from 0, and give the last layer a logit for each.",
        )
        return labels

    def _class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        table = np.ones(self._classes, np.float32)
        for label, weight in class_weight.items():
            if not isinstance(label, numbers.Real) or label not in range(self._classes):
                raise ValueError(
                    f"`class_weight` has the key {label!r}, which is not a label from 0 to "
                    f"{self._classes - 1}. Key it by the integers in `y`."
                )
            table[int(label)] = _arguments.number(f"class_weight[{label}]", weight, minimum=0)
        return table[y]

    def _summarize(self, draws: Draws) -> dict[str, tf.Tensor]:
        each = tf.nn.softmax(draws["logits"])
        mean = tf.reduce_mean(each, axis=0)
        # The mean KL(draw || mean) equals entropy - mean entropy, without the cancellation.
        divergence = tf.reduce_sum(each * (_log(each) - _log(mean)), axis=-1)
        return {
            "probabilities": mean,
            "entropy": tf.nn.relu(-tf.reduce_sum(mean * _log(mean), axis=-1)),
            "mutual_information": tf.nn.relu(tf.reduce_mean(divergence, axis=0)),
        }

    def _distribution(self, draws: Draws) -> tfp.distributions.Distribution:
        logits = draws["logits"]
        if positions := logits.shape.rank - 3:
            return mixture_over_draws(tfp.distributions.Categorical, positions, logits=logits)
        log_total = tf.reduce_logsumexp(tf.nn.log_softmax(logits), axis=0)
        return RowCategorical(logits=log_total - math.log(logits.shape[0]))

    def _has_no_spread(self, summary: dict[str, Array]) -> bool:
        return bool((summary["mutual_information"] < 1e-6 * summary["entropy"]).all())

    def _error_scales(self, summary: dict[str, Array], threshold: Array | None) -> dict[str, Any]:
        scales: dict[str, Any] = dict.fromkeys(summary, 1.0)
        if threshold is not None:  # rounding may put a class at the threshold on either side
            borderline = np.abs(summary["probabilities"] + threshold[..., None]) < 1e-4
            scales["prediction_set"] = np.where(borderline, np.inf, 1.0)
        return scales

    def _checked_moments(self, summary: dict[str, Array]) -> tuple[Array, Array, Array]:
        # Where draws are close, mutual information is a weighted sum of their variances.
        p = summary["probabilities"]
        return p, p * (1 - p) + 1e-3, summary["mutual_information"] + 1e-4

    def _nonconformity(self, y: Array, summary: dict[str, Array]) -> Array:
        probabilities = summary["probabilities"]
        labels = y.reshape(*probabilities.shape[:-1], 1)
        # Not 1 - p, in which float32 would lose a small p.
        return -np.take_along_axis(probabilities, labels, axis=-1)[..., 0]

    def _conformal(self, summary: dict[str, tf.Tensor], threshold: Array) -> dict[str, tf.Tensor]:
        return {"prediction_set": summary["probabilities"] >= -threshold[..., None]}


@keras.saving.register_keras_serializable(package="tfsvi")
class Categorical(_Classification):
    """One class out of several. The network outputs a logit for each; labels are integers."""

    _shape_remedy = "Pass integer labels; for one-hot rows, pass `y.argmax(axis=-1)`."

    def build(self, input_shape: Shape) -> None:
        classes = input_shape[-1]
        if classes is None or classes < 2:
            raise ValueError(
                f"Categorical needs a logit for each class, but `network` has {classes} output. "
                "Give its last layer as many units as there are classes."
            )
        super().build(input_shape)
        self._classes = classes

    def _target_shape(self, output_shape: Any) -> Any:
        return tuple(output_shape[:-1])

    def _data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)

    def _expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(outputs)

    def _draws(self, outputs: tf.Tensor) -> Draws:
        return {"logits": outputs}


@keras.saving.register_keras_serializable(package="tfsvi")
class Bernoulli(_Classification):
    """Yes or no, for each of the network's logits. Labels are 0 and 1, or booleans.

    `probabilities` holds P(0) and P(1): it is `[batch, 2]` for one logit, `[batch, k, 2]` for k.
    `model(x)` and `draws` give P(1) alone, as Keras' binary metrics expect.
    """

    _classes = 2
    _shape_remedy = (
        "Pass a column of 0 and 1 for each logit; for one class of many use Categorical."
    )

    def _target_shape(self, output_shape: Any) -> Any:
        return tuple(output_shape)

    def _class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        if self._width != 1:
            raise ValueError(
                f"`class_weight` needs one label for each row, but `y` has {self._width}. Use "
                "`sample_weight`."
            )
        return super()._class_weights(y[..., 0], class_weight)

    def _data_loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tfp.distributions.Bernoulli(logits=outputs).log_prob(y), axis=-1)

    def _expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(outputs)

    def _draws(self, outputs: tf.Tensor) -> Draws:
        logit = outputs if self._width == 1 else outputs[..., None]
        return {"logits": logit * [-0.5, 0.5]}


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    """Finite at 0, so that 0 * log(0) is 0."""
    return tf.math.log(tf.maximum(probabilities, 1e-30))
