"""What a Keras user expects of `fit`."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import callbacks

import tfsvi
from tests.helpers import (
    Subclassed,
    assert_same,
    classification_data,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    regression_data,
)
from tests.training.fits import start_a_long_fit
from tfsvi._training.compiled_loop import CompiledLoop
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(100)
QUIET = {"epochs": 2, "verbose": 0}


@pytest.fixture
def block_sizes(monkeypatch):
    """The number of batches in each call of the compiled loop."""
    sizes, call = [], CompiledLoop.__call__

    def spy(self, block, *others):
        sizes.append(block.batches)
        return call(self, block, *others)

    monkeypatch.setattr(CompiledLoop, "__call__", spy)
    return sizes


def with_state():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.0)]
    return keras.Sequential([keras.Input((3,)), *layers, mlp()])


def test_the_fast_loop_equals_a_hand_written_one():
    fast = compiled(with_state(), Gaussian(standardize=False), jit_compile="auto")
    fast.fit(X, Y, shuffle=False, **QUIET)

    slow = compiled(with_state(), Gaussian(standardize=False))
    for start in [0, 32, 64, 96] * 2:
        x, y = X[start : start + 32], Y[start : start + 32]
        with tf.GradientTape() as tape:
            noise = tf.exp(slow.likelihood.trainable_weights[0]) + 1e-6
            data_loss = tf.reduce_mean(0.5 * ((y - slow(x, training=True)) / noise) ** 2)
            loss = data_loss + tf.math.log(noise[0]) + tfsvi.kl_divergence(slow) / 100
        slow.optimizer.apply(tape.gradient(loss, slow.trainable_weights), slow.trainable_weights)
    assert_same(fast.network.get_weights(), slow.network.get_weights(), atol=1e-5)


def test_many_steps_a_call_equal_one_step_a_call_and_eager_steps(block_sizes):
    seen = []
    watcher = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    results = []
    for options, watchers in [({}, []), ({}, [watcher]), ({"run_eagerly": True}, [])]:
        model = compiled(with_state(), metrics=["mse"], **options)
        history = model.fit(X, Y, callbacks=watchers, validation_split=0.1, batch_size=20, **QUIET)
        results.append([*model.get_weights(), *history.history.values()])
    assert block_sizes[:3] == [4, 1, 1]
    assert seen == [0, 1, 2, 3, 4] * 2
    assert_same(results[1], results[0], atol=1e-5)
    assert_same(results[2], results[0], atol=1e-5)


class Batches(keras.utils.PyDataset):
    epochs_ended = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[32 * index :][:32], Y[32 * index :][:32]

    def on_epoch_end(self):
        self.epochs_ended += 1


def test_every_form_of_the_data_gives_the_same_weights():
    model = compiled(optimizer="sgd")
    initial = [variable.numpy() for variable in model.variables]

    def trained_on(*data, **options):
        for variable, value in zip(model.variables, initial, strict=True):
            variable.assign(value)
        model.fit(*data, shuffle=False, **QUIET, **options)
        return model.get_weights()

    expected, batches = trained_on(X, Y), Batches()
    for data in [
        (X.astype("float64"), Y[:, 0].astype("float64")),
        (X.tolist(), Y[:, 0].tolist()),
        (pd.DataFrame(X, index=range(100, 0, -1)), pd.Series(Y[:, 0])),
        (pd.DataFrame(X).astype("Float64"), pd.DataFrame(Y)),
        ({"features": X}, tf.constant(Y)),
        ([X], Y),
        (tf.data.Dataset.from_tensor_slices((X.astype("float64"), Y[:, 0])).batch(32),),
        (batches,),
    ]:
        assert_same(trained_on(*data), expected)
    assert batches.epochs_ended == 2
    generator = (batches[index % 4] for index in range(99))
    assert_same(trained_on(generator, steps_per_epoch=4, num_examples=100), expected)
    whole = X.round()
    assert_same(trained_on(whole.astype("int64"), Y), trained_on(whole, Y))


def test_named_inputs_come_from_dicts_lists_and_columns():
    inputs = [keras.Input((1,), name="size"), keras.Input((), dtype="int32", name="kind")]
    joined = keras.ops.concatenate([inputs[0], keras.layers.Embedding(2, 2)(inputs[1])], 1)
    model = compiled(keras.Model(inputs, DenseFlipout(1)(joined)))
    table = pd.DataFrame({"kind": X[:, 1] > 0, "other": 1.0, "size": X[:, 0]})
    history = model.fit(table, Y, validation_data=(dict(table), Y), **QUIET).history
    assert history["val_loss"][1] < history["val_loss"][0]
    expected = model.predict([X[:, :1], (X[:, 1] > 0) * 1], verbose=0)
    assert_same(model.predict(table, verbose=0), expected)
    with pytest.raises(ValueError, match=r"must hold the network's inputs, \['size', 'kind'\]"):
        model.predict({"size": X[:, 0]})


@pytest.mark.parametrize(
    "network", [Subclassed, lambda: keras.Sequential([DenseFlipout(4), DenseFlipout(1)])]
)
def test_a_network_without_inputs_is_built_by_a_flat_x(network):
    model = compiled(network())
    history = model.fit(X[:, 0].astype("float64"), Y, epochs=20, verbose=0).history
    assert history["data_loss"][-1] < history["data_loss"][0] - 0.5
    assert model.predict([0.0, 1.0], verbose=0)["mean"].shape == (2, 1)
    with pytest.raises(ValueError, match=r"`x`.* shape"):
        model.fit(X, Y)


def test_sequences_of_varying_length_train_from_a_data_set():
    layers = [keras.Input((None, 2)), DenseFlipout(3), keras.layers.GlobalAveragePooling1D()]
    model = compiled(keras.Sequential([*layers, DenseFlipout(1)]), SquaredError())
    data = tf.data.Dataset.range(1, 6).map(lambda n: (tf.ones((4, n, 2)), tf.fill([4], 5.0)))
    history = model.fit(data, **QUIET).history
    assert history["data_loss"][1] < history["data_loss"][0]
    assert model.predict(data, verbose=0)["mean"].shape == (20, 1)


def test_metrics_see_probabilities_and_validation_follows_its_frequency():
    x, y = classification_data(300)
    metrics = {"metrics": ["accuracy"], "weighted_metrics": ["sparse_categorical_crossentropy"]}
    model = compiled(mlp(3), Categorical(), rate=0.05, **metrics)
    options = {"validation_data": (x, y), "validation_freq": 5, "verbose": 0}
    history = model.fit(x, y, epochs=10, **options).history
    assert len(history["val_accuracy"]) == 2
    assert history["val_accuracy"][-1] > 0.85
    assert_same(history["sparse_categorical_crossentropy"], history["data_loss"], rtol=1e-3)


def test_the_progress_bar_shows_the_terms(capsys):
    eager().fit(X, Y, epochs=2)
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


def test_a_checkpoint_every_few_batches_sees_every_batch(tmp_path):
    saver = callbacks.ModelCheckpoint(
        tmp_path / "{batch}.weights.h5", save_weights_only=True, save_freq=2
    )
    eager().fit(X, Y, callbacks=[saver], verbose=0)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["2.weights.h5", "4.weights.h5"]


def test_the_loop_is_traced_once_and_again_after_freezing():
    class Counting(keras.layers.Layer):
        traces = 0

        def call(self, inputs):
            Counting.traces += 1
            return inputs

    model = compiled(keras.Sequential([keras.Input((3,)), Counting(), inner := mlp()]))
    model.fit(X, Y, **QUIET)
    traces = Counting.traces
    model.fit(X[:70], Y[:70], batch_size=16, **QUIET)
    assert Counting.traces == traces
    inner.layers[0].trainable = False
    frozen = inner.layers[0].get_weights()
    model.fit(X, Y, **QUIET)
    assert_same(inner.layers[0].get_weights(), frozen, 0, 0)


def test_train_on_batch_is_one_step_of_fit():
    first, second = eager(), eager()
    history = first.fit(X, Y, batch_size=100, shuffle=False, num_examples=500, verbose=0).history
    with pytest.raises(ValueError, match="num_examples=N"):
        second.train_on_batch(X, Y)
    assert second.train_on_batch(X, Y, num_examples=500) == pytest.approx(history["loss"][0])
    assert_same(second.get_weights(), first.get_weights())


def test_a_subclass_can_extend_the_step():
    class Logging(tfsvi.BayesianModel):
        def train_step(self, data):
            return {**super().train_step(data), "rows": tf.shape(data[1])[0]}

    model, plain = Logging(mlp(), Gaussian(), alpha=1.0), compiled(optimizer="adam")
    model.compile("adam", jit_compile=False)
    assert model.fit(X, Y, **QUIET).history["rows"] == [4, 4]
    plain.fit(X, Y, **QUIET)
    assert_same(model.get_weights(), plain.get_weights())


def test_a_model_that_xla_cannot_compile_still_trains():
    class NeedsNumPy(keras.layers.Layer):
        def call(self, inputs):
            return tf.ensure_shape(tf.numpy_function(np.sin, [inputs], tf.float32), inputs.shape)

    model = compiled(keras.Sequential([keras.Input((3,)), NeedsNumPy(), mlp()]), jit_compile="auto")
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        start_a_long_fit(model, X, Y)
    assert model.optimizer.iterations == 8


@pytest.mark.parametrize("xla", [True, False])
def test_a_diverging_fit_ends_with_a_message_and_finite_weights(xla):
    model = compiled(
        likelihood=SquaredError(), optimizer=keras.optimizers.SGD(1e4), jit_compile=xla
    )
    with pytest.raises(FloatingPointError, match=r"in epoch 1.*Lower the learning rate"):
        model.fit(X, Y, batch_size=5, **QUIET)
    assert all(np.isfinite(each).all() for each in [*model.variables, *model.optimizer.variables])


def test_a_generator_that_runs_out_ends_training_with_a_warning():
    model, generator = eager(), (Batches()[index] for index in range(4))
    with pytest.warns(UserWarning, match="ran out of batches in epoch 2"):
        assert model.fit(generator, num_examples=100, **QUIET).epoch == [0]
    assert model.optimizer.iterations == 4


def test_class_weights_leave_the_validation_rows_alone():
    (x, y), model = classification_data(100), eager(mlp(3), Categorical())
    logs = model.fit(x, y, class_weight={0: 9.0}, validation_split=0.2, verbose=0).history
    assert logs["val_loss"] == pytest.approx([model.evaluate(x[80:], y[80:], verbose=0)])


def excluding_biases(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "wrap",
    [
        lambda each: each,
        keras.optimizers.LossScaleOptimizer,
        pytest.param(
            lambda each: keras.optimizers.MultiOptimizer(lambda _: each), marks=needs_keras_3_16
        ),
    ],
)
def test_weight_decay_shrinks_means_and_leaves_scales_and_noise(wrap):
    weights = []
    for decay in (None, 0.5):
        model = eager(
            optimizer=wrap(excluding_biases(keras.optimizers.SGD(0.1, weight_decay=decay)))
        )
        model.network.layers[0].bias.assign(np.ones(8))
        model.train_on_batch(X, Y, num_examples=100)
        weights.append(model.trainable_weights)
    changed = [a.name for a, b in zip(*weights, strict=True) if not np.array_equal(a, b)]
    assert changed == ["kernel_mean"] * 2


def test_alpha_counts_updates_as_the_learning_rate_does(tmp_path):
    rising = keras.optimizers.schedules.PolynomialDecay(0.0, 100, 1.0)
    model = compiled(
        alpha=rising, optimizer=keras.optimizers.SGD(0.0, gradient_accumulation_steps=4)
    )
    assert model.fit(X, Y, epochs=3, verbose=0).history["alpha"] == pytest.approx([0, 0.01, 0.02])
    assert model.optimizer.iterations == 3
    model.compile(keras.optimizers.SGD(0.0), jit_compile=False)
    assert model.fit(X, Y, verbose=0).history["alpha"] == pytest.approx([0.06])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(X, Y, verbose=0).history["alpha"] == pytest.approx([0.1])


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
