"""A model's training and evaluation steps, and the compiled loops that it keeps between calls."""

from typing import Any

import keras
import tensorflow as tf

from tfsvi import _precision, _private_keras
from tfsvi._network.inspector import tensor_attributes
from tfsvi._network.signature import Signature
from tfsvi._strategies import scope_of
from tfsvi._training import replicas
from tfsvi._training.cluster import cluster_of
from tfsvi._training.data import Block, spread_over
from tfsvi._training.interrupts import uninterrupted
from tfsvi._training.objective import Objective, Terms
from tfsvi._training.progress import Position
from tfsvi._training.runner import Runner


class Trainer:
    """Not a Keras object, so that none of this is tracked or saved."""

    def __init__(self, model: keras.Model, objective: Objective) -> None:
        self.model = model
        self.objective = objective
        self.xla: bool | str = "auto"
        self.strategy: Any = objective.inspector.strategy
        self.is_replicated = replicas.is_replicated(self.strategy)
        self.cluster = cluster_of(self.strategy if self.is_replicated else None)
        self.position = Position()
        self._runners: dict[Any, Runner] = {}
        self._traced_for: list[Any] = []
        self._metrics: list[keras.Metric] = []

    def prepare(self) -> None:
        """Drops the compiled loops if anything that was traced into them has changed."""
        model = self.model
        replicas.require_usable(self.strategy, model)
        if self.is_replicated:
            replicas.keep_local(model.metrics)
        self._metrics = [metric for metric in model.metrics if metric.name != "loss"]
        traced_for = [
            model.optimizer,
            model.run_eagerly,
            model.jit_compile,
            tf.config.functions_run_eagerly(),
            *model.trainable_variables,
            *(tensor for *_, tensor in tensor_attributes(model.network)),
        ]
        if list(map(id, traced_for)) != list(map(id, self._traced_for)):
            self.forget()
        self._traced_for = traced_for

    def forget(self) -> None:
        self._runners = {}

    def build_optimizer(self) -> None:
        if not self.model.optimizer.built:
            with uninterrupted(), scope_of(self.strategy):
                self.model.optimizer.build(self.model.trainable_weights)
        # Decay pulls a raw scale toward 0, which is a standard deviation of 0.7 or 1.
        inspector = self.objective.inspector
        scales = [*(layer.kernel_rho for layer in inspector.layers), *inspector.likelihood.weights]
        _private_keras.exclude_from_weight_decay(self.model.optimizer, scales)

    def state(self) -> list[keras.Variable]:
        """All that a training step changes, but for the metrics."""
        return [*self.model.variables, *self.model.optimizer.variables]

    def settings(self) -> dict[str, Any]:
        """What workers must agree on, and callbacks or arguments could set apart."""
        objective, rate = self.objective, self.model.optimizer.learning_rate
        return {
            "num_examples": objective.num_examples,
            "alpha": f"{float(objective.current_alpha()):.4g}",
            "learning_rate": f"{float(tf.convert_to_tensor(rate)):.4g}",
        }

    @property
    def has_metrics(self) -> bool:
        return bool(self._metrics)

    def reset_metrics(self) -> None:
        for metric in self._metrics:
            metric.reset_state()

    def metric_results(self) -> dict[str, tf.Tensor]:
        results = self.model.get_metrics_result()
        return {name: value for name, value in results.items() if name != "loss"}

    def seed_and_step(self) -> tuple[int, int]:
        """They fix an epoch's shuffling, and are saved, so that it goes on alike after loading."""
        seed = self.objective.inspector.layers[0]._seeds.state.numpy()[0]
        return int(seed), int(self.objective.step.numpy())

    def train(
        self, signature: Signature, inputs: Any, y: Any, weights: Any
    ) -> dict[str, tf.Tensor]:
        """One step of stochastic variational inference."""
        model = self.model
        with tf.GradientTape() as tape:
            terms, outputs = self.objective.terms(signature, inputs, y, weights)
            scaled_loss = model.optimizer.scale_loss(terms.loss)
        self.update_metrics(signature, inputs, y, outputs, weights)
        return self.apply(terms, tape.gradient(scaled_loss, model.trainable_weights))

    def apply(self, terms: Terms, gradients: list[Any]) -> dict[str, tf.Tensor]:
        """Ends a step, and returns its logs."""
        optimizer = self.model.optimizer
        optimizer.apply(gradients, self.model.trainable_weights)
        self.objective.step.assign_add(1)
        return terms._replace(loss=_precision.unless_stalled(terms.loss, optimizer))._asdict()

    def test(
        self, signature: Signature, inputs: Any, y: Any, weights: Any, first_row: Any = 0
    ) -> dict[str, tf.Tensor]:
        outputs = self.objective.fixed_draw(signature, inputs, first_row)
        self.update_metrics(signature, inputs, y, outputs, weights)
        return {"loss": self.objective.data_loss(y, outputs, weights)}

    def runner(self, signature: Signature, block: Block, *, training: bool) -> Runner:
        key = (signature, block.arrays[-1].ndim, training)
        if key not in self._runners:
            with uninterrupted():  # the first trace builds the metrics
                self._runners[key] = self._new_runner(signature, block, training)
        return self._runners[key]

    def update_metrics(
        self, signature: Signature, inputs: Any, y: Any, outputs: tf.Tensor, weights: Any
    ) -> None:
        targets, predictions = (
            self.objective.targets(y, outputs),
            self.objective.expectation(outputs),
        )
        if weights is not None and (mask := _private_keras.get_mask(outputs)) is not None:
            weights = spread_over(weights, mask.shape.rank)  # Keras aligns them by the last axis
        self.model.compute_metrics(signature.pack(inputs), targets, predictions, weights)

    def _new_runner(self, signature: Signature, block: Block, training: bool) -> Runner:
        model, inspector = self.model, self.objective.inspector
        output_shape = inspector.survey(signature, training=training).output_shape
        target_shape = inspector.likelihood._target_shape(output_shape)
        specs = [
            *(tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs),
            tf.TensorSpec(target_shape, inspector.likelihood._target_dtype),
            tf.TensorSpec(target_shape[: block.arrays[-1].ndim - 1], tf.float32),
        ]
        # A subclass's own step takes Keras' (x, y, sample_weight), and may return any logs.
        public = model.train_step if training else model.test_step
        is_custom = not getattr(public, "is_standard", False)
        if is_custom and self.is_replicated:
            raise NotImplementedError(
                f"`{type(model).__name__}.{public.__name__}` cannot be shared out among replicas, "
                "since its terms are unknown. Use the inherited step, or one device."
            )
        if is_custom and not model.run_eagerly:
            public = tf.function(public)  # with AutoGraph, as in Keras

        def step(batch: list[tf.Tensor], first_row: tf.Tensor) -> dict[str, tf.Tensor]:
            *inputs, y, weights = batch
            if is_custom:
                return public((signature.pack(inputs), y, weights))
            if training:
                return self.train(signature, inputs, y, weights)
            return self.test(signature, inputs, y, weights, first_row)

        shared_out = replicas.ReplicatedStep(self, signature, training=training)
        return (replicas.ReplicatedRunner if self.is_replicated else Runner)(
            shared_out if self.is_replicated else step,
            self.metric_results,
            specs,
            guarded=self.state() if training else [],
            eager=model.run_eagerly or tf.config.functions_run_eagerly(),
            xla=self._xla_for(signature),
        )

    def _xla_for(self, signature: Signature) -> bool | str:
        layers = _private_keras.all_layers(self.model)
        if self.is_replicated and any(getattr(layer, "synchronized", False) for layer in layers):
            return False  # its exchange lies in the middle of what XLA would compile
        if self.xla != "auto":
            return bool(self.xla if self.is_replicated else self.model.jit_compile)
        survey = self.objective.inspector.survey(signature)
        if survey.convolves and not tf.config.list_logical_devices("GPU"):
            return False  # XLA's convolutions train several times slower on a CPU
        if survey.loops:
            return False  # XLA cannot compile the gradient of a recurrent layer's loop in ours
        has_text = any(spec.dtype == tf.string for spec in signature.specs)
        return not has_text and _private_keras.supports_xla(self.model) and "auto"


def standard(step: Any) -> Any:
    """Marks a step that the loop may replace with the `Trainer`'s equivalent."""
    step.is_standard = True
    return step
