"""What the tests of prediction share."""

import dataclasses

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
