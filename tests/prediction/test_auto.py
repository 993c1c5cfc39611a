"""`method="auto"`: which regressions get moments, against closed forms and plain draws."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

import tfsvi
from tests.helpers import Subclassed, assert_same, regression_data, untrained
from tests.prediction.helpers import network, outputs_of, relu_moments
from tfsvi import Predictor
from tfsvi._prediction.ensemble import Ensemble
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian, HeteroscedasticGaussian

X, _ = regression_data(6)


def method_name(model, **options):
    ensemble = Predictor(model, **options).ensemble
    return ensemble.method_name(ensemble.inspector.signature_for("x", X))


def dense(units=6, activation="relu"):
    return DenseFlipout(units, activation, init_stddev=0.2)


def stack(hidden, outputs=1, activation="relu"):
    keras.utils.set_random_seed(0)
    return network(*(dense(units, activation) for units in hidden), dense(outputs, None))


def normalization():
    uniform = keras.initializers.RandomUniform(0.5, 2)
    return layers.BatchNormalization(
        moving_mean_initializer="random_normal", moving_variance_initializer=uniform
    )


def assert_distributed_as_weight_draws(model, rows):
    draws = model.draws(rows, 40_000, seed=0).numpy()
    ours = Predictor(model, samples=10_000).distribution(rows).components_distribution.mean()
    ours = np.moveaxis(ours, 1, 0)
    assert np.abs((ours.mean(axis=0) - draws.mean(axis=0)) / draws.std(axis=0)).max() < 0.02
    assert_same(ours.std(axis=0), draws.std(axis=0), rtol=0.03)
    assert stats.ks_2samp(ours, draws).statistic.max() < 0.03


def assert_moments_of_weight_draws(model):
    assert method_name(model) == "moments"
    draws, outputs = model.draws(X, 10_000, seed=0).numpy(), outputs_of(model, X)
    assert np.abs((outputs["mean"] - draws.mean(axis=0)) / draws.std(axis=0)).max() < 0.04
    assert_same(outputs["epistemic_variance"], draws.var(axis=0), rtol=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [dense(), dense(), dense(1, None)],
        lambda: [layers.Dense(4, "tanh"), layers.BatchNormalization(), dense(), dense(1, None)],
        lambda: [dense(6, None), layers.ReLU(), layers.Dropout(0.5), dense(1, None)],
        lambda: [dense(6, None), layers.Activation("relu"), dense(1, None)],
        lambda: [dense(), layers.Dense(4, "relu"), dense(1, None)],
        lambda: [dense(6, "gelu"), dense(6, None), layers.Activation("tanh"), dense(1, None)],
        lambda: [dense(6, None), dense(6, None), layers.ReLU(max_value=0.5), dense(1, None)],
        lambda: [DenseFlipout(6, "relu", dtype="float64"), dense(1, None)],
        lambda: [dense(6, None), layers.PReLU("ones"), dense(6, "elu"), dense(1, None)],
        lambda: [dense(6, None), normalization(), layers.ReLU(), dense(), dense(1, None)],
        lambda: [dense(), dense(6, None), layers.LeakyReLU(), normalization(), dense(1, None)],
    ],
)
@pytest.mark.slow
def test_a_dense_network_has_its_moments_however_it_is_spelled(make):
    assert_moments_of_weight_draws(untrained(network(*make())))


def around(block, last=None):
    """The block comes between a hidden layer and the last."""
    inputs = keras.Input((3,))
    return keras.Model(inputs, (last or dense(1, None))(block(dense()(inputs))))


def from_the_inputs():
    inputs = keras.Input((3,))
    return keras.Model(inputs, dense(1, None)(inputs + dense(3)(inputs + dense(3)(inputs))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: around(lambda h: h + dense()(h)),
        lambda: around(lambda h: layers.Add()([dense(6, None)(dense(9)(h)), h])),
        lambda: around(lambda h: layers.ReLU()(normalization()(dense(6, None)(h)) + h)),
        lambda: around(lambda h: dense()(dense(6, "tanh")(h) + h) + h),
        from_the_inputs,
    ],
)
@pytest.mark.slow
def test_many_samples_through_skip_connections_have_the_distribution_of_weight_draws(make):
    model = untrained(make())
    assert_distributed_as_weight_draws(model, X)
    assert method_name(model) == "moments"


def with_shared_layer():
    inputs, shared = keras.Input((3,)), dense(3)
    return keras.Model(inputs, dense(1, None)(shared(shared(inputs))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: network(dense(1, None)),
        lambda: network(dense(6, "tanh"), dense(1, None)),
        lambda: network(dense(6, "softmax"), dense(), dense(1, None)),
        lambda: network(dense(6, "exponential"), dense(), dense(1, None)),
        lambda: network(dense(6, tf.math.cumsum), dense(), dense(1, None)),
        lambda: network(dense(), layers.LayerNormalization(), dense(), dense(1, None)),
        lambda: network(dense(), dense(1)),
        lambda: network(dense(), dense(4, None), layers.Dense(1)),
        lambda: network(dense(), dense(33, None)),
        lambda: network(dense(6, None), layers.PReLU(dtype="float16"), dense(), dense(1, None)),
        lambda: around(lambda h: h + dense(1)(h)),
        lambda: around(lambda h: h * dense()(h)),
        lambda: around(lambda h: h, last=lambda h: h + dense(6, None)(h)),
        with_shared_layer,
        Subclassed,
    ],
)
@pytest.mark.slow
def test_other_networks_are_sampled(make):
    model = untrained(make())
    model(X)
    assert method_name(model) == "local"


def test_an_activation_of_an_activation_is_sampled():
    model = untrained(network(dense(6, "gelu"), dense(), layers.Activation("tanh"), dense(1, None)))
    assert method_name(model) == "local"
    exact = model.draws(X, 10_000, seed=0).numpy().var(axis=0)
    assert_same(outputs_of(model, X, samples=256)["epistemic_variance"], exact, rtol=0.1)


@pytest.mark.parametrize(
    ("hidden", "likelihood", "samples", "expected"),
    [
        ([6, 6], Gaussian, 256, "moments"),
        ([6, 6], Gaussian, 257, "local"),
        ([6, 6], Gaussian, 2, "local"),  # which cannot carry the covariance of two outputs
        ([6], HeteroscedasticGaussian, 64, "moments"),
        ([6, 6], HeteroscedasticGaussian, 64, "local"),
        ([6], Categorical, 64, "local"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has not seen any data")
def test_many_samples_and_what_depends_on_tails_are_sampled(hidden, likelihood, samples, expected):
    model = tfsvi.BayesianModel(stack(hidden, outputs=2), likelihood())
    assert method_name(model, samples=samples) == expected


def test_a_float64_network_keeps_its_digits():
    def wide(units, activation):
        return DenseFlipout(units, activation, init_stddev=1e-7, dtype="float64")

    body = [wide(6, "silu"), wide(6, "relu"), wide(1, None)]
    model = untrained(keras.Sequential([keras.Input((3,), dtype="float64"), *body]))
    ensemble = Ensemble(Predictor(model).ensemble.snapshots, dtype=tf.float64)
    assert ensemble.method_name(ensemble.inspector.signature) == "moments"
    mean = ensemble.summarize(ensemble.inspector.signature, tf.constant(X, tf.float64))["mean"]
    assert_same(mean, tfsvi.mean_network(model.network)(X), rtol=1e-10, atol=1e-12)


def test_a_shared_layer_keeps_one_kernel_for_both_calls():
    keras.utils.set_random_seed(0)
    model = untrained(with_shared_layer())
    exact = model.draws(X, 20_000, seed=0).numpy().var(axis=0)
    assert_same(outputs_of(model, X, samples=20_000)["epistemic_variance"], exact, rtol=0.1)


@pytest.mark.parametrize("samples", [3, 32])
def test_one_hidden_layer_has_its_closed_form_whatever_the_samples(samples):
    model = untrained(stack([6], outputs=2))
    first, last = (layer.kernel_posterior for layer in model.network.layers)
    mean, variance = relu_moments(X @ first.mean().numpy(), X**2 @ first.variance().numpy())
    weights, doubts = last.mean().numpy(), last.variance().numpy()
    outputs = outputs_of(model, X, samples=samples)
    assert_same(outputs["mean"], mean @ weights, atol=1e-3)
    expected = variance @ weights**2 + (mean**2 + variance) @ doubts
    assert_same(outputs["epistemic_variance"], expected, rtol=1e-3)


@pytest.mark.parametrize(("outputs", "activation"), [(1, "relu"), (2, "relu"), (2, "tanh")])
@pytest.mark.slow
def test_many_samples_of_a_deep_stack_have_the_distribution_of_weight_draws(outputs, activation):
    model = untrained(stack([8, 40, 8], outputs, activation))
    rows = np.vstack([X[:3], 10 * X[:1], 1000 * X[:1]])  # far out, tanh is a step
    assert_distributed_as_weight_draws(model, rows)


def test_a_nearly_certain_layer_passes_on_the_doubt_before_it():
    certain = DenseFlipout(6, "tanh", init_stddev=1e-9, bias_initializer="ones")
    model = untrained(network(dense(6, "tanh"), certain, dense(1, None)))
    exact = model.draws(X, 20_000, seed=0).numpy().var(axis=0)
    assert_same(outputs_of(model, X, samples=256)["epistemic_variance"], exact, rtol=0.1)


@pytest.mark.slow
def test_noise_that_varies_has_the_moments_of_weight_draws():
    likelihood = HeteroscedasticGaussian(standardize=False)
    model = tfsvi.BayesianModel(stack([8, 8], outputs=2), likelihood)
    exact = outputs_of(model, X, samples=40_000, method="weights")
    assert_same(outputs_of(model, X, samples=4000), exact, rtol=0.06, atol=0.01)


@pytest.mark.parametrize("samples", [3, 7, 33])
@pytest.mark.slow
def test_the_distribution_has_the_outputs_moments_and_a_component_for_each_sample(samples):
    models = [untrained(stack(hidden, outputs=2)) for hidden in ([6, 6], [6, 6, 6])]
    predictor = Predictor(models, samples=2 * samples)
    outputs, distribution = predictor(X), predictor.distribution(X)
    assert distribution.components_distribution.batch_shape == (len(X), 2 * samples)
    assert_same(distribution.mean(), outputs["mean"], atol=1e-5)
    assert_same(distribution.variance(), outputs["variance"], rtol=1e-4)
    assert_same(predictor(X[2:3]), {name: value[2:3] for name, value in outputs.items()}, 1e-4)


def test_a_unit_that_fires_in_no_sample_still_has_its_variance():
    first, last = dense(1), dense(1, None)
    model = untrained(network(first, last))
    first.set_kernel_posterior([[-3.5], [0], [0]], np.ones((3, 1)))
    last.set_kernel_posterior([[100.0]], [[1e-3]])
    predictor, row = Predictor(model, samples=8), [[1.0, 0, 0]]
    exact = 100**2 * relu_moments(-3.5, 1)[1]
    assert_same(predictor(row)["epistemic_variance"], [[exact]], rtol=1e-3)
    assert_same(predictor.distribution(row).variance(), [[exact + 0.5**2]], rtol=1e-3)


@pytest.mark.parametrize(("width", "biases"), [(1, [-1, 1]), (1, [0, -1]), (40, [-1, 1])])
@pytest.mark.slow
def test_the_doubt_of_one_early_unit_that_rarely_fires_is_never_lost(width, biases):
    first, second, last = dense(width), dense(1), dense(1, None)
    model, gate = untrained(network(first, second, last)), np.eye(width)[0]
    first.set_kernel_posterior(0.0, np.tile(gate + 1e-6, (3, 1)))
    second.set_kernel_posterior(gate[:, None], 1e-3)
    last.set_kernel_posterior(1.0, 1e-3)
    first.bias.assign(biases[0] * gate)
    second.bias.assign(biases[1:])
    row, exact = [[0.7, 0, 0]], relu_moments(-1, 0.7**2)[1]
    means = Predictor(model, samples=32).distribution(row).components_distribution
    assert np.var(means.mean()) > 0.1 * exact


@pytest.mark.parametrize(
    ("activation", "outputs", "alive"),  # a ReLU's formula holds four tensors at once
    [("tanh", 1, 1), ("relu", 1, 4), ("relu", 32, 1), ("relu", 512, 1)],
)
@pytest.mark.slow
def test_a_chunk_leaves_room_for_nodes_and_slopes(activation, outputs, alive):
    predictor = Predictor(untrained(stack([1024, 8], outputs, activation)), samples=33)
    signature = predictor.ensemble.inspector.signature
    chunk = predictor.ensemble.chunk_rows(signature, [X])
    traced = tf.function(lambda x: predictor.ensemble.summarize(signature, x), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((chunk, 3))).graph
    largest = max(t.shape.num_elements() or 0 for op in graph.get_operations() for t in op.outputs)
    assert 2**20 < alive * largest <= 2**21


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("stddev", [1.0, None])
@pytest.mark.slow
def test_dead_layers_and_rows_of_zeros_have_finite_outputs_and_gradients(stddev, activation):
    varying = HeteroscedasticGaussian(standardize=False)
    likelihood = Gaussian(stddev, standardize=False) if stddev else varying
    model = tfsvi.BayesianModel(stack([6, 6, 6] if stddev else [6], 2, activation), likelihood)
    rows = tf.constant([[0, 0, 0], [1e-3, 0, 0], [1e4, -1e4, 1e4]], tf.float32)
    for bias in (0.0, -5.0):
        model.network.layers[0].bias.assign(np.full(6, bias))
        ensemble = Predictor(model, samples=32).ensemble
        with tf.GradientTape() as tape:
            tape.watch(rows)
            variance = ensemble.summarize(ensemble.inspector.signature, rows)["variance"]
        assert np.isfinite(variance).all()
        assert np.isfinite(tape.gradient(variance, rows)).all()
