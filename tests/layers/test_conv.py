"""Convolutional layers against Keras', the closed form and TFP's; and their compact draws."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

import tfsvi
from tests.helpers import assert_same, method_of, untrained
from tests.layers.test_dense import DRAWS, assert_moments, many_calls
from tfsvi import Predictor
from tfsvi.layers import (
    Conv1DFlipout,
    Conv1DReparameterization,
    Conv2DFlipout,
    Conv2DReparameterization,
)
from tfsvi.layers._sampling import sampling

LAYERS = [Conv1DFlipout, Conv1DReparameterization, Conv2DFlipout, Conv2DReparameterization]
SAMPLES = 256
GEOMETRIES = [
    (Conv1DFlipout, (9, 8), {"kernel_size": 3, "padding": "causal", "dilation_rate": 2}),
    (Conv1DReparameterization, (8, 9), {"kernel_size": 2, "data_format": "channels_first"}),
    (Conv2DFlipout, (7, 6, 8), {"kernel_size": (3, 2), "strides": (2, 1), "padding": "same"}),
    (Conv2DFlipout, (7, 6, 8), {"kernel_size": 2, "groups": 2, "dilation_rate": (2, 1)}),
    (Conv2DReparameterization, (1, 1, 8), {"kernel_size": 1, "strides": 2}),
]


def rows(shape, count=2):
    return np.random.default_rng(0).normal(size=(count, *shape)).astype("float32")


def with_posterior(layer, shape):
    layer.build((None, *shape))
    random, size = np.random.default_rng(1), layer.kernel_mean.shape
    layer.set_kernel_posterior(random.normal(size=size), random.uniform(0.2, 1, size))
    return layer


def closed_form(layer, x, **geometry):
    """Keras' own layer gives the means, and from squared inputs the variances."""
    if geometry.get("data_format") == "channels_first":  # which not every release has on a CPU
        others = geometry | {"data_format": "channels_last"}
        return [np.moveaxis(x, -1, 1) for x in closed_form(layer, np.moveaxis(x, 1, -1), **others)]
    plain = getattr(keras.layers, type(layer).__name__[:6])(layer.filters, **geometry)
    plain.build(x.shape)
    plain.kernel.assign(layer.kernel_posterior.mean())
    mean = plain(x).numpy()
    plain.kernel.assign(layer.kernel_posterior.variance())
    return mean, plain(x**2).numpy()


@pytest.mark.parametrize(("layer_class", "shape", "geometry"), GEOMETRIES)
@pytest.mark.slow
def test_mean_and_variance_match_the_closed_form(layer_class, shape, geometry):
    layer, x = with_posterior(layer_class(4, **geometry), shape), rows(shape, 1)
    mean, variance = closed_form(layer, x, **geometry)
    assert layer.compute_output_shape(x.shape) == mean.shape
    assert_moments(many_calls(layer, x), mean, variance)


@pytest.mark.filterwarnings("ignore::UserWarning")  # stock TFP's own
@pytest.mark.parametrize("layer_class", LAYERS)
@pytest.mark.slow
def test_a_converted_stock_layer_has_its_moments_correlations_and_kl(layer_class):
    scales = tf_keras.initializers.RandomNormal(-1.0, 0.3, seed=0)
    posterior = tfp.layers.default_mean_field_normal_fn(untransformed_scale_initializer=scales)
    stock = getattr(tfp.layers, layer_class.__name__.replace("Conv", "Convolution"))(
        3, 2, strides=2, padding="same", kernel_posterior_fn=posterior
    )
    x = np.repeat(np.abs(rows((4,) * layer_class.rank + (2,), 1)), 2, axis=0)
    stock(x)
    kl, twin = float(stock.losses[0]), tfsvi.from_tfp(stock)
    assert type(twin) is layer_class
    assert float(tfsvi.kl_divergence(twin)) == pytest.approx(kl, rel=1e-5)
    stock.kernel_divergence_fn = None
    ours, theirs = (many_calls(each, x).reshape(DRAWS, -1) for each in (twin, stock))
    assert_moments(ours, theirs.mean(axis=0), theirs.var(axis=0), samples=DRAWS / 2)
    assert_same(np.corrcoef(ours.T), np.corrcoef(theirs.T), atol=0.1)  # of positions, and of rows


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_a_stock_model_with_local_reparameterization_converts():
    stock = tf_keras.Sequential(
        [
            tf_keras.Input((5, 5, 2)),
            tfp.layers.Convolution2DFlipout(3, (3, 2), dilation_rate=2, activation="relu"),
            tf_keras.layers.MaxPooling2D(1),
            tf_keras.layers.Flatten(),
            tfp.layers.DenseLocalReparameterization(2),
        ]
    )
    for variable in stock.weights:
        if "untransformed_scale" in variable.name:
            variable.assign(tf.fill(variable.shape, -20.0))
    twin = tfsvi.from_tfp(stock)
    assert type(twin.layers[-1]) is tfsvi.layers.DenseLocalReparameterization
    assert_same(twin(rows((5, 5, 2))), stock(rows((5, 5, 2))))


@pytest.mark.parametrize("layer_class", [Conv2DFlipout, Conv2DReparameterization])
@pytest.mark.slow
def test_gradients_are_unbiased(layer_class):
    layer, x = with_posterior(layer_class(2, 2, groups=2), (2, 2, 4)), rows((2, 2, 4))

    def gradient(_):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.kernel_rho)

    draws = tf.function(lambda: tf.map_fn(gradient, tf.zeros(DRAWS)))().numpy()
    stddev = layer.kernel_posterior.stddev().numpy()
    squares = (x**2).sum(axis=0).reshape(2, 2, 2, 2).swapaxes(2, 3)
    exact = 2 * squares * stddev * -np.expm1(-stddev)
    assert (np.abs(draws.mean(axis=0) - exact) < 4 * draws.std(axis=0) / np.sqrt(DRAWS)).all()


