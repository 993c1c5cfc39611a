"""That the compiled loop takes the steps that a plain one would, and undoes those that fail."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import tfsvi
from tests.helpers import (
    assert_same,
    compiled,
    eager,
    mlp,
    regression_data,
)
from tests.training.fits import start_a_long_fit
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Gaussian, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data(100)
QUIET = {"epochs": 2, "verbose": 0}


def with_state():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.0)]
    return keras.Sequential([keras.Input((3,)), *layers, mlp()])


@pytest.mark.usefixtures("grappler")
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


def test_many_steps_a_call_equal_one_step_a_call_and_eager_steps(block_sizes, reusable):
    seen = []
    watcher = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    results = []
    traced, untraced = (reusable(x(with_state(), metrics=["mse"])) for x in (compiled, eager))
    for new, watchers in [(traced, []), (traced, [watcher]), (untraced, [])]:
        model = new()
        history = model.fit(X, Y, callbacks=watchers, validation_split=0.1, batch_size=20, **QUIET)
        results.append([*model.get_weights(), *history.history.values()])
    assert block_sizes[:3] == [4, 1, 1]
    assert seen == [0, 1, 2, 3, 4] * 2
    assert_same(results[1], results[0], atol=1e-5)
    assert_same(results[2], results[0], atol=1e-5)


def test_the_loop_is_traced_once_and_again_after_freezing():
    class Counting(keras.layers.Layer):
        traces = 0

        def call(self, inputs):
            Counting.traces += 1
            return inputs

    inner = mlp()
    model = compiled(keras.Sequential([keras.Input((3,)), Counting(), inner]), optimizer="sgd")
    model.fit(X, Y, **QUIET)
    traces = Counting.traces
    model.fit(X[:70], Y[:70], batch_size=16, **QUIET)
    assert Counting.traces == traces
    inner.layers[0].trainable = False
    frozen = inner.layers[0].get_weights()
    model.fit(X, Y, **QUIET)
    assert_same(inner.layers[0].get_weights(), frozen, 0, 0)


def test_a_model_that_xla_cannot_compile_still_trains():
    class NeedsNumPy(keras.layers.Layer):
        def call(self, inputs):
            return tf.ensure_shape(tf.numpy_function(np.sin, [inputs], tf.float32), inputs.shape)

    network = keras.Sequential([keras.Input((3,)), NeedsNumPy(), DenseFlipout(1)])
    model = compiled(network, jit_compile="auto")
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        start_a_long_fit(model, X, Y)
    assert model.optimizer.iterations == 8


@pytest.mark.parametrize("xla", [True, False])
@pytest.mark.usefixtures("grappler")
def test_a_diverging_fit_ends_with_a_message_and_finite_weights(xla):
    model = compiled(
        likelihood=SquaredError(), optimizer=keras.optimizers.SGD(1e4), jit_compile=xla
    )
    with pytest.raises(FloatingPointError, match=r"in epoch 1.*Lower the learning rate"):
        model.fit(X, Y, batch_size=5, **QUIET)
    assert all(np.isfinite(each).all() for each in [*model.variables, *model.optimizer.variables])
