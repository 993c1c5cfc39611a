"""The epochs of `fit` and the pass of `evaluate`, with Keras' callbacks at Keras' moments."""

import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import keras
from keras.callbacks import CallbackList

from tfsvi._data.blocks import Block, BlockSizer
from tfsvi._data.sources import Data
from tfsvi._network.signature import Signature
from tfsvi._training.callbacks import (
    minimize_losses,
    monitors,
    need_every_batch,
    terminates_on_nan,
    watch_batches,
)
from tfsvi._training.input_units import follow_chiefs_units
from tfsvi._training.logs import Averages
from tfsvi._training.progress import Position, find_backup
from tfsvi._training.trainer import Trainer
from tfsvi._training.xla_policy import Plan


def callback_list(trainer: Trainer, callbacks: Any, verbose: Any, **params: Any) -> CallbackList:
    if not isinstance(callbacks, CallbackList):
        own = trainer.cluster.own_callbacks(callbacks)
        callbacks = CallbackList(
            own, add_progbar=verbose != 0, verbose=verbose, model=trainer.model, **params
        )
    minimize_losses(callbacks, trainer.objective.inspector.likelihoods)
    return callbacks


def limited_epochs(epochs: int) -> int:
    if (most := keras.config.max_epochs()) and most < epochs:
        warnings.warn(f"`keras.config.max_epochs` limits the epochs to {most}.", stacklevel=3)
        return most
    return epochs


def fit(
    trainer: Trainer,
    data: Data,
    validation: Data | None,
    callbacks: CallbackList,
    epochs: range,
    validation_freq: Any,
) -> None:
    model, cluster = trainer.model, trainer.cluster
    sizer = _sizer(trainer, callbacks, "train")
    validation_sizer = _sizer(trainer, callbacks, "test")
    model.stop_training = False
    logs, passes = None, max(len(epochs), trainer.least_passes)
    is_periodic = isinstance(validation_freq, int)
    validations = passes / validation_freq if is_periodic else len(validation_freq)
    has_backup = find_backup(callbacks)
    callbacks.on_train_begin()
    start = trainer.state.position if has_backup else Position(epochs.start)
    first_epoch, done = cluster.follow_chief(trainer.variables(), start)
    if has_backup or trainer.is_replicated:
        follow_chiefs_units(trainer)
    trainer.steering.begin()
    # These fix an epoch's shuffling, and are saved, so that it goes on alike after loading.
    seed = int(trainer.objective.inspector.layers[0].seed_generator.state.numpy()[0])
    step = int(trainer.objective.step.numpy())
    if done and done == data.steps:
        first_epoch, done = first_epoch + 1, 0
    for epoch in range(first_epoch, epochs.stop):
        trainer.state.position = Position(epoch, done)
        trainer.reset_metrics()
        callbacks.on_epoch_begin(epoch)
        blocks = data.training_blocks(seed, step - done, done, sizer)
        plan = Plan(passes, data.steps)
        averages = _train_epoch(trainer, data.signature, blocks, plan, callbacks, sizer, step)
        step, done = step + averages.steps, 0
        if trainer.state.position.batches < (data.steps or 1) and not model.stop_training:
            warnings.warn(
                f"`x` ran out of batches in epoch {epoch + 1}, so training ends here. A "
                "generator can be read only once: pass a `tf.data.Dataset` or a `PyDataset`.",
                stacklevel=3,
            )
            model.stop_training = True
            if not averages.steps:
                break
        logs = averages.logs
        if validation and _validates(epoch + 1, validation_freq):
            results = evaluate(trainer, validation, callbacks, validation_sizer, validations)
            logs |= {f"val_{name}": value for name, value in results.items()}
            if "loss" in results and "val_data_loss" in monitors(callbacks):  # its other name
                logs["val_data_loss"] = results["loss"]
        trainer.state.position = Position(epoch + 1)
        callbacks.on_epoch_end(epoch, logs)
        if cluster.any(model.stop_training):
            break
    if logs is not None or first_epoch > epochs.start:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs)
    cluster.any(False)  # so that the chief's files are whole when any worker returns


def evaluate(
    trainer: Trainer,
    data: Data,
    callbacks: CallbackList,
    sizer: BlockSizer | None = None,
    passes: float = 1,
) -> dict[str, Any]:
    model = trainer.model
    sizer = sizer or _sizer(trainer, callbacks, "test")
    averages = Averages()
    model.stop_evaluating = False
    callbacks.on_test_begin()
    trainer.reset_metrics()
    for block in trainer.cluster.checked(data.evaluation_blocks(sizer), dict):
        callbacks.on_test_batch_begin(averages.steps)
        run, start = trainer.loop(data.signature, block, training=False), time.perf_counter()
        averages.add(block, run(block, averages.rows, Plan(passes, data.steps)))
        sizer.took(block.batches, time.perf_counter() - start)
        callbacks.on_test_batch_end(averages.steps - 1, averages.logs)
        if trainer.cluster.any(model.stop_evaluating):
            break
    if not averages.steps:
        raise ValueError(
            "The data to evaluate on has no batches left. A generator can be read only once: pass "
            "arrays, a `tf.data.Dataset` or a `PyDataset`."
        )
    callbacks.on_test_end(averages.logs)
    return averages.logs


def _train_epoch(
    trainer: Trainer,
    signature: Signature,
    blocks: Iterator[Block],
    plan: Plan,
    callbacks: CallbackList,
    sizer: BlockSizer,
    step: int,
) -> Averages:
    model, (epoch, done) = trainer.model, trainer.state.position
    averages = Averages()
    is_watched = watch_batches(callbacks)  # Keras takes two steps' time to tell nobody
    sizer.until = trainer.steering.steps_left(step)
    for block in trainer.cluster.checked(blocks, trainer.settings):
        callbacks.on_train_batch_begin(done)
        run, start = trainer.loop(signature, block, training=True), time.perf_counter()
        logs = run(block, averages.rows, plan)
        sizer.took(block.batches, time.perf_counter() - start)
        averages.add(block, logs)
        if terminates_on_nan(callbacks) and not math.isfinite(logs["loss"]):
            callbacks.on_train_batch_end(done, averages.logs)  # which stops, or raises if told to
            break
        require_finite(logs, f"in epoch {epoch + 1}, within {block.batches} step(s) of step {done}")
        done, step = done + block.batches, step + block.batches
        if block.batches == sizer.until:
            trainer.steering.steer()
        sizer.until = trainer.steering.steps_left(step)
        trainer.state.position = Position(epoch, done)
        if is_watched:
            callbacks.on_train_batch_end(done - 1, averages.logs)
        if trainer.cluster.any(model.stop_training):
            model.stop_training = True
            break
    return averages


def require_finite(logs: dict[str, Any], when: str) -> None:
    if math.isfinite(logs["loss"]):
        return
    remedy = "Lower the learning rate, pass `clipnorm` to the optimizer, or scale the inputs."
    if math.isnan(logs.get("alpha", 0.0)):
        remedy = "The schedule gave an `alpha` that is negative or NaN: keep it at 0 or above."
    raise FloatingPointError(
        f"The loss or a weight stopped being finite {when}. The model is as it was before those "
        f"steps. {remedy}"
    )


def _sizer(trainer: Trainer, callbacks: CallbackList, mode: str) -> BlockSizer:
    is_limited = need_every_batch(callbacks, mode)
    return trainer.cluster.sizer(trainer.model.steps_per_execution if is_limited else None)


def _validates(epoch: int, frequency: Any) -> bool:
    return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
