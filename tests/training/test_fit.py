"""What a Keras user expects of `fit`."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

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
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(100)
QUIET = {"epochs": 2, "verbose": 0}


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


def test_train_on_batch_is_one_step_of_fit():
    first, second = eager(), eager()
    history = first.fit(X, Y, batch_size=100, shuffle=False, num_examples=500, verbose=0).history
    with pytest.raises(ValueError, match="num_examples=N"):
        second.train_on_batch(X, Y)
    assert second.train_on_batch(X, Y, num_examples=500) == pytest.approx(history["loss"][0])
    assert_same(second.get_weights(), first.get_weights())


def test_a_subclass_can_extend_the_step(plain):
    class Logging(tfsvi.BayesianModel):
        def train_step(self, data):
            return {**super().train_step(data), "rows": tf.shape(data[1])[0]}

    model, usual = Logging(mlp(), Gaussian(), alpha=1.0, refine=False), plain()
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    assert model.fit(X, Y, **QUIET).history["rows"] == [4, 4]
    usual.fit(X, Y, **QUIET)
    assert_same(model.get_weights(), usual.get_weights())


def test_a_generator_that_runs_out_ends_training_with_a_warning(plain):
    model, generator = plain(), (Batches()[index] for index in range(4))
    with pytest.warns(UserWarning, match="ran out of batches in epoch 2"):
        assert model.fit(generator, num_examples=100, **QUIET).epoch == [0]
    assert model.optimizer.iterations == 4


def test_class_weights_leave_the_validation_rows_alone():
    (x, y), model = classification_data(100), eager(mlp(3), Categorical())
    logs = model.fit(x, y, 80, class_weight={0: 9.0}, validation_split=0.2, verbose=0).history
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
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    assert model.fit(X, Y, verbose=0).history["alpha"] == pytest.approx([0.06])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(X, Y, verbose=0).history["alpha"] == pytest.approx([0.1])


def test_keras_limits_on_epochs_and_steps_hold(plain):
    model = plain()
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(3)
    try:
        with pytest.warns(UserWarning, match="limits the (epochs to 2|steps to 3)"):
            model.fit(X, Y, epochs=50, verbose=0)
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)
    assert model.optimizer.iterations == 6
