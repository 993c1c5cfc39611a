"""The models and the rows that these tests share."""

import functools

import keras
import tensorflow as tf

import tfsvi
from tests.helpers import compiled, eager, regression_data
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Gaussian
from tfsvi.sklearn import BayesianRegressor

X, Y = regression_data()
X_NEW, Y_NEW = regression_data(400, seed=1)


@functools.cache
def _weights():
    keras.utils.set_random_seed(0)
    model = compiled(rate=0.03)
    model.fit(X, Y, steps_per_epoch=500, verbose=0)
    return model.get_weights()


def trained():
    """A new, unrefined model of `X` and `Y`, always with the same weights."""
    model = eager()
    model.set_weights(_weights())
    return model


def untraced(model, **options):
    """A predictor that runs eagerly, since for a few calls that is quicker, unless it loops."""
    predictor = tfsvi.Predictor(model, **options)
    inspector = predictor.ensemble.inspector
    predictor.ensemble.is_kept = inspector.structure(inspector.signature).loops
    return predictor


def outputs(model):
    return model.predict(2 * X_NEW[:20], verbose=0)


def batches(size=20):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


def default(shape, *layers, likelihood=None, dtype="float32", eagerly=False, **options):
    network = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model = tfsvi.BayesianModel(network, likelihood or Gaussian(), **options)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False, run_eagerly=eagerly)
    return model


def small(width, **options):
    return default((width,), DenseFlipout(24, "tanh"), DenseFlipout(1), **options)


def coverage(model, x, y):
    return tfsvi.metrics.evaluate(untraced(model), x, y)["coverage"]


def quick(kind=BayesianRegressor, **options):
    return kind(steps=800, random_state=0, **options)
