import keras
import numpy as np
import pytest

import tfsvi
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import HeteroscedasticGaussian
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
