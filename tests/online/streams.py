"""Untrained predictors, and rows that follow them until the world moves."""

import functools

import keras
import numpy as np

import tfsvi
from tests.helpers import mlp, untrained

NOISE = 0.5


@functools.cache
def regressor():
    return tfsvi.Predictor(untrained(mlp(init_stddev=0.01), NOISE), quantiles=(0.1, 0.9))


@functools.cache
def classifier():
    network = keras.Sequential([*mlp(3, init_stddev=0.01).layers, keras.layers.Rescaling(3.0)])
    network.build((None, 3))
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(), alpha=1.0, refine=False)
    return tfsvi.Predictor(model, costs=1 - np.eye(3))


def rows(count, seed, predictor=None):
    """Whose targets are just as the predictor expects."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 3)).astype("float32")
    outputs = (predictor or regressor()).predict(x)
    if "mean" in outputs:
        return x, np.float32(random.normal(outputs["mean"], np.sqrt(outputs["variance"])))
    return x, (outputs["probabilities"].cumsum(axis=1) < random.random((count, 1))).sum(axis=1)


@functools.cache
def online(predictor=regressor):
    """Its rows show no drift."""
    return tfsvi.OnlinePredictor(predictor(), *rows(1000, 0, predictor()))


def coverage(outputs, y):
    if "prediction_set" in outputs:
        return outputs["prediction_set"][np.arange(len(y)), y].mean()
    return np.mean((outputs["lower"] <= y) & (y <= outputs["upper"]))


def mean_error(state, shift=0.0):
    """Of `online` with this state, in deviations of the noise."""
    x, _ = rows(200, 99)
    errors = online().predict(x, state)["mean"] - regressor().predict(x)["mean"] - shift
    return np.sqrt(np.mean(errors**2)) / NOISE
