import keras
import numpy as np
import pytest

import tfsvi
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Gamma, HeteroscedasticGaussian, Hurdle
from tfsvi.likelihoods._for_tables import MeanSeekingGaussian


@pytest.mark.slow
def test_the_residuals_of_skewed_targets_keep_a_weighted_average_of_0():
    random = np.random.default_rng(0)
    x, weights = random.uniform(-2, 2, (600, 2)), random.uniform(0.5, 2, 600)
    y = np.exp(x[:, :1] + random.normal(size=(600, 1)))

    def bias(likelihood):
        network = keras.Sequential([keras.Input((2,)), DenseFlipout(2)])
        network.layers[0].set_kernel_posterior(np.array([[0.5, 1.5], [0, 0]]), 0.01)
        model = tfsvi.BayesianModel(network, likelihood(standardize=False), refine=False)
        model.refine(x, y, sample_weight=weights)
        return np.average(y - model.predict(x, verbose=0)["mean"], axis=0, weights=weights)[0]

    assert abs(bias(MeanSeekingGaussian)) < 1e-3 < 0.01 < bias(HeteroscedasticGaussian)


def linear(likelihood, slopes, stddev):
    network = keras.Sequential([keras.Input((2,)), DenseFlipout(len(slopes))])
    network.layers[0].set_kernel_posterior(np.array([slopes, [0] * len(slopes)]), stddev)
    return tfsvi.BayesianModel(network, likelihood, refine=False)


@pytest.mark.slow
def test_doubt_about_a_hurdles_outputs_does_not_inflate_its_mean():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (1000, 2))
    y = random.gamma(2, np.exp(x[:, :1] / 2) / 2) * (random.logistic(size=(1000, 1)) < x[:, :1])
    model = linear(Hurdle(Gamma(standardize=False)), [0.5, 1], 0.3)
    assert model.predict(x, verbose=0)["mean"].mean() > 1.08 * y.mean()
    model.refine(x, y)
    assert model.predict(x, verbose=0)["mean"].mean() == pytest.approx(y.mean(), rel=0.01)


@pytest.mark.slow
def test_tails_heavier_than_gammas_do_not_lower_its_mean():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (1000, 2))
    y = random.lognormal(x[:, :1] / 2 - 0.5, 1)
    model = linear(Gamma(standardize=False), [0.5], 0.01)
    model.likelihood.trainable_weights[0].assign([-1.5])  # less noise than the targets have
    model.refine(x, y)
    assert model.predict(x, verbose=0)["mean"].mean() == pytest.approx(y.mean(), rel=0.1)
