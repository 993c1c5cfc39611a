"""`MirroredStrategy`, on two devices of one process."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfsvi
from tests.helpers import assert_same, compiled, mlp, needs_keras_3_16, regression_data
from tests.training.fits import start_a_long_fit
from tfsvi.layers import DenseFlipout, DenseLocalReparameterization
from tfsvi.likelihoods import Gaussian, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(43)
QUIET = {"epochs": 2, "verbose": 0}


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def twins(strategy, make):
    """The same model on two replicas and on one device."""
    models = []
    for scope in (strategy.scope(), contextlib.nullcontext()):
        keras.utils.set_random_seed(1)
        with scope:
            models.append(make())
    return models


def assert_train_alike(strategy, make, *data, **options):
    models = twins(strategy, make)
    histories = [model.fit(*data, **QUIET, **options).history for model in models]
    assert_same(*histories, atol=1e-5)
    assert_same(*(model.get_weights() for model in models), atol=1e-5)
    for variable in [*models[0].variables, *models[0].optimizer.variables]:
        assert_same(*strategy.experimental_local_results(variable.value), 0, 0)
    return models


@pytest.mark.usefixtures("grappler")
def test_two_replicas_train_as_one_device(strategy, tmp_path):
    def make():
        first = DenseLocalReparameterization(3, kernel_regularizer="l2", init_stddev=0.3)
        # SGD shows a gradient's scale, which Adam hides. The clipping acts on the first steps.
        optimizer = keras.optimizers.SGD(0.02, momentum=0.5, global_clipnorm=5.0)
        return compiled(
            keras.Sequential([keras.Input((3,)), first, mlp()]),
            alpha=keras.optimizers.schedules.PolynomialDecay(0.5, 10, 1.0),
            optimizer=optimizer,
            metrics=[keras.metrics.R2Score()],
            weighted_metrics=["mae"],
        )

    # Batches of 21 split unevenly, and the last one leaves a replica without a row.
    options = {"batch_size": 21, "sample_weight": np.linspace(0, 2, 43)}
    options["callbacks"] = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping(restore_best_weights=True),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    mirrored, single = assert_train_alike(
        strategy, make, X, Y, validation_data=(X[:21], Y[:21]), **options
    )
    expected = tfsvi.Predictor(single).predict(X)
    assert_same(tfsvi.Predictor(mirrored).predict(X), expected, atol=1e-5)
    mirrored.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(X, verbose=0), expected, atol=1e-5)


def test_a_loaded_model_goes_on_inside_the_scope(strategy, tmp_path):
    network = keras.Sequential([keras.Input((3,)), DenseLocalReparameterization(1)])
    single = compiled(network, metrics=["mae"], draws_per_step=2)
    single.fit(X, Y, verbose=0)
    single.save(tmp_path / "model.keras")
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(9)

    def use(model):
        losses = model.fit(data, **QUIET).history["loss"]
        step, score = model.train_on_batch(X, Y), model.evaluate(data, verbose=0)
        return [losses, step, score, model.predict(X, verbose=0)["variance"]]

    with strategy.scope():
        results = use(keras.saving.load_model(tmp_path / "model.keras"))
    assert_same(results, use(single), atol=1e-5)


@needs_keras_3_16  # an older one sums an activity regulariser over the batch
def test_synchronised_normalisation_beside_an_added_loss(strategy):
    def make():
        first = layers.Dense(3, activity_regularizer=keras.regularizers.L2(0.5))
        normalize = layers.BatchNormalization(momentum=0.5, synchronized=True)
        network = keras.Sequential([keras.Input((3,)), first, normalize, DenseFlipout(1)])
        return compiled(network, optimizer="sgd", jit_compile="auto")

    assert_train_alike(strategy, make, X, Y, batch_size=15)


def test_masked_sequences_and_sparse_gradients_under_xla(strategy):
    def make():
        embed = layers.Embedding(4, 3, mask_zero=True)
        network = keras.Sequential([keras.Input((5,), dtype="int32"), embed, DenseFlipout(1)])
        xla = tf.distribute.has_strategy()
        return compiled(network, optimizer="sgd", weighted_metrics=["mae"], jit_compile=xla)

    tokens = np.random.default_rng(0).integers(4, size=(14, 5))
    assert_train_alike(strategy, make, tokens, tokens[..., None] * 2.0, batch_size=7)


def test_an_overflow_on_one_replica_skips_the_step_on_both(strategy):
    with strategy.scope():
        network = keras.Sequential([keras.Input((1,)), DenseFlipout(1, dtype="mixed_float16")])
        model = compiled(network, SquaredError())
    before = network.get_weights()
    model.train_on_batch([[0.0], [0.0]], [0.0, 100.0], num_examples=2)
    assert model.optimizer.dynamic_scale == 2**14
    for variable, old in zip(network.weights, before, strict=True):
        assert_same([*strategy.experimental_local_results(variable.value)], [old, old], 0, 0)


class Recorder(keras.metrics.Metric):
    def __init__(self, shape):
        super().__init__()
        self.seen = self.add_variable(shape, "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.seen.assign(tf.reshape(y_pred, self.seen.shape))

    def result(self):
        return 0.0


@pytest.mark.parametrize("source", [DenseFlipout, DenseLocalReparameterization, layers.Dropout])
def test_replicas_draw_independent_noise(strategy, source):
    rows, width = 2000, 4
    with strategy.scope():
        if source is layers.Dropout:
            steady = DenseFlipout(width, kernel_initializer="identity", init_stddev=1e-6)
            stack = [layers.Dropout(0.5), steady]
        else:
            stack = [source(width, init_stddev=1.0)]
        recorder = Recorder((2, rows, width))
        network = keras.Sequential([keras.Input((width,)), *stack])
        model = compiled(
            network, SquaredError(), optimizer=keras.optimizers.SGD(0.0), metrics=[recorder]
        )
    steps = []
    for _ in range(2):
        model.train_on_batch(*[np.ones((2 * rows, width))] * 2, num_examples=1)
        steps.append(recorder.seen.numpy())
    # One series for each step, replica and unit.
    correlations = np.corrcoef(np.moveaxis(steps, 2, -1).reshape(-1, rows))
    assert np.abs(correlations - np.eye(16)).max() < 4.5 / np.sqrt(rows)


def test_a_late_built_network_pools_its_moving_averages_and_its_own_metrics(strategy):
    class Summing(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.total = keras.metrics.Sum(name="total")

        def call(self, inputs):
            self.total.update_state(inputs)
            return inputs

    with strategy.scope():
        normalize = layers.BatchNormalization(momentum=0.0)
        network = keras.Sequential([Summing(), normalize, DenseFlipout(1)])
        model = tfsvi.BayesianModel(network, Gaussian())
    model.compile("sgd", jit_compile=False)
    assert_same(model.fit(X, Y, batch_size=43, verbose=0).history["total"], [X.sum()], atol=1e-4)
    means = strategy.experimental_local_results(normalize.moving_mean.value)
    assert_same(list(means), [X.mean(axis=0)] * 2)


@pytest.mark.usefixtures("grappler")
def test_divergence_is_undone_on_every_replica(strategy):
    with strategy.scope():
        model = compiled(likelihood=SquaredError(), optimizer=keras.optimizers.SGD(1e4))
    with pytest.raises(FloatingPointError, match="Lower the learning rate"):
        model.fit(X, Y, batch_size=4, **QUIET)
    for variable in model.variables:
        assert np.isfinite(strategy.experimental_local_results(variable.value)).all()


def test_a_model_that_xla_cannot_compile_still_trains(strategy):
    class NeedsNumPy(keras.layers.Layer):
        def call(self, inputs):
            return tf.ensure_shape(tf.numpy_function(np.sin, [inputs], tf.float32), inputs.shape)

    with strategy.scope():
        network = keras.Sequential([keras.Input((3,)), NeedsNumPy(), DenseFlipout(1)])
        model = compiled(network, optimizer="sgd", jit_compile="auto")
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        start_a_long_fit(model, X, Y)
    assert model.optimizer.iterations.numpy() == 4


def test_noise_from_the_global_seed_is_refused(strategy):
    keras.random.normal(())
    jitter = layers.Lambda(lambda x: x + keras.random.normal(tf.shape(x)), output_shape=(3,))
    with strategy.scope():
        model = compiled(keras.Sequential([keras.Input((3,)), jitter, DenseFlipout(1)]))
    with pytest.raises(NotImplementedError, match="such as Keras' global seed"):
        model.fit(X, Y, verbose=0)


def test_what_cannot_be_shared_out_is_refused(strategy):
    class Custom(tfsvi.BayesianModel):
        def train_step(self, data):
            return super().train_step(data)

    outside, optimizer = compiled(), keras.optimizers.Adam()
    with strategy.scope():
        network, custom = mlp(), Custom(mlp(), Gaussian())
        custom.compile()
        eager, stray = compiled(run_eagerly=True), compiled(optimizer=optimizer)
        with pytest.raises(ValueError, match="outside the MirroredStrategy's scope"):
            outside.fit(X, Y)
    for model in (stray, compiled(network)):
        with pytest.raises(ValueError, match="outside the MirroredStrategy's scope"):
            model.fit(X, Y)
    with pytest.raises(ValueError, match="`run_eagerly` cannot be used"):
        eager.fit(X, Y)
    with pytest.raises(NotImplementedError, match=r"`Custom\.train_step` cannot be shared out"):
        custom.fit(X, Y, verbose=0)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    with pytest.raises(TypeError, match="must not be distributed already"):
        custom.fit(strategy.experimental_distribute_dataset(data))
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope(), pytest.raises(NotImplementedError, match="Use a MirroredStrategy"):
        outside.fit(X, Y)
