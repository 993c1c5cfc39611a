"""Quantiles against SciPy and a slow bisection, and what they cost in a file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tensorflow_probability import distributions as tfd

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data, untrained
from tfsvi import likelihoods
from tfsvi._heads import quantiles
from tfsvi._heads.support import Support
from tfsvi._prediction import mixture
from tfsvi.layers import DenseFlipout

X, Y = regression_data(40)
LEVELS = np.array([0.001, 0.05, 0.3, 0.5, 0.9, 0.999])
WANTED = LEVELS[:, None, None]
Z = np.random.default_rng(0).normal(size=(64, 20, 1)).astype("float32")  # draws, rows, targets
WIDE = np.float64(Z)


def found_for(draws, support=Support()):  # noqa: B008
    means = draws.mean()
    mean, spread = tf.nn.moments(means, [0])
    variance = spread + tf.reduce_mean(draws.variance(), axis=0)
    return support.value_at(quantiles.quantiles_on_line([draws], LEVELS, mean, variance, support))


def mixture_cdf(theirs, y):
    return theirs.cdf(np.float64(y)[:, None]).mean(axis=1)


def bisected(theirs):
    ends = theirs.ppf(WANTED[:, None])
    low, high = ends.min(axis=1) - 1, ends.max(axis=1)
    for _ in range(60):
        is_short = mixture_cdf(theirs, middle := (low + high) / 2) < WANTED
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    return high


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tfd.Normal(Z[:1], np.exp(Z[1:2])), stats.norm(WIDE[0], np.exp(WIDE[1]))),
        (tfd.StudentT(2.5, Z[:1], 3.0), stats.t(2.5, WIDE[0], 3)),
    ],
)
def test_one_distribution_has_its_closed_form(ours, theirs):
    assert_same(found_for(ours), theirs.ppf(WANTED), rtol=1e-6, atol=1e-6)


def test_degrees_of_freedom_may_differ_between_rows():
    found = found_for(tfd.StudentT(3 + np.abs(Z[:1]), 0.0, 1.0))
    assert_same(stats.t(3 + np.abs(WIDE[0])).cdf(found), WANTED + 0 * Z[0], atol=4e-4)


MIXTURES = {
    "normal": (tfd.Normal(Z, 1.0), stats.norm(WIDE), 1e-6),
    "comb": (tfd.Normal(Z, 0.01), stats.norm(WIDE, 0.01), 1e-5),
    "two modes": (tfd.Normal(np.sign(Z), 0.01), stats.norm(np.sign(WIDE), 0.01), 1e-5),
    "heavy tails": (tfd.StudentT(2.1, Z, 1.0), stats.t(2.1, WIDE), 4e-4),
    "laplace": (tfd.Laplace(Z, 0.5), stats.laplace(WIDE, 0.5), 1e-6),
    "narrow amount": (tfd.LogNormal(Z / 50, 0.03), stats.lognorm(0.03, 0, np.exp(WIDE / 50)), 1e-5),
    "wide amount": (tfd.LogNormal(3 * Z, 0.3), stats.lognorm(0.3, 0, np.exp(3 * WIDE)), 1e-5),
    "gamma": (tfd.Gamma(0.5, np.exp(Z)), stats.gamma(0.5, 0, np.exp(-WIDE)), 4e-4),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_meets_its_levels(name):
    ours, theirs, tolerance = MIXTURES[name]
    found = found_for(ours, Support.of(ours))
    assert_same(mixture_cdf(theirs, found), WANTED + 0 * Z[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize("copies", [1, 20, 50])
def test_grids_of_any_size_agree_with_bisection(copies):
    """The more targets a row has, the fewer points a grid has: here 31, 7 and 1."""
    found = found_for(tfd.Normal(np.tile(Z.reshape(64, 1, 20), copies), 0.5))
    expected = bisected(stats.norm(WIDE, 0.5)).reshape(len(LEVELS), 1, 20)
    assert_same(found, np.tile(expected, copies), atol=1e-4)


@pytest.mark.parametrize("rate", [0.01, 3, 300])
def test_counts_agree_with_bisection(rate):
    ours, theirs = tfd.Poisson(rate * np.exp(Z / 3)), stats.poisson(rate * np.exp(WIDE / 3))
    found = found_for(ours, Support.of(ours)).numpy()
    assert np.mean(found == np.round(bisected(theirs))) > 0.97
    assert (mixture_cdf(theirs, found - 1) < WANTED + 4e-4).all()
    assert (mixture_cdf(theirs, found) > WANTED - 4e-4).all()


def test_a_row_without_any_spread_has_its_mean():
    assert_same(found_for(tfd.Normal(np.full_like(Z, 3), 1e-20)), 3 + 0 * WANTED * Z[0])


@pytest.mark.filterwarnings("ignore:.*has not seen any data")
def test_a_graph_takes_any_length_of_sequence():
    network = keras.Sequential([keras.Input((None, 3)), DenseFlipout(2)])
    predictor = tfsvi.Predictor(untrained(network), samples=8, quantiles=(0.1, 0.5, 0.9))
    x = X.reshape(8, 5, 3)
    found = predictor(x)["quantiles"]
    assert found.shape == (8, 5, 2, 3)
    assert_same(predictor(x[:, :2])["quantiles"], found[:, :2], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*has not seen any data")
def test_many_levels_make_chunks_smaller():
    levels = np.linspace(0.01, 0.99, 99)
    own = tfsvi.Predictor(untrained(mlp(4)), quantiles=levels).ensemble
    rows = own.chunk_rows(own.inspector.signature_for("x", X), [X])
    assert 0.5 < rows * quantiles.GRID_POINTS * 99 * 64 * 4 / mixture.VALUES_PER_CHUNK < 1.1


def fitted(likelihood):
    model = eager(mlp(likelihood.outputs_per_target), likelihood)
    model.fit(X, np.round(Y), verbose=0)
    return model


def exported(model, folder, levels=(0.05, 0.95), batch_size=1):
    predictor = tfsvi.Predictor(model, samples=12, quantiles=levels)
    return tfsvi.export.tflite(predictor, folder / "model.tflite", batch_size=batch_size)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize(
    "make",
    [likelihoods.Gaussian, likelihoods.StudentT, likelihoods.Poisson, likelihoods.GaussianMixture],
)
def test_a_file_has_no_loop(make, batch_size, tmp_path):
    report = exported(fitted(make()), tmp_path, batch_size=batch_size)
    assert "WHILE" not in report.ops
    assert batch_size is None or report.obstacles["tflite_micro"] == []


@pytest.mark.slow
@pytest.mark.parametrize("make", [likelihoods.Gaussian, likelihoods.StudentT])
def test_the_quantiles_of_a_refined_model_cost_a_few_ops(make, tmp_path):
    (model := fitted(make())).refine(X, Y, 32)
    bare, report = exported(model, tmp_path, levels=()), exported(model, tmp_path)
    assert sum(report.ops.values()) <= sum(bare.ops.values()) + 8
    assert "WHILE" not in report.ops
    assert report.obstacles["tflite_micro"] == []

    outputs = tfsvi.Predictor(model, quantiles=LEVELS).predict(X)
    standard = stats.norm() if make is likelihoods.Gaussian else stats.t(model.likelihood.df)
    spread = np.sqrt(outputs["variance"])[..., None] / standard.std()
    expected = outputs["mean"][..., None] + spread * standard.ppf(LEVELS)
    assert_same(outputs["quantiles"], expected, atol=1e-4)
