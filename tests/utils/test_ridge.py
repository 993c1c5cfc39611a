"""Leaving groups out in closed form, against scikit-learn's ridge regression without them."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from tests.helpers import assert_same
from tfsvi._utils.ridge import LeaveOutRidge

RANDOM = np.random.default_rng(0)
DESIGN, TARGETS = RANDOM.normal(size=(60, 9)), RANDOM.normal(size=(60, 2))
WEIGHTS = RANDOM.uniform(0.2, 2, 60) * (np.arange(60) % 7 > 0)
GROUPS = {"rows": np.arange(60), "uneven groups": RANDOM.integers(0, 14, 60)}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_leaving_a_group_out_is_ridge_regression_without_it(groups):
    found = LeaveOutRidge(DESIGN, WEIGHTS, groups, np.ones(60))
    fit = found.fit(TARGETS, np.array([3.0]))
    assert_same(fit.intercepts, Ridge(3.0).fit(DESIGN, TARGETS, WEIGHTS).intercept_)
    centered = TARGETS - fit.intercepts

    def peer(weights):
        return Ridge(3.0, fit_intercept=False).fit(DESIGN, centered, weights)

    assert_same(fit.slopes, peer(WEIGHTS).coef_.T)
    draws, variances = found.draws(3.0, 32)
    estimates = np.sum((DESIGN @ draws) ** 2, axis=1)

    def exact(weights):
        covariance = np.linalg.inv(DESIGN.T * weights @ DESIGN / 3.0 + np.eye(9))
        return np.einsum("ij,jk,ik->i", DESIGN, covariance, DESIGN)

    assert_same(estimates, exact(WEIGHTS), rtol=0.7)
    assert np.mean(estimates / exact(WEIGHTS)) == pytest.approx(1, abs=0.1)
    for own in groups == np.unique(groups)[:, None]:
        without = WEIGHTS * ~own
        assert_same((fit.left_out - fit.intercepts)[own], peer(without).predict(DESIGN[own]))
        assert_same((variances / estimates)[own], (exact(without) / exact(WEIGHTS))[own])


def test_each_column_gets_the_ridge_that_suits_it():
    targets = np.column_stack([DESIGN @ np.ones(9), TARGETS[:, 0]])
    fit = LeaveOutRidge(DESIGN, np.ones(60), np.arange(60), np.ones(60)).fit(targets)
    exact, noise = fit.slopes.T
    assert_same(exact, np.ones(9), atol=0.05)
    assert np.linalg.norm(noise) < np.linalg.norm(np.linalg.lstsq(DESIGN, TARGETS[:, 0])[0]) / 2


def test_the_draws_do_not_jump_when_rounding_turns_the_eigenvectors():
    design = np.hstack([DESIGN, DESIGN])  # whose null space has no preferred axes
    first, second = (
        LeaveOutRidge(x, WEIGHTS, np.arange(60), np.ones(60)).draws(3.0, 32)[0]
        for x in (design, design * (1 + 1e-9 * np.arange(18)))
    )
    assert_same(first, second)
