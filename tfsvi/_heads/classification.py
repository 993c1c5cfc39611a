"""The heads for class labels."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from tfsvi._heads.base import Head, Summary
from tfsvi._heads.distributions import RowCategorical, mixture
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import average

_SLACK = 0.01  # of a soft label, which may have been rounded


class CategoricalHead(Head):
    """One label, from 0 to `classes` - 1, at each position, or a soft one."""

    target_dtype = tf.int32
    output_names = "probabilities", "entropy", "mutual_information", "prediction_set"

    @property
    def classes(self) -> int:
        return self.output_shape[-1] or 0

    def logits(self, distribution: tfd.Distribution) -> tf.Tensor:
        """`[..., classes]`."""
        return distribution.logits_parameter()

    def target_shape(self, output_shape: Any = None) -> Any:
        return super().target_shape(output_shape)[:-1]

    def is_soft(self, y: Any) -> bool:
        """Whether `y` holds probabilities."""
        return len(y.shape) == len(self.output_shape) and y.shape[-1] == self.classes

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self.is_soft(y := tf.convert_to_tensor(y)):
            return tf.reshape(tf.cast(y, tf.float32), keras.ops.shape(outputs))
        return super().targets(y, outputs)

    def target_spec(self, y: Any) -> tf.TensorSpec:
        return tf.TensorSpec(self.output_shape) if y.dtype.kind == "f" else super().target_spec(y)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self.is_soft(y := self.targets(y, outputs)):
            return -self.log_likelihoods(y, tf.cast(outputs, tf.float32))
        return super().losses(y, outputs)

    def log_likelihoods(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        distribution = self.likelihood.distribution(outputs)
        if isinstance(distribution, tfd.Bernoulli) or not y.dtype.is_floating:
            return distribution.log_prob(y)
        logs = tf.nn.log_softmax(self.logits(distribution))
        return tf.reduce_sum(tf.cast(y, logs.dtype) * logs, axis=-1)

    def require_suitable(self, example: tfd.Distribution, output_op: str) -> None:
        kind = type(self.likelihood).__name__
        if output_op in ("Softmax", "Sigmoid") and example.logits is not None:
            raise ValueError(
                f"{kind} needs logits, but `network` ends in a {output_op.lower()}. Remove that "
                "activation: predictions are probabilities all the same."
            )
        if self.classes < 2:
            raise ValueError(
                f"{kind} needs a logit for each class, but `network` has {self.classes} output. "
                "Give its last layer as many units as there are classes."
            )

    def shaped(self, name: str, y: Array) -> Array:
        remedy = "Pass an integer label for each row, or each class's probability."
        shape = self.output_shape if self.is_soft(y) else self.target_shape()
        return arguments.with_shape(name, y, shape, remedy)

    def says_nothing(self, y: Array) -> Array | bool:
        ignored = getattr(self.likelihood, "ignore_class", None)
        return False if ignored is None or self.is_soft(y) else y == ignored

    def placeholder(self, y: Array) -> Any:
        return np.arange(self.classes) == 0 if y.ndim > len(self.target_shape()) else 0

    def checked_targets(self, name: str, y: Array) -> Array:
        if self.is_soft(y):
            return self._checked_probabilities(name, arguments.rows(name, y, np.float32))
        labels = arguments.rows(name, y, np.int32)
        problem = f"is not a label from 0 to {self.classes - 1}"
        remedy = "Number the classes from 0, and give the last layer a logit for each."
        is_unknown = (labels < 0) | (labels >= self.classes)
        arguments.refuse_rows(name, labels, is_unknown, problem, remedy)
        return labels

    def _checked_probabilities(self, name: str, y: Array) -> Array:
        remedy = "Pass labels, or soft labels from 0 to 1."
        arguments.refuse_rows(name, y, np.abs(y - 0.5) > 0.5 + _SLACK, "is no probability", remedy)
        if y.ndim == len(self.target_shape()):
            return y
        totals = y.sum(axis=-1)
        problem = "is the sum of a soft label, and not 1"
        remedy = "Divide each by its sum. For several labels in a row, use Bernoulli."
        arguments.refuse_rows(name, totals, np.abs(totals - 1) > _SLACK, problem, remedy)
        return y / totals[..., None]

    def labels(self, name: str, y: Array) -> Array:
        """Checked targets as integers, for what cannot take soft labels."""
        if y.dtype.kind == "f":
            problem, remedy = "is a soft label", "Judge and calibrate on the true labels."
            arguments.refuse_rows(name, y, y != np.round(y), problem, remedy)
        return y.argmax(axis=-1) if y.ndim > len(self.target_shape()) else y.astype(np.int32)

    def class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        table = np.ones(self.classes, np.float32)
        for label, weight in class_weight.items():
            if not isinstance(label, numbers.Real) or label not in range(self.classes):
                raise ValueError(
                    f"`class_weight` has the key {label!r}, which is not a label from 0 to "
                    f"{self.classes - 1}. Key it by the integers in `y`."
                )
            table[int(label)] = arguments.number(f"class_weight[{label}]", weight, minimum=0)
        return table[y] if y.dtype.kind == "i" else y @ table

    def expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        return self.likelihood.distribution(outputs).probs_parameter()

    def expectation_in(self, summary: Summary) -> Any:
        return summary["probabilities"]

    def as_expectation(self, y: Array) -> Array:
        return 1.0 * (y if self.is_soft(y) else y[..., None] == np.arange(self.classes))

    def curvature(self, probabilities: Array) -> Array:
        """Of the loss along a logit, averaged over the directions that change `probabilities`."""
        return np.sum(probabilities * (1 - probabilities), axis=-1) / (self.classes - 1)

    def statistics(self, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Probabilities and their logs, `[..., classes, draws]`: a long last axis is quick."""
        logits = self.logits(self.likelihood.distribution(draws))
        logits = tf.transpose(logits, [*range(1, logits.shape.rank), 0])
        logits -= tf.stop_gradient(tf.reduce_max(logits, axis=-2, keepdims=True))
        logits = tf.maximum(logits, -1e30)  # a class may be ruled out by -inf
        total = tf.reduce_sum(powers := tf.exp(logits), axis=-2, keepdims=True)
        return powers / total, logits - tf.math.log(total)

    def summarize(self, members: Sequence[Any]) -> Summary:
        mean = average([tf.reduce_mean(each, axis=-1) for each, _ in members])
        # The mean KL(draw || mean) equals entropy - mean entropy, without the cancellation.
        logs = tf.expand_dims(_log(mean), -1)
        divergences = [tf.reduce_mean(each * (own - logs), axis=-1) for each, own in members]
        information = tf.reduce_sum(average(divergences), axis=-1)
        return {
            "probabilities": mean,
            "entropy": tf.nn.relu(-tf.reduce_sum(mean * _log(mean), axis=-1)),
            "mutual_information": tf.nn.relu(information),
        }

    def predictive(self, members: Sequence[tfd.Distribution]) -> tfd.Distribution:
        logits = list(map(self.logits, members))
        if positions := logits[0].shape.rank - 3:
            return mixture([tfd.Categorical(each) for each in logits], positions)
        return RowCategorical(logits=self.log_probabilities(members))

    def log_probabilities(self, members: Sequence[tfd.Distribution]) -> tf.Tensor:
        """The mixture's, `[batch, ..., classes]`, with the digits of the smallest ones."""
        by_draw = [tf.nn.log_softmax(self.logits(each)) for each in members]
        by_member = [tfp.math.reduce_logmeanexp(each, axis=1) for each in by_draw]
        return tfp.math.reduce_logmeanexp(tf.stack(by_member), axis=0)

    def has_no_spread(self, summary: Summary) -> bool:
        information, entropy = summary["mutual_information"], summary["entropy"]
        is_open = entropy > 0.01  # where one class is certain, sound draws agree too
        return bool(is_open.any() and (information[is_open] < 1e-6 * entropy[is_open]).all())

    def nonconformity(self, y: Array, summary: Summary) -> Array:
        probabilities = summary["probabilities"]
        labels = y.reshape(*probabilities.shape[:-1], 1)
        # Not 1 - p, in which float32 would lose a small p.
        return -np.take_along_axis(probabilities, labels, axis=-1).reshape(y.shape)

    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        """`threshold` broadcasts to `[*targets, classes]`."""
        return {"prediction_set": summary["probabilities"] >= -threshold}


