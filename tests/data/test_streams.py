"""Rows that arrive in batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from tests.data.rows import X, Y, data_of, stream
from tests.helpers import compiled, eager, regression_data
from tfsvi._data.blocks import BlockSizer
from tfsvi._data.streams import stream_of


def assert_reads(dataset):
    """That the stream gives the data set's own batches, in their types."""
    for parts, own in zip(stream_of("x", dataset), dataset.as_numpy_iterator(), strict=True):
        assert parts[2] is None
        for ours, theirs in zip(*map(tf.nest.flatten, (parts[:2], own)), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bfloat16", "bool"])
def test_batches_that_are_fetched_together_are_those_of_the_data_set(dtype):
    def batch(index):
        values = tf.range(index % 5 + 1)[:, None] + index
        parts = {"b": values, "a": 2 * values[:, 0]}, values[:, 0] % 2
        return tf.nest.map_structure(lambda each: tf.cast(each, dtype), parts)

    assert_reads(tf.data.Dataset.range(70).map(batch))


@pytest.mark.parametrize("shape", [(), (2,), (2, 1, 2), (2, 1, 2, 1)])
@pytest.mark.slow
def test_no_value_is_taken_for_the_end_of_a_batch(shape):
    limits = np.finfo(np.float32)
    for value in (0, 1, np.nan, limits.min, -3.1415927e38):
        assert_reads(
            stream(np.full((7, *shape), value, np.float32), np.full(7, value), size=3).repeat(30)
        )


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "float16", "float64"])
@pytest.mark.slow
def test_bundles_keep_each_type_and_parts_of_unequal_length(dtype):
    def batch(sizes):
        return {"a": tf.zeros((sizes[0], 2, 1), dtype)}, tf.cast(tf.fill([sizes[1]], 255), dtype)

    sizes = [(3, 3), (2, 2), (0, 0), (4, 4)] * 2 + [(3, 3)] * 250 + [(3, 2)]
    assert_reads(tf.data.Dataset.from_tensor_slices(sizes).map(batch))


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 100])
def test_each_pass_of_each_stream_gets_the_data_sets_next_shuffle(size):
    ours, twin = (tf.data.Dataset.range(1000).shuffle(1000, seed=1).batch(size) for _ in range(2))
    for each in (stream_of("x", ours), stream_of("x", ours)):
        for _ in range(8):
            order = np.concatenate([bundle.parts[0] for bundle in each.epoch()])
            assert (order == np.concatenate(list(twin.as_numpy_iterator()))).all()


def test_nothing_is_set_on_a_data_set():
    dataset = stream(X, Y, size=4)
    names = set(vars(dataset))
    data_of(dataset).count(None)
    assert set(vars(dataset)) == names


@pytest.mark.slow
def test_blocks_of_a_data_set_are_its_own_batches():
    x, y = regression_data(700)
    dataset = stream(x, y, y[:, 0] ** 2, size=9).concatenate(stream(x, y, y[:, 0] ** 2, size=4))
    own = list(dataset.as_numpy_iterator())
    np.testing.assert_equal([tuple(batch.flat()) for batch in data_of(dataset).preview()], own)
    for steps, step, done in [(None, 0, 0), (None, 0, 75), (100, 200, 3), (300, 0, 0)]:
        blocks = data_of(dataset, steps=steps).training_blocks(0, step, done, BlockSizer())
        found = [[x[at] for x in block.arrays] for block in blocks for at in range(block.batches)]
        np.testing.assert_equal(found, (own * 2)[step + done : step + (steps or 253)])


@pytest.mark.slow
def test_a_wrong_batch_in_a_bundle_is_named_once_it_is_reached():
    y = Y.copy()
    y[9 * 70 + 2] = np.nan
    with pytest.raises(ValueError, match=r"In batch 70 of `x`.*row 2"):
        list(data_of(stream(X, y, size=9)).preview())
    eager().evaluate(stream(X, y, size=9), steps=2, verbose=0)


@pytest.mark.slow
def test_a_py_dataset_is_shuffled_anew_for_each_epoch():
    class Noting(keras.utils.PyDataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            read.append(index)
            return X[10 * index :][:10], Y[10 * index :][:10]

    read = []
    clear = callbacks.LambdaCallback(on_train_begin=lambda _: read.clear())
    compiled(optimizer="sgd").fit(Noting(), epochs=3, callbacks=[clear], verbose=0)
    epochs = np.reshape(read, (3, 5))
    assert (np.sort(epochs) == np.arange(5)).all()
    assert len(np.unique(epochs, axis=0)) > 1
