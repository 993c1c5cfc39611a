"""The loop of Thompson sampling and active learning: draw, add rows, fit again."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import assert_same, compiled, eager, mlp, regression_data, untrained
from tfsvi._data.blocks import BlockSizer
from tfsvi._data.sources import Batching, read_data
from tfsvi._data.streams import Stream
from tfsvi._training import compiled_loop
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


@pytest.fixture
def compiled_rows(monkeypatch):
    """The batch size of each step that would have run under XLA."""
    found = []

    def run_compiled(loop, *arguments):
        found.extend([arguments[0].shape[1]] * int(arguments[-1][0]))
        return loop._graph(*arguments)

    monkeypatch.setattr(compiled_loop.CompiledLoop, "_run_compiled", run_compiled)
    monkeypatch.setattr(compiled_loop, "_STEPS_TO_BREAK_EVEN", 50)
    return found


def test_a_shape_is_compiled_once_it_has_enough_steps_ahead_or_behind(compiled_rows):
    model = compiled(jit_compile="auto")
    model.fit(X[:43], Y[:43], batch_size=4, epochs=4, verbose=0)
    assert compiled_rows == []
    model.fit(X[:43], Y[:43], batch_size=4, epochs=3, verbose=0)
    assert compiled_rows == [4] * 20  # from the first epoch that starts past the limit
    compiled_rows.clear()
    model.fit(X[:53], Y[:53], batch_size=5, epochs=5, verbose=0)
    assert compiled_rows == [5] * 50  # and the short last batch is too rare
    compiled_rows.clear()
    model.fit(X[:13], Y[:13], batch_size=6, epochs=13, verbose=0)
    assert compiled_rows == [1] * 13  # which costs more than a step, since it has a call of its own


def test_a_large_network_is_compiled_sooner(compiled_rows):
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(50_000), DenseFlipout(1)])
    compiled(network, jit_compile="auto").fit(X[:20], Y[:20], batch_size=4, verbose=0)
    assert compiled_rows == [4] * 5


def test_even_on_request_xla_compiles_only_a_few_shapes(compiled_rows):
    model = compiled(jit_compile=True)
    for rows in range(4, 30):
        model.fit(X[:rows], Y[:rows], batch_size=rows, verbose=0)
    assert compiled_rows == list(range(4, 12))
    model.fit(X, Y, batch_size=40, steps_per_epoch=60, verbose=0)  # long enough to be worth it
    assert compiled_rows[8:] == [40] * 60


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


def test_bundles_of_a_data_set_are_its_own_batches():
    x, y = regression_data(700)
    pieces = [tf.data.Dataset.from_tensor_slices((x, y, y[:, 0] ** 2)).batch(n) for n in (9, 4)]
    dataset, inspector = pieces[0].concatenate(pieces[1]), compiled()._inspector
    data = read_data(inspector, (dataset, None, None), Batching(None))
    for batch, own in zip(data.preview(), dataset.as_numpy_iterator(), strict=True):
        assert_same(batch.flat(), list(own), 0, 0)
    own = list(dataset.as_numpy_iterator()) * 2
    for steps, step, done in [(None, 0, 0), (None, 0, 75), (100, 200, 3), (300, 0, 0)]:
        data = read_data(inspector, (dataset, None, None), Batching(None, steps))
        blocks = data.training_blocks(0, step, done, BlockSizer())
        found = [[x[at] for x in block.arrays] for block in blocks for at in range(block.batches)]
        for ours, theirs in zip(found, own[step + done : step + (steps or 253)], strict=True):
            assert_same(ours, list(theirs), 0, 0)
    y[9 * 70 + 2] = np.nan
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(9)
    with pytest.raises(ValueError, match=r"In batch 70 of `x`.*row 2"):
        list(read_data(inspector, (dataset, None, None), Batching(None)).preview())
    eager().evaluate(dataset, steps=2, verbose=0)  # which never reaches that batch


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "float16", "float64"])
def test_bundles_keep_each_type_and_parts_of_unequal_length(dtype):
    def batches():
        for rows, targets in [(3, 3), (2, 2), (0, 0), (4, 4)] * 2 + [(3, 3)] * 250 + [(3, 2)]:
            yield {"a": np.zeros((rows, 2, 1), dtype)}, np.full(targets, 255, dtype)

    specs = {"a": tf.TensorSpec((None, 2, 1), dtype)}, tf.TensorSpec([None], dtype)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
    for (x, y, _), (own_x, own_y) in zip(Stream("x", dataset), batches(), strict=True):
        np.testing.assert_array_equal(x["a"], own_x["a"], strict=True)
        np.testing.assert_array_equal(y, own_y, strict=True)


@pytest.mark.skipif(bool(tf.config.list_logical_devices("GPU")), reason="concerns CPUs")
def test_convolutions_train_without_xla_unless_it_is_asked_for():
    network = keras.Sequential([keras.Input((3, 1)), Conv1DFlipout(1, 3), keras.layers.Flatten()])
    for option, expected in [("auto", False), (True, True)]:
        model = compiled(network, jit_compile=option)
        assert model._trainer.xla_for(model._inspector.signature) is expected
