"""Each likelihood from `fit` to a file, on data that is drawn from it."""

import pickle

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import tfsvi
from tests.helpers import assert_same, compiled
from tfsvi import likelihoods
from tfsvi.export import _litert
from tfsvi.layers import DenseLocalReparameterization as Dense
from tfsvi.likelihoods import Censored, LogNormal

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (9000, 2)).astype("float32")
TRAIN, HELD_OUT, TEST = slice(5000), slice(5000, 6000), slice(6000, None)
SHAPE = np.exp(0.6 * X[:, :1] - 0.3 * X[:, 1:])
SIDES = np.where(RANDOM.random((9000, 1)) < 0.3, 4.0, 2.0)


def drawn(distribution):
    return distribution.rvs(random_state=1), distribution.mean()


def network(outputs):
    return keras.Sequential([keras.Input((2,), name="x"), Dense(16, "relu"), Dense(outputs)])


def fitted(likelihood, y, outputs=None, x=X, body=None):
    body = body or network(outputs or likelihood.outputs_per_target)
    model = compiled(body, likelihood, optimizer=tfsvi.schedules.adam(4000), jit_compile=True)
    model.fit(x, y, batch_size=128, steps_per_epoch=4000, verbose=0)
    return model


CASES = {
    "Poisson": (likelihoods.Poisson, *drawn(stats.poisson(400 * SHAPE))),
    "NegativeBinomial": (
        likelihoods.NegativeBinomial,
        *drawn(stats.nbinom(4, 4 / (4 + 1e6 * SHAPE))),
    ),
    "Gamma": (likelihoods.Gamma, *drawn(stats.gamma(2, scale=0.005 * SHAPE))),
    "LogNormal": (LogNormal, *drawn(stats.lognorm(0.5, scale=1e6 * SHAPE))),
    "Censored": (lambda: Censored(LogNormal()), *drawn(stats.lognorm(0.4, scale=SHAPE))),
    "GaussianMixture": (
        lambda: likelihoods.GaussianMixture(2),
        drawn(stats.norm(SIDES + SHAPE, 0.2))[0] / 100,
        (2.6 + SHAPE) / 100,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_likelihood_from_fit_to_a_file(name, tmp_path):
    make, values, means = CASES[name]
    y = values
    if name == "Censored":  # two in five
        limit = np.random.default_rng(2).exponential(2, values.shape)
        y = np.c_[np.minimum(values, limit), np.where(values > limit, np.inf, values)]
    model = fitted(make(), y[TRAIN], x=X[TRAIN])
    for is_refined in (False, True):
        if is_refined:
            model.refine(X[TRAIN], y[TRAIN])
        predictor = tfsvi.Predictor(model, samples=16, quantiles=(0.05, 0.95))
        outputs = predictor.predict(X[TEST])
        assert np.mean(np.abs(outputs["mean"] / means[TEST] - 1)) < 0.03
        assert 0.03 < np.mean(values[TEST] < outputs["quantiles"][..., 0]) < 0.07
        assert 0.03 < np.mean(values[TEST] > outputs["quantiles"][..., 1]) < 0.07
    far = predictor.predict(4 * X[:200] / np.abs(X[:200]).max(axis=1, keepdims=True))
    near_share, far_share = (x["epistemic_variance"] / x["variance"] for x in (outputs, far))
    assert np.median(far_share) > 10 * np.median(near_share)

    calibrated = predictor.calibrate(X[HELD_OUT], y[HELD_OUT])
    outputs = calibrated.predict(X[TEST])
    assert 0.03 < np.mean(values[TEST] < outputs["lower"]) < 0.07
    assert 0.03 < np.mean(values[TEST] > outputs["upper"]) < 0.07
    scores = tfsvi.metrics.evaluate(predictor, X[-600:], y[-600:])
    assert 0.86 < scores["coverage"] < 0.94
    assert ("rmse" in scores) == (name != "Censored")
    plt.close(tfsvi.plots.bands(calibrated, X[:50], y[:50]).figure)

    tfsvi.export.tflite(calibrated, tmp_path / "model.tflite", sample_inputs=X[TEST])
    found = _litert.run((tmp_path / "model.tflite").read_bytes(), {"x": X[TEST][:100]}, None)
    for output in ("quantiles", "lower", "upper"):
        assert_same(found[output], outputs[output][:100], rtol=3e-3)
    model.update(X[HELD_OUT][:100], y[HELD_OUT][:100])
    assert np.mean(np.abs(model.predict(X[TEST], verbose=0)["mean"] / means[TEST] - 1)) < 0.03


def test_rare_counts_with_an_exposure(tmp_path):
    years = np.random.default_rng(3).uniform(0.1, 30, (9000, 1))
    y, means = drawn(stats.poisson(0.03 * years * SHAPE))
    x, log_years = keras.Input((2,), name="x"), keras.Input((1,), name="log_years")
    body = keras.Model([x, log_years], network(1)(x) + log_years)
    inputs = [X, np.log(years)]
    model = fitted(likelihoods.Poisson(), y, x=inputs, body=body)
    model.refine(inputs, y)
    inputs, y, means = [each[:1500] for each in inputs], y[:1500], means[:1500]
    predictor = tfsvi.Predictor(model, samples=16, quantiles=(0.5, 0.95)).calibrate(inputs, y)
    outputs = predictor.predict(inputs)
    assert np.mean(np.abs(outputs["mean"] / means - 1)) < 0.08
    assert np.mean(outputs["quantiles"][..., 1] == stats.poisson(means).ppf(0.95)) > 0.9
    assert outputs["lower"].min() == 0
    assert np.mean((outputs["lower"] <= y) & (y <= outputs["upper"])) >= 0.9
    assert_same(pickle.loads(pickle.dumps(predictor)).predict(inputs), outputs)
    tfsvi.export.saved_model(predictor, tmp_path / "1", sample_inputs=inputs)
    options = {"quantize": "float16", "calibration_data": (inputs, y)}
    assert "lower" in tfsvi.export.tflite(predictor, tmp_path / "model.tflite", **options).outputs


def test_steps_with_related_noise_give_totals_and_whole_paths(tmp_path):
    y = 50 + X[:, :1] + np.random.default_rng(4).normal(size=(9000, 6)).cumsum(axis=1)
    model = fitted(likelihoods.CorrelatedGaussian(), y[TRAIN], 6, X[TRAIN])
    steps = np.arange(1, 7)
    expected = np.minimum.outer(steps, steps) / np.sqrt(np.outer(steps, steps))
    assert_same(model.likelihood.correlation, expected, atol=0.04)
    model.refine(X[TRAIN], y[TRAIN])
    predictor = tfsvi.Predictor([model, model], quantiles=(0.05,))
    totals = np.sum(predictor.distribution(X[-1000:]).sample(400, seed=(0, 0)), axis=-1)
    low, high = np.quantile(totals, [0.05, 0.95], axis=0)
    assert 0.87 < np.mean((low < y[-1000:].sum(axis=1)) & (y[-1000:].sum(axis=1) < high)) < 0.93
    assert_same(
        tfsvi.metrics.evaluate(model, X[-400:], y[-400:])["coverage"], np.full(6, 0.9), atol=0.045
    )
    joint = tfsvi.Predictor(model, quantiles=(0.05,)).calibrate(
        X[HELD_OUT], y[HELD_OUT], jointly=True
    )
    outputs = joint.predict(X[TEST])
    is_inside = (outputs["lower"] <= y[TEST]) & (y[TEST] <= outputs["upper"])
    assert 0.87 < is_inside.all(axis=1).mean() < 0.93
    assert 0.03 < np.mean(y[TEST] < outputs["quantiles"][..., 0]) < 0.07
    assert "quantiles" in tfsvi.export.tflite(joint, tmp_path / "model.tflite").outputs


def test_missing_targets_leave_the_others_to_learn_from():
    y = 100 + np.c_[X[:, 0], -X[:, 1]] + np.random.default_rng(5).normal(0, 0.1, (9000, 2))
    holes = np.ma.masked_invalid(np.where(RANDOM.random(y.shape) < [0.8, 0.3], np.nan, y))
    model = fitted(likelihoods.Gaussian(), holes[TRAIN], 2, X[TRAIN])
    model.refine(X[TRAIN], holes[TRAIN])
    model.update(X[HELD_OUT], holes[HELD_OUT])
    for targets in (y, holes):
        scores = tfsvi.metrics.evaluate(model, X[-2000:], targets[-2000:])
        assert (scores["rmse"] < 0.11).all()
        assert_same(scores["coverage"], np.full(2, 0.9), atol=0.04)
    assert tfsvi.metrics.diagnose(model, X[-500:], holes[-500:]).skill > 0.75
