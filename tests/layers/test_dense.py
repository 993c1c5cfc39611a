import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfsvi
from tests.helpers import ESTIMATORS, assert_same, mlp, regression_data, untrained
from tfsvi._utils.numerics import softplus
from tfsvi.layers import DenseFlipout, DenseReparameterization
from tfsvi.priors import Normal

RANDOM = np.random.default_rng(0)
MEAN, STDDEV = RANDOM.normal(size=(4, 3)), RANDOM.uniform(0.2, 1.0, size=(4, 3))
X = RANDOM.normal(size=(2, 4)).astype("float32")
DRAWS = 4000


def with_posterior(layer_class, **options):
    layer = layer_class(3, **options)
    layer.build((None, 4))
    layer.set_kernel_posterior(MEAN, STDDEV)
    return layer


def many_calls(layer, x):
    return tf.function(lambda: tf.map_fn(lambda _: layer(x), tf.zeros(DRAWS)))().numpy()


def assert_moments(draws, mean, variance, samples=DRAWS):
    """Within four standard errors, for normal draws."""
    assert (np.abs(draws.mean(axis=0) - mean) < 4 * np.sqrt(variance / samples)).all()
    assert (np.abs(draws.var(axis=0) / variance - 1) < 4 * np.sqrt(2 / samples)).all()


@pytest.mark.parametrize("layer_class", ESTIMATORS)
@pytest.mark.slow
def test_mean_and_variance_match_the_closed_form(layer_class):
    assert_moments(many_calls(with_posterior(layer_class), X), X @ MEAN, X**2 @ STDDEV**2)


@pytest.mark.parametrize("layer_class", ESTIMATORS)
@pytest.mark.slow
def test_moments_and_correlation_of_rows_match_the_stock_layer(layer_class):
    stock = getattr(tfp.layers, layer_class.__name__)(
        3,
        kernel_posterior_fn=lambda *_: tfp.distributions.Independent(
            tfp.distributions.Normal(MEAN.astype("float32"), STDDEV.astype("float32")), 2
        ),
        kernel_divergence_fn=None,
        bias_posterior_fn=None,
    )
    x = np.stack([X[0], X[0], X[1]])
    ours, theirs = many_calls(with_posterior(layer_class), x), many_calls(stock, x)
    assert_moments(ours, theirs.mean(axis=0), theirs.var(axis=0), samples=DRAWS / 2)
    correlations = [np.corrcoef(each[:, 0, 0], each[:, 1, 0])[0, 1] for each in (ours, theirs)]
    assert correlations[0] == pytest.approx(correlations[1], abs=0.1)
    assert correlations[0] == pytest.approx(float(layer_class is DenseReparameterization), abs=0.07)


@pytest.mark.parametrize("layer_class", [DenseReparameterization, DenseFlipout])
def test_tfp_runs_the_forward_pass(layer_class, monkeypatch):
    stock = getattr(tfp.layers, layer_class.__name__)
    monkeypatch.setattr(stock, "call", lambda self, inputs: tf.fill((2, 3), 7.0))
    assert_same(with_posterior(layer_class)(X), np.full((2, 3), 7.0))


@pytest.mark.parametrize("layer_class", ESTIMATORS)
@pytest.mark.slow
def test_all_positions_of_a_row_meet_one_kernel(layer_class):
    x = np.broadcast_to(np.eye(4, dtype="float32"), (2, 5, 4, 4))
    kernels = many_calls(with_posterior(layer_class), x)
    assert_same(kernels[:, :, 1], kernels[:, :, 4])
    assert_moments(kernels[:, 0, 0], MEAN, STDDEV**2)


@pytest.mark.parametrize("layer_class", ESTIMATORS)
def test_every_call_of_a_shared_layer_meets_one_kernel(layer_class):
    inputs, layer = keras.Input((4,)), with_posterior(layer_class)
    model = untrained(keras.Model(inputs, keras.ops.concatenate([layer(inputs), layer(inputs)], 1)))
    first, second = np.split(model(X), 2, axis=1)
    assert_same(first, second)
    assert not np.allclose(first, model(X)[:, :3])


@pytest.mark.parametrize("layer_class", ESTIMATORS)
@pytest.mark.slow
def test_gradients_are_unbiased_and_finite_for_a_row_of_zeros(layer_class):
    layer, x = with_posterior(layer_class, use_bias=False), np.vstack([X, np.zeros((1, 4), "f")])

    def gradient(_):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.kernel_rho)

    draws = tf.function(lambda: tf.map_fn(gradient, tf.zeros(DRAWS)))().numpy()
    exact = 2 * (x**2).sum(axis=0)[:, None] * STDDEV * -np.expm1(-STDDEV)
    assert (np.abs(draws.mean(axis=0) - exact) < 4 * draws.std(axis=0) / np.sqrt(DRAWS)).all()


