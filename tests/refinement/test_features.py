"""The metric and the random features, against scikit-learn's kernels."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process.kernels import Matern

from tests.helpers import assert_same
from tfsvi._refinement.correction import Metric
from tfsvi._refinement.fitting.features import LENGTH, amplitudes_of, fit_metric, fourier_features


def kernel_of(x, waves):
    width = x.shape[1]
    features = fourier_features(Metric(1, np.zeros(width), np.eye(width)), 2 * waves + width)
    design = features(tf.constant(x)).numpy() * amplitudes_of(features)
    return design @ design.T


def test_in_one_dimension_the_features_are_as_rough_as_the_kernel():
    x = np.linspace(-0.1, 0.1, 5)[:, None]
    found, exact = map(np.linalg.inv, (kernel_of(x, 150), Matern(nu=1.5)(x) + x @ x.T))
    assert_same(np.diag(found), np.diag(exact), rtol=0.3)  # 1 over each left-out variance


@pytest.mark.parametrize("width", [1, 5])
def test_the_features_give_a_matern_kernel_and_a_linear_one(width):
    x = np.random.default_rng(0).normal(size=(30, width)) / np.sqrt(width)
    assert_same(kernel_of(x, 40_000), Matern(nu=1.5)(x) + x @ x.T, atol=0.02)


def test_the_metric_follows_the_gradients_whatever_the_units():
    z = np.random.default_rng(0).normal(size=(500, 4))
    units, gradients = np.array([1e3, 1, 1e-3, 0]), np.tile([2e-3, 0, 0, 5], (500, 1))
    metric = fit_metric(7 + z * units, gradients, rank=64, outputs=1)
    reaches = np.linalg.norm(metric.projection, axis=1) * np.maximum(units, 1e-9)
    assert reaches[0] > 5 * reaches[1] > 0
    assert reaches[2] == pytest.approx(reaches[1], rel=0.1)
    assert reaches[3] == 0
    spread = np.sum(np.var(z * units @ metric.projection, axis=0))
    assert spread * LENGTH**2 == pytest.approx(1)
