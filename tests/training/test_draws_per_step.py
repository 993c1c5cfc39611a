"""Several draws of the weights in one step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import assert_same, compiled, eager, mlp, regression_data
from tfsvi.layers import DenseReparameterization
from tfsvi.likelihoods import SquaredError


@pytest.mark.slow
@pytest.mark.usefixtures("grappler")
def test_a_step_equals_a_hand_written_mean_over_draws():
    def network():
        first = keras.layers.Dense(3, kernel_initializer="identity", kernel_regularizer="l2")
        first.activity_regularizer = keras.regularizers.L1(0.1)
        return keras.Sequential([keras.Input((3,)), first, mlp()])

    x, y = regression_data(20)
    fast = compiled(network(), SquaredError(), optimizer="sgd", draws_per_step=3)
    logged = fast.train_on_batch(x, y, num_examples=50)

    slow = compiled(network(), SquaredError(), optimizer="sgd")
    with tf.GradientTape() as tape:
        passes = [tf.reduce_mean((y - slow(x)) ** 2) + sum(slow.losses) for _ in range(3)]
        loss = sum(passes) / 3 + tfsvi.kl_divergence(slow) / 50
    slow.optimizer.apply(tape.gradient(loss, slow.trainable_weights), slow.trainable_weights)
    assert logged == pytest.approx(float(loss), rel=1e-5)
    assert_same(fast.network.get_weights(), slow.network.get_weights())


@pytest.mark.parametrize("draws", [1, 4])
def test_the_variance_of_the_gradient_falls_with_their_number(draws):
    """For x = 1 and y = 0, a draw's gradient in the mean is 2 * (mean + stddev * eps)."""
    layer = DenseReparameterization(4000, use_bias=False)
    network = keras.Sequential([keras.Input((1,)), layer])
    layer.set_kernel_posterior(0.0, 0.3)
    sgd = keras.optimizers.SGD(1.0)
    model = eager(network, SquaredError(), alpha=0.0, optimizer=sgd, draws_per_step=draws)
    model.train_on_batch(np.ones((1, 1)), np.zeros((1, 4000)), num_examples=1)
    assert layer.kernel_mean.numpy().var() == pytest.approx(4 * 0.3**2 / draws, rel=0.1)


@pytest.mark.parametrize("draws", [0, 1.5, None])
def test_a_bad_number_is_refused(draws):
    with pytest.raises(ValueError, match="`draws_per_step` must be an integer of at least 1"):
        compiled(draws_per_step=draws)
