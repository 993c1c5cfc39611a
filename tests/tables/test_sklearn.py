import functools
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from sklearn.utils.estimator_checks import check_estimator

import tfsvi
from tests.helpers import assert_same, classification_data, regression_data
from tfsvi._tables import workers
from tfsvi._training.compiled_loop import CompiledLoop
from tfsvi._training.trainer import Trainer
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = (each.astype("float64") for each in regression_data())
Y = Y[:, 0]
NAMES = np.array(["ash", "beech", "cedar"])[classification_data()[1]]


def regressor(**options):
    return BayesianRegressor(**{"random_state": 0, "steps": 1000, **options})


def classifier():
    return BayesianClassifier(random_state=0, steps=1000)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_scikit_learns_own_checks(make, monkeypatch):
    # They use many shapes of table, each too briefly for XLA to pay.
    monkeypatch.setattr(Trainer, "xla_for", lambda *_: False)
    monkeypatch.setattr(workers, "_twin", functools.cache(workers._Twin))
    check_estimator(make().set_params(steps=300), on_skip=None)


def test_the_defaults_are_accurate_and_calibrated_on_a_real_table():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    estimator = BayesianRegressor(random_state=0).fit(x[:250], y[:250])
    scores = tfsvi.metrics.evaluate(estimator.model_, x[250:], y[250:])
    linear = make_pipeline(RobustScaler(), BayesianRidge()).fit(x[:250], y[:250])
    assert scores["rmse"] < 1.05 * np.sqrt(np.mean((linear.predict(x[250:]) - y[250:]) ** 2))
    assert 0.84 < scores["coverage"] < 0.96


# A refinement's sums cancel, so float32 rounds them more.
ROUNDING = pytest.mark.parametrize(("refine", "rtol"), [(False, 1e-4), (True, 1e-3)])


@ROUNDING
def test_the_keras_model_gives_the_estimators_answers_after_saving_and_export(
    refine, rtol, tmp_path
):
    x = X * [1e-9, 1, 1e6] + [0, 100, 0]
    estimator = regressor(refine=refine).fit(x, Y)
    estimator.model_.save(tmp_path / "model.keras")
    predictor = tfsvi.Predictor(keras.saving.load_model(tmp_path / "model.keras"))
    outputs = {name: value.ravel() for name, value in predictor.predict(x).items()}
    expected = list(estimator.predict(x, return_std=True))
    assert_same([outputs["mean"], np.sqrt(outputs["variance"])], expected, rtol)
    for each in (predictor, tfsvi.Predictor(estimator.model_, method="moments")):
        report = tfsvi.export.tflite(each, tmp_path / "model.tflite", sample_inputs=x)
        assert max(report.errors.values()) < 10 * rtol


def test_string_labels():
    estimator = classifier().fit(X, NAMES)
    assert estimator.score(X, NAMES) > 0.9
    assert_same(estimator.model_.predict(X, verbose=0)["probabilities"], estimator.predict_proba(X))


@pytest.mark.parametrize(("scale", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e9), (1e-12, 1e-9)])
def test_the_targets_units_do_not_matter(scale, offset):
    y = np.round(Y * 2**16 / len(Y)) * len(Y) / 2**16  # which, like its mean, 1e9 does not round
    mean, stddev = regressor().fit(X, y).predict(X, return_std=True)
    ours, spread = regressor().fit(X, y * scale + offset).predict(X, return_std=True)
    assert_same([(ours - offset) / scale, spread / scale], [mean, stddev], rtol=0.01)


def test_a_model_that_float32_cannot_carry_is_refused():
    for x, y, name in [(X, Y + 1e9, "y"), (X + 1e9, Y, "X")]:
        with pytest.raises(ValueError, match=f"Column 0 of `{name}`.*float32 cannot carry"):
            _ = regressor().fit(x, y).model_


def test_constant_columns():
    x = np.column_stack([X[:, :2], np.full(96, 0.1)])
    estimator = regressor().fit(x, Y)
    assert estimator.score(x, Y) > 0.95
    # The data says nothing about another value there.
    assert estimator.predict([[0, 0, 9]], True)[1] > 2 * estimator.predict([[0, 0, 0.1]], True)[1]
    mean, stddev = regressor().fit(x, np.full(96, 1e-9)).predict(x, return_std=True)
    assert_same(mean, np.full(96, 1e-9), atol=0)
    assert stddev.max() < 1e-14


def test_reordered_columns_are_refused():
    frame = pd.DataFrame(X, columns=list("abc"))
    estimator = regressor().fit(frame, pd.Series(Y))
    assert_same(estimator.predict(frame), regressor().fit(X.tolist(), Y).predict(X))
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[list("bac")])


