import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import integrate, stats

import tfsvi
from tests.helpers import Subclassed, assert_same, mlp, regression_data, untrained
from tfsvi import Predictor
from tfsvi._prediction.moments.rules import activate
from tfsvi._prediction.moments.uncertain import Uncertain
from tfsvi.layers import DenseFlipout
from tfsvi.layers._base import variational_layers
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods import Bernoulli, Categorical, HeteroscedasticGaussian

X, _ = regression_data(12)


def random(units=6, activation=None, stddev=0.003):
    return DenseFlipout(units, activation, init_stddev=stddev)


def functional(body, shape=(3,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, body(inputs))


@pytest.mark.parametrize("name", ["relu", "tanh", "silu", "gelu", "leaky_relu", "elu", "sigmoid"])
def test_an_activations_moments_equal_their_integrals(name):
    function = keras.activations.get(name)
    means, stddevs = np.meshgrid([-3, -1, 0, 0.5, 2, 50], [0.01, 0.5, 2])
    mean, stddev = (tf.constant(each.reshape(1, -1), tf.float32) for each in (means, stddevs))
    x = Uncertain(mean, stddev**2, None, [], True)
    result = activate(function, x)

    z = np.linspace(-9, 9, 20_001)[:, None]
    values = function(means.ravel() + stddevs.ravel() * z).numpy()
    exact_mean = integrate.simpson(stats.norm.pdf(z) * values, x=z, axis=0)
    exact = integrate.simpson(stats.norm.pdf(z) * (values - exact_mean) ** 2, x=z, axis=0)
    assert np.abs((result.mean - exact_mean) / stddev).max() < 0.005
    assert np.abs((result.variance - exact) / stddev**2).max() < 0.005


def test_a_linear_model_is_exact_whatever_the_samples():
    layer, mean, stddev = DenseFlipout(1), np.array([[1.0], [-2], [3]]), np.array([[1], [0.1], [2]])
    model = untrained(keras.Sequential([keras.Input((3,)), layer]))
    layer.set_kernel_posterior(mean, stddev)
    outputs = Predictor(model, samples=1, method="moments")(X)
    assert_same(outputs["mean"], X @ mean, atol=1e-5)
    assert_same(outputs["epistemic_variance"], X**2 @ stddev**2)


def skip(merge):
    def body(x):
        hidden = random()(x)
        return merge(hidden, random(6, "tanh")(hidden))

    return body


def after(*tail):
    return lambda x: keras.Sequential([random(), *tail])(x)


BODIES = {
    "deep": after(random(6, "tanh"), layers.Dense(6, "silu"), layers.Dropout(0.5)),
    "add": skip(lambda a, b: layers.Add()([a, b])),
    "plus": skip(lambda a, b: a + b + 1),
    "minus": skip(lambda a, b: a - b),
    "subtract": skip(lambda a, b: layers.Subtract()([a, b])),
    "average": skip(lambda a, b: layers.Average()([a, b, a])),
    "concatenate": lambda x: skip(lambda a, b: layers.Concatenate()([a, x, b]))(x),
    "layer norm": after(layers.LayerNormalization(gamma_initializer="random_normal")),
    "rms norm": after(layers.RMSNormalization()),
    "batch norm": after(layers.BatchNormalization(gamma_initializer="he_normal")),
    "rescaling": after(layers.Rescaling(3, 1), layers.Normalization(mean=1, variance=4)),
    "layers": after(layers.ELU(), layers.Activation("softplus"), layers.ReLU(), layers.PReLU()),
    "trunk": lambda x: random()(layers.GRU(4)(layers.Reshape((3, 1))(x))),
}


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow
def test_with_small_scales_the_covariance_is_that_of_the_linearised_network(name, outputs):
    network = functional(lambda x: random(outputs)(BODIES[name](x)))
    model = untrained(network)
    points = Predictor(model, method="moments").distribution(X).components_distribution.mean()
    covariance = np.array([np.atleast_2d(np.cov(row.T, bias=True)) for row in points.numpy()])

    variational = variational_layers(network)
    with (
        tf.GradientTape() as tape,
        sampling(lambda layer, inputs: inputs @ layer.kernel_mean),
    ):
        mean = network(X)
    jacobians = tape.jacobian(mean, [each.kernel_mean.value for each in variational])
    expected = 0.003**2 * sum(np.einsum("naij,nbij->nab", each, each) for each in jacobians)
    scale = np.sqrt(np.einsum("naa,nbb->nab", expected, expected))
    assert np.abs((covariance - expected) / scale).max() < 0.02
    assert_same(points.numpy().mean(axis=1), mean, atol=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "width"), [(HeteroscedasticGaussian, 2), (Categorical, 4), (Bernoulli, 1)]
)
def test_wide_posteriors_agree_with_many_samples(likelihood, width):
    model = tfsvi.BayesianModel(mlp(width, init_stddev=0.15), likelihood())
    expected = Predictor(model, samples=20_000)(X)
    assert_same(Predictor(model, method="moments")(X), expected, rtol=0.05, atol=0.004)


def test_a_plain_last_layer_may_make_the_covariance_singular():
    model = untrained(functional(lambda x: layers.Dense(5)(random(2, stddev=0.3)(x))))
    assert_same(Predictor(model, method="moments")(X), Predictor(model)(X), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.slow
def test_it_exports(width, tmp_path):
    def body(x):
        hidden = layers.LayerNormalization()(random(6, "relu", 0.2)(x))
        return random(width, stddev=0.2)(hidden + random(6, "silu", 0.2)(hidden))

    predictor = Predictor(untrained(functional(body)), method="moments")
    for export, name in [(tfsvi.export.tflite, "a.tflite"), (tfsvi.export.saved_model, "1")]:
        assert max(export(predictor, tmp_path / name, sample_inputs=X).errors.values()) < 1e-4


def shared(x):
    layer = DenseFlipout(3, name="culprit")
    return layer(layer(x))


@pytest.mark.parametrize(
    "body",
    [
        shared,
        lambda x: layers.Flatten()(DenseFlipout(1, name="culprit")(layers.Reshape((3, 1))(x))),
        lambda x: layers.Multiply(name="culprit")([random(3)(x), x]),
        lambda x: layers.Dense(2, "softmax", name="culprit")(random()(x)),
        lambda x: DenseFlipout(2, lambda v: v[:, ::-1], name="culprit")(x),
        lambda x: layers.Add(name="culprit")([random(1)(x), x]),
        lambda x: Subclassed(name="culprit")(x),
    ],
)
def test_what_it_cannot_handle_is_refused_by_name(body):
    with pytest.raises(ValueError, match=r"cannot handle 'culprit'.*local"):
        Predictor(untrained(functional(body)), method="moments")


def test_many_outputs_need_independent_units():
    last_only = untrained(functional(lambda x: random(100)(layers.Dense(4)(x))))
    assert Predictor(last_only, method="moments")(X)["mean"].shape == (12, 100)
    with pytest.raises(ValueError, match="has 100 outputs"):
        Predictor(untrained(mlp(100)), method="moments")
