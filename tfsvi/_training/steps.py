"""One step of training or evaluation, on one batch."""

from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._training.objective import Objective, Terms
from tfsvi._training.precision import unless_stalled
from tfsvi._utils.numerics import spread_over

Logs = dict[str, tf.Tensor]


class Steps:
    def __init__(self, model: keras.Model, objective: Objective) -> None:
        self.model, self.objective = model, objective

    def train(self, signature: Signature, batch: Batch) -> Logs:
        """One step of stochastic variational inference."""
        with tf.GradientTape() as tape:
            terms, outputs = self.objective.terms(signature, batch)
            scaled_loss = self.model.optimizer.scale_loss(terms.loss)
        self.update_metrics(signature, batch, *outputs)
        return self.apply(terms, tape.gradient(scaled_loss, self.model.trainable_weights))

    def apply(self, terms: Terms, gradients: list[Any]) -> Logs:
        """Ends a step, and returns its logs."""
        self.model.optimizer.apply(gradients, self.model.trainable_weights)
        self.objective.step.assign_add(1)
        return terms._replace(loss=unless_stalled(terms.loss, self.model.optimizer))._asdict()

    def test(self, signature: Signature, batch: Batch, first_row: Any = 0) -> Logs:
        outputs = self.objective.draw(signature, batch.inputs, first_row, fixed=0)
        self.update_metrics(signature, batch, *outputs)
        return {"loss": self.objective.data_loss(signature, batch, outputs)}

    def prediction(self, signature: Signature, outputs: tf.Tensor) -> tf.Tensor:
        """What `model(x)` returns and metrics see: the mean or the probabilities, with any mask."""
        (head,) = self.objective.inspector.heads(signature)
        expectation = head.expectation(tf.cast(outputs, tf.float32))
        private_keras.set_mask(expectation, private_keras.get_mask(outputs))
        return expectation

    def update_metrics(self, signature: Signature, batch: Batch, outputs: tf.Tensor) -> None:
        (head,), (inputs, (y,), weights) = self.objective.inspector.heads(signature), batch
        if weights is not None and (mask := private_keras.get_mask(outputs)) is not None:
            weights = spread_over(weights, mask.shape.rank)  # Keras aligns them by the last axis
        prediction = self.prediction(signature, outputs)
        x, y = signature.pack(inputs), head.targets(y, outputs)
        self.model.compute_metrics(x, y, prediction, weights)

    def metric_results(self) -> Logs:
        results = self.model.get_metrics_result()
        return {name: value for name, value in results.items() if name != "loss"}
