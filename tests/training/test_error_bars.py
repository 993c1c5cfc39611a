"""A known noise for each target, as `noise_stddev`."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import stats

from tests.helpers import assert_same, compiled, eager, mlp, regression_data
from tfsvi import likelihoods, priors
from tfsvi._heads import attach
from tfsvi.layers import DenseFlipout, DenseLocalReparameterization
from tfsvi.sklearn import BayesianRegressor

X, Y = regression_data(40)
STDDEV, OWN = np.geomspace(0.1, 10, 40), 0.2


def measurements(rows):
    """Of a sine with a scatter of its own. Some are rough, and some are worthless."""
    random = np.random.default_rng(0)
    x, stddev = random.uniform(-3, 3, (rows, 1)), random.choice([0.1, 0.1, 2, 5000], rows)
    return x, np.sin(x[:, 0]) + random.normal(0, np.hypot(OWN, stddev)), stddev


def assert_learned_the_sine(mean, stddev, x):
    assert np.sqrt(np.mean((mean.ravel() - np.sin(x.ravel())) ** 2)) < 0.07
    assert np.median(stddev) == pytest.approx(OWN, rel=0.2)


@pytest.mark.slow
def test_a_linear_model_has_the_posterior_of_weighted_least_squares():
    variances = OWN**2 + STDDEV**2
    y = X @ [1.0, -2, 0.5] + np.random.default_rng(0).normal(0, np.sqrt(variances))
    precision = np.eye(3) + X.T / variances @ X
    layer = DenseLocalReparameterization(1, use_bias=False, prior=priors.Normal(scale=1.0), seed=0)
    model = compiled(
        keras.Sequential([keras.Input((3,)), layer]),
        likelihoods.Gaussian(OWN, standardize=False),
        rate=keras.optimizers.schedules.CosineDecay(0.05, 4000),
    )
    model.fit(X, y, 40, steps_per_epoch=4000, noise_stddev=STDDEV, verbose=0)
    posterior = layer.posterior()
    assert_same(posterior.mean[:, 0], np.linalg.solve(precision, X.T @ (y / variances)), atol=0.01)
    assert_same(posterior.stddev[:, 0], np.diag(precision) ** -0.5, rtol=0.05)


@pytest.mark.parametrize("df", [np.inf, 5])
def test_the_variances_add_in_the_targets_units(df):
    likelihood = likelihoods.HeteroscedasticStudentT(df)
    head, outputs = attach("", likelihood, (None, 2), ""), tf.constant(X[:, :2])
    likelihood.set_units(np.array([10.0]), np.array([3.0]))
    own = likelihood.distribution(outputs)
    variance, pairs = own.variance() + STDDEV[:, None] ** 2, np.stack([Y, STDDEV[:, None]], -1)
    expected = stats.t(df, own.mean(), np.sqrt(variance * (1 - 2 / df))).logpdf(Y)
    assert_same(
        [-head.losses(pairs, outputs), head.log_likelihoods(pairs, outputs)], [expected] * 2
    )


@pytest.mark.slow
def test_a_default_fit_refine_and_update_trust_the_precise_rows():
    (x, y, stddev), grid = measurements(600), np.linspace(-3, 3, 50)
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((1,)), DenseFlipout(16, "tanh"), DenseFlipout(1)])
    model = compiled(network, alpha="auto", refine=True)
    model.fit(x, y, epochs=80, noise_stddev=stddev, verbose=0)
    found = model.predict(grid, verbose=0)
    assert_learned_the_sine(found["mean"], np.sqrt(found["variance"]), grid)
    model.refine(x, y, noise_stddev=stddev)
    assert_same(model.predict(grid, verbose=0), found, rtol=1e-4)
    model.update([5.0, 5.0], [-0.5, 2.0], noise_stddev=[0.0, 5.0])
    assert model.predict([5.0], verbose=0)["mean"].item() == pytest.approx(-0.5, abs=0.15)


@pytest.mark.slow
def test_the_regressor_takes_it_in_any_units():
    (x, y, stddev), grid = measurements(600), np.linspace(-3, 3, 50)[:, None]
    weights = np.r_[0, np.ones(599)]
    regressor = BayesianRegressor(random_state=0, steps=3000)
    regressor.fit(x, 1e3 * y, weights, noise_stddev=pd.Series(np.r_[np.nan, 1e3 * stddev[1:]]))
    assert_learned_the_sine(*np.divide(regressor.predict(grid, return_std=True), 1e3), grid)
    regressor.update([[5.0], [5.0]], [-500, 2000], noise_stddev=[0, 5000])
    assert regressor.predict([[5.0]]).item() == pytest.approx(-500, abs=150)


@pytest.mark.slow
def test_it_follows_columns_heads_and_validation_rows():
    inputs = keras.Input((3,))
    network = keras.Model(inputs, {"a": DenseFlipout(2)(inputs), "b": DenseFlipout(2)(inputs)})
    heads = {"a": likelihoods.Gaussian(), "b": likelihoods.Categorical()}
    model, y = eager(network, heads), {"a": np.c_[Y, -Y], "b": X[:, 0] > 0}
    noise = {"a": STDDEV}
    validation = X, y, None, noise
    logs = model.fit(X, y, validation_data=validation, noise_stddev=noise, verbose=0).history
    scores = [model.evaluate(X, y, verbose=0, noise_stddev=x)[0] for x in (noise, {"a": 0}, None)]
    assert scores[0] == pytest.approx(logs["val_loss"][0])
    assert scores[0] != pytest.approx(scores[1]) == scores[2]
    with pytest.raises(ValueError, match="by the names of the model's heads"):
        model.fit(X, y, noise_stddev=STDDEV)

    model, y = eager(mlp(2), metrics=["mae"]), pd.DataFrame(y["a"], columns=["p", "q"])
    table = pd.DataFrame({"q": STDDEV, "p": 0.0})
    model.fit(X, y, validation_split=0.2, noise_stddev=table, verbose=0)
    scores = [
        model.evaluate(X, y, verbose=0, noise_stddev=each)
        for each in (table, table[["p", "q"]].to_numpy(), table.to_numpy(), None)
    ]
    assert scores[0] == scores[1] != scores[2]
    assert scores[0][1] == scores[3][1]  # metrics see the values alone


@pytest.mark.slow
def test_each_position_of_a_sequence_can_have_its_own():
    x, y, stddev = (each.reshape(50, 4, -1) for each in measurements(200))
    network = keras.Sequential([keras.Input((4, 1)), DenseFlipout(1, seed=0)])
    model, found = eager(network, refine=True), []
    model.fit(x, y, noise_stddev=stddev[..., 0], verbose=0)
    for worthless in (3000, -3000):
        model.refine(x, np.where(stddev > 1000, worthless, y), noise_stddev=stddev)
        found.append(model.predict(x, verbose=0)["mean"])
    assert_same(*found, atol=0.02)
    assert np.sqrt(np.mean((found[0] - np.sin(x)) ** 2)) < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_stddev": -STDDEV}, "-0.1 in row 0.*not a standard deviation"),
        ({"noise_stddev": np.r_[STDDEV[1:], np.nan]}, "nan in row 39"),
        ({"noise_stddev": np.inf}, "`sample_weight` of 0"),
        ({"noise_stddev": STDDEV[1:]}, r"has shape \(39,\)"),
        ({"noise_stddev": ["large"] * 40}, "real numbers"),
        ({"noise_stddev": STDDEV, "validation_data": (X, Y)}, "`validation_data` must have"),
        ({"validation_data": (X, Y, None, STDDEV)}, "`validation_data` must have"),
        ({"x": iter([(X, Y)]), "y": None, "noise_stddev": STDDEV}, "beside a data set"),
    ],
)
def test_bad_values_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        eager().fit(**{"x": X, "y": Y, **options})


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (likelihoods.Gamma(), Y),
        (likelihoods.SquaredError(), Y),
        (likelihoods.CorrelatedGaussian(), Y),
        (likelihoods.Bernoulli(), Y > 10),
        (likelihoods.Censored(likelihoods.Gaussian()), np.c_[Y, Y]),
    ],
)
def test_other_likelihoods_refuse_it(likelihood, y):
    with pytest.raises(ValueError, match=f"the likelihood is {type(likelihood).__name__}"):
        eager(mlp(), likelihood).fit(X, y, noise_stddev=STDDEV)