class BernoulliHead(CategoricalHead):
    """A label of 0 or 1 for each logit."""

    classes = 2
    target_shape = Head.target_shape
    as_expectation = Head.as_expectation

    def is_soft(self, y: Any) -> bool:
        return bool(tf.as_dtype(y.dtype).is_floating)

    def shaped(self, name: str, y: Array) -> Array:
        remedy = "Pass a column of 0 and 1 for each logit; for one class of many use Categorical."
        return arguments.with_shape(name, y, self.target_shape(), remedy)

    def checked_targets(self, name: str, y: Array) -> Array:
        if self.is_soft(y) and (arguments.rows(name, y, np.float32) == np.round(y)).all():
            y = arguments.rows(name, y, np.int32)
        return super().checked_targets(name, y)

    def conformal(self, summary: Summary, threshold: Array) -> Summary:
        is_lone = self.output_shape[-1] == 1  # and so its probabilities have no axis of targets
        return super().conformal(summary, threshold[..., 0, :] if is_lone else threshold)

    def logits(self, distribution: tfd.Distribution) -> tf.Tensor:
        logit = distribution.logits_parameter()
        return (logit if logit.shape[-1] == 1 else logit[..., None]) * [-0.5, 0.5]

    def expectation_in(self, summary: Summary) -> Any:
        of_one = summary["probabilities"][..., 1]
        return of_one[..., None] if self.output_shape[-1] == 1 else of_one

    def curvature(self, probabilities: Array) -> Array:
        return probabilities * (1 - probabilities)

    def class_weights(self, y: Array, class_weight: dict[int, float]) -> Array:
        if y.shape[-1] != 1:
            raise ValueError(
                f"`class_weight` needs one label for each row, but `y` has {y.shape[-1]}. Use "
                "`sample_weight`."
            )
        labels = np.concatenate([1 - y, y], axis=-1) if self.is_soft(y) else y[..., 0]
        return super().class_weights(labels, class_weight)


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    """A logarithm that is finite at 0, so that 0 * log(0) is 0."""
    return tf.math.log(tf.maximum(probabilities, 1e-30))
