"""Intervals hold their level on new rows, however those differ from the trained ones."""

import keras
import numpy as np
import pytest

import tfsvi
from tests.helpers import assert_same, compiled, mlp
from tests.refinement.models import (
    X_NEW,
    Y_NEW,
    X,
    Y,
    coverage,
    outputs,
    quick,
    small,
    trained,
    untraced,
)
from tfsvi.layers import DenseFlipout
from tfsvi.sklearn import BayesianRegressor

pytestmark = pytest.mark.slow


def test_validation_rows_judge_but_teach_nothing(random):
    x, other = random.normal(size=(2, 300, 2))
    y, found = x[:, 0] + 0.1 * random.normal(size=300), []
    for spread in (0.1, 1):
        model, noise = small(2, alpha=1.0), spread * random.normal(size=300)
        model.fit(
            x, y, steps_per_epoch=500, validation_data=(other, other[:, 0] + noise), verbose=0
        )
        found.append(np.sqrt(np.median(model.predict(x, verbose=0)["variance"])))
    assert found == pytest.approx([0.1, 1], rel=0.3)
    model.fit(x, y, validation_data=(other + 9, other[:, 0]), verbose=0)
    assert model.predict(other + 9, verbose=0)["novelty"].min() > 0.95


@pytest.mark.parametrize("is_estimator", [False, True])
def test_new_groups_are_covered(random, is_estimator):
    groups = np.repeat(np.arange(260), 10)
    x = random.normal(size=(260, 4))[groups] + 0.02 * random.normal(size=(2600, 4))
    y = x[:, 0] + random.normal(size=260)[groups] + 0.1 * random.normal(size=2600)
    rows = random.permutation(600)
    if is_estimator:
        model = quick().fit(x[rows], y[rows], groups=groups[rows].astype(str)).model_
    else:
        model = small(4)
        model.fit(x[rows], y[rows], steps_per_epoch=1500, groups=groups[rows], verbose=0)
    assert 0.8 < coverage(model, x[600:], y[600:]) < 0.98
    assert np.mean(model.predict(x[600:], verbose=0)["novelty"] > 0.95) < 0.2


def test_overlapping_windows_and_uneven_weights_are_covered(random):
    series = np.convolve(random.normal(size=8100), np.hanning(30), "valid")
    series += 0.1 * random.normal(size=len(series))
    windows = np.lib.stride_tricks.sliding_window_view(series, 24)
    model = small(16)
    model.fit(windows[:2000, :16], windows[:2000, -1], steps_per_epoch=1500, verbose=0)
    assert 0.8 < coverage(model, windows[2100:, :16], windows[2100:, -1]) < 0.97

    x = random.normal(size=(2600, 5))
    y, weights = x[:, 0] + random.normal(size=2600), random.lognormal(2, 1, 600)
    model = small(5)
    model.fit(x[:600], y[:600], sample_weight=weights, steps_per_epoch=1500, verbose=0)
    assert 0.82 < coverage(model, x[600:], y[600:]) < 0.97


def test_more_columns_than_rows_are_covered(random):
    x = random.normal(size=(1120, 200))
    y = x[:, :4].sum(axis=1) + random.normal(size=len(x))
    regressor = BayesianRegressor(random_state=0).fit(x[:120], y[:120])
    assert 0.83 < coverage(regressor.model_, x[120:], y[120:]) < 0.98


def test_copies_of_a_row_do_not_vouch_for_it(model):
    copies = np.random.default_rng(0).permutation(np.arange(3 * 96) % 96)
    model.refine(X[copies], Y[copies])
    assert 0.84 < coverage(model, X_NEW, Y_NEW) < 0.96
    assert np.mean(model.predict(X_NEW, verbose=0)["novelty"] > 0.95) < 0.1


@pytest.mark.parametrize("targets", [10, 70])
def test_many_targets_keep_each_its_own_noise(targets):
    random, noises = np.random.default_rng(0), np.resize([0.01, 1, 0.1, 3, 0.3], targets)
    x = random.normal(size=(1200, 3))
    y = x @ (slopes := random.normal(size=(3, targets))) + noises * random.normal(
        size=(1200, targets)
    )
    x = np.r_[x, more := random.normal(size=(4000, 3))]  # so that chance adds little to the worst
    y = np.r_[y, more @ slopes + noises * random.normal(size=(4000, targets))]
    model = compiled(keras.Sequential([keras.Input((3,)), DenseFlipout(targets)]), rate=0.03)
    model.fit(x[:300], y[:300], steps_per_epoch=600, verbose=0)
    model.refine(x[:300], y[:300], rank=64)
    outputs = model.predict(x[300:], verbose=0)
    ratios = np.sqrt(np.mean((y[300:] - outputs["mean"]) ** 2 / outputs["variance"], axis=0))
    assert 0.6 < ratios.min() < ratios.max() < 1.25
    is_noisy = noises > 0.01  # the others' errors are mostly the mean's
    assert_same(np.sqrt(outputs["aleatoric_variance"][0, is_noisy]), noises[is_noisy], rtol=0.3)


def test_weights_that_training_switched_off_do_not_fit_the_noise_again():
    x = np.random.default_rng(0).normal(size=(1600, 25))
    x, y = x[:, 1:], 2 * x[:, 1] + x[:, 0]
    model = compiled(mlp(features=24))
    model.fit(x[:600], y[:600], steps_per_epoch=600, verbose=0)
    model.refine(x[:600], y[:600])
    assert tfsvi.metrics.evaluate(untraced(model), x[600:], y[600:])["rmse"] < 1.13


def test_mixtures_and_conformal_intervals(model):
    other = trained()
    partly, plain = untraced([other, model]), outputs(other)
    assert_same(partly.predict(2 * X_NEW[:20])["novelty"], outputs(model)["novelty"])
    mean = (plain["mean"] + outputs(model)["mean"]) / 2
    assert_same(partly.distribution(2 * X_NEW[:20]).mean(), mean, rtol=1e-3)
    other.refine(X[:50], Y[:50] + 1)
    mixture = untraced([model, other])
    first, second = (untraced(each).predict(2 * X_NEW[:20]) for each in (model, other))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    for name in ("variance", "epistemic_variance"):
        mean[name] += (first["mean"] - second["mean"]) ** 2 / 4
    assert_same(mixture.predict(2 * X_NEW[:20]), mean)
    calibrated = mixture.calibrate(X_NEW[:200], Y_NEW[:200], level=0.8)
    scores = tfsvi.metrics.evaluate(calibrated, X_NEW[200:], Y_NEW[200:])
    assert scores["coverage"] == pytest.approx(0.8, abs=0.08)
