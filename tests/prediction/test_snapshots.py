"""A predictor is a snapshot: it changes no model, and no change to a model reaches it."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import (
    assert_same,
    mlp,
    regression_data,
    untrained,
)
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(24)
NUMBERS = np.array([3, 7, 5, 3, 9, 7])


def test_threads_share_a_predictor_and_never_change_the_model():
    scale = layers.Normalization()
    scale.adapt(X)
    seen = set()

    class Watcher(layers.Identity):
        def call(self, inputs):
            seen.add((id(scale.mean), mixed.dtype_policy.name))
            return inputs

    mixed = layers.Dense(3, dtype="mixed_bfloat16")
    model = untrained(keras.Sequential([keras.Input((3,)), scale, Watcher(), mixed, mlp()]))
    expected, predictor = Predictor(model).draws(X), Predictor(model)
    scale.adapt(5 * X + 1)
    live, interval = model.predict(X, verbose=0), sys.getswitchinterval()
    seen.clear()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            jobs = [
                pool.submit(call, X)
                for call in [predictor.draws, predictor.predict, model.draws] * 8
            ]
            results = [job.result() for job in jobs]
    finally:
        sys.setswitchinterval(interval)
    assert seen == {(id(scale.mean), "mixed_bfloat16")}
    assert_same(results[::3], [expected] * 8)
    assert_same(model.predict(X, verbose=0), live, 0, 0)


def test_adapting_a_layer_again_does_not_reach_a_predictor():
    lookup = layers.IntegerLookup()
    lookup.adapt(NUMBERS)
    first = keras.Input((), dtype="int64")
    model = untrained(keras.Model(first, DenseFlipout(1)(layers.Embedding(9, 2)(lookup(first)))))
    before, predictor = model.predict(NUMBERS, verbose=0), Predictor(model)
    lookup.adapt(NUMBERS + 2)
    assert_same(predictor.predict(NUMBERS), before)
    assert_same(pickle.loads(pickle.dumps(predictor)).predict(NUMBERS), before)
