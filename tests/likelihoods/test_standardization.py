"""How a likelihood standardises its targets."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.helpers import assert_same, compiled, eager, mlp, regression_data
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Gaussian, HeteroscedasticGaussian

X, Y = regression_data(256)
Y = 100 * Y


def still(network=None, likelihood=None):
    return eager(network or mlp(init_stddev=1e-9), likelihood, optimizer=keras.optimizers.SGD(0.0))


def assert_in_units_of(model, y):
    assert_same(model(X), y.mean() + y.std() * model.network(X), rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 64])
@pytest.mark.parametrize("is_batch", [True, False])
@pytest.mark.slow
def test_a_trial_on_a_few_rows_does_not_fix_the_units(rows, is_batch, tmp_path):
    model, lowest = still(), np.argsort(Y[:, 0])[:rows]
    trial = model.train_on_batch if is_batch else model.fit
    trial(X[lowest], Y[lowest], num_examples=256 if is_batch else None)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        each.fit(X, Y, 256, verbose=0)
        assert_in_units_of(each, Y)


@pytest.mark.slow
def test_single_batches_add_up_to_the_units():
    model, y = still(), np.sort(Y, axis=0)
    for start in range(0, 256, 32):
        model.train_on_batch(X[:32], y[start : start + 32], num_examples=256)
    assert_in_units_of(model, y)


@pytest.mark.slow
def test_more_rows_of_the_same_kind_leave_a_trained_function_alone():
    model = still()
    model.fit(X[:40], Y[:40], verbose=0)
    model.fit(X, Y, 256, verbose=0)
    assert_in_units_of(model, Y[:40])
    with pytest.warns(UserWarning, match="over 10 spreads from the targets"):
        model.fit(X, 1000 * Y, verbose=0)
    assert_in_units_of(model, Y[:40])


def ending_in(*tail, units=1):
    first = DenseFlipout(
        units, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(0.5)
    )
    return keras.Sequential([keras.Input((3,)), first, *tail])


@pytest.mark.parametrize(
    ("tail", "truth"),
    [
        (lambda: [layers.ReLU()], lambda z: 40 * np.maximum(z + 1, 0)),
        (lambda: [layers.Activation("exponential")], lambda z: 40 * np.exp(z / 2)),
        (
            lambda: [layers.Activation("sigmoid"), layers.Rescaling(50.0, 10.0)],
            lambda z: 10 + 50 / (1 + np.exp(-z)),
        ),
    ],
)
@pytest.mark.slow
def test_a_bounded_output_reaches_its_targets(tail, truth):
    y = truth(X[:, 0]) + np.random.default_rng(1).normal(size=256)
    model = compiled(ending_in(*tail()), rate=keras.optimizers.schedules.CosineDecay(0.05, 2000))
    model.fit(X, y, steps_per_epoch=2000, verbose=0)
    assert model.likelihood.stddev == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("network", "likelihood", "message"),
    [
        (
            lambda: ending_in(layers.Activation("tanh")),
            Gaussian,
            r"stays in \[-1, 1\], but 100% of `y`",
        ),
        (
            lambda: ending_in(layers.Activation("sigmoid"), layers.Rescaling(-255.0)),
            Gaussian,
            r"stays in \[-255, -?0\], but 100% of `y`",
        ),
        (
            lambda: ending_in(layers.ReLU(), layers.Rescaling(-1.0)),
            Gaussian,
            "Remove the activation",
        ),
        (
            lambda: ending_in(layers.ReLU(), units=2),
            HeteroscedasticGaussian,
            "raw scales of any sign",
        ),
    ],
)
def test_targets_that_an_output_cannot_reach_are_refused(network, likelihood, message):
    with pytest.raises(ValueError, match=message):
        compiled(network(), likelihood()).fit(X, Y)


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [layers.Activation("sigmoid"), layers.Rescaling(5000.0)],
        lambda: [layers.Activation("softplus"), layers.Rescaling(1.0, 0.1)],
    ],
)
def test_a_bound_away_from_zero_is_not_scaled(tail):
    model = still(ending_in(*tail()))
    model.fit(X, 1000 + X[:, 0], 256, verbose=0)
    assert model.likelihood.distribution(np.float32([[0.1]])).mean().numpy() == np.float32(0.1)


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [layers.Activation("tanh"), layers.Dense(1, use_bias=False)],
        lambda: [layers.ReLU(), layers.BatchNormalization()],
    ],
)
def test_a_bound_that_later_weights_undo_is_none(tail):
    network = ending_in(*tail())
    network.layers[0].set_kernel_posterior(1.0, 1e-9)
    model = still(network)
    model.fit(X, Y, 256, verbose=0)
    assert_in_units_of(model, Y)
