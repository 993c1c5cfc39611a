"""The loop of Thompson sampling and active learning: draw, add rows, fit again."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import assert_same, compiled, mlp, regression_data, untrained
from tfsvi.layers import Conv1DFlipout, DenseFlipout, Variational
from tfsvi.layers._each_sample import unrolled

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


def test_predict_keeps_its_graph_until_anything_changes(monkeypatch):
    normalization = keras.layers.Normalization()
    network = keras.Sequential([keras.Input((3,)), normalization, *mlp().layers])
    model, made = untrained(network), []
    snapshot = model._snapshot
    monkeypatch.setattr(type(model), "_snapshot", lambda _: made.append(1) or snapshot())
    changes = [
        lambda: None,
        lambda: network.layers[-1].bias.assign([1.0]),
        lambda: normalization.adapt(5 * X),
        lambda: setattr(network.layers[1], "activation", keras.activations.tanh),
        lambda: model.refine(X, Y, rank=8, verbose=0),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        for _ in range(2):
            assert_same(model.predict(X, verbose=0), tfsvi.Predictor(model).predict(X), 1e-3, 1e-4)
        assert len(made) == count


@pytest.mark.parametrize("returns_masks", [False, True])
def test_a_graph_does_not_grow_with_the_samples(returns_masks):
    recurrent = keras.layers.GRU(3, return_sequences=returns_masks)
    stack = [Variational(keras.layers.Embedding(5, 2, mask_zero=True)), Variational(recurrent)]
    network = keras.Sequential([keras.Input((4,), dtype="int32"), *stack, DenseFlipout(1)])
    model, tokens = untrained(network), np.array([[1, 2, 0, 0], [3, 4, 1, 2], [2, 0, 0, 0]])

    def traced(samples):
        function = tf.function(tfsvi.Predictor(model, samples=samples), autograph=False)
        return function.get_concrete_function(tf.TensorSpec((None, 4), tf.int32))

    def size(function):
        graph = function.graph.as_graph_def()
        return len(graph.node) + sum(len(each.node_def) for each in graph.library.function)

    looped = traced(6)
    assert size(traced(2048)) == size(looped)
    with unrolled(True):
        slow = traced(6)
    assert size(slow) > size(looped)
    assert_same(*(function(tf.constant(tokens, tf.int32)) for function in (looped, slow)))


@pytest.mark.skipif(bool(tf.config.list_logical_devices("GPU")), reason="concerns CPUs")
def test_convolutions_train_without_xla_unless_it_is_asked_for():
    network = keras.Sequential([keras.Input((3, 1)), Conv1DFlipout(1, 3), keras.layers.Flatten()])
    for option, expected in [("auto", False), (True, True)]:
        model = compiled(network, jit_compile=option)
        assert model._trainer.xla_for(model._inspector.signature) is expected
