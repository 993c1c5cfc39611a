"""`hidden="auto"`."""

import itertools
import pickle

import keras
import numpy as np
import pytest

import tfsvi
from tests.helpers import assert_same
from tfsvi import likelihoods
from tfsvi._tables.fitting import Candidate, TableFit
from tfsvi._tables.ramps import Ramps, ramps_between_quantiles
from tfsvi._tables.recipe import Size
from tfsvi.export import _litert
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow


def tariff(rows, seed):
    """A price for each of 20 sizes, in no order, plus a slope. The noise is 0.1."""
    random, prices = np.random.default_rng(seed), np.random.default_rng(9).normal(size=20)
    sizes, other = random.integers(20, size=rows), random.normal(size=rows)
    return np.c_[sizes, other], prices[sizes] + other / 2 + random.normal(0, 0.1, rows)


(X, Y), (NEW, NEW_Y) = tariff(4000, 0), tariff(1000, 1)
OPTIONS = {"hidden": "auto", "random_state": 0, "steps": 3000}


@pytest.fixture(scope="module")
def regressor():
    return BayesianRegressor(**OPTIONS, rank=256).fit(X, Y)


def test_ramps_join_the_quantiles_and_stay_flat_outside():
    x = np.c_[np.linspace(-2, 2, 801), np.arange(801) % 2, np.zeros(801)]
    weights = ramps_between_quantiles(x, [0, 1, 2])
    (layer := Ramps(4)).build((None, 3))
    layer.set_weights(weights)
    rows = np.c_[[-9, -1.5, 0.25, 9], np.ones((4, 2))]
    knots = itertools.pairwise([-1.98, -1, 0, 1, 1.98])  # five rows short of each end
    ramps = [np.interp(rows[:, 0], ends, [-1, 1]) for ends in knots]
    assert_same(layer(rows), np.c_[rows, np.transpose(ramps)], atol=1e-6)
    assert ramps_between_quantiles(x, [1, 2]) is None


def test_a_jagged_column_gets_the_larger_network(regressor):
    assert regressor.hidden_ == (64, 64)
    assert np.std(regressor.predict(NEW) - NEW_Y) < 0.15
    low, high = regressor.predict_interval(NEW).T
    assert 0.86 < np.mean((low <= NEW_Y) & (high >= NEW_Y)) < 0.94


def test_it_is_still_unsure_where_the_ramps_are_flat(regressor):
    far = np.c_[np.full(100, 40), NEW[:100, 1]]
    assert regressor.novelty(far).min() > 0.99
    assert regressor.predict(far, return_std=True)[1].min() > 0.5


def test_its_pickle_model_and_file_give_its_answers(regressor, tmp_path):
    rows = np.float32(NEW[:50])
    mean = regressor.predict(rows)
    assert_same(pickle.loads(pickle.dumps(regressor)).predict(rows), mean)
    regressor.model_.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(rows, verbose=0)["mean"][:, 0], mean, atol=1e-3)
    report = tfsvi.export.tflite(tfsvi.Predictor(loaded), tmp_path / "model.tflite", batch_size=1)
    found = _litert.run((tmp_path / "model.tflite").read_bytes(), {"features": rows}, 1)
    assert_same(found["mean"][:, 0], mean, atol=1e-3)
    assert not report.obstacles["tflite_micro"]


def test_a_classifier_chooses_by_its_log_loss():
    classifier = BayesianClassifier(**OPTIONS, refine=False).fit(X, Y > 0)
    assert classifier.hidden_ == (64, 64)
    assert classifier.score(NEW, NEW_Y > 0) > 0.95


def test_a_line_with_censored_targets_keeps_the_small_network():
    y = X[:, 1] + np.random.default_rng(2).normal(size=len(X))
    bounds = np.c_[np.minimum(y, 1), np.where(y > 1, np.inf, y)]
    likelihood = likelihoods.Censored(likelihoods.Gaussian())
    regressor = BayesianRegressor(**OPTIONS, refine=False, likelihood=likelihood).fit(X, bounds)
    assert regressor.hidden_ == (50,)


def test_a_trial_is_never_judged_on_copies_of_its_own_rows():
    weights, y = np.random.default_rng(0).lognormal(0, 1.5, len(X)), Y[:, None]
    fit = TableFit(X, y, weights, None, y, width=1, steps=4, seed=0, verbose=0)
    candidate, trained, judged = Candidate(Size((50,)), likelihoods.Gaussian()), [], []
    fit.trained = lambda _, only: trained.append(fit.rows(candidate.likelihood).take(only))
    fit.chosen([candidate] * 2, lambda _, rows: judged.append(rows) or np.ones(len(rows.y)))
    is_held_out = np.isin(Y, judged[0].y)
    assert len(judged[0].y) > 800
    assert set(trained[0].y.flat) == set(Y[~is_held_out])
    assert judged[0].weights.sum() == pytest.approx(weights[is_held_out].sum())


def test_a_mistyped_size_is_refused():
    with pytest.raises(ValueError, match=r"""or "auto"\. Received: 'Auto'"""):
        BayesianRegressor(hidden="Auto").fit(X, Y)


def test_a_small_table_gets_the_default():
    options = {**OPTIONS, "steps": 100, "refine": False}
    fits = [BayesianRegressor(**options | x).fit(X[:300], Y[:300]) for x in ({}, {"hidden": 50})]
    assert_same(*(each.predict(NEW) for each in fits), 0, 0)
