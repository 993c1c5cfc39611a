import math

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats

import tfsvi
from tests.helpers import assert_same, mlp, untrained
from tests.online.streams import NOISE, classifier, coverage, mean_error, online, regressor, rows
from tfsvi import likelihoods
from tfsvi._prediction import chunks

pytestmark = pytest.mark.slow


def test_without_forgetting_the_state_is_the_closed_form_posterior():
    exact = tfsvi.OnlinePredictor(regressor(), *rows(100, 0), memory=math.inf, learn_noise=False)
    (x, y), learner = rows(61, 1), exact.ensemble.learner
    state = exact.replay(x[:-1], y[:-1] + 0.3)["next_state"]

    readings, unit = chunks.predict(exact.ensemble, x), learner.units[0]
    features = np.float64(learner.features(readings["hidden"]))[:, 1:]  # without the passing offset
    errors = np.float64(y + 0.3 - readings["mean"])[:-1, 0] / unit
    noise, seen = np.diag(readings["variance"][:-1, 0] / unit**2), features[:-1]
    found, shifts = learner.unpacked(state), [0.0]
    evidences = [scipy.stats.multivariate_normal(cov=noise).logpdf(errors)]
    for at, rates in enumerate(learner.rates):
        precision = np.eye(seen.shape[1]) / rates.variance + seen.T @ np.linalg.solve(noise, seen)
        mean = np.linalg.solve(precision, seen.T @ np.linalg.solve(noise, errors))
        assert_same(found.means[0, at, 1:], mean, atol=1e-5)
        assert_same(found.covariances[0, at, 1:, 1:], np.linalg.inv(precision), atol=1e-5)
        marginal = scipy.stats.multivariate_normal(cov=noise + rates.variance * seen @ seen.T)
        evidences, shifts = [*evidences, marginal.logpdf(errors)], [*shifts, features[-1] @ mean]
    average = readings["mean"][-1:] + unit * scipy.special.softmax(evidences) @ shifts
    assert_same(exact.predict(x[-1:], state)["mean"], average, atol=1e-5)


@pytest.mark.parametrize("predictor", [regressor, classifier])
def test_a_state_of_zeros_gives_the_calibrated_predictor(predictor):
    x, _ = rows(200, 1)
    expected = predictor().calibrate(*rows(1000, 0, predictor())).predict(x)
    outputs = online(predictor).predict(x, np.zeros((200, online(predictor).state_size)))
    assert_same({name: outputs[name] for name in expected}, expected, atol=2e-4)
    assert outputs["next_state"].nbytes / 200 < 2000


@pytest.mark.parametrize("predictor", [regressor, classifier])
def test_a_replay_is_a_loop_and_a_target_changes_only_its_own_next_state(predictor):
    (x, y), own, states = rows(12, 1, predictor()), online(predictor), [None]
    for row in range(12):
        states.append(own.predict(x[[row]], states[-1], y[[row]])["next_state"])
    states = np.concatenate([0 * states[1], *states[1:]])
    at_once = own.predict(x, states[:-1], y)
    assert_same(at_once.pop("next_state"), states[1:], atol=1e-5)
    assert_same(own.replay(x, y), at_once | {"next_state": states[-1:]}, atol=1e-5)
    unlabelled = own.predict(x, states[:-1])
    assert_same({name: unlabelled[name] for name in at_once}, at_once, rtol=0, atol=0)


def test_a_late_label_teaches_what_a_prompt_one_does():
    x, y = rows(40, 1)
    twice = np.stack([np.nan * y, y + 1], axis=1).reshape(-1, 1)
    late, prompt = online().replay(x.repeat(2, axis=0), twice), online().replay(x, y + 1)
    for name in ("mean", "variance", "upper"):
        assert_same(late[name][::2], prompt[name])


@pytest.mark.parametrize("shift", [3, -1000])
def test_it_learns_a_shift_that_its_rows_never_showed(shift):
    x, y = rows(600, 1)
    y[100:] += shift * NOISE
    outputs = online().replay(x, y)
    assert mean_error(outputs["next_state"], shift * NOISE) < 0.4 + abs(shift) / 100
    assert np.std((outputs["mean"] - y)[300:]) < (1.2 + abs(shift) / 100) * NOISE
    assert 0.87 <= coverage(outputs, y) <= 0.93


def test_it_learns_a_new_slope_and_a_new_noise():
    (x, y), before = rows(1000, 1), regressor().predict(rows(1000, 1)[0])["mean"]
    outputs = online().replay(x, y := -2 * before + 3 * (y - before))
    assert np.mean((outputs["mean"] + 2 * before)[500:] ** 2) < 0.2 * np.mean((3 * before) ** 2)
    assert outputs["aleatoric_variance"][500:].mean() == pytest.approx((3 * NOISE) ** 2, rel=0.15)
    assert 0.87 <= coverage(outputs, y) <= 0.93


