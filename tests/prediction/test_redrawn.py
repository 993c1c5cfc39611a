"""A classifier's redrawn logits, beside many independent draws of its weights."""

import keras
import numpy as np
import pytest
import scipy.special

import tfsvi
from tests.prediction.helpers import outputs_of
from tfsvi.layers import DenseFlipout

X = 3 * np.random.default_rng(0).normal(size=(24, 3)).astype("float32")


def classifier(*last, likelihood=tfsvi.likelihoods.Categorical):
    stack = [DenseFlipout(32, "relu", init_stddev=0.1, seed=1), *last]
    return tfsvi.BayesianModel(keras.Sequential([keras.Input((3,)), *stack]), likelihood())


@pytest.mark.slow
def test_they_are_unbiased_and_have_less_error_than_one_draw_a_sample():
    last = DenseFlipout(3, init_stddev=0.3, seed=2)
    model = classifier(last)
    drawn_once = classifier(last, keras.layers.Identity())  # whose last layer is not the logits'
    draws = np.float64(model.draws(X, 20_000, seed=0))
    truth = scipy.special.rel_entr(draws, draws.mean(axis=0)).sum(axis=-1).mean(axis=0)

    def errors(model):
        found = [outputs_of(model, X, samples=32, seed=seed) for seed in range(8)]
        return np.array([each["mutual_information"] for each in found]) / truth - 1

    ours = errors(model)
    assert abs(ours.mean()) < 0.02
    assert ours.std() < 0.5 * errors(drawn_once).std()


@pytest.mark.parametrize(
    ("last", "samples", "draws"),
    [
        (lambda: [DenseFlipout(3)], 32, 512),
        (lambda: [DenseFlipout(3)], 100, 500),
        (lambda: [DenseFlipout(3)], 300, None),
        (lambda: [DenseFlipout(33)], 32, None),
        (lambda: [DenseFlipout(3, "tanh")], 32, None),
        (lambda: [DenseFlipout(3), keras.layers.Dense(3)], 32, None),
    ],
)
def test_only_a_few_plain_logits_are_redrawn(last, samples, draws):
    predictor = tfsvi.Predictor(classifier(*last()), samples=samples)
    assert predictor.ensemble.members(X)[0].draws.shape[:2] == (draws or samples, len(X))


def test_a_class_that_is_ruled_out_has_no_doubt():
    model = classifier(DenseFlipout(3))
    model.network.layers[-1].bias.assign([0, 0, -np.inf])
    outputs = tfsvi.Predictor(model).predict(X)
    assert not outputs["probabilities"][:, 2].any()
    assert (outputs["mutual_information"] > 0).all()
