"""`mixed_bfloat16` and `mixed_float16`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, LossScaleOptimizer

import tfsvi
from tests.helpers import (
    ESTIMATORS,
    Subclassed,
    assert_same,
    compiled,
    eager,
    mlp,
    regression_data,
    untrained,
)
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Gaussian, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data()
POLICIES = ["mixed_bfloat16", "mixed_float16"]


@pytest.fixture(autouse=True)
def _float32_afterwards():
    yield
    keras.config.set_dtype_policy("float32")


def linear(layer=DenseFlipout, **options):
    return keras.Sequential([keras.Input((3,)), layer(1, use_bias=False, seed=0, **options)])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.usefixtures("grappler")
def test_every_estimator_finds_a_known_posterior(policy):
    """Three linear regressions side by side, one for each estimator."""
    y = (Y - 10) / 3
    precision = X.T @ X / 0.2**2 + np.eye(3)
    mean, stddev = np.linalg.solve(precision, X.T @ y / 0.2**2), np.diag(precision) ** -0.5

    keras.config.set_dtype_policy(policy)
    inputs = keras.Input((3,))
    layers = [each(1, use_bias=False, init_stddev=0.1) for each in ESTIMATORS]
    network = keras.Model(inputs, keras.layers.concatenate([each(inputs) for each in layers]))
    rate = keras.optimizers.schedules.CosineDecay(0.02, 6000)
    model = compiled(network, Gaussian(0.2, standardize=False), rate=rate, jit_compile=True)
    model.fit(X, np.tile(y, 3), batch_size=96, steps_per_epoch=6000, verbose=0)
    assert isinstance(model.optimizer, LossScaleOptimizer) == (policy == "mixed_float16")
    for layer in layers:
        assert layer(X).dtype.name == policy.removeprefix("mixed_")
        assert_same(layer.kernel_posterior.mean(), mean, atol=0.01)
        assert_same(layer.kernel_posterior.stddev()[:, 0], stddev, rtol=0.1)


@pytest.mark.parametrize("policy", POLICIES)
def test_kl_predictions_files_and_exports_are_those_of_float32(policy, tmp_path):
    def network():
        # Draws this close together are mostly the same number in 16 bits.
        scale = keras.layers.Normalization(mean=0.5, variance=4.0)
        body = [keras.layers.Dense(3), keras.layers.BatchNormalization(), mlp(init_stddev=1e-4)]
        return keras.Sequential([keras.Input((3,)), scale, *body])

    full = compiled(network())
    keras.config.set_dtype_policy(policy)
    model = eager(network())
    model.fit(X, Y + 5000, verbose=0)
    full.set_weights(model.get_weights())
    assert_same(tfsvi.kl_divergence(model), tfsvi.kl_divergence(full), 0, 0)
    assert_same(model(X), full(X), rtol=0, atol=0.2)  # the offset of 5000 is not rounded
    for method in ("local", "weights", "moments"):
        ours, expected = (tfsvi.Predictor(each, method=method).predict(X) for each in (model, full))
        assert_same(ours, expected, atol=0)
    assert model.network.layers[1].dtype_policy.name == policy

    predictor, expected = tfsvi.Predictor(model), full.predict(X, verbose=0)
    tfsvi.export.saved_model(predictor, tmp_path / "served")
    serve = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    assert_same(serve(inputs=X), expected, rtol=0.01, atol=0)
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")  # which compares it with `predictor`

    model.save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    histories = [each.fit(X, Y + 5000, 48, verbose=0).history for each in (loaded, model)]
    assert histories[0] == histories[1]


@pytest.mark.parametrize("network", [Subclassed, lambda: keras.Sequential([DenseFlipout(1)])])
def test_a_network_without_declared_inputs_takes_them_in_float32(network):
    models = []
    for policy in ("float32", "mixed_bfloat16"):
        keras.config.set_dtype_policy(policy)
        models.append(untrained(network()))
        models[-1](X)
    full, mixed = models
    mixed.set_weights(full.get_weights())
    assert_same(mixed.predict(X, verbose=0), full.predict(X, verbose=0), atol=0)


def test_overflowing_steps_are_skipped_until_the_loss_scale_fits():
    model = compiled(linear(dtype="mixed_float16"), SquaredError(), optimizer=SGD(0.1))
    before = model.network.get_weights()
    model.train_on_batch(X, 100 * X[:, :1], num_examples=96)
    assert_same(model.network.get_weights(), before, 0, 0)
    model.fit(X, 100 * X[:, :1], epochs=30, verbose=0)
    assert 60 < model.optimizer.iterations < 90
    assert_same(model.network.get_weights()[0], [[100], [0], [0]], atol=0.5)


def test_a_gradient_that_no_loss_scale_mends_is_an_error():
    def kink(x):
        return x + tf.sqrt(0 * x)

    model = compiled(linear(dtype="mixed_float16", activation=kink), SquaredError())
    with pytest.raises(FloatingPointError, match="stopped being finite"):
        model.fit(X, Y, epochs=20, verbose=0)


def test_loss_scaling_can_be_turned_off_for_good(tmp_path):
    model = compiled(linear(dtype="mixed_float16"), auto_scale_loss=False)
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.optimizer, keras.optimizers.Adam)


def test_a_posterior_in_16_bits_is_refused():
    with pytest.raises(ValueError, match="Use 'mixed_bfloat16'"):
        compiled(linear(dtype="bfloat16"))
