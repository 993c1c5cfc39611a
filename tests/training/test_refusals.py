"""What `fit` and `refine` refuse, and that a refusal changes nothing."""

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data
from tfsvi import likelihoods
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(400)
FRAME = pd.DataFrame(X, columns=[*"abc"]) * [1, 100, 1]


def test_a_refused_fit_leaves_a_model_as_it_was():
    inputs = keras.Input((3,))
    network = keras.Model(inputs, {name: DenseFlipout(1)(inputs) for name in "ab"})
    model = eager(network, {name: likelihoods.Gaussian() for name in "ab"})
    model.fit(X[:20], {"a": Y[:20], "b": Y[:20]}, verbose=0)
    before = model.predict(FRAME[[*"cba"]], verbose=0)
    with pytest.raises(ValueError, match="float32 cannot carry"):
        model.fit(FRAME, {"a": 1000 * Y, "b": 1e12 + np.float64(Y)}, verbose=0)
    with pytest.raises(AttributeError):
        model.fit(FRAME, {"a": 1000 * Y, "b": Y}, callbacks=["no callback"], verbose=0)
    assert_same(model.predict(FRAME[[*"cba"]], verbose=0), before, 0, 0)
    assert model._trainer.objective.num_examples == 20


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (likelihoods.Gaussian, 1),
        (lambda: likelihoods.Gaussian(0.5), 1),
        (lambda: likelihoods.Gaussian(standardize=False), 1),
        (likelihoods.HeteroscedasticGaussian, 2),
        (likelihoods.Gamma, 1),
    ],
)
def test_refine_refuses_a_likelihood_that_was_never_fitted(likelihood, outputs):
    trained, y = eager(mlp(outputs), likelihood()), np.abs(Y) + 1
    trained.fit(X, y, 400, verbose=0)
    with pytest.raises(ValueError, match="was never fitted"):
        tfsvi.BayesianModel(trained.network, likelihood()).refine(X, y, 16)
    assert tfsvi.BayesianModel(trained.network, trained.likelihood).refine(X, y, 16).rows == 400
