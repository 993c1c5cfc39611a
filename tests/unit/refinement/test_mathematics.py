"""The terms of a refinement against closed forms, and its shortcuts against the long way."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf
from helpers import assert_same, compiled, deep_mlp, mlp, refinement_of, regression_data, untrained
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import tfsvi
from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.kernel import Kernel
from tfsvi._refinement.linearization import Linearization
from tfsvi._refinement.readings import Readings, principal_axes
from tfsvi._refinement.state import state_of
from tfsvi._training.refining import leave_one_out, lengths, logits, refine, terms, weights
from tfsvi.layers import DenseFlipout

X, Y = (each.astype(float) for each in regression_data(60))
Y = Y - 10 + np.sin(2 * X[:, 2:])
X_NEW = 1.5 * regression_data(9, seed=1)[0].astype(float)
NOISE, PRIOR = 0.4, 0.7


@pytest.fixture
def on_rows(monkeypatch):
    """As for exact targets: the inducing points are the rows, and no variance is masked."""
    monkeypatch.setattr(tfsvi.model, "refine", functools.partial(refine.refine, holds_rows=True))


def linear(units=1):
    layer = DenseFlipout(units, use_bias=False, prior=tfsvi.priors.Normal(scale=PRIOR), seed=0)
    return keras.Sequential([keras.Input((3,)), layer])


def without_widening(model):
    state = state_of(model)
    plain = [dataclasses.replace(each, most_widening=0.0) for each in state.refinement.terms]
    state.refinement = dataclasses.replace(state.refinement, terms=plain)
    return model


def moments(model, x=X_NEW):
    outputs = tfsvi.Predictor(model).predict(x)
    return [outputs["mean"][:, 0], outputs["epistemic_variance"][:, 0]]


def test_the_weights_term_is_the_posterior_of_linear_regression(monkeypatch, on_rows):
    monkeypatch.setattr(terms, "_AMPLITUDES", np.array([1e-14]))
    monkeypatch.setattr(terms, "_FEW_ROWS", 0)
    model, counts = untrained(linear(), NOISE), np.arange(60) % 3
    model.refine(X, Y, sample_weight=counts)
    covariance = np.linalg.inv(X.T * counts @ X / NOISE**2 + np.eye(3) / PRIOR**2)
    mean = covariance @ (X.T * counts) @ Y[:, 0] / NOISE**2
    expected = [X_NEW @ mean, np.sum(X_NEW @ covariance * X_NEW, axis=1)]
    assert_same(moments(without_widening(model)), expected, rtol=1e-4)


def exact_process(term, x, y, prior=PRIOR):
    """With the term's kernel, and the linear network's weights as one more."""

    def covariance(a, b):
        a_place, b_place = ((each - term.kernel.center) @ term.kernel.projection for each in (a, b))
        rough, smooth = (Matern(np.sqrt(2 * nu), nu=nu)(a_place, b_place) for nu in (1.5, 2.5))
        kernel = rough + term.kernel.smoothness * (smooth - rough)
        return term.amplitude * term.scales**2 * kernel + prior**2 * a @ b.T

    gains = np.linalg.solve(covariance(x, x) + NOISE**2 * np.eye(len(x)), covariance(x, X_NEW))
    rest = covariance(X_NEW, X_NEW) - covariance(X_NEW, x) @ gains
    return gains.T @ y[:, 0], rest


@pytest.mark.parametrize("first", [60, 40, 12])
def test_refining_and_then_updating_is_an_exact_gaussian_process_on_all_the_rows(first, on_rows):
    model = untrained(linear(), NOISE)
    model.refine(X[:first], Y[:first])
    for rows in np.array_split(np.arange(first, 60), 2) if first < 60 else []:
        model.update(X[rows], Y[rows])
    mean, covariance = exact_process(*refinement_of(model).terms, X, Y)
    assert_same(moments(without_widening(model)), [mean, np.diag(covariance)], 2e-3, 2e-3)


@pytest.mark.parametrize("first", [60, 40])
def test_made_up_points_stay_within_half_a_deviation_of_the_exact_process(first):
    model = untrained(linear(), NOISE)
    model.refine(X[:first], Y[:first])
    if first < 60:
        model.update(X[first:], Y[first:])
    mean, covariance = exact_process(*refinement_of(model).terms, X, Y)
    found, variance = moments(without_widening(model))
    assert np.max((found - mean) ** 2 / np.diag(covariance)) < 0.25
    assert_same(np.sqrt(variance), np.sqrt(np.diag(covariance)), rtol=0.3)


def test_taking_the_rows_out_adds_what_the_mean_loses_to_the_variance(on_rows):
    model = untrained(linear(), 0.01)
    model.refine(X, np.sin(X[:, :1] + X[:, 1:2] ** 2))
    mean, variance = moments(without_widening(model), X)
    state_of(model).refinement = refinement_of(model).without_rows()
    its_mean, its_variance = moments(model, X)
    assert np.mean((its_mean - mean) ** 2 / its_variance) < 1 < np.median(its_variance / variance)
    assert np.std(its_mean - mean) < 0.05 * np.std(mean)


def test_draws_are_whole_functions_with_the_processs_covariance(on_rows):
    model = untrained(linear(), NOISE)
    model.refine(X, Y)
    mean, covariance = exact_process(*refinement_of(model).terms, X, Y)
    draws = without_widening(model).draws(X_NEW, 4000, seed=0).numpy()[..., 0]
    stddev = np.sqrt(np.diag(covariance))
    assert np.abs((draws.mean(axis=0) - mean) / stddev).max() < 0.06
    assert_same(draws.std(axis=0), stddev, rtol=0.05)
    # A few hundred waves give the correlations only roughly, but neighbours move together.
    assert np.abs(np.corrcoef(draws.T) - covariance / np.outer(stddev, stddev)).mean() < 0.12
    pair = model.draws(3 + np.array([X_NEW[0], X_NEW[0] + 0.01]), 500, seed=0).numpy()[..., 0]
    assert np.corrcoef(pair.T)[0, 1] > 0.99


def test_a_network_that_is_set_aside_leaves_the_kernels_process_alone(monkeypatch, on_rows):
    monkeypatch.setattr(leave_one_out, "price", lambda _: -np.inf)
    model = untrained(linear(), NOISE)
    assert model.refine(X, Y).network_share == 0
    mean, covariance = exact_process(*refinement_of(model).terms, X, Y, prior=0)
    assert_same(moments(without_widening(model)), [mean, np.diag(covariance)], 2e-3, 2e-3)


@pytest.mark.parametrize("is_set_aside", [False, True])
def test_update_is_refining_on_all_the_rows_with_the_same_features(
    is_set_aside, monkeypatch, on_rows
):
    monkeypatch.setattr(leave_one_out, "price", lambda _: -np.inf if is_set_aside else np.inf)
    updated, refined = (untrained(deep_mlp(), NOISE) for _ in range(2))
    updated.refine(X[:40], Y[:40])
    updated.update(X[40:], Y[40:])
    (term,) = refinement_of(updated).terms
    choose, first = leave_one_out.choose, []

    def included_as_before(*arguments):
        first.append(weights.included_weights(*arguments))
        return first[0]

    monkeypatch.setattr(refine, "included_weights", included_as_before)
    refined.refine(X[:40], Y[:40])
    monkeypatch.setattr(terms, "fitted_kernel", lambda *_: (term.kernel, 1.0, 1.0))
    monkeypatch.setattr(
        leave_one_out, "choose", lambda x, _, *a, **k: choose(x, [term.amplitude], *a, **k)
    )
    refined.refine(X, Y)
    assert_same(*(moments(without_widening(each)) for each in (updated, refined)), 1e-3, 1e-3)


def test_a_classifiers_update_finds_the_mode_of_moderated_logistic_regression(monkeypatch, on_rows):
    monkeypatch.setattr(logits, "_SLIGHT", np.inf)
    model, labels = tfsvi.BayesianModel(linear(), tfsvi.likelihoods.Bernoulli()), Y > 0
    model.refine(X[:20], labels[:20])
    (before,) = refinement_of(model).terms
    start = model.network.layers[0].posterior().mean.numpy()[:, 0]
    chance = scipy.special.expit(X[:20] @ start)
    precision = X[:20].T * (chance * (1 - chance)) @ X[:20] + np.eye(3) / PRIOR**2
    assert_same(before.precision[1:, 1:], precision)

    variances = np.sum(X[20:] @ np.linalg.inv(precision) * X[20:], axis=1)
    signs = np.where(labels[20:, 0], 1, -1) / np.sqrt(1 + np.pi / 8 * variances)

    def loss(change):
        logits = signs * (X[20:] @ (start + change))
        return change @ precision @ change / 2 - scipy.special.log_expit(logits).sum()

    model.update(X[20:], labels[20:])
    mode = scipy.optimize.minimize(loss, np.zeros(3)).x
    assert_same(refinement_of(model).terms[0].mean[1:, 0], mode, atol=2e-3)


def test_the_features_are_the_slopes_along_the_weights():
    sizes = [(4, "tanh"), (3, "tanh"), (1, None)]
    network = keras.Sequential([keras.Input((3,)), *(DenseFlipout(*each) for each in sizes)])
    snapshot = Snapshot(untrained(network)._inspector)
    mean_pass = MeanPass(snapshot, snapshot.inspector.signature, tf.float32)
    trace = mean_pass.trace([tf.constant(X_NEW, tf.float32)])
    readings, _ = mean_pass.read(trace, mean_pass.stages([np.float32(X_NEW)]))
    kernels = [layer.posterior().mean.numpy() for layer in network.layers[::-1]]
    blocks = Linearization(None, kernels[:2], [np.arange(3), np.arange(4)]).features(readings)

    plain = tfsvi.mean_network(network)
    with tf.GradientTape() as tape:
        outputs = plain(X_NEW)
    weights = [each for layer in plain.layers[::-1] for each in layer.weights]
    slopes = tape.jacobian(outputs, weights[:1] + weights[2:])
    assert_same(blocks, [np.reshape(each, (9, -1)) for each in slopes], atol=2e-3)


@pytest.mark.parametrize("smoothness", [0.0, 1.0])
def test_the_kernels_features_give_scikit_learns_matern_in_both_forms(smoothness):
    kernel = Kernel(np.zeros(3), np.eye(3), smoothness, 1e-9, np.zeros((0, 3))).grown(X, 60)
    features = kernel.feature_array(X_NEW)
    assert_same(kernel.features(tf.constant(X_NEW)), features)
    nu = 1.5 + smoothness
    process = GaussianProcessRegressor(Matern(np.sqrt(2 * nu), "fixed", nu), alpha=1e-9).fit(X, Y)
    assert_same(kernel.missed(features), process.predict(X_NEW, True)[1] ** 2)


def test_the_gradient_of_the_marginal_likelihood_and_the_lengths_that_it_finds():
    def loss(parameters):
        return lengths._loss(parameters, X, np.hstack([Y, Y**2]), 0.3, 0.01)

    start = np.array([0.1, -0.2, 0.5, 0.3, -2.0, 0.4])
    assert_same(loss(start)[1], scipy.optimize.approx_fprime(start, lambda p: loss(p)[0]), 1e-4)
    kernel, *_ = lengths.fitted_kernel(X, np.sin(3 * X[:, 1:2]), 1e-6)
    assert kernel.projection[1, 1] > 10 * max(kernel.projection[0, 0], kernel.projection[2, 2])


def collinear(rows, seed):
    """Ten sensors that follow one setting, and a target that moves each by a hundredth."""
    random, slopes = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(2, 10))
    setting, target = random.uniform(-1.7, 1.7, (2, rows, 1))
    return setting + 0.1 * setting**2 * slopes[0] + 0.01 * target * slopes[1], target


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_faint_but_exact_signal_is_not_taken_for_noise(seed):
    _, signal, noise = lengths.fitted_kernel(*collinear(60, seed), 1e-6)
    assert noise < 1e-3 < 1 < signal


@pytest.mark.slow
def test_refining_finds_that_signal_and_does_not_solve_with_its_own_jitter(monkeypatch):
    # These two would hide much of the harm.
    monkeypatch.setattr(leave_one_out, "_NARROWINGS", [1.0])
    monkeypatch.setattr(terms, "_MOST_ROWS_WITHOUT_NETWORK", 0)

    def scores():
        model = tfsvi.BayesianModel(mlp(features=10), tfsvi.likelihoods.Gaussian())
        model.likelihood._log_scale.assign([0.0])
        known, fresh = ((x, y + 0.3 * x[:, :1] ** 2) for x, y in map(collinear, (100, 500), (1, 2)))
        model.refine(*known)
        return tfsvi.metrics.evaluate(model, *fresh)

    found = scores()
    assert found["rmse"] < 0.05
    assert found["coverage"] > 0.85
    monkeypatch.setattr(leave_one_out, "is_clearly_better", lambda *_: False)
    assert found["log_likelihood"] > scores()["log_likelihood"] + 0.5


def exact_sensors(network):
    """Refined with a learned noise, on rows for which a rough network is of no help."""
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(standardize=False))
    model.likelihood._log_scale.assign([0.0])
    return model, model.refine(*collinear(120, 1))


def rough_network():
    layers = [DenseFlipout(units, "relu", seed=units, init_stddev=0.2) for units in (40, 41, 42)]
    return keras.Sequential([keras.Input((10,)), *layers, DenseFlipout(1, seed=0)])


@pytest.mark.slow
def test_a_deep_network_is_set_aside_whole_where_the_kernel_alone_is_clearly_better(monkeypatch):
    model, report = exact_sensors(rough_network())
    assert (report.network_share, report.sampled_layers) == (0, ())
    found = tfsvi.metrics.evaluate(model, *collinear(500, 2))
    assert 0.85 < found["coverage"] < 0.97
    monkeypatch.setattr(terms, "_MOST_ROWS_WITHOUT_NETWORK", 0)
    kept = tfsvi.metrics.evaluate(exact_sensors(rough_network())[0], *collinear(500, 2))
    assert found["log_likelihood"] > kept["log_likelihood"] + 1


@pytest.mark.slow
def test_on_more_rows_it_is_set_aside_only_if_some_were_held_out():
    x = np.random.default_rng(0).normal(size=(800, 10))
    y = x[:, :1] * x[:, 1:2] + np.random.default_rng(1).normal(scale=0.02, size=(800, 1))

    def refined(alpha):
        layers = [DenseFlipout(64, "relu"), DenseFlipout(64, "relu"), DenseFlipout(1)]
        model = compiled(keras.Sequential([keras.Input((10,)), *layers]), alpha=alpha)
        model.fit(x[:300], y[:300], steps_per_epoch=150, verbose=0)
        report = model.refine(x[:300], y[:300])
        assert report.may_hide_overfitting == (alpha != "auto")
        return report.network_share, tfsvi.metrics.evaluate(model, x[300:], y[300:])

    (aside, found), (share, kept) = refined("auto"), refined(0.1)
    assert (aside, share) == (0, 1)
    assert found["coverage"] > 0.85
    assert found["log_likelihood"] > kept["log_likelihood"] + 1


def test_a_network_is_kept_if_the_kernel_sees_what_it_has_learned(monkeypatch):
    monkeypatch.setattr(leave_one_out, "price", lambda _: -np.inf)
    layers = [keras.layers.Dense(10), DenseFlipout(1)]
    assert exact_sensors(keras.Sequential([keras.Input((10,)), *layers]))[1].network_share == 1


@pytest.mark.parametrize(("variance", "expected"), [(1, 1), (0.4, 0.4), (0.01, 0.25)])
def test_variances_that_are_too_wide_are_narrowed_to_the_most_coverage(variance, expected):
    ratios = variance * scipy.special.chdtri(1, np.linspace(0, 1, 1002)[1:-1, None])
    problem = leave_one_out.Problem(*[None] * 12)._replace(rows=1000, weights=np.ones(1000))
    found = leave_one_out._narrowing(ratios, problem, np.inf)
    assert expected <= found <= 1.16 * expected  # where the 90% interval holds 92%


def test_narrowing_scales_the_variances_and_leaves_the_mean(monkeypatch):
    def predicted(narrowing):
        monkeypatch.setattr(leave_one_out, "_narrowing", lambda *_: narrowing)
        model = tfsvi.BayesianModel(linear(), tfsvi.likelihoods.Gaussian(standardize=False))
        model.likelihood._log_scale.assign([0.0])
        model.refine(X, Y)
        return tfsvi.Predictor(without_widening(model)).predict(X_NEW)

    monkeypatch.setattr(terms, "_ROUNDS", 1)
    whole, half = predicted(1.0), predicted(0.5)
    assert_same(half, {x: whole[x] / (2 if "variance" in x else 1) for x in whole}, 1e-3, 1e-5)


def test_leaving_one_out_is_solving_again_without_each_row():
    design, ones = np.hstack([X, np.sin(X)]), np.ones(60)
    sums = design.T @ design, design.T @ Y, np.ones(3), 60, 1.0
    problem = leave_one_out.Problem(*sums, design, Y, 0 * ones, ones, ones, ones, ones < 0)
    options = {"df": np.inf, "is_free": False, "optimism": 1.0, "most_widening": 1e9}
    choice = leave_one_out.choose(problem, [2.0], 1.0, **options)
    errors, variances = [], []
    for row, (features, target) in enumerate(zip(design, Y[:, 0], strict=True)):
        others = np.delete(design, row, axis=0)
        covariance = np.linalg.inv(others.T @ others + np.diag([1, 1, 1, 0.5, 0.5, 0.5]))
        errors.append(target - features @ covariance @ others.T @ np.delete(Y, row))
        variances.append(features @ covariance @ features)
    assert_same(choice.variances, np.array(variances))
    totals = np.add(variances, 1)
    expected = -np.mean(np.log(totals) + np.square(errors) / totals) / 2
    assert choice.log_likelihood == pytest.approx(expected, rel=1e-4)
    free = leave_one_out.choose(problem, [2.0], 1.0, **options | {"is_free": True})
    wide = variances * np.sqrt(np.maximum(variances / np.quantile(variances, 0.75), 1))
    assert_same(free.spreads, free.narrowing * wide)


def test_near_twins_with_one_target_do_not_take_the_noise_away():
    x, y = regression_data(80)
    x, y = np.r_[x, x[:30] + 1e-3], np.r_[y, y[:30]]
    model = tfsvi.BayesianModel(linear(), tfsvi.likelihoods.Gaussian())
    model.likelihood._log_scale.assign([0.0])
    model.refine(x, y)
    outputs, fresh = model.predict(x[:30], verbose=0), regression_data(200, seed=1)[0]
    typical = np.median(model.predict(fresh, verbose=0)["epistemic_variance"])
    assert outputs["aleatoric_variance"].min() > 0.02 * typical


def test_the_quick_principal_axes_are_the_exact_ones():
    rows = np.random.default_rng(0).normal(size=(300, 40)) * 0.7 ** np.arange(40)
    _, values, axes = np.linalg.svd(rows)
    variances, found = principal_axes(rows, 5)
    assert_same(variances, values[:5] ** 2 / 300)
    assert_same(np.abs(axes[:5] @ found), np.eye(5), atol=1e-4)


def test_the_variance_is_widened_past_the_familiar_one():
    model = untrained(linear(), NOISE)
    model.refine(X, Y)
    (term,) = refinement_of(model).terms
    x = tf.constant(np.geomspace(0.1, 100, 30)[:, None] * np.ones(3))
    readings = Readings(x[:, :1], [x], [], x)
    mean, wide, *_ = term.change(readings)
    plain = dataclasses.replace(term, most_widening=0.0).change(readings).variance.numpy()
    ratio = np.maximum(plain / (term.familiar_variance * NOISE**2), 1)
    excess = 4 * Y.var() * np.tanh(plain * (np.sqrt(ratio) - 1) / (4 * Y.var()))
    assert_same(wide, plain + excess + mean**2 * np.maximum(1 - 10 / ratio, 0), rtol=1e-4)
    assert ratio.min() == 1 < 100 < ratio.max()