@pytest.mark.parametrize(("layer_class", "shape", "geometry"), GEOMETRIES[:4])
@pytest.mark.slow
def test_compact_draws_tend_to_the_closed_form(layer_class, shape, geometry):
    layer, x = with_posterior(layer_class(8, **geometry), shape), rows(shape, 1)
    model = untrained(keras.Sequential([keras.Input(shape), layer]))
    outputs = Predictor(model, samples=SAMPLES).distribution(x)
    mean, variance = closed_form(layer, x, **geometry)
    found = outputs.variance().numpy() - 0.25
    assert np.std((outputs.mean() - mean) / np.sqrt(variance)) < 1.5 / np.sqrt(SAMPLES)
    # Each perturbation measures each channel's share with one degree of freedom.
    axis = 1 if "data_format" in geometry else -1
    alone = [np.moveaxis(np.moveaxis(x, axis, -1) * each, -1, axis) for each in np.eye(8)]
    shares = np.square(closed_form(layer, np.concatenate(alone), **geometry)[1]).sum(axis=0)
    standard_error = np.sqrt(2 * shares / (SAMPLES * layer.groups / 8))
    assert np.sqrt(np.mean(((found - variance) / standard_error) ** 2)) == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_each_compact_sample_is_one_draw_of_the_kernels():
    first, shared = (with_posterior(Conv1DFlipout(8, 3, padding="same"), (5, 8)) for _ in "ab")
    inputs, x = keras.Input((5, 8)), rows((5, 8), 3)
    network = keras.Model(inputs, shared(keras.ops.tanh(shared(first(inputs) / 9) / 9)) / 9)
    predictor = Predictor(untrained(network), samples=11)

    kernels, method = {}, method_of(predictor)
    twins = {layer.name: layer for layer in method.posteriors}
    for layer in (first, shared):  # each channel's impulse reads a kernel out
        impulses = np.pad(np.eye(8, dtype="float32")[:, None], [(0, 0), (1, 1), (0, 0)])
        responses = method.product(twins[layer.name], tf.constant(impulses), 1)
        kernels[id(layer)] = responses.numpy().reshape(11, 8, 3, 8).swapaxes(1, 2)[:, ::-1]
        posterior = layer.kernel_posterior
        for eps in (kernels[id(layer)] - posterior.mean().numpy()) / posterior.stddev().numpy():
            assert_moments(eps.reshape(-1), np.zeros(1), np.ones(1), samples=eps.size)

    def one_pass(index):
        with sampling(lambda each, x: keras.ops.conv(x, kernels[id(each)][index], 1, "same")):
            return network(x)

    expected = np.stack([one_pass(index) for index in range(11)])
    assert_same(predictor(x)["mean"], expected.mean(axis=0), atol=1e-5)
    assert_same(predictor(x)["epistemic_variance"], expected.var(axis=0), 1e-4, 1e-5)


@pytest.mark.slow
def test_a_kernel_with_few_channels_is_drawn_whole():
    model = untrained(keras.Sequential([keras.Input((5, 3)), Conv1DFlipout(16, 2)]))
    assert_same(
        *(Predictor(model, samples=8, method=each)(rows((5, 3))) for each in ("local", "weights"))
    )


@pytest.mark.slow
def test_the_file_does_not_hold_a_kernel_for_each_sample(tmp_path):
    network = keras.Sequential(
        [keras.Input((4, 4, 32)), Conv2DFlipout(64, 3), keras.layers.Flatten()]
    )
    model, kernel_bytes = untrained(network), 4 * 3 * 3 * 32 * 64
    sizes = {}
    for method in ("local", "weights"):
        predictor = Predictor(model, samples=32, method=method)
        sizes[method] = tfsvi.export.tflite(predictor, tmp_path / "model.tflite").size
        foreseen = method_of(predictor).constant_bytes()
        assert foreseen == pytest.approx(sizes[method], rel=0.1)
    assert sizes["local"] < 2.5 * kernel_bytes < 32 * kernel_bytes < sizes["weights"]


@pytest.mark.parametrize(("layer_class", "shape", "geometry"), GEOMETRIES)
def test_config_mirrors_the_constructor(layer_class, shape, geometry):
    layer = layer_class(4, **geometry, activation="relu", kernel_regularizer="l2", seed=3)
    twin = layer_class.from_config(layer.get_config())
    assert twin.get_config() == layer.get_config()
    assert_same(twin(rows(shape)), layer(rows(shape)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conv2DFlipout(0, 3), "`filters` must be an integer of at least 1"),
        (lambda: Conv2DFlipout(4, (3, 3, 3)), "`kernel_size`"),
        (lambda: Conv2DFlipout(4, 3, padding="causal"), "`padding`"),
        (lambda: Conv1DFlipout(4, 3, groups=3), "divisible by the number of groups"),
        (lambda: Conv1DFlipout(4, 3, groups=2)(rows((5, 3))), "must divide .* Received 3"),
        (lambda: Conv1DFlipout(4, 3)(keras.Input((5, None))), "needs to know its inputs'"),
        (lambda: Conv2DFlipout(4, 3)(rows((5, 3))), "ndim=4"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
