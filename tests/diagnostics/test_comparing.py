"""Standard errors, subgroups and `compare`, against closed forms and repeated trials."""

import dataclasses

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from scipy import stats

import tfsvi
from tests.helpers import assert_same, mlp, regression_data, untrained
from tfsvi import metrics
from tfsvi._diagnostics import pseudovalues
from tfsvi._diagnostics.assessment import assess
from tfsvi._diagnostics.comparison import comparison_of
from tfsvi._diagnostics.subgroups import subgroups
from tfsvi.likelihoods import Bernoulli, Categorical, Poisson

X, _ = regression_data(120)
Y = np.random.default_rng(1).normal(size=(120, 2)) * [0.5, 2]


def linear(weights, likelihood):
    start = keras.initializers.Constant(np.array(weights, "float32")[:, None])
    layer = tfsvi.layers.DenseFlipout(1, kernel_initializer=start, init_stddev=0.02)
    network = keras.Sequential([keras.Input((3,)), layer])
    return tfsvi.Predictor(tfsvi.BayesianModel(network, likelihood), samples=4, method="weights")


@pytest.mark.slow
def test_each_standard_error_is_the_spread_over_trials():
    random, trials = np.random.default_rng(0), []
    for _ in range(600):
        doubt = random.uniform(0, 0.3, 400).round(2)
        loss = 1.0 * (random.random(400) < 0.1 + 2 * doubt)
        scores = pseudovalues.risks(loss, doubt) | {
            "rmse": pseudovalues.root_mean(random.normal(size=400) ** 2),
            "auc": pseudovalues.auc(doubt, loss == 1),
            "calibration_error": pseudovalues.calibration_error(loss, doubt),
        }
        trials.append([*map(pseudovalues.mean_and_error, scores.values())])
    values, errors = np.moveaxis(trials, -1, 0)
    assert_same(errors.mean(axis=0), values.std(axis=0), rtol=0.1)


@pytest.mark.slow
def test_equal_models_are_called_different_in_one_trial_of_twenty():
    random, rows, trials = np.random.default_rng(0), 60, 500
    x = random.normal(size=(rows * trials, 3))
    y = x[:, 0] + x[:, 1] + random.logistic(size=len(x)) > 0
    a, b = (assess(linear(each, Bernoulli()), x, y) for each in ([1, 0, 0], [0, 1, 0]))

    def part(whole, kept):
        some = dataclasses.replace(whole, batch=whole.batch.take(kept))
        some.columns = {name: each[kept] for name, each in whole.columns.items()}
        return some

    splits = np.arange(len(x)).reshape(trials, rows)
    verdicts = [comparison_of(part(a, each), part(b, each), None).better for each in splits]
    assert 0.03 < np.mean([each is not None for each in verdicts]) < 0.07


@pytest.mark.slow
def test_the_comparison_is_a_paired_t_test_of_all_outputs(regressor):
    other = tfsvi.Predictor(untrained(mlp(2), 5.0))
    comparison = metrics.compare(regressor, other, X, Y)
    gaps = np.subtract(*(each.distribution(X).log_prob(Y) for each in (regressor, other)))
    differences, errors = comparison["log_likelihood"]
    ours, theirs = (metrics.evaluate(each, X, Y) for each in (regressor, other))
    assert_same(differences, ours["log_likelihood"] - theirs["log_likelihood"])
    assert_same(comparison["rmse"][0], ours["rmse"] - theirs["rmse"])
    assert errors.shape == ours.standard_errors["rmse"].shape == (2,)
    assert comparison.better == ("a" if gaps.mean() > 0 else "b")
    assert "is better: log_likelihood differs" in str(comparison)


