"""What the tests of prediction share."""

import dataclasses
import functools

import keras
import numpy as np
from scipy import stats

from tfsvi import Predictor
from tfsvi._prediction import chunks


def network(*body):
    return keras.Sequential([keras.Input((3,), name="features"), *body])


def outputs_of(model, x, **options):
    """Those of a `Predictor`, without the trace that takes most of the time of one call."""
    ensemble = dataclasses.replace(Predictor(model, **options).ensemble, is_kept=False)
    return chunks.predict(ensemble, x)


def relu_moments(mean, variance):
    """The textbook's mean and variance, in float64."""
    stddev = np.sqrt(variance)
    cdf, pdf = stats.norm.cdf(mean / stddev), stats.norm.pdf(mean / stddev)
    first = mean * cdf + stddev * pdf
    return first, (mean**2 + variance) * cdf + mean * stddev * pdf - first**2


def independent_draws(stack, x, count):
    """`[count, rows, outputs]` of dense layers, whose outputs for a row are independent normals."""
    for index, layer in enumerate(stack.layers):
        mean, stddev = layer.posterior().mean.numpy(), layer.posterior().stddev.numpy()
        spread = np.sqrt(np.tensordot(x**2, stddev**2, 1))
        product = np.tensordot(x, mean, 1) + spread * _noise(count, layer.units, index)
        x = np.asarray(layer.activation(product + layer.bias.numpy()))
    return x


@functools.cache
def _noise(count, units, seed):
    return np.random.default_rng(seed).standard_normal((count, 1, units), "float32")
