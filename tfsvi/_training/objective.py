"""The variational objective, for N rows, a posterior q(w) and a prior p(w):

    loss = mean over rows of E_q[-log p(y | x, w)]  +  alpha * KL(q || p) / N  +  penalty

The expectation is estimated from draws of w, and the KL is exact. The penalty is that of Keras'
regularisers. Without one, and at an alpha of 1, the loss is the negative ELBO over N.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule as Schedule

from tfsvi._data.batch import Batch
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._utils import arguments
from tfsvi._utils.noise import Noise
from tfsvi.layers._base import VariationalLayer, kl_divergence
from tfsvi.layers._sampling import sampling

Row: TypeAlias = int | tf.Tensor  # the number of a row in the data
Logs = dict[str, tf.Tensor]

TERMS = "loss", "data_loss", "kl", "alpha"  # of the objective, in the order of a progress bar
HEAD_LOSS = "_data_loss"  # follows a head's name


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

    def terms(
        self, signature: Signature, batch: Batch, first_row: Row = 0
    ) -> tuple[Logs, list[tf.Tensor]]:
        """The objective on one batch as `loss`, beside its terms. And the last draw's outputs."""
        network, draws, penalties = self.inspector.network, [], []
        for _ in range(self.draws):
            outputs = self.draw(signature, batch.inputs, first_row, training=True)
            draws.append(self.data_losses(signature, batch, outputs))
            penalties += network.losses
        means = {name: sum(each[name] for each in draws) / self.draws for name in draws[0]}

        data_loss = means["loss"]
        kl = kl_divergence(network)
        alpha = self.current_alpha()
        penalty = total_of(penalties) / self.draws
        loss = data_loss + alpha * kl / self._num_examples + penalty

        return means | {"loss": loss, "data_loss": data_loss, "kl": kl, "alpha": alpha}, outputs

    def data_losses(self, signature: Signature, batch: Batch, outputs: list[tf.Tensor]) -> Logs:
        """Under one draw: the heads' sum as `loss`, and each named head's."""
        parts = zip(self.inspector.heads(signature), *batch[1:], outputs, strict=True)
        losses = {head.name: head.data_loss(y, x, weights) for head, y, weights, x in parts}
        named = {name + HEAD_LOSS: loss for name, loss in losses.items() if name}
        return {"loss": sum(losses.values()), **named}

    def draw(
        self,
        signature: Signature,
        inputs: Sequence[tf.Tensor],
        first_row: Row = 0,
        *,
        training: bool = False,
        fixed: int | tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """The network's outputs under fresh noise, each layer by its own estimator.

        With a number as `fixed`, the noise depends only on that and on a row's number in the data.
        """
        structure = self.inspector.structure(signature, training=training)
        # Drawn once for the pass, so that every call of a shared layer meets the same kernel.
        noise = {}
        for index, layer in enumerate(self.inspector.layers):
            seed = layer.seed_generator.next() if fixed is None else tf.stack([0, fixed])
            noise[layer] = Noise.from_seed(seed, first_row).stream(index)

        def sample(layer: VariationalLayer, values: tf.Tensor) -> tf.Tensor:
            if not structure.batch_first:  # the rows cannot be told apart, so they share one kernel
                return layer.apply_one_draw(values, noise[layer])
            estimate = layer.estimate if fixed is None else layer.estimate_by_row
            return estimate(values, noise[layer], once_per_row=layer in structure.once_per_row)

        with sampling(sample):
            outputs = self.inspector.network(signature.pack(inputs), training=training)
        return keras.tree.flatten(outputs)

    def current_alpha(self) -> tf.Tensor:
        if isinstance(self.alpha, Schedule):
            alpha = tf.cast(self.alpha(self.updates()), tf.float32)
            return tf.where(alpha >= 0, alpha, np.nan)  # which ends `fit`, with its message
        return tf.convert_to_tensor(self._constant_alpha)

    def set_alpha(self, alpha: Any) -> None:
        if isinstance(alpha, Schedule):
            self.alpha = alpha
            self.check_schedule(steps_ahead=0)
        else:
            self.alpha = arguments.number("alpha", alpha, minimum=0)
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
                arguments.number(f"alpha({step})", value, minimum=0)

    def set_num_examples(self, rows: int | None) -> None:
        self.num_examples = rows
        self._num_examples.assign(rows or 1)


def total_of(penalties: Sequence[tf.Tensor]) -> tf.Tensor:
    """In float32, whatever the layers that added them compute in."""
    return sum(tf.cast(tf.reduce_sum(each), tf.float32) for each in penalties)
