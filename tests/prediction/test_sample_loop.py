"""Samples that cannot be batched run in a loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfsvi
from tests.helpers import assert_same, untrained
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.layers._each_sample import unrolled

pytestmark = pytest.mark.slow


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