@pytest.mark.slow
def test_one_output_gives_floats_and_copies_count_once_in_groups():
    a, b, y = linear([1, 0, 0], Bernoulli()), linear([0, 1, 0], Bernoulli()), X[:, 1] > Y[:, 1]
    gaps = np.subtract(*(each.distribution(X).log_prob(1 * y) for each in (a, b)))
    comparison = metrics.compare(a, b, X, y)
    assert comparison["log_likelihood"] == pytest.approx((gaps.mean(), stats.sem(gaps)), 1e-4)
    assert comparison.verdict.startswith("b is better")
    assert comparison.verdict.endswith(f"(p = {stats.ttest_1samp(gaps, 0).pvalue:.2g}).")
    twice = np.arange(240) % 120
    grouped = metrics.compare(a, b, X[twice], y[twice], groups=twice)
    assert grouped["log_likelihood"] == pytest.approx(comparison["log_likelihood"])
    assert metrics.compare(a, a, X, y).verdict.startswith("Neither")
    assert "coverage" not in metrics.compare(a.calibrate(X, y, 0.5), b.calibrate(X, y), X, y)

    scores, chances = metrics.evaluate(a, X, y), a.predict(X)["probabilities"][:, 1]
    assert scores["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(y, chances))
    assert scores.standard_errors["accuracy"] == pytest.approx(stats.sem((chances > 0.5) == y))
    assert np.isnan(metrics.evaluate(a, X, y, by=y)[True]["auc"])
    with pytest.raises(ValueError, match="two regressions, or two classifiers"):
        metrics.compare(a, untrained(mlp()), X, y)


@pytest.mark.slow
def test_a_narrow_density_does_not_beat_the_true_probabilities():
    counts = 1 * (np.arange(120) < 2)
    x = np.ones_like(X)
    density = linear([0, 0, 0], tfsvi.likelihoods.Gaussian(0.1, standardize=False))
    comparison = metrics.compare(linear([-4, 0, 0], Poisson()), density, x, counts)
    assert comparison["log_likelihood"][0] < 0
    assert comparison.verdict.startswith("a is better: crps")
    hurdle = tfsvi.BayesianModel(mlp(2), tfsvi.likelihoods.Hurdle(tfsvi.likelihoods.LogNormal()))
    assert "crps differs" in metrics.compare(hurdle, density, x[:4], counts[:4]).verdict
    assert "log_likelihood differs" in metrics.compare(hurdle, density, x[:2], counts[:2]).verdict


@pytest.mark.slow
def test_a_badly_covered_group_is_marked():
    model, is_far = untrained(mlp(), 1.0), np.arange(120) % 2 == 0
    y = model.predict(X, verbose=0)["mean"][:, 0] + Y[:, 0] * np.where(is_far, 8, 2)
    groups = metrics.evaluate(model, X, y, by=np.where(is_far, "far", "near"))
    assert_same(dict(groups["far"]), dict(metrics.evaluate(model, X[is_far], y[is_far])))
    assert ["covered less" in line for line in str(groups).splitlines()] == [False, True, False]


@pytest.mark.slow
def test_groups_by_any_column_of_a_table(houses):
    frame, y, estimator = houses
    frame, y = frame[:60].assign(rich=lambda x: x["size"] > 0), y[:60]
    typed = frame.assign(town=frame["town"].where(frame["rich"], frame["town"].str.upper()))
    towns = metrics.evaluate(estimator, typed, y, by="town")
    assert list(towns) == ["Bergen", "Oslo", None]
    assert towns["Oslo"].rows == (frame["town"] == "Oslo").sum()
    signature = tfsvi.Predictor(estimator.model_).ensemble.inspector.signature
    table = frame, signature, signature.arrays("x", frame)
    assert list(subgroups("rich", *table)) == [False, True]
    assert len(subgroups(pd.qcut(frame["rent/year"], 2), *table)) == 3
    refusals = {"'town'.*Received: 'city'": "city", "60 values": "size", r"shape \(2,\)": [1, 2]}
    for message, by in refusals.items():
        with pytest.raises(ValueError, match=message):
            subgroups(by, *table)


def test_the_mean_cost_is_that_of_the_actions():
    costs, labels = np.array([[0, 5, 5], [1, 0, 2], [0.9, 0.9, 0.9]]), X.argmax(axis=1)
    predictor = tfsvi.Predictor(tfsvi.BayesianModel(mlp(3), Categorical()), costs=costs)
    actions = np.argmin(predictor.predict(X)["probabilities"] @ costs.T, axis=1)
    assert len(set(actions)) > 1
    cost = metrics.evaluate(predictor, X, labels)["cost"]
    assert cost == pytest.approx(costs[actions, labels].mean())


def test_a_group_without_targets_has_no_scores(regressor):
    x = X[:8].copy()
    x[:, 2] = np.arange(8) % 2
    groups = metrics.evaluate(regressor, x, np.ma.array(Y[:8], mask=x[:, [2, 2]] * [0, 1]), by=2)
    assert np.isnan(groups[1]["rmse"]).tolist() == [False, True]
    assert "1.0, output 1   0      nan" in str(groups)
