"""The epochs of `fit` and the pass of `evaluate`, with Keras' callbacks at Keras' moments."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras.callbacks import CallbackList

from tfsvi._network.signature import Signature
from tfsvi._prediction.predictor import PassingPredictor
from tfsvi._training.callbacks import need_every_batch, terminates_on_nan, watch_batches
from tfsvi._training.data import Block, Pace, Rows, spread_over
from tfsvi._training.progress import Position, find_backup
from tfsvi._training.runner import Averages
from tfsvi._training.sources import Source
from tfsvi.likelihoods._base import WeightedChunks

if TYPE_CHECKING:
    from tfsvi._training.trainer import Trainer


def callback_list(callbacks: Any, model: keras.Model, verbose: Any, **params: Any) -> CallbackList:
    if isinstance(callbacks, CallbackList):
        return callbacks
    callbacks = model._trainer.cluster.own_callbacks(callbacks)
    return CallbackList(callbacks, add_progbar=verbose != 0, verbose=verbose, model=model, **params)


def fit(
    trainer: "Trainer",
    source: Source,
    validation: Source | None,
    callbacks: CallbackList,
    epochs: range,
    validation_freq: Any,
) -> None:
    model, cluster = trainer.model, trainer.cluster
    pace = _pace(trainer, callbacks, "train")
    validation_pace = _pace(trainer, callbacks, "test")
    model.stop_training = False
    logs = None
    with _measuring_noise(trainer, source):
        first_epoch, done = _begin(trainer, callbacks, epochs.start)
        seed, step = trainer.seed_and_step()
        if done and done == source.steps:
            first_epoch, done = first_epoch + 1, 0
        for epoch in range(first_epoch, epochs.stop):
            trainer.position = Position(epoch, done)
            trainer.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            blocks = source.training_blocks(seed, step - done, done, pace)
            averages = _train_epoch(trainer, source.signature, blocks, callbacks, pace)
            step, done = step + averages.steps, 0
            if trainer.position.batches < (source.steps or 1) and not model.stop_training:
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
                results = evaluate(trainer, validation, callbacks, validation_pace)
                logs |= {f"val_{name}": value for name, value in results.items()}
            trainer.position = Position(epoch + 1)
            callbacks.on_epoch_end(epoch, logs)
            if cluster.any(model.stop_training):
                break
        if logs is not None or first_epoch > epochs.start:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)
    cluster.any(False)  # so that the chief's files are whole when any worker returns


def _begin(trainer: "Trainer", callbacks: CallbackList, first_epoch: int) -> Position:
    """Where training starts, which a backup may move."""
    has_backup = find_backup(callbacks)
    callbacks.on_train_begin()
    position = trainer.position if has_backup else Position(first_epoch)
    return trainer.cluster.follow_chief(trainer.state(), position)


def evaluate(
    trainer: "Trainer", source: Source, callbacks: CallbackList, pace: Pace | None = None
) -> dict[str, Any]:
    model = trainer.model
    pace = pace or _pace(trainer, callbacks, "test")
    averages = Averages()
    model.stop_evaluating = False
    callbacks.on_test_begin()
    trainer.reset_metrics()
    for block in trainer.cluster.checked(source.evaluation_blocks(pace), dict):
        callbacks.on_test_batch_begin(averages.steps)
        run, start = trainer.runner(source.signature, block, training=False), time.perf_counter()
        averages.add(block, run(block, averages.rows))
        pace.took(block.batches, time.perf_counter() - start)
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
    trainer: "Trainer",
    signature: Signature,
    blocks: Iterator[Block],
    callbacks: CallbackList,
    pace: Pace,
) -> Averages:
    model, (epoch, done) = trainer.model, trainer.position
    averages = Averages()
    is_watched = watch_batches(callbacks)  # Keras takes two steps' time to tell nobody
    for block in trainer.cluster.checked(blocks, trainer.settings):
        callbacks.on_train_batch_begin(done)
        run, start = trainer.runner(signature, block, training=True), time.perf_counter()
        logs = run(block, averages.rows)
        pace.took(block.batches, time.perf_counter() - start)
        averages.add(block, logs)
        if terminates_on_nan(callbacks) and not math.isfinite(logs["loss"]):
            callbacks.on_train_batch_end(done, averages.logs)  # which stops, or raises if told to
            break
        require_finite(logs, f"in epoch {epoch + 1}, within {block.batches} step(s) of step {done}")
        done += block.batches
        trainer.position = Position(epoch, done)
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


def weighted_targets(batches: Iterator[Rows]) -> WeightedChunks:
    for *_, targets, weights in batches:
        positions = targets.shape[:-1]
        yield targets, np.broadcast_to(spread_over(weights, len(positions)), positions)


@contextlib.contextmanager
def _measuring_noise(trainer: "Trainer", source: Source) -> Iterator[None]:
    """Lets a likelihood ask for the training residuals, for as long as the data is at hand."""
    inspector = trainer.objective.inspector

    def residuals() -> Iterator[Rows]:
        predictor = PassingPredictor(inspector, samples=32)
        for *inputs, targets, weights in source.preview():
            yield [targets - predictor.predict(source.signature.pack(inputs))["mean"], weights]

    inspector.likelihood._residuals = lambda: weighted_targets(residuals())
    try:
        yield
        inspector.likelihood._measure_noise()
    except KeyboardInterrupt:
        inspector.likelihood._measure_noise()
        raise
    finally:
        inspector.likelihood._residuals = None


def _pace(trainer: "Trainer", callbacks: CallbackList, mode: str) -> Pace:
    is_limited = need_every_batch(callbacks, mode)
    return trainer.cluster.pace(trainer.model.steps_per_execution if is_limited else None)


def _validates(epoch: int, frequency: Any) -> bool:
    return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
