"""Training that stops, by choice or not, and goes on as if it never had."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

from tests.helpers import assert_same, compiled, regression_data
from tests.processes import TIMEOUT, Child
from tfsvi._utils.interrupts import uninterrupted
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(50)


def new_model(seed=0, **options):
    """No layer has a seed of its own, so only a file can carry one over."""
    keras.utils.set_random_seed(seed)
    noisy = [layers.GaussianNoise(0.1), layers.Dense(4), layers.Dropout(0.3), DenseFlipout(1)]
    alpha = keras.optimizers.schedules.PolynomialDecay(0.0, 30, 1.0)
    return compiled(keras.Sequential([keras.Input((3,)), *noisy]), alpha=alpha, **options)


def state(model):
    return [each.numpy() for each in [*model.variables, *model.optimizer.variables]]


def restore(model, values):
    for variable, value in zip([*model.variables, *model.optimizer.variables], values, strict=True):
        variable.assign(value)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[10 * index :][:10], Y[10 * index :][:10]


def feeds():
    arrays = {"x": X, "y": Y, "batch_size": 16}
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    for feed in (arrays, {"x": data}, {"x": Batches()}, {"x": Batches(workers=2)}):
        for steps in (None, 4):
            yield {**feed, "steps_per_epoch": steps, "verbose": 0}


def test_a_save_and_a_load_change_nothing(tmp_path):
    model = new_model(draws_per_step=2)
    model.optimizer.build(model.trainable_weights)
    start, loaded = state(model), None
    for feed in feeds():
        restore(model, start)
        history = model.fit(epochs=4, **feed).history
        straight = state(model)

        restore(model, start)
        model.fit(epochs=2, **feed)
        model.save(tmp_path / "model.keras")
        if loaded:
            loaded.load_weights(tmp_path / "model.keras")  # which needs no new trace
        loaded = loaded or keras.saving.load_model(tmp_path / "model.keras")
        resumed = loaded.fit(epochs=2, **feed).history
        assert_same(state(loaded), straight, 0, 0)
        assert_same(resumed, {name: values[2:] for name, values in history.items()})


def test_a_backup_within_an_epoch_resumes_at_its_batch(tmp_path):
    def crash(batch, logs):
        if model.optimizer.iterations.numpy() == crash_step:
            raise ZeroDivisionError

    model = new_model()
    model.optimizer.build(model.trainable_weights)
    start = state(model)
    for feed in feeds():
        restore(model, start)
        model.fit(epochs=3, **feed)
        straight = state(model)
        for crash_step in (4, 7, None):
            restore(model, start)
            watchers = [
                callbacks.LambdaCallback(on_train_batch_begin=crash),
                callbacks.BackupAndRestore(tmp_path / "backup", save_freq=2),
            ]
            try:
                model.fit(epochs=3, callbacks=watchers, **feed)
            except ZeroDivisionError:
                continue
            assert crash_step is None
        assert model.history.epoch == [1, 2]
        assert_same(state(model), straight, 0, 0)
    assert model.fit(X, Y, verbose=0).epoch == [0]


def test_a_process_killed_amid_its_backup_resumes_to_the_uninterrupted_result(tmp_path):
    code = """if True:
        import keras, os, signal, sys
        from tests.training.test_resuming import X, Y, new_model

        def die(event, arguments):  # after the weights, as the note of their epoch is opened
            is_note = event == "open" and str(arguments[0]).endswith("training_metadata.json")
            if is_note and model.optimizer.iterations == 4:
                os.truncate(arguments[0], 0)
                os.kill(os.getpid(), signal.SIGKILL)

        model = new_model(run_eagerly=True)
        sys.addaudithook(die)
        model.fit(X, Y, epochs=4, callbacks=[keras.callbacks.BackupAndRestore("backup")])
    """
    with Child(["-c", code], tmp_path / "log") as child:
        assert child.wait(TIMEOUT) == -signal.SIGKILL, child.log.read_text()[-3000:]
    resumed, straight = new_model(seed=1, run_eagerly=True), new_model(run_eagerly=True)
    backup = callbacks.BackupAndRestore(tmp_path / "backup")
    assert resumed.fit(X, Y, epochs=4, callbacks=[backup], verbose=0).epoch == [2, 3]
    straight.fit(X, Y, epochs=4, verbose=0)
    assert_same(state(resumed), state(straight), 0, 0)


@pytest.fixture
def _ctrl_c_raises():
    """A test run in the background starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_ctrl_c_raises")
@pytest.mark.parametrize("moment", ["building", "tracing", "eager step", "compiled step"])
def test_ctrl_c_leaves_a_usable_model(moment, tmp_path, monkeypatch):
    def ctrl_c(*moments):
        if moment in moments and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    def add_variable(*args, **kwargs):
        variable = keras.optimizers.Adam.add_variable(optimizer, *args, **kwargs)
        ctrl_c("building")
        return variable

    def update_step(*args):
        keras.optimizers.Adam.update_step(optimizer, *args)
        ctrl_c("tracing", "eager step")
        if moment == "compiled step":
            tf.numpy_function(lambda: ctrl_c(moment), [], [])

    pressed, optimizer = [], keras.optimizers.Adam(0.01)
    monkeypatch.setattr(optimizer, "add_variable", add_variable)
    monkeypatch.setattr(optimizer, "update_step", update_step)
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1)])
    model = compiled(network, SquaredError(), optimizer=optimizer, run_eagerly="eager" in moment)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, epochs=100, verbose=0)
    assert model._trainer.objective.step.numpy() == optimizer.iterations.numpy() < 4
    if moment != "building":
        residuals = Y - model.predict(X, verbose=0)["mean"]
        assert model.likelihood.stddev == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.01)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.run_eagerly = True
    for each in (model, loaded):
        each.fit(X, Y, verbose=0)
    assert_same(state(loaded), state(model))


@pytest.mark.usefixtures("_ctrl_c_raises")
def test_a_second_ctrl_c_is_not_held_back():
    def press_thrice():
        with uninterrupted():
            for count in range(3):
                signal.raise_signal(signal.SIGINT)
                survived.append(count)

    survived = []
    with pytest.raises(KeyboardInterrupt):
        press_thrice()
    assert survived == [0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
