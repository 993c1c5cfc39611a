"""`alpha="auto"`, through `fit`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    FIXTURES,
    Subclassed,
    assert_same,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    regression_data,
)
from keras import callbacks

import tfsvi
from tfsvi._training.data.identities import identities
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, SquaredError
from tfsvi.priors import FanIn, Normal

X, Y = regression_data(60)


def state(model):
    steering = model._trainer.steering
    values = [each.numpy() for each in [*model.variables, *model.optimizer.variables]]
    return [*values, np.array(steering.controller), steering.held_out]


def held_out(model, x=X):
    return np.isin(identities([x]), model._trainer.steering.held_out)


def wide(features, outputs=1):
    hidden = [DenseFlipout(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((features,)), *hidden, DenseFlipout(outputs)])


def test_a_wide_network_on_few_rows_is_good_and_stays_good():
    x = np.random.default_rng(0).normal(size=(2150, 5))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + np.random.default_rng(1).normal(scale=0.4, size=len(x))
    model, found = compiled(wide(5), alpha="auto", rate=0.003, jit_compile=True), []
    for steps in (800, 5600):
        history = model.fit(x[:150], y[:150], steps_per_epoch=steps, verbose=0).history
        model.refine(x[:150], y[:150])
        found.append(scores := tfsvi.metrics.evaluate(model, x[150:], y[150:]))
        assert scores["rmse"] < 0.5 * y.std()
        assert 0.84 <= scores["coverage"] <= 0.96
    assert found[1]["log_likelihood"] > found[0]["log_likelihood"] - 0.1
    assert model.alpha == "auto"
    assert 0.05 < history["alpha"][-1] <= 1


def test_a_classifier_does_not_become_sure_of_random_labels():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1500, 10)), random.integers(2, size=1500)
    model = compiled(wide(10, 2), Categorical(), alpha="auto", rate=0.003, jit_compile=True)
    model.fit(x[:500], y[:500], steps_per_epoch=4000, verbose=0)
    assert tfsvi.metrics.evaluate(model, x[500:], y[500:])["log_likelihood"] > np.log(0.5) - 0.1


@pytest.mark.parametrize("as_stream", [False, True])
def test_held_out_rows_do_not_train_the_network(as_stream):
    def fitted(y):
        likelihood = tfsvi.likelihoods.Gaussian(standardize=False)
        model = eager(mlp(), likelihood, alpha="auto")
        stream = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(60, seed=1).batch(20)
        model.fit(*[stream] if as_stream else [X, y], verbose=0)
        return model

    model = fitted(Y)
    assert held_out(model).sum() == 12
    other = fitted(np.where(held_out(model)[:, None], Y + 0.01, Y))
    assert_same(other.get_weights(), model.get_weights(), 0, 1e-7)
    trained = fitted(np.where(held_out(model)[:, None], Y, Y + 0.01))
    assert not np.allclose(*(each.network.get_weights()[0] for each in (trained, model)), 0, 1e-7)


def test_validation_rows_steer_instead_and_every_row_trains():
    def last_alpha(y_validation):
        model = compiled(wide(3), alpha="auto")
        options = {"validation_data": (X, y_validation), "steps_per_epoch": 300, "verbose": 0}
        alpha = model.fit(X, Y, **options).history["alpha"][-1]
        assert not held_out(model).any()
        assert model._trainer.objective.num_examples == 60
        return alpha

    with_other_noise = 10 + 3 * X[:, :1] - X[:, 1:2] + np.random.default_rng(5).normal(size=(60, 1))
    assert last_alpha(with_other_noise) > 3 * last_alpha(Y)


def test_only_priors_that_were_left_unset_are_scaled_and_only_by_a_steered_fit():
    layers = [DenseFlipout(4, prior=Normal()), DenseFlipout(4), DenseFlipout(1)]
    network = keras.Sequential([keras.Input((3,)), *layers])
    layers[1].prior = Normal(scale=0.3)
    model = eager(keras.models.clone_model(network), alpha="auto")
    model.alpha = 1.0
    model.fit(X, Y, verbose=0)
    assert [float(each.prior.scale) for each in model.network.layers] == [1, 0.3, 1]
    model.alpha = "auto"
    with pytest.warns(UserWarning, match="trained before.*`validation_data`"):
        model.fit(X, Y, verbose=0)
    model.fit(X, Y, verbose=0)
    assert [type(each.prior) for each in model.network.layers] == [Normal, Normal, FanIn]


def test_a_compiled_loop_takes_up_the_scaled_priors_and_a_late_built_network_gets_them():
    model = compiled(Subclassed(), optimizer=keras.optimizers.SGD(0.0))
    first = model.fit(X, Y, verbose=0).history["kl"]
    model.alpha = "auto"
    second = model.fit(X, Y, verbose=0).history["kl"]
    assert_same(second, [float(tfsvi.kl_divergence(model.network))])
    assert second < first


def test_a_converted_network_keeps_its_prior_unset():
    plain = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    assert not tfsvi.bayesianize(plain, verbose=False).layers[0].has_prior
    assert tfsvi.bayesianize(plain, prior=Normal(), verbose=False).layers[0].has_prior


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_fit_goes_on_exactly_from_a_file_or_a_backup(as_stream, tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise ZeroDivisionError

    stream = tf.data.Dataset.from_tensor_slices((X, Y)).batch(12)
    feed = {"x": stream} if as_stream else {"x": X, "y": Y}
    feed |= {"steps_per_epoch": 33, "verbose": 0}
    straight = compiled(alpha="auto")
    alphas = straight.fit(epochs=4, **feed).history["alpha"]
    assert len(set(alphas)) == 4

    stopped, backup = compiled(alpha="auto"), callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(ZeroDivisionError):
        stopped.fit(
            epochs=4, callbacks=[backup, callbacks.LambdaCallback(on_epoch_begin=crash)], **feed
        )
    stopped.save(tmp_path / "model.keras")
    loaded, restarted = keras.saving.load_model(tmp_path / "model.keras"), compiled(alpha="auto")
    loaded.fit(epochs=2, **feed)
    restarted.fit(epochs=4, callbacks=[backup, EveryBatch()], **feed)
    for model in (loaded, restarted):
        assert_same(state(model), state(straight), 0, 0)


class EveryBatch(callbacks.Callback):
    """It cuts a fit into other blocks."""

    def on_train_batch_end(self, batch, logs=None):
        pass


def test_a_weights_file_brings_the_priors_and_alpha(tmp_path):
    model, other = eager(alpha="auto"), eager(alpha="auto")
    model.fit(X, Y, verbose=0)
    model.save_weights(tmp_path / "model.weights.h5")
    other.optimizer.build(other.trainable_weights)
    other.load_weights(tmp_path / "model.weights.h5")
    assert_same(*(tfsvi.kl_divergence(each.network) for each in (model, other)))
    assert_same(*(each._trainer.objective.alpha for each in (model, other)))


@needs_keras_3_16
def test_a_steered_model_of_format_version_3_opens_whole():
    expected = json.loads((FIXTURES / "format_3_steered.json").read_text())
    model = keras.saving.load_model(FIXTURES / "format_3_steered.keras")
    assert np.flatnonzero(held_out(model)).tolist() == expected["held_out"]
    assert_same(
        model.predict(X[:3], verbose=0)["variance"][:, 0], np.array(expected["variance"]), 1e-3
    )
    history = model.fit(X, Y, steps_per_epoch=25, verbose=0).history
    assert_same(history["alpha"], expected["alpha"], 1e-3)


def test_a_callback_can_take_over_and_early_stopping_works():
    def take_over(epoch, logs):
        model.alpha = 0.5

    model = compiled(alpha="auto")
    watchers = [
        callbacks.LambdaCallback(on_epoch_end=take_over),
        callbacks.EarlyStopping("alpha", patience=2, mode="max", restore_best_weights=True),
    ]
    history = model.fit(X, Y, epochs=9, steps_per_epoch=30, callbacks=watchers, verbose=0).history
    assert history["alpha"][1:] == [0.5] * 3


def test_sequences_of_many_lengths():
    def batches():
        for seed in range(6):
            x = np.random.default_rng(seed).normal(size=(10, 3 + seed % 3, 2)).astype("float32")
            yield x, x.mean(axis=1)[:, :1]

    specs = tf.TensorSpec([None, None, 2]), tf.TensorSpec([None, 1])
    layers = [keras.layers.GlobalAveragePooling1D(), DenseFlipout(1)]
    model = compiled(keras.Sequential([keras.Input((None, 2)), *layers]), alpha="auto")
    model.fit(tf.data.Dataset.from_generator(batches, output_signature=specs), epochs=5, verbose=0)
    controller = model._trainer.steering.controller
    assert len(model._trainer.steering.held_out) == 12
    assert np.isfinite(controller).all()


def test_a_label_at_each_position_of_a_masked_sequence():
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), DenseFlipout(3)]
    network = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    x = np.sort(np.random.default_rng(0).integers(9, size=(50, 8)))[:, ::-1]
    (model := eager(network, Categorical(), alpha="auto")).fit(x, x % 3, verbose=0)
    assert model._trainer.steering.controller.held_out == pytest.approx(np.log(3), abs=0.05)


def test_two_replicas_steer_as_one_device():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        replicated = compiled(alpha="auto")
    single = compiled(alpha="auto")
    found = [
        each.fit(X, Y, epochs=3, steps_per_epoch=25, verbose=0).history
        for each in (replicated, single)
    ]
    assert len(set(found[0]["alpha"])) == 3
    assert_same(*found, 1e-3)


def test_data_whose_rows_cannot_be_found_again_needs_validation_rows():
    def augmented(x, y):
        shift = tf.numpy_function(lambda: np.float32(random.random()), [], "float32")
        return x + tf.reshape(shift, ()), y

    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(20)
    random = np.random.default_rng(0)
    model = eager(alpha="auto")
    before = model.get_weights()
    for make, cause in [
        (lambda: dataset.map(augmented), "other rows in each pass"),
        (dataset.as_numpy_iterator, "in a generator"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.*Pass `validation_data`"):
            model.fit(make(), steps_per_epoch=3, num_examples=60, verbose=0)
        assert_same(model.get_weights(), before, 0, 0)
    for data in (dataset.map(augmented), dataset.as_numpy_iterator(), dataset.repeat()):
        model.fit(data, steps_per_epoch=3, num_examples=60, validation_data=dataset, verbose=0)
    model = eager(alpha="auto")
    model.fit(dataset.repeat(), steps_per_epoch=3, num_examples=60, verbose=0)
    assert held_out(model).sum() == 12


@pytest.mark.parametrize("x", [X[:6], np.tile(X[:15], (4, 1))])
def test_too_few_rows_or_only_categories_get_a_warning(x):
    with pytest.warns(UserWarning, match="too few that do not repeat") as raised:
        eager(alpha="auto").fit(x, Y[: len(x)], verbose=0)
    assert [each.filename for each in raised] == [__file__]


def test_what_cannot_be_steered_is_refused():
    with pytest.raises(ValueError, match="Received: 'Auto'"):
        compiled(alpha="Auto")
    with pytest.raises(ValueError, match=r"Use `tfsvi\.likelihoods\.Gaussian"):
        compiled(mlp(), SquaredError(), alpha="auto")
    with pytest.raises(ValueError, match="Call `fit`, or set"):
        compiled(alpha="auto").train_on_batch(X, Y, num_examples=60)
    switch = callbacks.LambdaCallback(on_train_begin=lambda _: setattr(model, "alpha", "auto"))
    with pytest.raises(ValueError, match="Set it before `fit`"):
        (model := eager()).fit(X, Y, callbacks=[switch], verbose=0)


def test_a_step_of_ones_own_needs_validation_rows():
    class Unweighted(tfsvi.BayesianModel):
        def train_step(self, data):
            return super().train_step(data[:2])

    model = Unweighted(mlp(), tfsvi.likelihoods.Gaussian(), alpha="auto")
    model.compile("adam", run_eagerly=True)
    with pytest.raises(ValueError, match="`train_step` of your own"):
        model.fit(X, Y, verbose=0)
    assert model.fit(X, Y, validation_split=0.2, verbose=0).history["alpha"] != [1]


def test_plain_layers_that_learn_the_rows_by_heart_get_a_warning():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, "relu") for _ in range(2)]
    network = keras.Sequential([keras.Input((3,)), *layers, DenseFlipout(1)])
    model = compiled(network, alpha="auto", jit_compile=True)
    with pytest.warns(UserWarning, match="has overfitted.*`EarlyStopping`"):
        model.fit(X, np.random.default_rng(1).normal(size=60), steps_per_epoch=1500, verbose=0)
