"""A step whose rows are shared out among the replicas of a `tf.distribute` strategy.

Replicas change nothing. Each returns its share of the gradient, the shares are summed, and the
single-device update follows, outside the strategy's scope. Keras' own distributed update would clip
each share apart, skip an overflow on one replica only, and let moving averages drift apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.signature import Signature
from tfsvi._strategies import current_strategy, outside_scope
from tfsvi._training.objective import Terms
from tfsvi._training.progress import seed_states
from tfsvi._training.runner import Runner

if TYPE_CHECKING:
    from tfsvi._training.trainer import Trainer

_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_SEED_STRIDE = 0x3C6EF35F  # far from any difference between seeds that a user would choose


def is_replicated(strategy: tf.distribute.Strategy | None) -> bool:
    return isinstance(strategy, _SUPPORTED)


def require_usable(strategy: tf.distribute.Strategy | None, model: keras.Model) -> None:
    """`strategy` is the one under which the model was made."""
    made_under = (getattr(each.value, "distribute_strategy", None) for each in model.weights)
    active = current_strategy() or strategy or next(filter(None, made_under), None)
    if active is None:
        return
    name = type(active).__name__
    if not is_replicated(active):
        if active.num_replicas_in_sync == 1:
            return
        raise NotImplementedError(
            f"`BayesianModel` cannot run under a {name}. Use a MirroredStrategy or a "
            "MultiWorkerMirroredStrategy."
        )
    for variable in [*model.weights, *getattr(model.optimizer, "variables", [])]:
        if not active.extended.variable_created_in_scope(variable.value):
            raise ValueError(
                f"The variable '{variable.path}' was made outside the {name}'s scope. Make the "
                "network, the model and the optimizer, or load them, in `with strategy.scope():`."
            )
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise ValueError(f"`run_eagerly` cannot be used under a {name}. Debug on one device.")


def keep_local(metrics: Any) -> None:
    """Metrics see whole batches. Spread over workers, they could not be saved by one alone."""

    def localize() -> None:
        for metric in keras.tree.flatten(metrics):
            for variable in getattr(metric, "variables", []):
                if isinstance(variable.value, tf.distribute.DistributedValues):
                    _private_keras.replace_with_local_zeros(variable)

    outside_scope(localize)


class ReplicatedStep:
    def __init__(self, trainer: "Trainer", signature: Signature, *, training: bool) -> None:
        self._trainer = trainer
        self._signature = signature
        self._training = training
        self.log_names = Terms._fields if training else ("loss",)

    def __call__(self, batch: list[tf.Tensor], first_row: tf.Tensor, xla: bool = False) -> Any:
        strategy = self._trainer.strategy
        layouts = []

        def on_replica() -> tf.Tensor:
            sums, counters = self._share_of(batch, first_row, xla)
            layouts.append((sums, counters))
            parts = [tf.reshape(tf.cast(each, tf.float32), [-1]) for each in tf.nest.flatten(sums)]
            return tf.concat(parts, axis=0)  # so that a step has one exchange

        convert = tf.autograph.experimental.do_not_convert
        total = strategy.reduce("SUM", strategy.run(convert(on_replica)), axis=None)
        layout, counters = layouts[0]
        sums = _unpacked(total, layout)
        # Every change waits for the sum, so that a replica's failure leaves the model as it was.
        if "outputs" in sums:
            with tf.control_dependencies([total]):
                *inputs, y, weights = map(tf.identity, batch)
            if "mask" in sums:
                _private_keras.set_mask(sums["outputs"], sums["mask"] > 0)
            self._trainer.update_metrics(self._signature, inputs, y, sums["outputs"], weights)
        with tf.control_dependencies([total]):
            return self._update(sums, counters)

    def _update(self, sums: dict[str, Any], counters: dict[int, tf.Tensor]) -> Any:
        trainer = self._trainer
        state = self._state()
        for index, change in (sums["changes"] | counters).items():
            state[index].assign_add(change)
        if not self._training:
            return sums["logs"]
        count = len(trainer.model.trainable_weights)
        return trainer.apply(Terms(**sums["logs"]), list(map(sums["gradients"].get, range(count))))

    def _share_of(self, batch: list[tf.Tensor], first_row: tf.Tensor, xla: bool) -> Any:
        context = tf.distribute.get_replica_context()
        replica, replicas = context.replica_id_in_sync_group, context.num_replicas_in_sync
        rows = tf.shape(batch[0])[0]
        start, stop = rows * replica // replicas, rows * (replica + 1) // replicas
        # Few layers take an empty batch, so a replica without rows runs one that counts for 0.
        part = [array[start : tf.maximum(stop, start + 1)] for array in batch]
        share = tf.cast((stop - start) / rows, tf.float32)
        compute: Any = self._compute
        if xla:
            compute = tf.function(compute, autograph=False, jit_compile=True)
        # Each row gets the noise that it would get on one device.
        sums, counters = compute(part, start + (0 if self._training else first_row), share, replica)
        for name in sums.keys() & {"outputs", "mask"}:
            own = sums[name][: stop - start]
            sums[name] = tf.pad(own, [[start, rows - stop], *[[0, 0]] * (own.shape.rank - 1)])
        return sums, counters

    def _compute(
        self, part: list[tf.Tensor], first_row: tf.Tensor, share: tf.Tensor, replica: tf.Tensor
    ) -> tuple[dict[str, Any], dict[int, tf.Tensor]]:
        """What is to be summed over the replicas, and changes that are the same on all."""
        model, objective = self._trainer.model, self._trainer.objective
        *inputs, y, weights = part
        sums: dict[str, Any] = {"changes": {}}
        with tf.GradientTape() as tape:
            before = self._values(replica)
            with keras.StatelessScope(before, collect_losses=True) as scope:
                if self._training:
                    terms, outputs = objective.terms(self._signature, inputs, y, weights, first_row)
                    logs = terms._asdict()
                    logs["loss"] += self._mislaid_losses(scope)
                    scaled_loss = model.optimizer.scale_loss(share * logs["loss"])
                else:
                    outputs = objective.fixed_draw(self._signature, inputs, first_row)
                    logs = {"loss": objective.data_loss(y, outputs, weights)}
        # The shares add up to 1, so the KL and the regularisers count once.
        sums["logs"] = {name: share * value for name, value in logs.items()}
        if self._training:
            gradients = enumerate(tape.gradient(scaled_loss, model.trainable_weights))
            sums["gradients"] = {i: tf.convert_to_tensor(g) for i, g in gradients if g is not None}
        if self._trainer.has_metrics:
            sums["outputs"] = tf.cast(outputs, tf.float32)
            if (mask := _private_keras.get_mask(outputs)) is not None:
                sums["mask"] = tf.cast(mask, tf.float32)
        counters, totals = {}, set(map(id, model.network.metrics_variables))
        for index, (variable, old) in enumerate(before):
            if (new := scope.get_current_value(variable)) is old:
                continue
            if id(variable) in totals:
                sums["changes"][index] = (new - old) * tf.cast(share > 0, old.dtype)
            elif old.dtype.is_floating:
                sums["changes"][index] = (new - old) * tf.cast(share, old.dtype)
            else:
                counters[index] = new - old
        return sums, counters

    def _state(self) -> list[keras.Variable]:
        model = self._trainer.model
        variables = [*model.variables, *model.network.metrics_variables]
        return list({id(each): each for each in variables}.values())

    def _values(self, replica: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The state as this replica sees it: a Dropout must not repeat another replica's masks."""
        inspector = self._trainer.objective.inspector
        by_row = {id(layer._seeds.state) for layer in inspector.layers}
        by_replica = set(map(id, seed_states(inspector.network))) - by_row
        values = []
        for variable in self._state():
            value = tf.convert_to_tensor(variable)
            if id(variable) in by_replica:
                value += tf.cast(replica, value.dtype) * tf.constant([_SEED_STRIDE, 0], value.dtype)
            values.append((variable, value))
        return values

    def _mislaid_losses(self, scope: keras.StatelessScope) -> Any:
        """Replicas take turns at a synchronised layer, and each clears the layers' `add_loss`."""
        counted = set(map(id, self._trainer.model.network.losses))
        mislaid = [each for each in scope.losses if id(each) not in counted]
        if mislaid and self._trainer.objective.draws > 1:
            raise NotImplementedError(
                "`draws_per_step` must be 1 for a network that has both a synchronised layer and "
                "`add_loss` or an activity regulariser, on several devices of one process."
            )
        return sum(tf.cast(tf.reduce_sum(each), tf.float32) for each in mislaid)


class ReplicatedRunner(Runner):
    """XLA compiles a replica's work only: it cannot span devices."""

    def _prepared(self, step: Any, specs: Sequence[tf.TensorSpec]) -> Any:
        self._replicated = step
        return step

    def _zero_logs(self) -> dict[str, tf.Tensor]:
        return {name: tf.zeros(()) for name in self._replicated.log_names}

    def _trace(self, *, xla: bool) -> Any:
        # Traced in place: as a function of its own, its exchange would be held to one shape.
        self._step = functools.partial(self._replicated, xla=xla)
        trace: Callable[[], Any] = functools.partial(super()._trace, xla=False)
        return outside_scope(trace)


def _unpacked(flat: tf.Tensor, layout: Any) -> Any:
    """`flat` in the structure, shapes and types of `layout`."""
    like = tf.nest.flatten(layout)
    parts = tf.split(flat, tf.stack([tf.size(each) for each in like]), num=len(like))
    tensors = [
        tf.cast(tf.ensure_shape(tf.reshape(part, tf.shape(each)), each.shape), each.dtype)
        for part, each in zip(parts, like, strict=True)
    ]
    return tf.nest.pack_sequence_as(layout, tensors)
