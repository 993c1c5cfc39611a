import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfsvi
from tests.helpers import Subclassed, assert_same, mlp, regression_data, untrained
from tests.prediction.helpers import independent_draws, network, outputs_of
from tfsvi import Predictor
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


def test_a_linear_model_is_exact_whatever_the_samples():
    layer, mean, stddev = DenseFlipout(1), np.array([[1.0], [-2], [3]]), np.array([[1], [0.1], [2]])
    model = untrained(keras.Sequential([keras.Input((3,)), layer]))
    layer.set_kernel_posterior(mean, stddev)
    outputs = outputs_of(model, X, samples=1, method="moments")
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
    points = Predictor(model, method="moments").distribution(X[:4]).components_distribution.mean()
    covariance = np.array([np.atleast_2d(np.cov(row.T, bias=True)) for row in points.numpy()])

    variational = variational_layers(network)
    with (
        tf.GradientTape(persistent=True) as tape,
        sampling(lambda layer, inputs: inputs @ layer.kernel_mean),
    ):
        mean = network(X[:4])
        values = tf.unstack(tf.reshape(mean, [-1]))
    kernels = [each.kernel_mean.value for each in variational]
    slopes = zip(*(tape.gradient(value, kernels) for value in values), strict=True)
    jacobians = [np.reshape(each, (*mean.shape, *each[0].shape)) for each in slopes]
    expected = 0.003**2 * sum(np.einsum("naij,nbij->nab", each, each) for each in jacobians)
    scale = np.sqrt(np.einsum("naa,nbb->nab", expected, expected))
    assert np.abs((covariance - expected) / scale).max() < 0.02
    assert_same(points.numpy().mean(axis=1), mean, atol=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "width"), [(HeteroscedasticGaussian, 2), (Categorical, 4), (Bernoulli, 1)]
)
def test_wide_posteriors_agree_with_many_samples(likelihood, width):
    model = tfsvi.BayesianModel(mlp(width, init_stddev=0.15), likelihood())
    expected = outputs_of(model, X, samples=20_000)
    assert_same(outputs_of(model, X, method="moments"), expected, rtol=0.05, atol=0.004)


def test_a_plain_last_layer_may_make_the_covariance_singular():
    model = untrained(functional(lambda x: layers.Dense(5)(random(2, stddev=0.3)(x))))
    assert_same(outputs_of(model, X, method="moments"), outputs_of(model, X), rtol=1e-3, atol=1e-5)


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
    assert outputs_of(last_only, X, method="moments")["mean"].shape == (12, 100)
    with pytest.raises(ValueError, match="has 100 outputs"):
        Predictor(untrained(mlp(100)), method="moments")


ACTIVATIONS = sorted(
    name
    for name in vars(keras.activations)
    if name[0] != "_" and name not in ("get", "serialize", "deserialize", "threshold")
)
REFUSED = {"exponential", "glu", "hard_shrink", "log_softmax", "softmax", "sparsemax"}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow
def test_moments_of_every_activation_are_those_of_weight_draws_or_refused(name):
    first, last = DenseFlipout(4, name, init_stddev=1.8), DenseFlipout(1, init_stddev=0.1)
    model = untrained(network(first) if name == "glu" else network(first, last))
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"has the activation `{name}`"):
            Predictor(model, method="moments")
        return
    first.set_kernel_posterior(4 * first.kernel_posterior.mean(), 1.8)
    x = np.vstack([size * X[:3] for size in (0.3, 1, 5, 30)])
    draws = independent_draws(model.network, x, 100_000)
    outputs = Predictor(model, method="moments").distribution(x).components_distribution.mean()
    assert np.abs((np.mean(outputs, 1) - draws.mean(axis=0)) / draws.std(axis=0)).max() < 0.04
    assert_same(np.std(outputs, 1), draws.std(axis=0), rtol=0.04)


def test_moments_refuse_a_relu_that_jumps():
    body = [DenseFlipout(4), layers.ReLU(threshold=1.0, name="jump"), DenseFlipout(1)]
    with pytest.raises(ValueError, match="cannot handle 'jump'"):
        Predictor(untrained(network(*body)), method="moments")
