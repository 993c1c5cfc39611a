"""The epochs of `fit` and the pass of `evaluate`, with Keras' callbacks at Keras' moments."""

import math
import time
import warnings
from collections.abc import Collection
from typing import Any, ClassVar

import keras
from keras import callbacks as builtin
from keras.callbacks import CallbackList

from tfsvi._compat import private_keras
from tfsvi._data.blocks import Block
from tfsvi._data.sources import Data
from tfsvi._training.compiled_loop import Averages, Plan
from tfsvi._training.input_units import follow_chiefs_units
from tfsvi._training.objective import HEAD_LOSS
from tfsvi._training.progress import Position, find_backup
from tfsvi._training.trainer import Trainer

SAVERS = builtin.BackupAndRestore, builtin.ModelCheckpoint
_WRITERS = *SAVERS, builtin.CSVLogger, builtin.TensorBoard
_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


def callback_list(trainer: Trainer, callbacks: Any, verbose: Any, **params: Any) -> CallbackList:
    """Those that write files are left to the chief."""
    if not isinstance(callbacks, CallbackList):
        if callbacks and not trainer.cluster.is_chief:
            callbacks = [x for x in keras.tree.flatten(callbacks) if not isinstance(x, _WRITERS)]
        callbacks = CallbackList(
            callbacks, add_progbar=verbose != 0, verbose=verbose, model=trainer.model, **params
        )
    # Keras knows that less is better only of `loss` and of compiled metrics.
    terms = {"data_loss", "kl", *(head + HEAD_LOSS for head in trainer.inspector.likelihoods)}
    for each in callbacks.callbacks:
        is_term = str(getattr(each, "monitor", "")).removeprefix("val_") in terms
        if is_term and getattr(each, "mode", None) == "auto":
            each.mode = "min"
    return callbacks


def fit(
    trainer: Trainer,
    data: Data,
    validation: Data | None,
    callbacks: CallbackList,
    epochs: range,
    validation_freq: int | Collection[int],
) -> None:
    model, logs, passes = trainer.model, None, max(len(epochs), trainer.least_passes)
    if isinstance(validation_freq, int):
        validations = passes / validation_freq
        validation_freq = range(0, epochs.stop + 1, validation_freq)
    else:
        validations = len(validation_freq)
    training = _Training(trainer, data, callbacks, passes)
    validating = validation and Evaluation(trainer, validation, callbacks, validations)
    first_epoch, done = training.begin(epochs.start)
    for epoch in range(first_epoch, epochs.stop):
        averages, done = training.epoch(Position(epoch, done)), 0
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
        if validating and epoch + 1 in validation_freq:
            logs |= {f"val_{name}": value for name, value in validating.once().items()}
            monitors = [getattr(each, "monitor", None) for each in callbacks.callbacks]
            if "val_loss" in logs and "val_data_loss" in monitors:  # its other name
                logs["val_data_loss"] = logs["val_loss"]
        trainer.state.position = Position(epoch + 1)
        callbacks.on_epoch_end(epoch, logs)
        if trainer.cluster.any(model.stop_training):
            break
    if logs is not None or first_epoch > epochs.start:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs)
    trainer.cluster.any(False)  # so that the chief's files are whole when any worker returns


class _Passes:
    """Passes over some data, in blocks as long as the callbacks and the workers allow."""

    mode: ClassVar[str]

    def __init__(
        self, trainer: Trainer, data: Data, callbacks: CallbackList, passes: float
    ) -> None:
        self.trainer, self.data, self.callbacks = trainer, data, callbacks
        must_see_all = any(_overrides(x, self.mode, _harmless(x)) for x in callbacks.callbacks)
        most = trainer.model.steps_per_execution if must_see_all else None
        self.sizer, self._plan = trainer.cluster.sizer(most), Plan(passes, data.steps)

    def run(self, block: Block, averages: Averages) -> dict[str, Any]:
        """Gives the block's own logs, and adds them to `averages`."""
        loop = self.trainer.loop(self.data.signature, block, training=self.mode == "train")
        start = time.perf_counter()
        logs = loop(block, averages.rows, self._plan)
        self.sizer.took(block.batches, time.perf_counter() - start)
        averages.add(block, logs)
        return logs


