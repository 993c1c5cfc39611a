"""`alpha="auto"`, through `fit`."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import tfsvi
from tests.helpers import (
    FIXTURES,
    Subclassed,
    assert_same,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    regression_data,
)
from tfsvi._data.identities import identities
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, SquaredError
from tfsvi.priors import FanIn, Normal

pytestmark = pytest.mark.slow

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


@pytest.mark.usefixtures("grappler")
def test_a_wide_network_on_few_rows_is_good_and_stays_good(reusable):
    """On average, since the coverage ranges from 0.83 to 0.97 over these sets of 150 rows."""

    def early_and_late(seed):
        x = np.random.default_rng(seed).normal(size=(2150, 5))
        noise = np.random.default_rng(seed + 1).normal(scale=0.4, size=len(x))
        model, y = new(), np.sin(2 * x[:, 0]) + x[:, 1] + noise
        for steps in (800, 5600):
            history = model.fit(x[:150], y[:150], steps_per_epoch=steps, verbose=0).history
            model.refine(x[:150], y[:150])
            scores = tfsvi.metrics.evaluate(model, x[150:], y[150:])
            yield scores["rmse"] / y.std(), scores["coverage"], scores["log_likelihood"]
        assert model.alpha == "auto"
        assert 0.05 < history["alpha"][-1] <= 1

    new = reusable(compiled(wide(5), alpha="auto", rate=0.003, jit_compile=True))
    found = [list(early_and_late(seed)) for seed in (0, 2, 4, 6)]
    error, coverage, log_likelihood = np.mean(found, axis=0).T
    assert error.max() < 0.5
    assert 0.84 <= coverage.min() <= coverage.max() <= 0.96
    assert log_likelihood[1] > log_likelihood[0] - 0.1


def test_a_classifier_does_not_become_sure_of_random_labels():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1500, 10)), random.integers(2, size=1500)
    model = compiled(wide(10, 2), Categorical(), alpha="auto", rate=0.003, jit_compile=True)
    model.fit(x[:500], y[:500], steps_per_epoch=4000, verbose=0)
    assert tfsvi.metrics.evaluate(model, x[500:], y[500:])["log_likelihood"] > np.log(0.5) - 0.1


def test_held_out_rows_do_not_train_the_network(reusable):
    def fitted(y, as_stream):
        stream = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(60, seed=1).batch(20)
        new().fit(*[stream] if as_stream else [X, y], verbose=0)
        return model.get_weights(), model.network.get_weights()[0]

    model = compiled(mlp(), tfsvi.likelihoods.Gaussian(standardize=False), alpha="auto")
    new = reusable(model)
    for as_stream in (False, True):
        weights, kernel = fitted(Y, as_stream)
        is_held = held_out(model)[:, None]
        assert is_held.sum() == 12
        assert_same(fitted(np.where(is_held, Y + 0.01, Y), as_stream)[0], weights, 0, 1e-7)
        _, other = fitted(np.where(is_held, Y, Y + 0.01), as_stream)
        assert not np.allclose(other, kernel, 0, 1e-7)


def test_validation_rows_steer_instead_and_every_row_trains(reusable):
    new = reusable(compiled(wide(3), alpha="auto"))

    def last_alpha(y_validation):
        model = new()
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
def test_a_fit_goes_on_exactly_from_a_file_or_a_backup(as_stream, steered, tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise ZeroDivisionError

    stream = tf.data.Dataset.from_tensor_slices((X, Y)).batch(12)
    feed = {"x": stream} if as_stream else {"x": X, "y": Y}
    feed |= {"steps_per_epoch": 33, "verbose": 0}
    model = steered()
    alphas, straight = model.fit(epochs=4, **feed).history["alpha"], state(model)
    assert len(set(alphas)) == 4

    stopped, backup = steered(), callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(ZeroDivisionError):
        stopped.fit(
            epochs=4, callbacks=[backup, callbacks.LambdaCallback(on_epoch_begin=crash)], **feed
        )
    stopped.save(tmp_path / "model.keras")
    loaded, restarted = keras.saving.load_model(tmp_path / "model.keras"), steered()
    loaded.fit(epochs=2, **feed)
    restarted.fit(epochs=4, callbacks=[backup, EveryBatch()], **feed)
    for model in (loaded, restarted):
        assert_same(state(model), straight, 0, 0)


class EveryBatch(callbacks.Callback):
    """It cuts a fit into other blocks."""

    def on_train_batch_end(self, batch, logs=None):
        pass


def test_a_weights_file_brings_the_priors_and_alpha(steered, tmp_path):
    model, other = steered(), eager(alpha="auto")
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
    # The default method is no longer the one that gave the fixture's `variance`.
    variance = tfsvi.Predictor(model, method="weights").predict(X[:3])["variance"]
    assert_same(variance[:, 0], np.array([0.71546, 0.72434, 0.88446]), 1e-3)
    history = model.fit(X, Y, steps_per_epoch=25, verbose=0).history
    assert_same(history["alpha"], expected["alpha"], 1e-3)


def test_a_callback_can_take_over_and_early_stopping_works(steered):
    def take_over(epoch, logs):
        model.alpha = 0.5

    model = steered()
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


def test_a_bad_alpha_is_refused():
    with pytest.raises(ValueError, match="Received: 'Auto'"):
        compiled(alpha="Auto")


def batches(noise=0.0, read=None, seed=0):
    random = np.random.default_rng(seed)
    for start in itertools.cycle([0, 20, 40]):
        if read is not None:
            read.append(start)
        rows = slice(start, start + 20)
        yield np.float32(X[rows] + noise * random.normal(size=(20, 3))), Y[rows]


def test_a_generator_is_steered_as_a_data_set_and_no_batch_is_lost(steered):
    found, read = [], []
    for x in (batches(read=read), tf.data.Dataset.from_tensor_slices((X, Y)).batch(20).repeat()):
        model = steered()
        model.fit(x, epochs=15, steps_per_epoch=3, num_examples=60, verbose=0)
        found.append(state(model))
    assert held_out(model).sum() == 12
    assert_same(*found, 0, 0)
    model.fit(batches(read=read), steps_per_epoch=2, num_examples=60, verbose=0)
    assert len(read) == 47


def test_an_augmented_generator_is_found_out_in_its_second_pass(steered):
    model, options = steered(), {"steps_per_epoch": 3, "num_examples": 60}
    alphas = model.fit(batches(0.01), epochs=9, verbose=0, **options).history["alpha"]
    assert alphas[0] < alphas[-1] == 1
    assert not len(model._trainer.steering.held_out)


@pytest.mark.parametrize("kind", ["augmented", "few", "categories"])
def test_where_no_rows_can_be_held_out_a_fit_is_that_of_alpha_1(kind):
    def fitted(alpha):
        model = eager(alpha=alpha)
        if kind == "augmented":
            passes = itertools.count()
            specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
            stream = tf.data.Dataset.from_generator(
                lambda: itertools.islice(batches(1e-4, seed=next(passes)), 3),
                output_signature=specs,
            )
            return model.fit(stream, verbose=0).history
        x = X[:6] if kind == "few" else np.tile(X[:15], (4, 1))
        return model.fit(x, Y[: len(x)], verbose=0).history

    assert_same(fitted("auto"), fitted(1.0), 1e-3 if kind == "augmented" else 0, 0)


def test_one_batch_keeps_the_alpha_that_a_fit_reached_or_else_1(steered):
    model = steered()
    assert model.train_on_batch(X, Y, num_examples=60, return_dict=True)["alpha"] == 1
    reached = model.fit(X, Y, verbose=0).history["alpha"][-1]
    assert model.train_on_batch(X, Y, return_dict=True)["alpha"] == pytest.approx(reached)
    assert reached < 1


def test_auto_that_a_callback_sets_begins_with_the_next_fit(steered):
    switch = callbacks.LambdaCallback(on_train_begin=lambda _: setattr(model, "alpha", "auto"))
    model = steered()
    model.alpha = 0.5
    assert model.fit(X, Y, callbacks=[switch], verbose=0).history["alpha"] == [1]
    assert model.fit(X, Y, verbose=0).history["alpha"] < [1]


def test_a_squared_error_is_steered_in_units_of_twice_the_noise_variance(tmp_path):
    model = compiled(mlp(), SquaredError(), alpha="auto", rate=0.03)
    model.fit(X, Y - 10, steps_per_epoch=600, verbose=0)
    steering, alpha = model._trainer.steering, model._trainer.objective.alpha
    squares = np.square(np.array(model.draws(X, 200, seed=0)) - (Y - 10))[:, ~held_out(model)]
    assert alpha / steering.controller.alpha == pytest.approx(2 * squares.mean(), rel=0.3)
    expected = np.log(2 * np.pi * np.e * squares.mean()) / 2
    assert steering.controller.trained == pytest.approx(expected, abs=0.3)
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras")._trainer.objective.alpha == alpha


def test_a_squared_error_of_large_targets_is_neither_shrunk_nor_made_to_diverge():
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1)])
    model = compiled(network, SquaredError(), alpha="auto", optimizer=keras.optimizers.SGD(0.1))
    model.fit(X, 100 * X[:, :1], steps_per_epoch=200, verbose=0)
    assert_same(network.get_weights()[0], [[100], [0], [0]], atol=1)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_step_of_ones_own_never_meets_a_held_out_row(as_stream):
    met = []

    class Unweighted(tfsvi.BayesianModel):
        def train_step(self, data):
            met.extend(data[0].numpy())
            return super().train_step(data[:2])

    model = Unweighted(mlp(), tfsvi.likelihoods.Gaussian(), alpha="auto")
    model.compile("adam", run_eagerly=True)
    stream = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
    model.fit(*[stream] if as_stream else [X, Y], groups=np.arange(60) // 6, verbose=0)
    assert (len(met), held_out(model).sum()) == (60, 12)
    assert set(identities([np.array(met)])) == set(identities([X[~held_out(model)]]))


NOISE = np.random.default_rng(1).normal(size=(200, 4))


def memorizer(**options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, "relu") for _ in range(2)]
    network = keras.Sequential([keras.Input((3,)), *layers, DenseFlipout(1, seed=0)])
    return compiled(network, alpha="auto", **options)


@pytest.fixture(scope="module")
def new_memorizer(reusable):
    return reusable(memorizer())


def held_out_loss(model):
    rows = NOISE[held_out(model, NOISE[:, :3])]
    return model.evaluate(rows[:, :3], rows[:, 3], verbose=0)


def test_plain_layers_end_with_their_best_weights_however_training_is_cut_up(new_memorizer):
    options = {"x": NOISE[:, :3], "y": NOISE[:, 3], "steps_per_epoch": 300, "verbose": 0}
    whole = new_memorizer()
    whole.fit(epochs=4, **options)
    assert held_out_loss(whole) < 1.8  # a standard normal has 1.42
    expected, looped = state(whole), new_memorizer()
    for _ in range(4):
        looped.fit(**options)
    assert_same(state(looped), expected, 0, 0)

    changed = [each + np.float32(0.01) for each in looped.network.get_weights()]
    looped.network.set_weights(changed)
    looped.fit(epochs=0, **options)
    assert_same(looped.network.get_weights(), changed, 0, 0)

    stopper = callbacks.EarlyStopping("data_loss", patience=9, restore_best_weights=True)
    theirs = new_memorizer()
    theirs.fit(epochs=4, callbacks=[stopper], **options)
    assert held_out_loss(theirs) > 1.8
    assert_same(theirs.get_weights(), stopper.best_weights, 0, 0)


def test_two_replicas_steer_as_one_device_and_end_refined_with_their_best_weights(
    new_memorizer, tmp_path
):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = memorizer(refine=True)
    x, options = NOISE[:, :3], {"y": NOISE[:, 3], "epochs": 3, "verbose": 0}
    history = model.fit(x, steps_per_epoch=25, **options).history
    assert len(set(history["alpha"])) == 3
    assert_same(history, new_memorizer().fit(x, steps_per_epoch=25, **options).history, 1e-3)

    saver = callbacks.ModelCheckpoint(tmp_path / "m.keras")
    model.fit(x, steps_per_epoch=275, callbacks=[saver], **options)
    assert held_out_loss(model) < 1.8
    outputs = keras.saving.load_model(tmp_path / "m.keras").predict(x, verbose=0)
    assert "novelty" in outputs
    assert_same(outputs, model.predict(x, verbose=0))
