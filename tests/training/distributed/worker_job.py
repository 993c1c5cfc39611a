"""What each process of `test_workers.py` runs."""

import os
import pickle
import signal
import sys
from pathlib import Path

import keras
import tensorflow as tf

if __name__ == "__main__":
    STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()

from keras import callbacks

import tfsvi
from tests.helpers import compiled, mlp, regression_data
from tfsvi.layers import DenseFlipout

X, Y = regression_data(43)
# Batches split unevenly, and the last one leaves a worker without a row.
OPTIONS = {"batch_size": 21, "epochs": 4, "validation_data": (X[:9], Y[:9]), "verbose": 0}
UNIT_X, RAW_Y = regression_data(64)
RAW_X = 1000 * UNIT_X + 5000


def new_model():
    optimizer = keras.optimizers.SGD(0.02, momentum=0.5, global_clipnorm=5.0)
    alpha = keras.optimizers.schedules.PolynomialDecay(0.5, 10, 1.0)
    return compiled(mlp(), alpha=alpha, optimizer=optimizer, metrics=[keras.metrics.R2Score()])


def steered_history():
    return compiled(alpha="auto").fit(X, Y, epochs=3, steps_per_epoch=25, verbose=0).history


def fit_with_refined_checkpoints():
    """The chief alone refines them, which must not put its shuffles ahead of the other worker's.

    It runs in the scope, where a variable that only the chief made would stop the job.
    """
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), DenseFlipout(1)])
    model = compiled(network, alpha="auto", refine=True, rate=0.1)
    model.state.rank = 8
    data = tf.data.Dataset.from_tensor_slices((RAW_X, RAW_Y)).shuffle(64, seed=0).batch(16)
    model.fit(data, epochs=6, callbacks=[callbacks.ModelCheckpoint("raw{epoch}.keras")], verbose=0)


def failure(model, *data, **options):
    try:
        model.fit(*data, verbose=0, **options)
    except (ValueError, FloatingPointError) as error:
        return str(error)


def main(run):
    is_chief = STRATEGY.extended.should_checkpoint
    with STRATEGY.scope():
        model = new_model()

    def die(epoch, batch):
        if run == "killed" and not is_chief and (epoch, batch) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)

    watchers = [
        callbacks.BackupAndRestore("backup"),
        callbacks.ModelCheckpoint("epoch{epoch}.keras"),
    ]
    if not is_chief:  # which also makes it want shorter blocks than the chief
        on_batch = lambda batch, logs: die(len(model.history.epoch), batch)  # noqa: E731
        watchers.append(callbacks.LambdaCallback(on_train_batch_end=on_batch))
    results = {"history": model.fit(X, Y, callbacks=watchers, **OPTIONS).history}
    results |= {"weights": model.get_weights(), "score": model.evaluate(X, Y, verbose=0)}
    if is_chief:
        model.save("final.keras")
        results["prediction"] = model.predict(X, verbose=0)

    own = slice(0, 20) if is_chief else slice(20, 40)
    results["sharded"] = failure(model, X[own], Y[own])
    results["other_n"] = failure(model, X, Y, num_examples=43 + is_chief)
    wild = X.copy()
    wild[-1] = 1e30  # in the second worker's share
    results["diverged"] = failure(model, wild, Y, batch_size=43, shuffle=False)
    results["weights_after_failures"] = model.get_weights()

    stop = lambda *_: setattr(model, "stop_training", not is_chief)  # noqa: E731
    with STRATEGY.scope():
        history = model.fit(X, Y, callbacks=callbacks.LambdaCallback(on_epoch_end=stop), **OPTIONS)
    results["epochs_until_stopped"] = history.epoch
    with STRATEGY.scope():
        model.refine(X, Y, rank=32)
        model.fit(X, Y, verbose=0)
    results["refined"] = tfsvi.Predictor(model).predict(X + 1)
    with STRATEGY.scope():
        results["steered"] = steered_history()
        fit_with_refined_checkpoints()
    Path("results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
