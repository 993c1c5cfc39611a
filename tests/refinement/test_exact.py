"""Under `Exact`, the refinement is an exact Gaussian process that keeps its rows."""

import dataclasses
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import tfsvi
from tests.helpers import assert_same, mlp, refinement_of
from tfsvi._prediction import chunks
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods._for_tables import Exact

pytestmark = pytest.mark.slow

X = np.float32(np.linspace(0, 1, 6)[:, None])
GRID = np.float32(np.linspace(0.05, 0.95, 50)[:, None])


def wave(x):
    return np.sin(5 * np.float64(x))


def exact(x, y, stddev=1e-4, network=None, **options):
    network = network or mlp(y.shape[1], x.shape[1])
    model = tfsvi.BayesianModel(network, Exact(stddev, standardize=False), alpha=1.0, refine=False)
    model.refine(x, y, **options)
    return model


def in_float64(model, x):
    """The mean and the epistemic deviation, as an estimator computes them."""
    ensemble = dataclasses.replace(tfsvi.Predictor(model).ensemble, dtype=tf.float64, is_kept=False)
    outputs = chunks.predict(ensemble, x)
    return outputs["mean"], np.sqrt(outputs["epistemic_variance"])


def test_it_is_scikit_learns_process_at_the_most_probable_kernel():
    x, new = np.float32(np.random.default_rng(0).uniform(0, [1, 9], (2, 25, 2)))
    model = exact(x, y := wave(x[:, :1]) + x[:, 1:] / 9)
    (process,) = refinement_of(model).corrections[0].processes
    matern = kernels.ConstantKernel(process.kernel.amplitude) * kernels.Matern(
        process.kernel.lengths, nu=2.5
    )
    kernel = kernels.ConstantKernel(1, "fixed") + matern
    peer = GaussianProcessRegressor(kernel, alpha=5e-10, optimizer=None, normalize_y=True)
    x, standard = ((np.float64(each) - x.mean(0, float)) / x.std(0, float) for each in (x, new))
    expected = peer.fit(x, y).predict(standard, return_std=True)
    assert_same([each[:, 0] for each in in_float64(model, new)], list(expected), 1e-3)
    _, slopes = peer.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    assert_same(slopes, (kernel.theta - np.log([1, 8**0.5, 8**0.5])) / 1.5**2, atol=0.02)


def test_rows_are_interpolated_and_float32_counts_what_it_cannot_resolve():
    model = exact(X, wave(X))
    assert_same([*in_float64(model, X)], [wave(X), np.zeros((6, 1))], atol=1e-4)
    model.update(GRID[::2], wave(GRID[::2]))
    mean, stddev = in_float64(model, GRID)
    assert_same(mean, wave(GRID), atol=1e-3)
    rounded = model.predict(GRID, verbose=0)
    assert (np.abs(rounded["mean"] - mean) < np.sqrt(rounded["variance"])).all()
    assert (0.9 * stddev < np.sqrt(rounded["variance"])).all()
    assert rounded["variance"].max() < 0.02**2


def test_float32_is_not_sure_of_a_step_between_two_rows_that_it_cannot_tell_apart():
    x = np.r_[X, X[2:3] + np.float32(1e-6)]
    outputs = exact(x, y := wave(x) + (np.arange(7) == 6)[:, None]).predict(x, verbose=0)
    assert (np.abs(outputs["mean"] - y) < 2 * np.sqrt(outputs["variance"])).all()


def test_update_solves_anew_far_past_the_first_scale_and_makes_its_rows_familiar():
    def curve(x):
        return 0.01 * np.cos(3 * np.float64(x)) + 20 * np.exp(-3 * (np.float64(x) - 2) ** 2)

    first, later = np.float32(np.linspace([-3], [-0.5], 6)), np.float32(np.linspace([0.5], [3], 8))
    model = exact(first, curve(first), stddev=1e-4 * curve(first).std())
    assert model.predict(later[-1:], verbose=0)["novelty"] > 0.95
    model.update(later, curve(later))
    assert_same(in_float64(model, np.r_[first, later])[0], curve(np.r_[first, later]), atol=1e-3)
    mean, stddev = in_float64(model, between := later - np.float32(0.15))
    assert np.abs((mean - curve(between)) / stddev).max() < 4
    assert model.predict(later, verbose=0)["novelty"].max() < 0.9


