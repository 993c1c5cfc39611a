"""A learned constant noise that `refine` lets vary from row to row."""

import pickle

import keras
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from tests.helpers import assert_same, compiled, mlp, refinement_of, untrained
from tests.refinement.models import untraced
from tfsvi.likelihoods import Gaussian, StudentT


def stddev(x):
    return 0.5 * np.exp(0.7 * x[..., 1:2])


def rows(count, seed=0, stddev=stddev):
    random = np.random.default_rng(seed)
    x = random.uniform(-1.5, 1.5, (count, 3)).astype("float32")
    return x, 2 * x[:, :1] + stddev(x) * random.normal(size=(count, 1))


def refined(x, y, likelihood=None, network=None):
    model = compiled(network or mlp(y.shape[-1]), likelihood, rate=0.03)
    model.fit(x, y, steps_per_epoch=150, verbose=0)
    return model, model.refine(x, y, rank=128)


X, Y = rows(1000)
X_NEW, Y_NEW = rows(2000, seed=1)


@pytest.fixture(scope="module")
def varying():
    keras.utils.set_random_seed(0)
    return refined(X, Y)


@pytest.mark.slow
def test_intervals_hold_their_level_where_the_noise_is_low_and_where_it_is_high(varying):
    model, report = varying
    found = np.sqrt(model.predict(X_NEW, verbose=0)["aleatoric_variance"])
    expected = stddev(X_NEW)
    assert np.std(np.log(found / expected)) < 0.3 * np.std(np.log(expected))
    for part in (X_NEW[:, 1] < -0.5, X_NEW[:, 1] > 0.5):
        assert (
            0.85
            < tfsvi.metrics.evaluate(untraced(model), X_NEW[part], Y_NEW[part])["coverage"]
            < 0.97
        )
    assert np.divide(*report.noise_range) == pytest.approx(found.min() / found.max(), rel=1e-3)
    assert "noise by row" in str(report)
    far = np.sqrt(model.predict(100 * X_NEW, verbose=0)["aleatoric_variance"])
    assert found.min() * 0.999 < far.min() <= far.max() < found.max() * 1.001


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", [Gaussian, StudentT])
def test_noise_that_does_not_vary_stays_nearly_constant_although_it_has_outliers(likelihood):
    x, y = rows(400, stddev=lambda x: np.where(np.arange(400)[:, None] % 50, 0.5, 3.0))
    model, plain = refined(x, y, likelihood())
    for report in (plain, model.refine(x, y, rank=128, sample_weight=np.full(400, 50))):
        assert report.noise_range == pytest.approx((1, 1), abs=0.15)


@pytest.mark.slow
def test_a_quiet_place_keeps_room_for_its_rare_large_errors():
    def mostly_zeros(x, seed):
        random = np.random.default_rng(seed)
        is_paid = random.random((len(x), 1)) < scipy.special.expit(2 * x[:, :1] - 2)
        return is_paid * random.gamma(2, size=(len(x), 1))

    model, report = refined(X, mostly_zeros(X, 0))
    assert report.noise_range[0] == pytest.approx(0.5)
    quiet = X_NEW[X_NEW[:, 0] < -0.5]
    outputs = model.predict(quiet, verbose=0)
    assert np.mean((mostly_zeros(quiet, 1) - outputs["mean"]) ** 2 / outputs["variance"]) < 1.2


@pytest.mark.slow
def test_a_trend_toward_less_noise_stops_with_the_rows(varying):
    usual = np.median(varying[0].predict(X, verbose=0)["aleatoric_variance"])
    outputs = varying[0].predict(np.float32([[0, -1.2, 0], [0, -4, 0]]), verbose=0)
    inside, outside = outputs["aleatoric_variance"][:, 0] / usual
    assert inside < 0.35
    assert outside == pytest.approx(1, rel=0.25)


@pytest.mark.slow
def test_a_given_noise_stays_as_it_was_given():
    model = untrained(mlp(), 0.7)
    model.refine(X, Y, rank=128)
    assert_same(model.predict(X, verbose=0)["aleatoric_variance"], np.full(Y.shape, 0.49))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_every_answer_has_the_same_noise(varying, method):
    predictor, x = untraced(varying[0], method=method, quantiles=[0.95]), X_NEW[:20]
    outputs = predictor.predict(x)
    expected = varying[0].predict(x, verbose=0)["aleatoric_variance"]
    assert_same(outputs["aleatoric_variance"], expected)
    assert_same(predictor.distribution(x).variance(), outputs["variance"], rtol=1e-3)
    upper = outputs["mean"] + scipy.stats.norm.ppf(0.95) * np.sqrt(outputs["variance"])
    assert_same(outputs["quantiles"][..., 0], upper, atol=1e-3)
    assert predictor.draws(x).shape[1:] == (20, 1)


@pytest.mark.slow
@pytest.mark.parametrize("targets", [2, 10])
def test_each_target_has_a_pattern_of_its_own(targets):
    others = X[:, 2:] + 0.5 * np.random.default_rng(2).normal(size=(1000, targets - 1))
    model, _ = refined(X, np.hstack([others, Y]))
    noises = model.predict(X_NEW, verbose=0)["aleatoric_variance"]
    assert np.log(noises[:, :-1]).std(axis=0).max() < 0.1 * np.log(noises[:, -1]).std()
    assert np.corrcoef(np.log(noises[:, -1]), X_NEW[:, 1])[0, 1] > 0.85


@pytest.mark.slow
def test_each_position_of_a_sequence_has_its_own_noise():
    network = keras.Sequential([keras.Input((None, 3)), *mlp().layers])
    model, _ = refined(X.reshape(-1, 4, 3), Y.reshape(-1, 4, 1), network=network)
    noises = model.predict(X_NEW.reshape(-1, 5, 3), verbose=0)["aleatoric_variance"]
    assert np.corrcoef(np.log(noises).ravel(), X_NEW[:, 1])[0, 1] > 0.85


@pytest.mark.slow
def test_it_outlasts_saving_updating_and_export(varying, tmp_path):
    x, path = X_NEW[:50], tmp_path / "model.tflite"
    expected = varying[0].predict(x, verbose=0)
    model = pickle.loads(pickle.dumps(varying[0]))
    tfsvi.export.tflite(tfsvi.Predictor(model), path)
    assert_same(Interpreter(str(path)).get_signature_runner()(features=x), expected, 1e-3, 1e-3)
    model.update(X[:3] + 20, Y[:3])
    assert refinement_of(model).patches[0]
    found = model.predict(x, verbose=0)["aleatoric_variance"]
    assert_same(found, expected["aleatoric_variance"], rtol=1e-3)
