"""A step whose rows are shared out among the replicas of a `tf.distribute` strategy.

Replicas change nothing. Each returns its share of the gradient, the shares are summed, and the
single-device update follows, outside the strategy's scope. Keras' own distributed update would clip
each share apart, skip an overflow on one replica only, and let moving averages drift apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch
from tfsvi._network.signature import Signature
from tfsvi._training.compiled_loop import CompiledLoop, Step
from tfsvi._training.objective import HEAD_LOSS, TERMS, Logs, total_of
from tfsvi._training.progress import seed_states
from tfsvi._training.steps import Steps
from tfsvi._utils.strategies import current_strategy, outside_scope

_SUPPORTED = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_SEED_STRIDE = 0x3C6EF35F  # far from any difference between seeds that a user would choose

_Changes = dict[int, tf.Tensor]  # to add to variables, by their places in the state


def is_replicated(strategy: tf.distribute.Strategy | None) -> bool:
    return isinstance(strategy, _SUPPORTED)


def require_usable(strategy: tf.distribute.Strategy | None, model: keras.Model) -> None:
    """Refuses what cannot run under the active strategy, or under the model's own."""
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
    """Gives metrics plain variables. They see whole batches, and one worker must save them."""

    def localize() -> None:
        for metric in keras.tree.flatten(metrics):
            for variable in getattr(metric, "variables", []):
                if isinstance(variable.value, tf.distribute.DistributedValues):
                    private_keras.replace_with_local_zeros(variable)

    outside_scope(localize)


