"""The moments of activations, against closed forms and fine integrals."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import integrate, stats

from tests.helpers import assert_same
from tests.prediction.helpers import relu_moments
from tfsvi._prediction.moments.activations import rectified
from tfsvi._prediction.moments.rules import activate
from tfsvi._prediction.moments.uncertain import Uncertain


@pytest.mark.parametrize("stddev", [1e-4, 1.0, 300.0])
def test_a_relus_moments_keep_their_relative_accuracy_in_the_tails(stddev):
    scores = np.linspace(-4, 30, 341)
    result = rectified(tf.constant(scores * stddev, tf.float32), tf.constant(stddev**2))
    expected = [*relu_moments(scores * stddev, stddev**2), stats.norm.cdf(scores)]
    assert_same(list(result), expected, rtol=1e-3, atol=0)


def test_without_variance_a_relu_is_itself():
    result = rectified(tf.constant([-2.0, 0.0, 3.0]), tf.zeros(3))
    assert_same([result.mean, result.variance], [[0, 0, 3], [0, 0, 0]])


@pytest.mark.parametrize("name", ["relu", "tanh", "silu", "gelu", "leaky_relu", "elu", "sigmoid"])
def test_an_activations_moments_equal_their_integrals(name):
    function = keras.activations.get(name)
    means, stddevs = np.meshgrid([-3, -1, 0, 0.5, 2, 50], [0.01, 0.5, 2])
    mean, stddev = (tf.constant(each.reshape(1, -1), tf.float32) for each in (means, stddevs))
    x = Uncertain(mean, stddev**2, None, [], True)
    result = activate(function, x)

    z = np.linspace(-9, 9, 20_001)[:, None]
    values = function(means.ravel() + stddevs.ravel() * z).numpy()
    exact_mean = integrate.simpson(stats.norm.pdf(z) * values, x=z, axis=0)
    exact = integrate.simpson(stats.norm.pdf(z) * (values - exact_mean) ** 2, x=z, axis=0)
    assert np.abs((result.mean - exact_mean) / stddev).max() < 0.005
    assert np.abs((result.variance - exact) / stddev**2).max() < 0.005
