"""One step of training or evaluation, on one batch."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch, as_given
from tfsvi._heads import Head
from tfsvi._network.signature import Signature
from tfsvi._training.input_units import in_standard_units
from tfsvi._training.objective import Logs, Objective, Row
from tfsvi._utils.numerics import spread_over

_SMALLEST_LOSS_SCALE = 2.0**-24


class Steps:
    def __init__(self, model: keras.Model, objective: Objective) -> None:
        self.model, self.objective = model, objective

    def train(self, signature: Signature, batch: Batch) -> Logs:
        """One step of stochastic variational inference."""
        with tf.GradientTape() as tape:
            logs, outputs = self.objective.terms(signature, batch)
            scaled_loss = self.model.optimizer.scale_loss(logs["loss"])
        self.update_metrics(signature, batch, outputs)
        return self.apply(logs, tape.gradient(scaled_loss, self.model.trainable_weights))

    def apply(self, logs: Logs, gradients: list[Any]) -> Logs:
        """Ends a step, and returns its logs."""
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        with in_standard_units(self.objective.inspector, optimizer, gradients, weights) as standard:
            optimizer.apply(standard, weights)
        self.objective.step.assign_add(1)
        if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return logs
        # Once no loss scale helps, every step would be skipped in silence.
        has_stalled = optimizer.scale_loss(tf.constant(1.0)) < _SMALLEST_LOSS_SCALE
        return {**logs, "loss": tf.where(has_stalled, np.nan, logs["loss"])}

    def test(self, signature: Signature, batch: Batch, first_row: Row = 0) -> Logs:
        outputs = self.objective.draw(signature, batch.inputs, first_row, fixed=0)
        self.update_metrics(signature, batch, outputs)
        return self.objective.data_losses(signature, batch, outputs)

    def prediction(self, signature: Signature, outputs: list[tf.Tensor]) -> Any:
        """What `model(x)` returns: each head's mean or probabilities."""
        heads = self.objective.inspector.heads(signature)
        return as_given(heads, list(map(_expectation, heads, outputs)))

    def update_metrics(self, signature: Signature, batch: Batch, outputs: list[tf.Tensor]) -> None:
        heads = self.objective.inspector.heads(signature)
        parts = zip(*map(_for_metrics, heads, *batch[1:], outputs), strict=True)
        y, prediction, weights = (as_given(heads, each) for each in parts)
        self.model.compute_metrics(signature.pack(batch.inputs), y, prediction, weights)

    def metric_results(self) -> Logs:
        results = self.model.get_metrics_result()
        return {name: value for name, value in results.items() if name != "loss"}


def _expectation(head: Head, outputs: tf.Tensor) -> tf.Tensor:
    """With any mask that the outputs carry."""
    expectation = head.expectation(tf.cast(outputs, tf.float32))
    private_keras.set_mask(expectation, private_keras.get_mask(outputs))
    return expectation


def _for_metrics(head: Head, y: tf.Tensor, weights: Any, outputs: tf.Tensor) -> tuple[Any, ...]:
    y, prediction = head.for_metrics(y, outputs), _expectation(head, outputs)
    if weights is not None and weights.shape.rank == outputs.shape.rank:
        # Keras averages over the last axis before it weighs, so each target gets its own.
        return (
            y[..., None],
            prediction[..., None],
            head.weighted(tf.ones(tf.shape(y)), outputs, weights),
        )
    if weights is not None and (mask := private_keras.get_mask(outputs)) is not None:
        weights = spread_over(weights, mask.shape.rank)  # Keras aligns them by the last axis
    return y, prediction, weights