class ReplicatedStep:
    """A `Step` of training or of evaluation, with one exchange among the replicas."""

    def __init__(
        self, steps: Steps, signature: Signature, *, training: bool, has_metrics: bool
    ) -> None:
        self._steps, self._model, self._objective = steps, steps.model, steps.objective
        self._signature, self._training, self._has_metrics = signature, training, has_metrics
        self._strategy: tf.distribute.Strategy = self._objective.inspector.strategy
        names = [name + HEAD_LOSS for name in self._objective.inspector.likelihoods if name]
        self.log_names = [*(TERMS if training else ["loss"]), *names]

    def __call__(self, batch: list[tf.Tensor], first_row: tf.Tensor, *, xla: bool = False) -> Logs:
        strategy, layouts = self._strategy, []

        def on_replica() -> tf.Tensor:
            sums, counters = self._share_of(batch, first_row, xla=xla)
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
                whole = Batch.from_flat(self._signature, list(map(tf.identity, batch)))
            for index, mask in sums["masks"].items():
                private_keras.set_mask(sums["outputs"][index], mask > 0)
            self._steps.update_metrics(self._signature, whole, sums["outputs"])
        with tf.control_dependencies([total]):
            return self._update(sums, counters)

    def _update(self, sums: dict[str, Any], counters: _Changes) -> Logs:
        state = self._state()
        for index, change in (sums["changes"] | counters).items():
            state[index].assign_add(change)
        if not self._training:
            return sums["logs"]
        count = len(self._model.trainable_weights)
        return self._steps.apply(sums["logs"], list(map(sums["gradients"].get, range(count))))

    def _share_of(self, batch: list[tf.Tensor], first_row: tf.Tensor, *, xla: bool) -> Any:
        context = tf.distribute.get_replica_context()
        replica, replicas = context.replica_id_in_sync_group, context.num_replicas_in_sync
        rows = tf.shape(batch[0])[0]
        start, stop = rows * replica // replicas, rows * (replica + 1) // replicas
        # Few layers take an empty batch, so a replica without rows runs one that counts for 0.
        part = [array[start : tf.maximum(stop, start + 1)] for array in batch]
        share = tf.cast((stop - start) / rows, tf.float32)
        compute = self._compute
        if xla:
            compute = tf.function(compute, autograph=False, jit_compile=True)
        # Each row gets the noise that it would get on one device.
        sums, counters = compute(part, start + (0 if self._training else first_row), share, replica)

        def in_place(own: tf.Tensor) -> tf.Tensor:
            paddings = [[start, rows - stop], *[[0, 0]] * (own.shape.rank - 1)]
            return tf.pad(own[: stop - start], paddings)

        for name in sums.keys() & {"outputs", "masks"}:
            sums[name] = tf.nest.map_structure(in_place, sums[name])
        return sums, counters

    def _compute(
        self, part: list[tf.Tensor], first_row: tf.Tensor, share: tf.Tensor, replica: tf.Tensor
    ) -> tuple[dict[str, Any], _Changes]:
        """What is to be summed over the replicas, and changes that are the same on all."""
        model, objective, signature = self._model, self._objective, self._signature
        batch = Batch.from_flat(signature, part)
        sums: dict[str, Any] = {}
        with tf.GradientTape() as tape:
            before = self._values(replica)
            with keras.StatelessScope(before, collect_losses=True) as scope:
                if self._training:
                    logs, outputs = objective.terms(signature, batch, first_row)
                    logs["loss"] += self._mislaid_losses(scope)
                    scaled_loss = model.optimizer.scale_loss(share * logs["loss"])
                else:
                    outputs = objective.draw(signature, batch.inputs, first_row, fixed=0)
                    logs = objective.data_losses(signature, batch, outputs)
        # The shares add up to 1, so the KL and the regularisers count once.
        sums["logs"] = {name: share * value for name, value in logs.items()}
        if self._training:
            gradients = enumerate(tape.gradient(scaled_loss, model.trainable_weights))
            sums["gradients"] = {i: tf.convert_to_tensor(g) for i, g in gradients if g is not None}
        if self._has_metrics:
            sums["outputs"] = [tf.cast(each, tf.float32) for each in outputs]
            masks = enumerate(map(private_keras.get_mask, outputs))
            sums["masks"] = {i: tf.cast(x, tf.float32) for i, x in masks if x is not None}
        sums["changes"], counters = self._changes(before, scope, share)
        return sums, counters

    def _changes(
        self, before: list[tuple[Any, tf.Tensor]], scope: keras.StatelessScope, share: tf.Tensor
    ) -> tuple[_Changes, _Changes]:
        """This replica's part of a change, and the counters' advance."""
        if len(scope.state_mapping) > len(before):
            raise NotImplementedError(
                "`network` changes a variable that it does not own, such as Keras' global seed, "
                "which replicas cannot share. Give random layers a `keras.random.SeedGenerator`."
            )
        parts, counters = {}, {}
        totals = set(map(id, self._model.network.metrics_variables))
        for index, (variable, old) in enumerate(before):
            if (new := scope.get_current_value(variable)) is old:
                continue
            if id(variable) in totals:
                parts[index] = (new - old) * tf.cast(share > 0, old.dtype)
            elif old.dtype.is_floating:
                parts[index] = (new - old) * tf.cast(share, old.dtype)
            else:
                counters[index] = new - old
        return parts, counters

    def _state(self) -> list[keras.Variable]:
        variables = [*self._model.variables, *self._model.network.metrics_variables]
        return list({id(each): each for each in variables}.values())

    def _values(self, replica: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The state as this replica sees it: a Dropout must not repeat another replica's masks."""
        inspector = self._objective.inspector
        by_row = {id(layer.seed_generator.state) for layer in inspector.layers}
        by_replica = set(map(id, seed_states(inspector.network))) - by_row
        values = []
        for variable in self._state():
            value = tf.convert_to_tensor(variable)
            if id(variable) in by_replica:
                value += tf.cast(replica, value.dtype) * tf.constant([_SEED_STRIDE, 0], value.dtype)
            values.append((variable, value))
        return values

    def _mislaid_losses(self, scope: keras.StatelessScope) -> tf.Tensor:
        """The `add_loss` terms that another replica cleared, at a synchronised layer."""
        counted = set(map(id, self._model.network.losses))
        mislaid = [each for each in scope.losses if id(each) not in counted]
        if mislaid and self._objective.draws > 1:
            raise NotImplementedError(
                "`draws_per_step` must be 1 for a network that has both a synchronised layer and "
                "`add_loss` or an activity regulariser, on several devices of one process."
            )
        return total_of(mislaid)


class ReplicatedLoop(CompiledLoop):
    """XLA compiles a replica's work only: it cannot span devices."""

    def _prepared(self, step: Step) -> tuple[Step, Callable[[], Logs]]:
        """It is traced in place: as a function of its own, its exchange would have one shape."""
        assert isinstance(step, ReplicatedStep)
        self._replicated = step
        return step, lambda: {name: tf.zeros(()) for name in step.log_names}

    def _trace(self, *, xla: bool) -> Callable[..., Logs]:
        self._step = functools.partial(self._replicated, xla=xla)
        return outside_scope(functools.partial(super()._trace, xla=False))


def _unpacked(flat: tf.Tensor, layout: Any) -> Any:
    """`flat` in the structure, shapes and types of `layout`."""
    like = tf.nest.flatten(layout)
    parts = tf.split(flat, tf.stack([tf.size(each) for each in like]), num=len(like))
    tensors = [
        tf.cast(tf.ensure_shape(tf.reshape(part, tf.shape(each)), each.shape), each.dtype)
        for part, each in zip(parts, like, strict=True)
    ]
    return tf.nest.pack_sequence_as(layout, tensors)