def test_each_target_has_its_own_noise_and_its_own_rows():
    y = np.hstack([wave(GRID), wave(GRID) + 0.3 * np.random.default_rng(0).normal(size=(50, 1))])
    is_missing = np.arange(100).reshape(50, 2) % 14 == 0
    mean, _ = in_float64(exact(GRID, np.ma.array(y, mask=is_missing), [1e-4, 0.3]), GRID)
    assert_same(mean[1:-1, 0], y[1:-1, 0], atol=1e-3)
    assert np.std(mean[:, 1] - y[:, 0]) < 0.2 < np.std(mean[:, 1] - y[:, 1])


def test_constant_targets_are_met():
    assert_same(in_float64(exact(X, np.full((6, 1), 3.0)), GRID)[0], np.full((50, 1), 3.0))


def test_each_draw_is_a_smooth_function_through_the_rows():
    predictor = tfsvi.Predictor(exact(X, wave(X)), samples=256)
    assert_same(predictor.draws(X).numpy(), np.tile(wave(X), (256, 1, 1)), atol=0.03)
    draws = predictor.draws(np.float32([[0.29], [0.3], [0.5]])).numpy()
    correlations = np.corrcoef(draws[..., 0].T)
    assert correlations[0, 1] > 0.95
    assert correlations[1, 2] < 0


def test_it_outlasts_saving_and_export(tmp_path):
    model = exact(X, wave(X))
    model.update(GRID[::9], wave(GRID[::9]))
    expected, loaded = model.predict(GRID, verbose=0), pickle.loads(pickle.dumps(model))
    assert_same(loaded.predict(GRID, verbose=0), expected, 0, 0)
    assert refinement_of(loaded).holds_rows
    report = tfsvi.export.tflite(tfsvi.Predictor(loaded), tmp_path / "m.tflite", batch_size=50)
    found = Interpreter(str(report.path)).get_signature_runner()(features=GRID)
    assert (np.abs(found["mean"] - expected["mean"]) < np.sqrt(expected["variance"])).all()
    assert_same(np.sqrt(found["variance"]), np.sqrt(expected["variance"]), rtol=0.3)


@pytest.mark.parametrize(("width", "rank"), [(1, 8), (2, 320), (6, 320), (20, 320)])
def test_without_its_rows_its_variance_covers_the_difference_and_the_truth(width, rank):
    x, new = np.float32(np.random.default_rng(0).random((2, 100, width)))
    y = wave(np.r_[x, new][:, :3]).sum(axis=1, keepdims=True)
    (process,) = refinement_of(exact(x, y[:100])).corrections[0].processes
    points = tf.constant((np.r_[x, new] - x.mean(axis=0, dtype=float)) / x.std(axis=0))
    mean, _ = process.in_float32.moments(points)
    sparse_mean, sparse_variance = process.projected(rank).moments(points)
    for other in (mean, y):
        assert np.mean((sparse_mean - other) ** 2 < 4 * sparse_variance) > 0.9
    assert rank == 8 or np.std(sparse_mean - y) < 0.2 * y.std()


def test_of_many_columns_it_sees_those_that_the_network_follows():
    x = np.float32(np.random.default_rng(0).normal(size=(400, 80)))
    network = keras.Sequential([keras.Input((80,)), DenseFlipout(1)])
    network.layers[0].set_kernel_posterior(np.eye(80, 1), 1e-3)
    model = exact(x[:200], (y := np.sin(np.float64(x[:, :1])))[:200], network=network)
    mean, stddev = in_float64(model, x)
    assert_same(mean[:200], y[:200], atol=1e-3)
    assert np.std((mean - y)[200:]) < 0.3 * y.std()
    assert np.mean(np.abs(mean - y)[200:] < 2 * stddev[200:]) > 0.85


def test_of_many_rows_it_keeps_some_from_all_over_and_the_latest():
    x = np.float32(np.linspace([0], [1], 2500))
    model = exact(x, wave(x))
    model.update([[1.5]], [2.0])
    assert len(refinement_of(model).corrections[0].processes[0].points) == 2048
    mean, _ = in_float64(model, np.r_[GRID, np.float32([[1.5]])])
    assert_same(mean, np.r_[wave(GRID), [[2.0]]], atol=1e-3)
