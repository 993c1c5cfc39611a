"""`layers.Variational` against the plain layer with drawn kernels written into it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfsvi
from tests.helpers import assert_same, baked_kernels, compiled, untrained
from tests.layers.test_dense import assert_moments, many_calls
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.layers._base import variational_layers

RANDOM = np.random.default_rng(0)
TOKENS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [1, 1, 2, 3]], "int32")
STEPS = RANDOM.normal(size=(3, 4, 2)).astype("float32")


def wrapped(layer):
    return Variational(layer, init_stddev=0.3)


def masked_recurrence():
    x = keras.Input((None,), dtype="int32")
    steps = wrapped(layers.Embedding(4, 3, mask_zero=True))(x)
    h, _, c = wrapped(layers.LSTM(2, return_state=True))(steps)
    # Keras passes no mask by itself to a call with a second tensor.
    last = wrapped(layers.GRU(2))(steps, initial_state=h + c, mask=ops.not_equal(x, 0))
    return keras.Model(x, last), TOKENS


def masked_attention():
    x = keras.Input((None,), dtype="int32")
    steps = layers.Embedding(4, 3, mask_zero=True, embeddings_initializer="he_normal")(x)
    for _ in range(2):
        steps = wrapped(layers.MultiHeadAttention(2, 2))(steps, value=steps, use_causal_mask=True)
    return keras.Model(x, layers.GlobalAveragePooling1D()(steps)), TOKENS


def depthwise_and_transposed():
    stack = [wrapped(layers.DepthwiseConv1D(2)), wrapped(layers.Conv1DTranspose(2, 3, strides=2))]
    return keras.Sequential([keras.Input((4, 2)), *stack]), STEPS


def an_argument_without_rows():
    x, band = keras.Input((4, 2)), np.tril(np.ones((1, 4, 4), bool))
    steps = wrapped(layers.TimeDistributed(layers.Dense(2)))(x)
    attention = wrapped(layers.MultiHeadAttention(1, 2))
    return keras.Model(x, attention(steps, steps, attention_mask=band)), STEPS


@pytest.mark.parametrize(
    "make",
    [masked_recurrence, masked_attention, depthwise_and_transposed, an_argument_without_rows],
)
@pytest.mark.slow
def test_each_sample_is_the_plain_network_with_one_set_of_kernels(make):
    network, x = make()
    predictor = Predictor(untrained(network), samples=3)
    draws, outputs = predictor.draws(x), predictor(x)
    expected = []
    for index in range(3):
        for layer in variational_layers(network):
            layer.set_kernel_posterior(baked_kernels(predictor)[layer.name][index], 1)
        expected.append(tfsvi.mean_network(network)(x))
    assert np.std(expected, axis=0).max() > 0.01
    assert_same(draws, np.stack(expected), atol=1e-5)
    assert_same(outputs["epistemic_variance"], np.var(expected, axis=0), 1e-4, 1e-5)


@pytest.mark.parametrize("make", [masked_recurrence, masked_attention])
@pytest.mark.slow
def test_padding_changes_nothing(make):
    model = untrained(make()[0])
    assert_same(model.draws(TOKENS[:1], 2, seed=0), model.draws(TOKENS[:1, :2], 2, seed=0))


@pytest.mark.slow
def test_mean_variance_and_kl_match_the_closed_form():
    layer = wrapped(layers.SimpleRNN(2, activation=None))
    layer(STEPS)
    mean, stddev = RANDOM.normal(size=8), RANDOM.uniform(0.2, 1, 8)
    layer.set_kernel_posterior(mean, stddev)
    assert_same(layer.layer.cell.recurrent_kernel.numpy().ravel(), mean[4:])
    x, (m, s) = STEPS[:, 0], (each[:4].reshape(2, 2) for each in (mean, stddev))
    assert_moments(many_calls(layer, x[:, None]), x @ m, x**2 @ s**2)
    kl = np.sum((stddev**2 + mean**2 - 1) / 2 - np.log(stddev))
    assert float(tfsvi.kl_divergence(layer)) == pytest.approx(kl, rel=1e-5)


def test_one_draw_holds_for_a_whole_sequence():
    layer = wrapped(layers.SimpleRNN(1, activation=None, return_sequences=True))
    impulse = np.float32([1, 0, 0, 0]).reshape(1, 4, 1)
    first, second = (layer(impulse).numpy().ravel() for _ in range(2))
    assert_same(first[1:] / first[:-1], np.full(3, first[1] / first[0]))
    assert not np.allclose(first, second)


def test_biases_stay_point_estimates():
    gru, attention = wrapped(layers.GRU(3)), wrapped(layers.MultiHeadAttention(2, 5))
    gru(STEPS), attention(STEPS, STEPS)
    assert gru.kernel_posterior.event_shape == [2 * 9 + 3 * 9]
    assert attention.kernel_posterior.event_shape == [4 * 2 * 2 * 5]


def test_dropout_and_losses_of_the_layer_still_work():
    inner = layers.LSTM(4, dropout=0.5, activity_regularizer="l1", seed=0)
    layer = Variational(inner, init_stddev=1e-9)
    first, second = (layer(STEPS, training=True) for _ in range(2))
    assert np.abs(first - second).max() > 0.01
    plain = layers.Identity(activity_regularizer="l1")  # releases of Keras differ in its scale
    plain(second)
    assert_same(layer.losses, plain.losses)


@pytest.mark.slow
def test_fit_moves_every_mean_and_scale_and_the_file_keeps_them(tmp_path):
    network, x = masked_recurrence()
    model = compiled(network, alpha=0.0)
    before = [each.numpy() for each in network.trainable_weights]
    model.fit(x, RANDOM.normal(size=(3, 2)), epochs=2, verbose=0)
    assert len(before) == 10
    assert all((a != b.numpy()).any() for a, b in zip(before, network.weights, strict=True))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.draws(x, 2, seed=0), model.draws(x, 2, seed=0), 0, 0)


@pytest.mark.slow
def test_it_builds_inside_a_subclassed_network():
    class Reader(keras.Model):
        def __init__(self):
            super().__init__()
            self.read = wrapped(layers.Bidirectional(layers.GRU(2)))

        def call(self, inputs):
            return self.read(inputs)

    assert ops.std(untrained(Reader()).draws(STEPS, 2), axis=0).numpy().min() > 0


def test_moments_refuses_it_by_name():
    network = keras.Sequential([keras.Input((2,)), Variational(layers.Dense(1), name="head")])
    with pytest.raises(ValueError, match=r"cannot handle 'head' \(Variational\)"):
        Predictor(untrained(network), method="moments")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: layers.LSTM, "`layer` must be a Keras 3 layer"),
        (lambda: layers.LayerNormalization(axis=[1, 2]), "has no kernel"),
        (lambda: layers.GRU(2, stateful=True), "is stateful"),
        (lambda: DenseFlipout(1), "is variational already"),
        (lambda: layers.Dense(2, lora_rank=1), "has LoRA weights"),
    ],
)
def test_unfit_layers_are_refused(layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Variational(layer())(tf.constant(STEPS))