def test_a_grid_search_over_a_pipeline():
    # A refinement alone would fit these rows, whatever the steps.
    pipeline = make_pipeline(RobustScaler(), regressor().set_params(refine=False))
    search = GridSearchCV(pipeline, {"bayesianregressor__steps": [1, None]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"bayesianregressor__steps": None}
    assert search.best_estimator_.predict(X, return_std=True)[1].mean() == pytest.approx(0.5, 0.3)


def test_fits_share_one_compiled_model_and_nothing_else(monkeypatch):
    noise = tfsvi.likelihoods.HeteroscedasticStudentT(7)  # or a chance skew could change it
    expected = regressor(likelihood=noise).fit(X, Y).predict(X)
    monkeypatch.setattr(CompiledLoop, "_trace", lambda *_, **__: pytest.fail("compiled again"))

    def fit(rows):
        estimator = regressor(likelihood=noise, steps=1000 if rows == 96 else rows)
        return estimator.fit(X[:rows], Y[:rows]).predict(X)

    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(fit, [7, 50, 96, 65]))[2], expected, 0, 0)
    gc.collect()
    objects = len(gc.get_objects())
    for rows in range(30, 80):
        fit(rows)
    gc.collect()
    assert len(gc.get_objects()) < objects + 50


def test_the_progress_bar_and_bad_options(capsys):
    regressor().fit(X, Y)
    assert not capsys.readouterr().out
    regressor(verbose=True).fit(X, Y)
    assert "1000/1000" in capsys.readouterr().out
    for name, value in [("hidden", (50, 0)), ("hidden", "50"), ("steps", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}` must be an integer of at least 1"):
            regressor(**{name: value}).fit(X, Y)


def test_a_refit_replaces_the_model_and_a_pickle_holds_it():
    estimator = regressor().fit(X, Y)
    first = estimator.model_
    assert estimator.fit(X, -Y).model_ is not first
    assert_same(pickle.loads(pickle.dumps(estimator)).predict(X), estimator.predict(X), 0, 0)


@ROUNDING
@pytest.mark.parametrize("hidden", [(50,), (20, 20)])
def test_the_estimator_and_its_model_agree_and_take_columns_by_name(hidden, refine, rtol):
    frame = pd.DataFrame(X, columns=list("abc"))
    estimator = regressor(hidden=hidden, refine=refine).fit(frame, Y)
    outputs = tfsvi.Predictor(estimator.model_).predict(frame[list("cab")])
    expected = list(estimator.predict(frame, return_std=True))
    assert_same([outputs["mean"][:, 0], np.sqrt(outputs["variance"][:, 0])], expected, rtol)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, mean: random.poisson(0.1 * mean) * 10,
        lambda random, mean: random.exponential(mean),
        lambda random, mean: mean * random.lognormal(-0.5, 1, len(mean)),
    ],
)
def test_predict_is_the_mean_of_skewed_targets(draw):
    random = np.random.default_rng(5)
    x = random.normal(size=(3000, 3))
    y = draw(random, mean := np.exp(0.4 * x[:, 0]))
    estimator = regressor(steps=4000).fit(x, y)
    predicted = estimator.predict(x)
    assert predicted.mean() == pytest.approx(y.mean(), rel=0.03)
    assert np.corrcoef(predicted, mean)[0, 1] > 0.85
    copy = pickle.loads(pickle.dumps(estimator))
    assert_same(
        copy.model_.predict(x[:9], verbose=0)["variance"][:, 0] ** 0.5,
        estimator.predict(x[:9], True)[1],
        1e-4,
    )


def test_predict_is_the_mean_where_skews_of_both_signs_cancel():
    random = np.random.default_rng(5)
    x = random.normal(size=(3000, 3))
    chance = 1 / (1 + np.exp(-2 * x[:, 0]))
    predicted = regressor(steps=4000).fit(x, random.random(3000) < chance).predict(x)
    assert np.sqrt(np.mean((predicted - chance) ** 2)) < 0.05


def test_a_few_wild_targets_still_do_not_move_the_fit():
    y = Y + 100 * (np.arange(96) < 2)
    assert np.median(np.abs(regressor().fit(X, y).predict(X) - Y)) < 0.6


def test_an_estimator_without_a_model_can_be_listed_and_displayed():
    estimator = regressor().fit(X + np.array([1.7e12, 0, 0]), Y)
    assert "predict" in dir(estimator)
    assert not hasattr(estimator, "model_")
    assert "BayesianRegressor" in estimator._repr_html_()


def test_the_regressor_is_unsure_in_a_gap_until_update_fills_it():
    x = np.random.default_rng(0).uniform(-2, 2, (300, 1))
    y, in_gap = np.sin(3 * x[:, 0]) + 0.05 * regression_data(300)[0][:, 1], np.abs(x[:, 0]) < 0.8
    estimator, grid = regressor().fit(x[~in_gap], y[~in_gap]), np.linspace(-0.6, 0.6, 9)[:, None]
    mean, stddev = estimator.predict(grid, return_std=True)
    assert np.abs((mean - np.sin(3 * grid[:, 0])) / stddev).max() < 2.5
    assert estimator.novelty(grid).min() > 0.95
    mean, after = estimator.update(x[in_gap], y[in_gap]).predict(grid, return_std=True)
    assert_same(mean, np.sin(3 * grid[:, 0]), atol=0.06)
    assert after.max() < 0.08 < stddev.min()
    assert np.median(estimator.novelty(grid)) < 0.8
    assert_same(estimator.model_.predict(grid, verbose=0)["mean"][:, 0], mean, atol=1e-3)


def test_six_exact_rows_are_interpolated_and_float32_counts_what_it_cannot_resolve():
    x, grid = np.linspace(0, 1, 6)[:, None], np.linspace(0.05, 0.95, 50)[:, None]
    estimator = regressor(noise=0).fit(x, np.sin(5 * x[:, 0]))
    mean, stddev = estimator.predict(x, return_std=True, include_noise=False)
    assert_same([mean, stddev], [np.sin(5 * x[:, 0]), np.zeros(6)], atol=3e-4)
    assert estimator.score(grid, np.sin(5 * grid[:, 0])) > 0.98
    estimator.update(grid[::2], np.sin(5 * grid[::2, 0]))
    mean, stddev = estimator.predict(grid, return_std=True)
    rounded = {k: v.ravel() for k, v in estimator.model_.predict(grid, verbose=0).items()}
    assert (np.abs(rounded["mean"] - mean) < np.sqrt(rounded["variance"])).all()
    assert (0.9 * stddev < np.sqrt(rounded["variance"])).all()
    assert rounded["variance"].max() < 0.02**2


def test_a_peak_that_few_exact_rows_crowd_around_is_not_carried_into_the_rest_of_the_domain():
    def peak(x):
        return np.exp(-4 * np.sum((x - 0.5) ** 2, axis=1))

    random = np.random.default_rng(0)
    near = 0.5 + np.geomspace(0.01, 0.15, 30)[:, None] * random.normal(size=(30, 5))
    x, anywhere = np.r_[random.random((10, 5)), near], random.random((500, 5))
    estimator = regressor(noise=0, steps=4000).fit(x, peak(x))
    assert estimator.score(anywhere, peak(anywhere)) > 0.7


def test_the_second_fit_of_skewed_targets_keeps_its_noise_in_bounds_beside_many_columns():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 200))
    y = np.exp(x[:, 0] + random.normal(size=400))
    estimator = regressor(refine=False, steps=4000).fit(x, y)
    assert isinstance(estimator.likelihood_, tfsvi.likelihoods.HeteroscedasticGaussian)
    assert np.median(estimator.predict(x, return_std=True)[1]) < 1.5 * y.std()


def test_a_fixed_noise_is_the_only_noise():
    estimator = regressor(noise=[0.5, 2]).fit(X, np.c_[Y, -Y])
    whole, part = (estimator.predict(X, True, include_noise=each)[1] for each in (True, False))
    assert_same(np.sqrt(whole**2 - part**2), np.tile([0.5, 2], (96, 1)))
    for noise in (-1, [1, 2, 3], "small"):
        with pytest.raises(ValueError, match="`noise`"):
            regressor(noise=noise).fit(X, np.c_[Y, -Y])


def test_update_and_novelty_say_what_they_need():
    with pytest.raises(ValueError, match="`novelty` needs a refined estimator"):
        regressor(refine=False).fit(X, Y).novelty(X)
    with pytest.raises(ValueError, match="label 'oak', which `fit` never saw"):
        classifier().fit(X, NAMES).update(X[:2], ["ash", "oak"])


class Narrow(BayesianRegressor):
    def __init__(self, width=8):
        super().__init__(width, steps=100)
        self.width = width


def test_a_subclass_with_its_own_arguments_pickles():
    assert pickle.loads(pickle.dumps(Narrow(4))).hidden == 4


def test_nothing_jumps_with_the_width():
    x, y = regression_data(1200)
    widths = [regressor(hidden=each, refine=False).fit(x[:200], y[:200, 0]) for each in (100, 101)]
    (mean, stddev), (other, its_stddev) = (each.predict(x[200:], True) for each in widths)
    assert np.std(mean - other) < 0.2 * stddev.mean()
    assert its_stddev.mean() == pytest.approx(stddev.mean(), rel=0.05)


def test_a_deep_estimator_is_steered_and_pickles():
    x, y = regression_data(1200)
    estimator = regressor(hidden=(64, 64)).fit(x[:200], y[:200, 0])
    assert len(estimator.model_.state.history.held_out) == 40
    mean, stddev = pickle.loads(pickle.dumps(estimator)).predict(x[200:], return_std=True)
    assert np.sqrt(np.mean((mean - y[200:, 0]) ** 2)) < 0.62  # the noise is 0.5
    assert 0.84 < np.mean(np.abs(mean - y[200:, 0]) < 1.645 * stddev) < 0.96
    assert estimator.model_.alpha == "auto"
