"""The losses that steer alpha."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tfsvi
from tests.data.rows import data_of
from tests.helpers import assert_same, compiled, mlp, regression_data
from tfsvi._training.steering.held_out_loss import DRAWS, HeldOutLoss
from tfsvi.likelihoods import Gaussian


@pytest.mark.slow
def test_it_gives_the_loss_of_the_mixture_of_its_draws():
    model = compiled(mlp(2, init_stddev=0.3), Gaussian(0.7, standardize=False))
    x, weights = regression_data(20)[0], np.linspace(0, 2, 20)
    data, objective = data_of(x, x[:, :2], weights, model=model), model._trainer.objective
    losses, sums, kl, _ = HeldOutLoss(objective, data.signature).by_row([data.first])
    draws = [objective.draw(data.signature, [tf.constant(x)], fixed=n)[0] for n in range(DRAWS)]
    assert np.std(draws, axis=0).min() > 0
    densities = special.logsumexp(stats.norm.logpdf(x[:, :2], draws, 0.7), axis=0, b=1 / DRAWS)
    assert_same([losses, sums], [-weights * densities.sum(axis=1), 2 * weights], 1e-4)
    assert kl == pytest.approx(float(tfsvi.kl_divergence(model.network)))


@pytest.mark.slow
def test_it_leaves_out_masked_positions():
    layers = [keras.layers.Embedding(5, 4, mask_zero=True), tfsvi.layers.DenseFlipout(1)]
    model = compiled(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
    x = np.array([[1, 2, 0], [3, 0, 0]])
    data = data_of(x, np.where(x, 0.0, 1e3)[..., None], model=model)
    losses, sums, *_ = HeldOutLoss(model._trainer.objective, data.signature).by_row([data.first])
    assert sums.tolist() == [2, 1]
    assert losses.max() < 5
