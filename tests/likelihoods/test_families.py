"""The likelihoods for counts, amounts, modes, steps and bounds, against SciPy."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, stats

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data
from tfsvi import likelihoods
from tfsvi._heads import attach
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Censored, Gamma, LogNormal, NegativeBinomial, Poisson

X, Y = regression_data(40)
OUTPUTS = np.linspace(-1, 3, 5, dtype="float32")[:, None]
MEANS, DISPERSION = np.exp(np.float64(OUTPUTS)), 0.4
FAMILIES = {
    Poisson: stats.poisson(MEANS),
    NegativeBinomial: stats.nbinom(1 / DISPERSION, 1 / (1 + DISPERSION * MEANS)),
    Gamma: stats.gamma(1 / DISPERSION, scale=DISPERSION * MEANS),
    LogNormal: stats.lognorm(np.log1p(DISPERSION) ** 0.5, scale=MEANS / (1 + DISPERSION) ** 0.5),
}


def head_of(likelihood, width=1):
    head = attach("", likelihood, (None, width), "")
    for weight in likelihood.weights:
        if weight.name == "log_dispersion":
            weight.assign([np.log(DISPERSION)])
    return head


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_loss_and_the_moments_have_their_closed_forms(kind):
    head, truth, y = head_of(kind()), FAMILIES[kind], np.float32([[1], [3], [2], [9], [14]])
    logs = truth.logpmf(y) if head.support.is_discrete else truth.logpdf(y)
    assert_same(-head.losses(y, tf.constant(OUTPUTS)), logs)
    assert_same(head.log_likelihoods(y, tf.constant(OUTPUTS)), logs, rtol=1e-4)
    assert_same(list(head.likelihood.moments(tf.constant(OUTPUTS))[:2]), list(truth.stats()))


def test_the_loss_of_a_large_count_keeps_its_digits():
    outputs = tf.constant([[np.log(1e6)]], tf.float32)
    expected = stats.poisson(np.exp(np.asarray(outputs, float))).logpmf(1_000_500)
    assert_same(-head_of(Poisson()).losses([[1_000_500.0]], outputs), expected)


@pytest.mark.parametrize("kind", FAMILIES)
def test_censored_targets_have_the_probability_between_their_bounds(kind):
    head, truth = head_of(Censored(kind())), FAMILIES[kind]
    given = np.array([[1, np.inf], [-np.inf, 2], [2, 5], [6, 6], [15, np.inf]])
    bounds = head.checked_targets("y", head.shaped("y", given))
    low, high = given.T[..., None]
    between = truth.cdf(high) - truth.cdf(low - head.support.is_discrete)
    exact = truth.logpmf(6) if head.support.is_discrete else truth.logpdf(6)
    expected = np.where(low == high, exact, np.log(between + 1e-300))
    assert_same(-head.losses(bounds, tf.constant(OUTPUTS)), expected, atol=2e-3)


@pytest.mark.parametrize("kind", [*FAMILIES, likelihoods.Gaussian, likelihoods.StudentT])
def test_a_bound_far_in_a_tail_still_pulls_the_right_way(kind):
    head, outputs = head_of(Censored(kind())), tf.Variable([[-9.0], [14.0]])
    with tf.GradientTape() as tape:
        losses = head.losses([[500, np.inf], [head.support.low, 2]], tf.identity(outputs))
    slope, *others = tape.gradient(losses, [outputs, *head.likelihood.trainable_weights])
    assert np.sign(slope).ravel().tolist() == [-1, 1]
    assert np.isfinite([*losses, *others]).all()


def test_the_mixture_has_the_moments_of_its_distribution():
    likelihood = head_of(likelihoods.GaussianMixture(2), 12).likelihood
    likelihood.set_units(np.array([5.0, -3.0]), np.array([2.0, 0.5]))
    outputs = tf.constant(np.random.default_rng(0).normal(size=(4, 12)), tf.float32)
    deviation, variance, offset = likelihood.moments(outputs)
    distribution = likelihood.distribution(outputs)
    assert_same([deviation + offset, variance], [distribution.mean(), distribution.variance()])
    moved = likelihood.moments(outputs + np.eye(12)[1])
    assert_same([moved[0] - deviation, moved[1]], [np.tile([0, 0.5], (4, 1)), variance], atol=1e-5)


def test_correlated_losses_add_up_to_the_joint_loss_of_any_first_steps():
    random, head = np.random.default_rng(0), head_of(likelihoods.CorrelatedGaussian(), 3)
    likelihood = head.likelihood
    likelihood.set_units(np.array([1.0, 2, 3]), np.array([1.0, 10, 0.1]))
    likelihood.trainable_weights[-1].assign(random.normal(size=(3, 3)))
    y, outputs = random.normal(size=(5, 3)) * 0.1 + [1, 2, 3], tf.zeros((5, 3))
    covariance = likelihood.correlation * np.outer(*[likelihood.stddev] * 2)
    assert_same(likelihood.distribution(outputs).covariance()[0], covariance, rtol=1e-4)
    for steps in (1, 2, 3):
        joint = stats.multivariate_normal([1, 2, 3][:steps], covariance[:steps, :steps])
        losses = np.sum(head.losses(y, outputs)[:, :steps], axis=1)
        assert_same(-losses, joint.logpdf(y[:, :steps]), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*has not seen any data")
@pytest.mark.parametrize(
    "make",
    [*FAMILIES, likelihoods.StudentT, likelihoods.Gaussian, likelihoods.GaussianMixture],
)
@pytest.mark.slow
def test_quantiles_are_those_of_the_mixture_of_draws(make):
    likelihood, levels = make(), (0.02, 0.5, 0.9)
    model = tfsvi.BayesianModel(mlp(likelihood.outputs_per_target, init_stddev=0.3), likelihood)
    predictor = tfsvi.Predictor(model, samples=8, quantiles=levels)
    found, (draws,) = predictor.predict(X[:3])["quantiles"], predictor.ensemble.distributions(X[:3])
    assert found.shape == (3, 1, 3)
    for (row, _, index), value in np.ndenumerate(found):
        below, up_to = (np.mean(draws.cdf(y)[row]) for y in (np.float32(value - 1), value))
        if make in (Poisson, NegativeBinomial):
            assert below < levels[index] <= up_to
        else:
            assert up_to == pytest.approx(levels[index], abs=2e-4)


@pytest.mark.slow
def test_quantiles_of_several_models_weigh_them_alike():
    models = [tfsvi.BayesianModel(mlp(init_stddev=1e-3), Gamma()) for _ in range(2)]
    models[1].network.layers[-1].bias.assign([3.0])
    means = [each.predict(X[:1], verbose=0)["mean"].item() for each in models]
    expected = optimize.brentq(lambda y: stats.expon(scale=means).cdf(y).mean() - 0.7, 0, 1e3)
    found = tfsvi.Predictor(models, quantiles=0.7).predict(X[:1])["quantiles"]
    assert found.item() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("level", [3, 1e6])
@pytest.mark.slow
def test_an_untrained_network_starts_at_the_level_of_its_targets(kind, level):
    model = eager(mlp(init_stddev=1e-3), kind())
    model.network.layers[-1].bias.assign([7.0])  # as an exposure would
    model.fit(X, y := np.round(level * Y / 10) + 1, epochs=0)
    assert model.predict(X, verbose=0)["mean"].mean() == pytest.approx(y.mean(), rel=0.01)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Poisson(), Y, "not a count.*exposure"),
        (NegativeBinomial(), -np.round(Y), "not a count"),
        (Gamma(), np.r_[[[0]], Y[1:]], "0.0 in row 0.*not above 0, as Gamma needs"),
        (LogNormal(), -Y, "not above 0"),
        (Censored(Gamma()), Y, "a lower and an upper bound"),
        (Censored(Gamma()), np.c_[Y + 1, Y], "lower bound first"),
        (Censored(Gamma()), np.c_[Y, Y * np.nan], "not NaN"),
        (Censored(Gamma()), np.zeros((40, 2)), "not above 0"),
        (Censored(Poisson()), np.c_[Y, Y * np.inf], "not a count"),
    ],
)
def test_impossible_targets_are_refused(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        eager(mlp(), likelihood).fit(X, y, verbose=0)


def test_other_mistakes_are_refused():
    with pytest.raises(TypeError, match="uncensored values"):
        Censored(Gamma)
    with pytest.raises(ValueError, match="single values"):
        tfsvi.BayesianModel(mlp(3), Censored(likelihoods.Categorical()))
    with pytest.raises(ValueError, match="needs 9 outputs for each target"):
        tfsvi.BayesianModel(mlp(3), likelihoods.GaussianMixture())
    with pytest.raises(ValueError, match="`quantiles` must be levels"):
        tfsvi.Predictor(tfsvi.BayesianModel(mlp(), Gamma()), quantiles=(5, 95))
    with pytest.raises(ValueError, match="needs a regression"):
        tfsvi.Predictor(tfsvi.BayesianModel(mlp(), likelihoods.Bernoulli()), quantiles=0.5)
    y = np.ma.masked_array(np.c_[Y, Y], np.tile([True, False], (40, 1)))
    with pytest.raises(ValueError, match="only a row's last targets"):
        eager(mlp(2), likelihoods.CorrelatedGaussian()).fit(X, y, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "y"),
    [
        (NegativeBinomial, np.round(Y)),
        (lambda: Censored(LogNormal()), np.c_[Y, Y + (Y > 10)]),
        (lambda: likelihoods.GaussianMixture(2), Y),
        (likelihoods.CorrelatedGaussian, np.c_[Y, -Y]),
    ],
)
def test_they_are_saved_whole(make, y, tmp_path):
    likelihood = make()
    width = 2 if make is likelihoods.CorrelatedGaussian else likelihood.outputs_per_target
    model = eager(mlp(width), likelihood)
    model.fit(X, y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(X, verbose=0), model.predict(X, verbose=0), 0, 0)
    assert loaded.evaluate(X, y, verbose=0) == model.evaluate(X, y, verbose=0)


@pytest.mark.slow
def test_the_calibration_curve_of_true_counts_is_the_diagonal():
    random, network = (
        np.random.default_rng(0),
        keras.Sequential([keras.Input((1,)), DenseFlipout(1)]),
    )
    network.layers[0].set_kernel_posterior(1.0, 0.01)
    x = random.uniform(-2, 2, (1000, 1))
    ax = tfsvi.plots.calibration(
        tfsvi.BayesianModel(network, Poisson()), x, random.poisson(np.exp(x))
    )
    promised, observed = ax.lines[-1].get_data()
    plt.close(ax.figure)
    assert_same(observed, promised, atol=0.045)
