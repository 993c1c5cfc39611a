"""The variational objective: data loss + alpha * KL / N."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tfsvi import _arguments, _private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.survey import single_output
from tfsvi._noise import Noise
from tfsvi._training.data import spread_over
from tfsvi.layers._base import VariationalLayer, kl_divergence
from tfsvi.layers._sampling import sampling


class Terms(NamedTuple):
    """The scalars that `fit` logs."""

    loss: tf.Tensor
    data_loss: tf.Tensor
    kl: tf.Tensor
    alpha: tf.Tensor


class Objective:
    """Alpha and N are variables, so that a compiled loop serves for any value of them."""

    def __init__(self, inspector: Inspector, step: keras.Variable) -> None:
        self.inspector = inspector
        self.step = step
        self.alpha: float | Schedule = 1.0
        self.num_examples: int | None = None
        self.draws = 1
        self.steps_per_update = 1
        self.alpha_offset = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._constant_alpha = tf.Variable(1.0, trainable=False)
        self._num_examples = tf.Variable(1.0, trainable=False)

    def set_alpha(self, alpha: Any) -> None:
        if isinstance(alpha, Schedule):
            self.alpha = alpha
            self.check_schedule(steps_ahead=0)
        else:
            self.alpha = _arguments.number("alpha", alpha, minimum=0)
            self._constant_alpha.assign(self.alpha)

    def updates(self, steps_ahead: int = 0) -> tf.Tensor:
        """Alpha's place in its schedule. Like a learning rate's, it counts the weights' updates."""
        return (self.step + steps_ahead + self.alpha_offset) // self.steps_per_update

    def accumulate_over(self, steps: int) -> None:
        """From now on this many steps make an update. Alpha keeps its place."""
        self.alpha_offset.assign(self.updates() * steps - self.step)
        self.steps_per_update = steps

    def check_schedule(self, steps_ahead: int) -> None:
        if isinstance(self.alpha, Schedule):
            for step in (int(self.updates()), int(self.updates(steps_ahead))):
                value = np.asarray(self.alpha(tf.constant(step, tf.int64))).item()
                _arguments.number(f"alpha({step})", value, minimum=0)

    def set_num_examples(self, rows: int) -> None:
        self.num_examples = rows
        self._num_examples.assign(rows)

    def terms(
        self, signature: Signature, inputs: Any, y: Any, weights: Any, first_row: Any = 0
    ) -> tuple[Terms, tf.Tensor]:
        """The terms, as means over a step's draws, and the last draw's outputs."""
        network = self.inspector.network
        data_loss = regularizers = 0.0
        for _ in range(self.draws):
            outputs = self.draw(signature, inputs, training=True, first_row=first_row)
            data_loss += self.data_loss(y, outputs, weights) / self.draws
            for loss in network.losses:
                regularizers += tf.cast(tf.reduce_sum(loss), tf.float32) / self.draws
        kl = kl_divergence(network)
        alpha = self.current_alpha()
        loss = data_loss + alpha * kl / self._num_examples + regularizers
        return Terms(loss, data_loss, kl, alpha), outputs

    def data_loss(self, y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """The mean over the batch of each row's weighted loss, summed over its positions."""
        likelihood = self.inspector.likelihood
        losses = likelihood._data_loss(self.targets(y, outputs), tf.cast(outputs, tf.float32))
        for factor in (weights, _private_keras.get_mask(outputs)):
            if factor is not None:
                losses *= spread_over(tf.cast(factor, tf.float32), losses.shape.rank)
        return tf.reduce_sum(losses) / tf.cast(tf.shape(losses)[0], tf.float32)

    def targets(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Reshaped, so that a `y` of the wrong size is an error and is never broadcast."""
        likelihood = self.inspector.likelihood
        shape = likelihood._target_shape(keras.ops.shape(outputs))
        return tf.reshape(tf.cast(y, likelihood._target_dtype), shape)

    def expectation(self, outputs: tf.Tensor) -> tf.Tensor:
        result = self.inspector.likelihood._expectation(tf.cast(outputs, tf.float32))
        _private_keras.set_mask(result, _private_keras.get_mask(outputs))
        return result

    def draw(
        self, signature: Signature, inputs: list[tf.Tensor], *, training: bool, first_row: Any = 0
    ) -> tf.Tensor:
        """The network's outputs under fresh noise, each layer by its own estimator."""

        def noise_of(layer: VariationalLayer) -> Noise:
            return dataclasses.replace(layer._fresh_noise(), first_row=first_row)

        return self._run(signature, inputs, training, noise_of, False)

    def fixed_draw(
        self, signature: Signature, inputs: list[tf.Tensor], first_row: Any
    ) -> tf.Tensor:
        """The outputs under noise that depends only on a row's number in the data set."""
        return self._run(
            signature, inputs, False, lambda _: Noise.from_seed((0, 0), first_row), True
        )

    def _run(
        self,
        signature: Signature,
        inputs: list[tf.Tensor],
        training: bool,
        noise_of: Callable[[VariationalLayer], Noise],
        by_row: bool,
    ) -> tf.Tensor:
        survey = self.inspector.survey(signature, training=training)
        # Drawn once for the pass, so that every call of a shared layer meets the same kernel.
        noise = {id(each): noise_of(each).stream(i) for i, each in enumerate(self.inspector.layers)}

        def sample(layer: VariationalLayer, values: tf.Tensor) -> tf.Tensor:
            if not survey.batch_first:  # the rows cannot be told apart, so they share one kernel
                return layer._apply_one_draw(values, noise[id(layer)])
            estimate = layer._estimate_by_row if by_row else layer._estimate
            return estimate(
                values, noise[id(layer)], once_per_row=layer._key in survey.once_per_row
            )

        with sampling(sample):
            return single_output(self.inspector.network(signature.pack(inputs), training=training))

    def current_alpha(self) -> tf.Tensor:
        if isinstance(self.alpha, Schedule):
            alpha = tf.cast(self.alpha(self.updates()), tf.float32)
            return tf.where(alpha >= 0, alpha, np.nan)  # which ends `fit`, with its message
        return tf.convert_to_tensor(self._constant_alpha)
