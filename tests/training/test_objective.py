"""What `fit` minimises, against closed forms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tfsvi
from tests.helpers import (
    ESTIMATORS,
    assert_same,
    classification_data,
    compiled,
    eager,
    mlp,
    regression_data,
    without_spread,
)
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian, SquaredError


def still(likelihood, outputs=1, network=None, **options):
    """A model with no noise and no learning, so that its logs have closed forms."""
    network = network or mlp(outputs, init_stddev=1e-9)
    return eager(network, likelihood, optimizer=keras.optimizers.SGD(0.0), **options)


def first_logs(model, *data, **options):
    return {k: v[0] for k, v in model.fit(*data, verbose=0, **options).history.items()}


@pytest.mark.parametrize(
    ("layer_class", "batch_size", "squared_error"),
    [
        (ESTIMATORS[0], 50, False),
        (ESTIMATORS[1], 4, False),
        (ESTIMATORS[1], 16, True),
        (ESTIMATORS[2], 16, False),
    ],
)
@pytest.mark.slow
def test_linear_regression_recovers_the_mean_field_posterior(
    layer_class, batch_size, squared_error
):
    random, noise, prior = np.random.default_rng(0), 2.0, 0.5
    x = random.normal(size=(50, 3)) @ [[1, 0.5, 0], [0, 1, 0], [0, 0, 0.3]]
    y = x @ [1.0, -1.0, 0.5] + random.normal(scale=noise, size=50)
    precision = x.T @ x / noise**2 + np.eye(3) / prior**2
    mean, stddev = np.linalg.solve(precision, x.T @ y / noise**2), np.diag(precision) ** -0.5

    layer = layer_class(1, use_bias=False, prior=tfsvi.priors.Normal(scale=prior))
    model = compiled(
        keras.Sequential([keras.Input((3,)), layer]),
        SquaredError() if squared_error else Gaussian(noise, standardize=False),
        alpha=2 * noise**2 if squared_error else 1.0,
        rate=keras.optimizers.schedules.CosineDecay(0.01, 40_000),
        jit_compile="auto",
    )
    model.fit(x, y, batch_size, steps_per_epoch=40_000, verbose=0)
    assert_same(layer.kernel_posterior.mean()[:, 0], mean, rtol=0, atol=0.02)
    assert_same(layer.kernel_posterior.stddev()[:, 0], stddev, rtol=0.04)


@pytest.mark.slow
def test_the_logs_are_the_terms_of_the_objective():
    x, y = regression_data(100)
    y, weights = np.hstack([y, 5 * y]), np.linspace(0, 2, 100)
    network = mlp(2, init_stddev=1e-9)
    network.add(keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.3)))
    model = still(Gaussian([2.0, 9.0]), network=network, alpha=0.7)
    logs = first_logs(model, x, y, sample_weight=weights, validation_split=0.2)

    losses = -weights * stats.norm.logpdf(y, model(x), [2.0, 9.0]).sum(axis=1)
    kl, l2 = float(tfsvi.kl_divergence(network)), 0.3 * np.sum(network.layers[-1].kernel ** 2)
    expected = {"data_loss": losses[:80].mean(), "kl": kl, "alpha": 0.7}
    expected |= {"loss": losses[:80].mean() + 0.7 * kl / 80 + l2, "val_loss": losses[80:].mean()}
    assert logs == pytest.approx(expected, rel=1e-4)


@without_spread
@pytest.mark.slow
def test_squared_error_sums_over_outputs_and_reports_its_residuals():
    x, y = regression_data()
    y, model = np.hstack([y, -2 * y]), still(SquaredError(), 2)
    logs, squares = first_logs(model, x, y), (y - model(x).numpy()) ** 2
    assert logs["data_loss"] == pytest.approx(squares.sum(axis=1).mean(), rel=1e-5)
    assert_same(model.predict(x, verbose=0)["aleatoric_variance"][0], squares.mean(axis=0), 1e-4)


@pytest.mark.slow
def test_class_and_sample_weights_multiply_the_cross_entropy():
    (x, y), weights, model = classification_data(), np.linspace(0, 1, 96), still(Categorical(), 3)
    logs = first_logs(model, x, y, class_weight={0: 3.0, 2: 0.5}, sample_weight=weights)
    losses = -special.log_softmax(model.network(x), axis=1)[np.arange(96), y]
    expected = np.mean(losses * weights * np.array([3, 1, 0.5])[y])
    assert logs["data_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_sequence_sums_its_weighted_unmasked_positions():
    random = np.random.default_rng(0)
    x, y, weights = (
        random.integers(4, size=(9, 5)),
        random.normal(size=(9, 5)),
        random.random((9, 5)),
    )
    layers = [keras.layers.Embedding(4, 3, mask_zero=True), DenseFlipout(1, init_stddev=1e-9)]
    model = still(
        SquaredError(1), network=keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
    )
    logs = first_logs(model, x, y, sample_weight=weights)
    expected = ((y - model(x)[..., 0].numpy()) ** 2 * weights * (x > 0)).sum(axis=1).mean()
    assert logs["data_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_n_is_counted_by_every_fit():
    (x, y), model = regression_data(), still(Gaussian())
    dataset = tf.data.Dataset.from_tensor_slices((x, y))

    def counted(*data, **options):
        logs = first_logs(model, *data, **options)
        return logs["kl"] / (logs["loss"] - logs["data_loss"])

    assert counted(x, y) == pytest.approx(96, rel=1e-4)
    assert counted(x[:40], y[:40], steps_per_epoch=5) == pytest.approx(40, rel=1e-4)
    assert counted(dataset.take(70).batch(32)) == pytest.approx(70, rel=1e-4)
    filtered = dataset.filter(lambda x, _: x[0] > 0).batch(8)
    assert counted(filtered, steps_per_epoch=2) == pytest.approx((x[:, 0] > 0).sum(), rel=1e-4)
    endless = dataset.repeat().batch(32)
    assert counted(endless, steps_per_epoch=2, num_examples=96) == pytest.approx(96, rel=1e-4)


@pytest.mark.slow
def test_alpha_follows_its_schedule_across_fits_and_can_be_set():
    data = regression_data()
    model = still(Gaussian(), alpha=keras.optimizers.schedules.PolynomialDecay(0.0, 10, 1.0))
    assert [first_logs(model, *data)["alpha"] for _ in range(2)] == pytest.approx([0.2, 0.5])
    model.alpha = 3
    setter = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "alpha", 4))
    assert model.fit(*data, epochs=2, callbacks=[setter], verbose=0).history["alpha"] == [3, 4]


@pytest.mark.slow
def test_the_first_fit_fixes_the_standardisation():
    (x, y), model = regression_data(), still(Gaussian())
    model.fit(x, 1e6 * y, 96, verbose=0)
    expected = 1e6 * (y.mean() + y.std() * model.network(x))
    model.fit(x, y, 96, verbose=0)
    assert_same(model(x), expected)


@pytest.mark.slow
def test_a_constant_target_has_a_spread_of_one():
    (x, _), model = regression_data(), still(Gaussian())
    model.fit(x, np.full(96, 0.1), 96, verbose=0)
    assert_same(model(x), 0.1 + model.network(x))


@pytest.mark.slow
@pytest.mark.usefixtures("grappler")
def test_gaussian_learns_the_noise_of_each_output():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 3))
    y = x[:, :2] * [1, 300] + random.normal(size=(2000, 2)) * [0.2, 100]
    model = compiled(keras.Sequential([DenseFlipout(2)]))
    model.fit(x, y, epochs=80, batch_size=200, verbose=0)
    assert_same(model.likelihood.stddev, np.array([0.2, 100]), rtol=0.05)


@pytest.mark.slow
def test_evaluate_repeats_and_does_not_depend_on_the_batch_size():
    (x, y), model = regression_data(), eager(likelihood=Gaussian(1.0), metrics=["mae"])
    first = model.evaluate(x, y, verbose=0, return_dict=True)
    model(x)
    assert list(first) == ["loss", "mae"]
    assert model.evaluate(x, y, batch_size=41, verbose=0) == pytest.approx(list(first.values()))
    assert model.test_on_batch(x, y) == pytest.approx(list(first.values()))


@pytest.mark.slow
def test_evaluate_estimates_the_expected_loss_under_the_posterior():
    x, y = np.ones((20_000, 3)), np.zeros(20_000)
    layer = ESTIMATORS[0](1)
    model = eager(keras.Sequential([keras.Input((3,)), layer]), SquaredError(1))
    layer.set_kernel_posterior(0.5, 2.0)
    assert model.evaluate(x, y, 1000, verbose=0) == pytest.approx(1.5**2 + 3 * 2.0**2, rel=0.04)
