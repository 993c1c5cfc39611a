"""What a model keeps between calls of `fit`: its compiled loops and its workers."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch, as_given
from tfsvi._data.blocks import Block
from tfsvi._diagnostics.check import HealthCheck
from tfsvi._network.inspector import tensor_attributes
from tfsvi._network.signature import Signature
from tfsvi._saving.state import ModelState
from tfsvi._training.compiled_loop import CompiledLoop
from tfsvi._training.distributed import replicas
from tfsvi._training.distributed.cluster import cluster_of
from tfsvi._training.objective import Objective
from tfsvi._training.steering.steering import Steering
from tfsvi._training.steps import Logs, Steps
from tfsvi._utils.interrupts import uninterrupted
from tfsvi._utils.strategies import scope_of
from tfsvi.layers._base import variational_layers


class Trainer:
    """Not a Keras object, so that Keras tracks none of this. Only what is in `state` is saved."""

    def __init__(self, model: keras.Model, objective: Objective, state: ModelState) -> None:
        self.model, self.objective, self.state = model, objective, state
        self.inspector, self.steps = objective.inspector, Steps(model, objective)
        self.xla: bool | str = "auto"
        self.least_passes = 1.0  # that the loops are to expect
        self.has_plain_metrics = False  # which take no weights
        self.standardizes_inputs = True  # in a first steered fit, where they need it
        self.strategy = self.inspector.strategy
        self.is_replicated = replicas.is_replicated(self.strategy)
        self.cluster = cluster_of(self.strategy if self.is_replicated else None)
        self.loops: dict[Any, Any] = {}  # and all else that is traced
        self.steering = Steering(objective, state, self.cluster, self.loops)
        self.health_check = HealthCheck(objective)
        self._traced_for: list[Any] = []
        self._metrics: list[keras.Metric] = []

    def prepare(self) -> None:
        """Drops the compiled loops if anything that was traced into them has changed."""
        model = self.model
        replicas.require_usable(self.strategy, model)
        if self.is_replicated:
            replicas.keep_local(model.metrics)
        self._metrics = [metric for metric in model.metrics if metric.name != "loss"]
        modes = [model.run_eagerly, model.jit_compile, tf.config.functions_run_eagerly()]
        tensors = [tensor for *_, tensor in tensor_attributes(model.network)]
        traced_for = [model.optimizer, *modes, *model.trainable_variables, *tensors]
        traced_for += [layer.input_units for layer in variational_layers(model.network)]
        traced_for += self.state.memory.plain_units.values()
        if list(map(id, traced_for)) != list(map(id, self._traced_for)):
            self.loops.clear()
        self._traced_for = traced_for

    def build_optimizer(self) -> None:
        model = self.model
        if not model.optimizer.built:
            with uninterrupted(), scope_of(self.strategy):
                model.optimizer.build(model.trainable_weights)
        # Decay pulls a raw scale toward 0, which is a standard deviation of 0.7 or 1.
        scales = [layer.kernel_rho for layer in variational_layers(model.network) if layer.built]
        likelihoods = self.inspector.likelihoods.values()
        noise = [weight for each in likelihoods for weight in each.weights]
        private_keras.exclude_from_weight_decay(model.optimizer, [*scales, *noise])

    def variables(self) -> list[keras.Variable]:
        """All that a training step changes, but for the metrics."""
        return [*self.model.variables, *self.model.optimizer.variables]

    def settings(self) -> dict[str, Any]:
        """What workers must agree on, and callbacks or arguments could set apart."""
        rate = tf.convert_to_tensor(self.model.optimizer.learning_rate)
        return {
            "num_examples": self.objective.num_examples,
            "alpha": f"{float(self.objective.current_alpha()):.4g}",
            "learning_rate": f"{float(rate):.4g}",
        }

    def reset_metrics(self) -> None:
        for metric in self._metrics:
            metric.reset_state()

    def loop(self, signature: Signature, block: Block, *, training: bool) -> CompiledLoop:
        kinds = tuple((each.ndim, each.dtype.kind) for each in block.arrays)
        if (key := (signature, kinds, training)) not in self.loops:
            with uninterrupted():  # the first trace builds the metrics
                self.loops[key] = self._new_loop(signature, block, training=training)
        return self.loops[key]

    def xla_for(self, signature: Signature) -> bool | str:
        """Whether to compile with XLA, or "auto" to try it."""
        layers = private_keras.all_layers(self.model)
        if self.is_replicated and any(getattr(layer, "synchronized", False) for layer in layers):
            return False  # its exchange lies in the middle of what XLA would compile
        if self.xla != "auto":
            return bool(self.xla if self.is_replicated else self.model.jit_compile)
        structure = self.inspector.structure(signature)
        if structure.convolves and not tf.config.list_logical_devices("GPU"):
            return False  # XLA's convolutions train several times slower on a CPU
        if structure.loops:
            return False  # XLA cannot compile the gradient of a recurrent layer's loop in ours
        if any(spec.dtype == tf.string for spec in signature.specs):
            return False
        return "auto" if private_keras.supports_xla(self.model) else False

    def _new_loop(self, signature: Signature, block: Block, *, training: bool) -> CompiledLoop:
        model, heads = self.model, self.inspector.heads(signature)
        structure = self.inspector.structure(signature, training=training)  # outside any replica
        weights = sum(math.prod(x.shape) for x in model.weights) // 2  # a mean and a scale each
        first = Batch.from_flat(signature, [each[0] for each in block.arrays])
        # A subclass's own step takes Keras' (x, y, sample_weight), and may return any logs.
        public = model.train_step if training else model.test_step
        is_custom = not is_standard(public)
        if is_custom and self.is_replicated:
            raise NotImplementedError(
                f"`{type(model).__name__}.{public.__name__}` cannot be shared out among replicas, "
                "since its terms are unknown. Use the inherited step, or one device."
            )
        if is_custom and not model.run_eagerly:
            public = tf.function(public)  # with AutoGraph, as in Keras

        def step(flat: list[tf.Tensor], first_row: tf.Tensor) -> Logs:
            batch = Batch.from_flat(signature, flat)
            if is_custom:
                y, weights = (as_given(heads, each) for each in batch[1:])
                return public((signature.pack(batch.inputs), y, weights))
            if training:
                return self.steps.train(signature, batch)
            return self.steps.test(signature, batch, first_row)

        shared_out = replicas.ReplicatedStep(
            self.steps, signature, training=training, has_metrics=bool(self._metrics)
        )
        return (replicas.ReplicatedLoop if self.is_replicated else CompiledLoop)(
            shared_out if self.is_replicated else step,
            self.steps.metric_results,
            first.specs(signature, heads),
            guarded=self.variables() if training else [],
            eager=model.run_eagerly or tf.config.functions_run_eagerly(),
            xla=self.xla_for(signature),
            values=lambda rows: weights + rows * structure.values_per_row,
        )


def standard(step: Any) -> Any:
    """Marks a step that the loop may replace with its equivalent in `Steps`."""
    step.is_standard = True
    return step


def is_standard(step: Any) -> bool:
    return getattr(step, "is_standard", False)
