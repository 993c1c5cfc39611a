"""All samples in one pass, against one plain pass for each sample."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.helpers import Subclassed, assert_same, baked_kernels, mlp, untrained, without_spread
from tests.prediction.helpers import outputs_of
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout
from tfsvi.layers._sampling import sampling

RANDOM = np.random.default_rng(0)
ROWS, SEQUENCES = RANDOM.normal(size=(5, 3)), RANDOM.normal(size=(5, 4, 3))
TOKENS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [1, 1, 2, 3]])


def dense(units, activation=None):
    return DenseFlipout(units, activation, init_stddev=0.5)


def skip_connections():
    x = keras.Input((3,))
    trunk = layers.Dropout(0.5)(layers.BatchNormalization()(x))
    hidden = mlp(3)(trunk) * np.array([1, 2, 3], "float32") + trunk
    return keras.Model(x, dense(2)(layers.Concatenate()([x, hidden]))), ROWS


def shared_layer():
    x, layer = keras.Input((3,)), dense(3, "tanh")
    return keras.Model(x, layer(layer(x)) - layer(x)), ROWS


def nested_with_a_plain_output():
    a, b, x = keras.Input((3,)), keras.Input((3,)), keras.Input((3,))
    random, plain = keras.Model([a, b], [dense(3)(a), b * 2])([x, x + 1])
    return keras.Model(x, random * plain), ROWS


def masked_sequence():
    x = keras.Input((None,), dtype="int32")
    hidden = dense(3)(layers.Embedding(4, 3, mask_zero=True)(x))
    pooled = layers.GlobalAveragePooling1D()(hidden) + layers.GRU(3)(mlp_over_steps()(hidden))
    return keras.Model(x, dense(1)(pooled)), TOKENS


def mlp_over_steps():
    steps = keras.Input((None, 3))
    nested = keras.Model(steps, layers.LayerNormalization()(dense(3)(steps)))
    nested.supports_masking = True
    return nested


def time_distributed():
    return keras.Sequential([keras.Input((4, 3)), layers.TimeDistributed(dense(2))]), SEQUENCES


def subclassed_in_a_graph():
    x = keras.Input((3,))
    return keras.Model(x, Subclassed()(layers.Dense(3)(x)) + x), ROWS


def time_major():
    x = keras.Input((4, 3))
    steps = dense(2)(ops.transpose(x, (1, 0, 2)))
    return keras.Model(x, ops.sum(steps, axis=0)), SEQUENCES


@pytest.mark.parametrize(
    "make",
    [
        skip_connections,
        shared_layer,
        nested_with_a_plain_output,
        masked_sequence,
        time_distributed,
        subclassed_in_a_graph,
        time_major,
        lambda: (Subclassed(), ROWS),
    ],
)
@pytest.mark.slow
def test_folded_samples_equal_one_pass_for_each(make):
    network, x = make()
    model = untrained(network)
    model(x)
    predictor = Predictor(model, samples=3, method="weights")
    kernels = baked_kernels(predictor)

    def one_pass(index):
        with sampling(lambda layer, inputs: inputs @ kernels[layer.name][index]):
            return network(x, training=False)

    expected = np.stack([one_pass(index) for index in range(3)])
    assert expected.std(axis=0).max() > 0.01
    assert_same(predictor.draws(x), expected, atol=1e-5)
    assert_same(predictor(x)["epistemic_variance"], expected.var(axis=0), 1e-4, 1e-5)


@pytest.mark.parametrize("make", [shared_layer, time_distributed, time_major])
@pytest.mark.slow
def test_local_draws_weights_where_local_noise_is_not_exact(make):
    network, x = make()
    model = untrained(network)
    assert_same(outputs_of(model, x), outputs_of(model, x, method="weights"))


@pytest.mark.parametrize("method", ["local", "weights"])
@without_spread
def test_a_deterministic_trunk_runs_once(method):
    class CountsRows(layers.Layer):
        def call(self, inputs):
            return tf.ones_like(inputs) * tf.cast(tf.shape(inputs)[0], tf.float32)

    head = DenseFlipout(1, kernel_initializer="ones", init_stddev=1e-9)
    nested = keras.Sequential([CountsRows(), head])
    model = untrained(keras.Sequential([keras.Input((1,)), nested]))
    assert_same(Predictor(model, method=method)(np.zeros(5))["mean"], np.full((5, 1), 5))


@pytest.mark.slow
def test_dropout_is_off_even_where_the_graph_forces_it_on():
    x, head = keras.Input((3,)), dense(1)
    forced = keras.Model(x, head(layers.Dropout(0.5)(x, training=True)))
    assert_same(*(Predictor(untrained(each))(ROWS) for each in (forced, keras.Model(x, head(x)))))
