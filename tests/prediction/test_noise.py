import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_diabetes

from tests.helpers import assert_same, compiled
from tests.prediction.helpers import independent_draws
from tfsvi import Predictor
from tfsvi._prediction.noise import baked_noise
from tfsvi.layers import DenseLocalReparameterization


def test_fewer_sources_than_samples_are_exactly_white_across_layers():
    first, second = baked_noise(32, [np.full((1, 20), 0.01), np.full((1, 11), 50.0)], [0])
    noise = np.hstack([first[:, 0], second[:, 0]])
    assert_same(noise.mean(axis=0), np.zeros(31), atol=1e-6)
    assert_same(noise.T @ noise / 32, np.eye(31), atol=1e-4)


def test_of_more_sources_the_important_ones_are_uncorrelated():
    (noise,) = baked_noise(32, [np.where(np.arange(200) < 20, 5, 0.01)], [0])
    assert_same(noise.var(axis=0), np.ones(200))
    assert_same(noise[:, :20].T @ noise[:, :20] / 32, np.eye(20), atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activations", "alpha"),
    [(["relu"], 1.0), (["tanh"], 1.0), (["relu"] * 2, 0.3), (["silu"] * 3, "auto")],
)
def test_a_trained_network_has_half_the_error_of_32_independent_draws(activations, alpha):
    x, y = load_diabetes(return_X_y=True)
    x /= x.std(axis=0)
    layers = [DenseLocalReparameterization(50, activation) for activation in activations]
    network = keras.Sequential([keras.Input((10,)), *layers, DenseLocalReparameterization(1)])
    rate = keras.optimizers.schedules.CosineDecay(0.02, 4000)
    model = compiled(network, alpha=alpha, rate=rate, jit_compile=True)
    model.fit(x, y, batch_size=64, steps_per_epoch=4000, verbose=0)
    assert np.corrcoef(model.predict(x, verbose=0)["mean"][:, 0], y)[0, 1] > 0.5  # not the prior
    outputs = independent_draws(network, np.float32(x[:20]), 32 * 300)
    draws = model.likelihood.distribution(tf.constant(outputs)).mean().numpy()
    exact = np.array([draws.mean(axis=0), draws.std(axis=0)])

    def errors(estimates):
        return np.sqrt(np.mean(((estimates - exact) / exact[1]) ** 2, axis=(0, 2, 3)))

    independent = [[each.mean(axis=0), each.std(axis=0)] for each in np.split(draws, 300)]
    seeds = range(30 if activations == ["tanh"] else 1)  # the others get moments
    baked = [Predictor(model, samples=32, seed=seed).distribution(x[:20]) for seed in seeds]
    means = [each.components_distribution.mean().numpy() for each in baked]
    ours = [[each.mean(axis=1), each.std(axis=1)] for each in means]
    assert (errors(np.array(ours)) < 0.5 * errors(np.array(independent))).all()