def test_while_nothing_moves_it_stays_with_the_predictor():
    x, y = rows(1000, 1)
    outputs, frozen = online().replay(x, y), regressor().predict(x)
    assert np.mean((outputs["mean"] - y) ** 2) < 1.02 * np.mean((frozen["mean"] - y) ** 2)
    assert outputs["variance"].mean() == pytest.approx(frozen["variance"].mean(), rel=0.05)


def test_ten_outcomes_personalise_it():
    (x, y), users = rows(1200, 1), np.tile(np.arange(100), 12)  # whose rows take turns
    offsets = np.random.default_rng(0).normal(0, 3 * NOISE, (100, 1))
    y, known = y + offsets[users], users < 50
    own = tfsvi.OnlinePredictor(regressor(), x[known], y[known], groups=users[known])
    state, found = None, []
    for xs, ys in zip(x[~known].reshape(12, 50, 3), y[~known].reshape(12, 50, 1), strict=True):
        outputs = own.predict(xs, state, ys)
        state, found = outputs["next_state"], [*found, (outputs, ys)]
    assert np.mean([(own["mean"] - ys) ** 2 for own, ys in found[10:]]) < 2 * NOISE**2
    assert 0.8 < coverage(*found[0]) < 0.98  # before any outcome
    assert 0.86 < np.mean([coverage(*each) for each in found[1:]]) < 0.94


def test_a_classifier_learns_that_two_classes_have_swapped():
    x, y = rows(800, 1, classifier())
    outputs = online(classifier).replay(x, swapped := np.array([1, 0, 2])[y])
    frozen, late = classifier().predict(x)["probabilities"], np.arange(400, 800)
    best, stale = (-np.log(frozen[late, labels[late]]).mean() for labels in (y, swapped))
    assert -np.log(outputs["probabilities"][late, swapped[late]]).mean() < best + (stale - best) / 5
    assert 0.87 <= coverage(outputs, swapped) <= 0.93
    assert_same(outputs["action"], outputs["probabilities"].argmax(axis=1))


@pytest.mark.parametrize(
    ("make", "outputs"),
    [
        (lambda: likelihoods.Poisson(standardize=False), 1),
        (lambda: likelihoods.Hurdle(likelihoods.Gamma(standardize=False)), 2),
        (lambda: likelihoods.Beta(standardize=False), 1),
        (lambda: likelihoods.HeteroscedasticStudentT(standardize=False), 4),
    ],
    ids=["counts", "zeros", "fractions", "two targets"],
)
def test_other_likelihoods_follow_a_shift_of_their_link(make, outputs):
    def predictor(shift):
        layers = [*mlp(outputs, init_stddev=0.01).layers, keras.layers.Rescaling(0.5, shift)]
        network = keras.Sequential([keras.Input((3,)), *layers])
        model = tfsvi.BayesianModel(network, make(), alpha=1.0, refine=False)
        return tfsvi.Predictor(model, quantiles=[0.9], samples=4)

    before, after, (x, _) = (
        predictor(0.0),
        predictor(1.5 * (np.arange(outputs) == 0)),
        rows(1200, 1),
    )
    y = np.concatenate(
        [before.distribution(x[:200]).sample(), after.distribution(x[200:]).sample()]
    )
    found, truth = (
        tfsvi.OnlinePredictor(before, x[:200], y[:200]).replay(x[200:], y[200:]),
        after.predict(x[200:]),
    )
    assert np.all(
        abs((found["mean"] - truth["mean"])[200:].mean(0)) < 0.1 * truth["variance"].mean(0) ** 0.5
    )
    assert_same(
        np.median(found["aleatoric_variance"] / truth["variance"], 0), np.ones(y.shape[1]), rtol=0.3
    )
    assert 0.87 <= coverage(found, y[200:]) <= 0.93
    errors = [y[400:] - each["quantiles"][200:, :, 0] for each in (found, truth)]
    pinball, best = (np.maximum(0.9 * each, -0.1 * each).mean() for each in errors)
    assert pinball < 1.1 * best
    assert (
        found["lower"].min()
        >= before.ensemble.head(before.ensemble.snapshots[0].signature).support.low
    )


def test_a_missing_target_leaves_the_others_to_learn():
    x, _ = rows(300, 1)
    predictor = tfsvi.Predictor(untrained(mlp(2, init_stddev=0.01)))
    y = predictor.distribution(x).sample().numpy()
    own = tfsvi.OnlinePredictor(predictor, x[:100], y[:100])
    shifts = (
        own.replay(x[100:], np.add(y[100:], [2, np.nan]))["mean"]
        - predictor.predict(x[100:])["mean"]
    )
    assert shifts[100:, 0].mean() == pytest.approx(2, abs=0.1)
    assert not shifts[:, 1].any()