class Evaluation(_Passes):
    mode = "test"

    def once(self) -> dict[str, Any]:
        trainer, callbacks, averages = self.trainer, self.callbacks, Averages()
        trainer.model.stop_evaluating = False
        callbacks.on_test_begin()
        trainer.reset_metrics()
        for block in trainer.cluster.checked(self.data.evaluation_blocks(self.sizer), dict):
            callbacks.on_test_batch_begin(averages.steps)
            self.run(block, averages)
            callbacks.on_test_batch_end(averages.steps - 1, averages.logs)
            if trainer.cluster.any(trainer.model.stop_evaluating):
                break
        if not averages.steps:
            raise ValueError(
                "The data to evaluate on has no batches left. A generator can be read only once: "
                "pass arrays, a `tf.data.Dataset` or a `PyDataset`."
            )
        callbacks.on_test_end(averages.logs)
        return averages.logs


class _Training(_Passes):
    mode = "train"

    def begin(self, initial_epoch: int) -> Position:
        """Lets a backup load, lines the workers up with the chief, and says where to start."""
        trainer = self.trainer
        trainer.model.stop_training = False
        has_backup = find_backup(self.callbacks)
        self.callbacks.on_train_begin()
        own = trainer.state.position if has_backup else Position(initial_epoch)
        start = trainer.cluster.follow_chief(trainer.variables(), own)
        if has_backup or trainer.is_replicated:
            follow_chiefs_units(trainer.inspector, trainer.cluster)
            trainer.prepare()
        trainer.steering.begin()
        # These fix an epoch's shuffling, and are saved, so that it goes on alike after loading.
        self._seed = int(trainer.inspector.layers[0].seed_generator.state.numpy()[0])
        self._step = int(trainer.objective.step.numpy())
        return Position(start.epoch + 1) if 0 < start.batches == self.data.steps else start

    def epoch(self, start: Position) -> Averages:
        """A block ends where steering's next measurement is due."""
        trainer, callbacks, sizer, averages = self.trainer, self.callbacks, self.sizer, Averages()
        epoch, done = trainer.state.position = start
        trainer.reset_metrics()
        callbacks.on_epoch_begin(epoch)
        blocks = self.data.training_blocks(self._seed, self._step - done, done, sizer)
        # Keras takes two steps' time to tell nobody of a batch.
        is_watched = any(_overrides(x, "train", [builtin.Callback]) for x in callbacks.callbacks)
        ends_on_nan = any(isinstance(x, builtin.TerminateOnNaN) for x in callbacks.callbacks)
        sizer.until = trainer.steering.steps_left(self._step)
        for block in trainer.cluster.checked(blocks, trainer.settings):
            callbacks.on_train_batch_begin(done)
            logs, steps = self.run(block, averages), block.batches
            self._step += steps
            if not math.isfinite(logs["loss"]) and ends_on_nan:
                callbacks.on_train_batch_end(done, averages.logs)  # which stops, or raises
                break
            require_finite(logs, f"in epoch {epoch + 1}, within {steps} step(s) of step {done}")
            done += steps
            if steps == sizer.until:
                trainer.steering.steer()
            sizer.until = trainer.steering.steps_left(self._step)
            trainer.state.position = Position(epoch, done)
            if is_watched:
                callbacks.on_train_batch_end(done - 1, averages.logs)
            if trainer.cluster.any(trainer.model.stop_training):
                trainer.model.stop_training = True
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


def _harmless(callback: builtin.Callback) -> list[type]:
    """The classes whose hooks for batches can miss some, given this callback's settings."""
    harmless = [builtin.Callback, builtin.ProgbarLogger, builtin.TerminateOnNaN]
    if getattr(callback, "save_freq", None) == "epoch":
        harmless += SAVERS
    is_board = isinstance(callback, builtin.TensorBoard) and callback.update_freq == "epoch"
    if is_board and not private_keras.is_profiling(callback):
        harmless.append(builtin.TensorBoard)
    return harmless


def _overrides(callback: builtin.Callback, mode: str, classes: list[type]) -> bool:
    """Whether it has a hook for batches that is not one of these classes'."""
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        not in [getattr(each, hook) for each in classes]
        for hook in _HOOKS[mode]
    )
