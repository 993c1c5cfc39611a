"""`adopt_posterior_as_prior` against the exact posterior of a linear model."""

import keras
import numpy as np
import pytest

import tfsvi
from tests.helpers import assert_same, compiled
from tfsvi import likelihoods
from tfsvi.layers import DenseLocalReparameterization as Dense

X = np.random.default_rng(0).uniform(-1, 1, (40, 2)).astype("float32")


@pytest.mark.slow
def test_a_posterior_as_the_prior_gives_the_posterior_of_all_the_rows(tmp_path):
    x, random = X, np.random.default_rng(6)
    x = np.where(np.arange(40)[:, None] % 2 == [0, 1], x, 0)  # so that the weights are independent
    y = x @ [[1.0], [-2.0]] + random.normal(0, 0.5, (40, 1))
    body = keras.Sequential([keras.Input((2,)), Dense(1, use_bias=False)])
    likelihood = likelihoods.Gaussian(0.5, standardize=False)
    model = compiled(body, likelihood, jit_compile=True, rate=0.002, draws_per_step=8)
    model.fit(x[:30], y[:30], 30, steps_per_epoch=8000, verbose=0)
    model.adopt_posterior_as_prior()
    model.save(tmp_path / "model.keras")
    model.fit(x[30:], y[30:], 10, steps_per_epoch=4000, verbose=0)
    precision = 1 + np.sum(x**2, axis=0)[:, None] / 0.25
    posterior = body.layers[0].posterior()
    assert_same(posterior.mean, x.T @ y / 0.25 / precision, atol=0.04)
    assert_same(posterior.stddev, precision**-0.5, rtol=0.06)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert float(tfsvi.kl_divergence(loaded.network)) == pytest.approx(0, abs=1e-5)
