"""Rows as `fit` reads them, for the tests of what is done with them before any training."""

import functools

import numpy as np
import tensorflow as tf

from tests.helpers import compiled, mlp, regression_data
from tfsvi._data.held_out import Survey
from tfsvi._data.sources import Batching, read_data
from tfsvi.likelihoods import Categorical

X, Y = regression_data(1000)
SERIES = np.float32(np.random.default_rng(0).normal(size=1300).cumsum())
WINDOWS = np.lib.stride_tricks.sliding_window_view(SERIES, 4)


@functools.cache
def _model(has_labels):
    return compiled(mlp(3), Categorical()) if has_labels else compiled()


def data_of(x, y=None, weights=None, groups=None, model=None, **options):
    """For three inputs, and one target or integer labels of three classes."""
    model = model or _model(y is not None and y.dtype.kind == "i")
    batching = Batching(**{"batch_size": None, **options})
    return read_data(model._inspector, (x, y, weights), batching, groups=groups)


def is_held(data):
    """Of its rows of weight above 0."""
    survey = Survey.of(data)
    return np.isin(survey.ids, survey.choose())


def stream(*arrays, size=32):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)
