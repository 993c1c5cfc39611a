"""Keras' callbacks in the compiled loop."""

import keras
import numpy as np
import pytest
from keras import callbacks

from tests.helpers import (
    assert_same,
    compiled,
    eager,
    needs_keras_3_16,
    regression_data,
)
from tfsvi.likelihoods import SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(100)
QUIET = {"epochs": 2, "verbose": 0}


def test_the_progress_bar_shows_the_terms(plain, capsys):
    plain().fit(X, Y, epochs=2)
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("Epoch 2/2", "4/4", "data_loss", "kl"))


def test_the_usual_callbacks_work_and_keep_the_fast_loop(tmp_path, block_sizes):
    model = compiled(likelihood=SquaredError())
    stopper = callbacks.EarlyStopping(min_delta=1e9, patience=2, restore_best_weights=True)
    history = model.fit(
        X,
        Y,
        batch_size=25,
        epochs=50,
        validation_data=(X, Y),
        verbose=2,
        callbacks=[
            stopper,
            callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras"),
            callbacks.TensorBoard(tmp_path / "logs"),
            callbacks.ReduceLROnPlateau(min_delta=1e9, patience=1, factor=0.5),
            callbacks.TerminateOnNaN(),
        ],
    ).history
    assert block_sizes[0] == 4
    assert history["learning_rate"] == pytest.approx([0.01, 0.01, 0.005])
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(history["val_loss"][0])
    best = keras.saving.load_model(tmp_path / "epoch1.keras")
    assert_same(best.predict(X, verbose=0), model.predict(X, verbose=0))
    (events,) = (tmp_path / "logs/train").iterdir()
    assert b"epoch_kl" in events.read_bytes()


def test_a_checkpoint_every_few_batches_sees_every_batch(plain, tmp_path):
    saver = callbacks.ModelCheckpoint(
        tmp_path / "{batch}.weights.h5", save_weights_only=True, save_freq=2
    )
    plain().fit(X, Y, callbacks=[saver], verbose=0)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["2.weights.h5", "4.weights.h5"]


@needs_keras_3_16  # an older callback never swaps them back
def test_predict_sees_weights_that_a_callback_swaps_in():
    model = eager(optimizer=keras.optimizers.Adam(0.1, use_ema=True))
    for _ in range(3):
        model.train_on_batch(X, Y, num_examples=100)
    plain = model.predict(X, verbose=0)
    swapped = model.predict(X, verbose=0, callbacks=[callbacks.SwapEMAWeights()])
    assert_same(model.predict(X, verbose=0), plain, 1e-4)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    assert_same(swapped, model.predict(X, verbose=0), 1e-4)
    assert np.abs(swapped["mean"] - plain["mean"]).max() > 0.1


def test_terminate_on_nan_stops_as_in_keras_and_leaves_finite_weights():
    model = compiled(likelihood=SquaredError(), optimizer=keras.optimizers.SGD(1e4))
    history = model.fit(X, Y, 5, epochs=9, callbacks=[callbacks.TerminateOnNaN()], verbose=0)
    assert history.epoch == [0]
    assert np.isnan(history.history["loss"][0])
    assert all(np.isfinite(each).all() for each in model.variables)
    with pytest.raises(RuntimeError, match="NaN or Inf loss"):
        model.fit(X, Y, 5, callbacks=[callbacks.TerminateOnNaN(raise_error=True)], verbose=0)


@pytest.mark.parametrize("monitor", ["val_data_loss", "data_loss", "kl"])
def test_callbacks_know_that_less_of_a_loss_is_better(monitor, plain, tmp_path):
    kinds = keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", monitor, save_best_only=True)
    callbacks = [saving, *(kind(monitor, patience=9) for kind in kinds)]
    history = plain().fit(X, Y, 100, 3, 0, callbacks, validation_split=0.2).history
    assert [each.best for each in callbacks] == [min(history[monitor])] * 3
