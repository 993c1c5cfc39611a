"""The loop of Thompson sampling and active learning: draw, add rows, fit again."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_same, compiled, regression_data
from tfsvi.layers import Conv1DFlipout, DenseFlipout, Variational

pytestmark = pytest.mark.slow

X, Y = regression_data(200)


@pytest.fixture
def graphs(monkeypatch):
    """Grows with every graph that is traced."""
    made, init = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda self: made.append(1) or init(self))
    return made


def test_nothing_is_traced_as_the_data_grows(graphs):
    stack = [Conv1DFlipout(4, 2), Variational(keras.layers.SimpleRNN(2)), DenseFlipout(1)]
    model = compiled(keras.Sequential([keras.Input((3, 1)), *stack]))
    counts, functions = [], []
    for rows in range(5, 80, 17):
        model.fit(X[:rows], Y[:rows], verbose=0)
        functions.append(model.draws(X, samples=2, seed=0))
        assert_same(model.draws(X[rows : rows + 9], 2, seed=0), functions[-1][:, rows : rows + 9])
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]
    assert np.abs(np.diff(functions, axis=0)).mean(axis=(1, 2, 3)).min() > 0.01


@pytest.mark.skipif(bool(tf.config.list_logical_devices("GPU")), reason="concerns CPUs")
def test_convolutions_train_without_xla_unless_it_is_asked_for():
    network = keras.Sequential([keras.Input((3, 1)), Conv1DFlipout(1, 3), keras.layers.Flatten()])
    for option, expected in [("auto", False), (True, True)]:
        model = compiled(network, jit_compile=option)
        assert model._trainer.xla_for(model._inspector.signature) is expected
