"""The Gaussian process and the judge, against scikit-learn and closed forms."""

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import Ridge

from tests.helpers import assert_same
from tfsvi._refinement.correction import FourierFeatures
from tfsvi._refinement.fitting import process
from tfsvi._refinement.fitting.judging import Roles
from tfsvi._refinement.fitting.stacking import Parameter, most_probable
from tfsvi._utils.columns import principal_axes

RANDOM = np.random.default_rng(0)
DESIGN, TARGETS = RANDOM.normal(size=(60, 9)), RANDOM.normal(size=(60, 2))
WEIGHTS = RANDOM.uniform(0.2, 2, 60) * (np.arange(60) % 7 > 0)
GROUPS = {"rows": np.arange(60), "uneven groups": RANDOM.integers(0, 14, 60)}


def test_in_one_dimension_the_features_are_as_rough_as_the_kernel():
    features = FourierFeatures(1, np.zeros(1), np.eye(1), process.matern_frequencies(1, 150))
    design = process.design_of(features, x := np.linspace(-0.1, 0.1, 5)[:, None])
    found, exact = (
        np.linalg.inv(each) for each in (design @ design.T, Matern(nu=1.5)(x) + x @ x.T)
    )
    assert_same(np.diag(found), np.diag(exact), rtol=0.3)  # 1 over each left-out variance


@pytest.mark.parametrize("width", [1, 5])
def test_the_features_give_a_matern_kernel_and_a_linear_one(width):
    frequencies = process.matern_frequencies(width, 40_000)
    features = FourierFeatures(1, np.zeros(width), np.eye(width), frequencies)
    x = np.random.default_rng(0).normal(size=(30, width)) / np.sqrt(width)
    design = process.design_of(features, x)
    assert_same(design @ design.T, Matern(nu=1.5)(x) + x @ x.T, atol=0.02)


def test_the_metric_follows_the_slopes_whatever_the_units():
    z = np.random.default_rng(0).normal(size=(500, 4))
    units, slopes = np.array([1e3, 1, 1e-3, 0]), np.tile([2e-3, 0, 0, 5], (500, 1))
    features = process.fitted_features(7 + z * units, slopes, rank=64, outputs=1)
    reaches = np.linalg.norm(features.projection, axis=1) * np.maximum(units, 1e-9)
    assert reaches[0] > 5 * reaches[1] > 0
    assert reaches[2] == pytest.approx(reaches[1], rel=0.1)
    assert reaches[3] == 0
    spread = np.sum(np.var(z * units @ features.projection, axis=0))
    assert spread * process.LENGTH**2 == pytest.approx(1)


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_leaving_a_group_out_is_ridge_regression_without_it(groups):
    found = process.Process(DESIGN, WEIGHTS, groups, np.ones(60))
    fit = found.fit(TARGETS, np.array([3.0]))
    assert_same(fit.function.intercepts, Ridge(3.0).fit(DESIGN, TARGETS, WEIGHTS).intercept_)
    centered = TARGETS - fit.function.intercepts

    def peer(weights):
        return Ridge(3.0, fit_intercept=False).fit(DESIGN, centered, weights)

    assert_same(fit.function.slopes, peer(WEIGHTS).coef_.T)
    draws, variances = found.draws(3.0)
    estimates = np.sum((DESIGN @ draws) ** 2, axis=1)

    def exact(weights):
        covariance = np.linalg.inv(DESIGN.T * weights @ DESIGN / 3.0 + np.eye(9))
        return np.einsum("ij,jk,ik->i", DESIGN, covariance, DESIGN)

    assert_same(estimates, exact(WEIGHTS), rtol=0.7)
    assert np.mean(estimates / exact(WEIGHTS)) == pytest.approx(1, abs=0.1)
    for own in groups == np.unique(groups)[:, None]:
        without = WEIGHTS * ~own
        assert_same(
            (fit.left_out - fit.function.intercepts)[own], peer(without).predict(DESIGN[own])
        )
        assert_same((variances / estimates)[own], (exact(without) / exact(WEIGHTS))[own])


def test_each_column_gets_the_ridge_that_suits_it():
    targets = np.column_stack([DESIGN @ np.ones(9), TARGETS[:, 0]])
    fit = process.Process(DESIGN, np.ones(60), np.arange(60), np.ones(60)).fit(targets)
    exact, noise = fit.function.slopes.T
    assert_same(exact, np.ones(9), atol=0.05)
    assert np.linalg.norm(noise) < np.linalg.norm(np.linalg.lstsq(DESIGN, TARGETS[:, 0])[0]) / 2


def test_the_most_probable_parameters_are_those_of_a_conjugate_model():
    def log_likelihood(first, second):
        return -np.sum((TARGETS - first) ** 2, axis=0) / 2 - (second - 5) ** 2 / 2

    found = most_probable(log_likelihood, [Parameter(1, 0.2, -9, 9), Parameter(0, 1, 0, 2)], 2)
    assert_same(found, np.array([(TARGETS.sum(axis=0) + 25) / 85, [2, 2]]), atol=1e-3)


def test_fresh_rows_alone_vote_and_uneven_weights_count_as_fewer_rows():
    is_fresh = np.arange(1000) < 100
    roles = Roles(is_fresh, np.zeros(1000, bool), np.arange(1000))
    votes = roles.votes(np.full((1000, 1), 50.0))
    assert [votes[is_fresh].sum(), votes[~is_fresh].sum()] == pytest.approx([100, 0])
    uneven = roles._replace(is_fresh=np.zeros(1000, bool)).votes(
        1 + 2.0 * (np.arange(1000) % 2)[:, None]
    )
    assert uneven.sum() == pytest.approx(2000**2 / 5000)


def test_the_judges_are_whole_groups_and_hold_every_fresh_row():
    groups = np.arange(20_000) // 400
    roles = Roles(groups == 31, np.zeros(20_000, bool), groups)
    roles = roles.take(roles.within_limits())
    is_judge = roles.judges()
    assert is_judge[roles.is_fresh].all()
    assert set(np.bincount(roles.groups, is_judge)) == {0, 256}
    assert 1500 < is_judge.sum() < 1800


def test_the_quick_principal_axes_are_the_exact_ones():
    x = np.random.default_rng(0).normal(size=(300, 100)) * 0.7 ** np.arange(100)
    variances, axes = principal_axes(x, 4)
    _, singular, rows = np.linalg.svd(x, full_matrices=False)
    assert_same(variances, singular[:4] ** 2 / 300, rtol=1e-3)
    assert_same(np.abs(rows[:4] @ axes), np.eye(4), atol=0.01)