@pytest.mark.parametrize("layer_class", ESTIMATORS)
def test_a_seed_fixes_the_draws_and_each_call_draws_anew(layer_class):
    first, second = layer_class(3, seed=5), layer_class(3, seed=5)
    draw = first(X, training=False)
    assert_same(second(X), draw)
    assert not np.allclose(first(X, training=False), draw)


@pytest.mark.parametrize("layer_class", ESTIMATORS)
def test_with_no_noise_it_is_dense(layer_class):
    layer = layer_class(3, "tanh", bias_initializer="ones", init_stddev=1e-9)
    assert_same(layer(X), np.tanh(X @ layer.kernel_posterior.mean().numpy() + 1))


@pytest.mark.parametrize("layer_class", ESTIMATORS)
def test_config_mirrors_the_constructor(layer_class):
    layer = layer_class(
        3, "relu", False, kernel_regularizer="l2", prior=Normal(1, [1, 2, 3]), kl_weight=0.1, seed=4
    )
    twin = layer_class.from_config(layer.get_config())
    assert twin.get_config() == layer.get_config()
    assert (twin.use_bias, twin.kl_weight, twin.prior.scale.tolist()) == (False, 0.1, [1, 2, 3])


def test_the_posterior_reads_back_over_many_orders_of_magnitude():
    layer, stddev = with_posterior(DenseFlipout), np.logspace(-12, 3, 12).reshape(4, 3)
    layer.set_kernel_posterior(MEAN, stddev)
    assert_same(layer.kernel_posterior.stddev(), stddev, atol=0)
    assert_same(layer.kernel_posterior.mean(), MEAN)


def kl_in_float64(loc=0.0, scale=1.0):
    return np.sum(np.log(scale / STDDEV) + (STDDEV**2 + (MEAN - loc) ** 2) / (2 * scale**2) - 0.5)


@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (0.5, 0.1), (MEAN * 2, np.array([1, 2, 30]))])
def test_kl_matches_a_float64_sum(loc, scale):
    layer = with_posterior(DenseFlipout, prior=Normal(loc, scale))
    assert float(tfsvi.kl_divergence(layer)) == pytest.approx(kl_in_float64(loc, scale), rel=1e-5)


def test_kl_counts_a_shared_layer_once_and_enters_nested_models():
    inputs, layer = keras.Input((4,)), with_posterior(DenseFlipout, kl_weight=0.25)
    nested = keras.Sequential([layer])
    network = keras.Model(inputs, layer(inputs) + nested(inputs))
    network(X)
    assert float(tfsvi.kl_divergence(network)) == pytest.approx(kl_in_float64(), rel=1e-5)
    assert float(sum(network.losses)) == pytest.approx(0.25 * kl_in_float64(), rel=1e-5)


@pytest.mark.slow
def test_a_plain_fit_without_kl_warns():
    network = mlp()
    network.compile(loss="mse")
    with pytest.warns(UserWarning, match="without its KL term"):
        network.fit(*regression_data(), verbose=0)


@pytest.mark.slow
def test_a_plain_fit_with_kl_weight_adds_the_kl():
    network = keras.Sequential([with_posterior(DenseFlipout, kl_weight=0.5)])
    network.compile(keras.optimizers.SGD(0.0), loss=lambda y, f: 0 * f)
    history = network.fit(X, np.zeros((2, 3)), verbose=0)
    assert history.history["loss"][0] == pytest.approx(0.5 * kl_in_float64(), rel=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DenseFlipout(0), "`units` must be an integer of at least 1. Received: 0"),
        (lambda: DenseFlipout(1, init_stddev=0), "`init_stddev` must be .* above 0"),
        (lambda: DenseFlipout(1, kl_weight=-1), "`kl_weight` must be"),
        (lambda: DenseFlipout(1, prior=tfp.distributions.Normal(0, 1)), "`prior` must come from"),
        (lambda: Normal(scale=0), "`scale` must be finite and above 0"),
        (lambda: DenseFlipout(3, prior=Normal([1, 2]))(X), "`loc` of shape \\(2,\\)"),
        (lambda: DenseFlipout(3).kernel_posterior, "has no weights yet"),
        (lambda: with_posterior(DenseFlipout).set_kernel_posterior(MEAN.T, 1), "`mean` has shape"),
        (lambda: with_posterior(DenseFlipout).set_kernel_posterior(0, -1), "`stddev` must be"),
        (lambda: tfsvi.kl_divergence(keras.layers.Dense(1)), "no variational layer"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_our_softplus_and_its_slope_are_exact_in_float32():
    rho = tf.constant(np.concatenate([np.linspace(-60, 60, 2001), [0, 1e30]]), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(rho)
        stddev = softplus(rho)
    exact = rho.numpy().astype("float64")
    np.testing.assert_allclose(stddev, np.logaddexp(0, exact), rtol=5e-7)
    np.testing.assert_allclose(tape.gradient(stddev, rho), 1 / (1 + np.exp(-exact)), rtol=5e-7)
