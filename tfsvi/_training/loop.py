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

from tfsvi import _private_keras
from tfsvi._network.signature import Signature
from tfsvi._prediction.predictor import PassingPredictor
from tfsvi._training.callbacks import need_every_batch, watch_batches
from tfsvi._training.data import Block, Pace, Rows, spread_over
from tfsvi._training.runner import Averages
from tfsvi._training.sources import Source
from tfsvi.likelihoods._base import WeightedChunks

if TYPE_CHECKING:
    from tfsvi._training.trainer import Trainer


def callback_list(callbacks: Any, model: keras.Model, verbose: Any, **params: Any) -> CallbackList:
    if isinstance(callbacks, CallbackList):
        return callbacks
    return CallbackList(callbacks, add_progbar=verbose != 0, verbose=verbose, model=model, **params)


def fit(
    trainer: "Trainer",
    source: Source,
    validation: Source | None,
    callbacks: CallbackList,
    epochs: range,
    validation_freq: Any,
) -> None:
    model = trainer.model
    pace = _pace(model, callbacks, "train")
    validation_pace = _pace(model, callbacks, "test")
    model.stop_training = False
    logs = None
    with _measuring_noise(trainer, source):
        callbacks.on_train_begin()
        seed, step = trainer.seed_and_step()
        for epoch in range(_private_keras.restored_epoch(model) or epochs.start, epochs.stop):
            trainer.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            blocks = source.training_blocks(np.random.default_rng([seed, step]), pace)
            averages = _train_epoch(trainer, source.signature, blocks, callbacks, pace, epoch)
            step += averages.steps
            if averages.steps < (source.steps or 1) and not model.stop_training:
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
            callbacks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if logs is not None:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)


def evaluate(
    trainer: "Trainer", source: Source, callbacks: CallbackList, pace: Pace | None = None
) -> dict[str, Any]:
    model = trainer.model
    pace = pace or _pace(model, callbacks, "test")
    averages = Averages()
    model.stop_evaluating = False
    callbacks.on_test_begin()
    trainer.reset_metrics()
    for block in source.evaluation_blocks(pace):
        callbacks.on_test_batch_begin(averages.steps)
        run, start = trainer.runner(source.signature, block, training=False), time.perf_counter()
        averages.add(block, run(block, averages.rows))
        pace.took(block.batches, time.perf_counter() - start)
        callbacks.on_test_batch_end(averages.steps - 1, averages.logs)
        if model.stop_evaluating:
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
    epoch: int,
) -> Averages:
    averages = Averages()
    is_watched = watch_batches(callbacks)  # Keras takes two steps' time to tell nobody
    for block in blocks:
        callbacks.on_train_batch_begin(averages.steps)
        run, start = trainer.runner(signature, block, training=True), time.perf_counter()
        logs = run(block, averages.rows)
        pace.took(block.batches, time.perf_counter() - start)
        require_finite(
            logs, f"in epoch {epoch + 1}, within {block.batches} step(s) of step {averages.steps}"
        )
        averages.add(block, logs)
        if is_watched:
            callbacks.on_train_batch_end(averages.steps - 1, averages.logs)
        if trainer.model.stop_training:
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


def _pace(model: keras.Model, callbacks: CallbackList, mode: str) -> Pace:
    return Pace(model.steps_per_execution) if need_every_batch(callbacks, mode) else Pace()


def _validates(epoch: int, frequency: Any) -> bool:
    return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
