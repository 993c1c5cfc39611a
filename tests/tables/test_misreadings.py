"""Calls that are refused change nothing, and targets are read as `fit` read them."""

import copy

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn.exceptions import NotFittedError

import tfsvi
from _tfsvi_light.command import main
from tests.helpers import assert_same, eager, mlp, regression_data
from tfsvi import Predictor, likelihoods
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = regression_data(400)
FRAME = pd.DataFrame(X, columns=[*"abc"]) * [1, 100, 1]
TARGETS = pd.DataFrame({"visits": np.random.default_rng(0).poisson(np.exp(X[:, 0])), "v": X[:, 1]})
PLACES = np.digitize(X[:, 0], [-0.5, 0.5])


def quick(kind=BayesianRegressor, **options):
    return kind(**{"random_state": 0, "steps": 600, "rank": 32, **options})


@pytest.fixture(scope="module")
def regressor():
    return quick().fit(FRAME, TARGETS)


@pytest.mark.parametrize(
    ("kind", "y"), [(BayesianRegressor, Y[:, 0]), (BayesianClassifier, PLACES)]
)
def test_a_refused_fit_leaves_an_estimator_as_it_was(kind, y):
    estimator, bad = quick(kind, steps=20), FRAME[[*"bca"]].assign(d=np.inf)
    with pytest.raises(ValueError, match="not a finite"):
        estimator.fit(bad, y)
    assert vars(estimator) == vars(quick(kind, steps=20))
    with pytest.raises(NotFittedError):
        estimator.predict(FRAME)
    before, answers = dict(vars(estimator.fit(FRAME, y))), estimator.predict(FRAME)
    for x, weights in ((bad, None), (FRAME[[*"bca"]], -1)):
        with pytest.raises(ValueError, match=r"not a finite|below 0"):
            estimator.fit(x, y, weights)
        assert vars(estimator).keys() == before.keys()
        assert all(value is before[name] for name, value in vars(estimator).items())
        assert_same(estimator.predict(FRAME), answers, 0, 0)


def test_a_table_of_targets_goes_by_its_names(regressor):
    def results(y):
        model = copy.deepcopy(regressor).model_
        model.update(FRAME[:20], y[:20])
        return [
            copy.deepcopy(regressor).update(FRAME[:20], y[:20]).predict(FRAME),
            regressor.score(FRAME, y),
            tfsvi.metrics.evaluate(model, FRAME, y)["rmse"],
            Predictor(model).calibrate(FRAME, y).predict(FRAME)["upper"],
        ]

    assert_same(results(TARGETS[["v", "visits"]]), results(TARGETS))
    with pytest.raises(ValueError, match="the columns that the model was fitted on"):
        regressor.update(FRAME, TARGETS[["v", "visits"]].rename(columns={"visits": "w"}))


def test_so_do_several_labels_and_a_table_of_weights():
    labels = (FRAME > 0).astype(int)
    classifier = quick(BayesianClassifier).fit(FRAME, labels)
    assert classifier.score(FRAME, labels[[*"cab"]]) == classifier.score(FRAME, labels) > 0.8
    updated = (copy.deepcopy(classifier).update(FRAME, y) for y in (labels, labels[[*"cab"]]))
    assert_same(*(each.predict_proba(FRAME) for each in updated))
    model, weights = eager(mlp(3), likelihoods.Bernoulli()), labels + np.arange(3)
    losses = [model.evaluate(X, labels, 400, 0, each) for each in (weights, weights[[*"cab"]])]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("classes", [[1, 2, 3], [-1.0, 0.0, 1.0], ["1", "2", "x"], ["a", "b", "c"]])
def test_a_model_that_knows_its_classes_takes_them(classes, tmp_path, capsys):
    y = np.array(classes)[PLACES]
    classifier, some = quick(BayesianClassifier).fit(X, y), PLACES < 2
    classifier.model_.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    accuracy = pytest.approx(classifier.score(X[some], y[some]))
    assert tfsvi.metrics.evaluate(model, X[some], y[some])["accuracy"] == accuracy
    sets = Predictor(model).calibrate(X[some], y[some]).predict(X)["prediction_set"]
    assert sets[some, PLACES[some]].mean() == pytest.approx(0.9, abs=0.02)
    stream = tf.data.Dataset.from_tensor_slices((X[some], y[some])).batch(64)
    assert_same(Predictor(model).calibrate(stream).predict(X)["prediction_set"], sets)
    with pytest.raises(ValueError, match="none of the model's classes"):
        tfsvi.metrics.evaluate(model, X[:2], [classes[0], "7"])

    np.save(tmp_path / "x.npy", X[some])
    np.save(tmp_path / "y.npy", y[some])
    names = "m.keras", "m.tflite", "x.npy", "y.npy"
    source, target, *data = (str(tmp_path / name) for name in names)
    assert main(["export", source, target, "--calibration-data", *data]) == 0, capsys.readouterr()
    found = tfsvi.export._litert.run((tmp_path / "m.tflite").read_bytes(), {"features": X}, None)
    assert np.mean(found["prediction_set"] == sets) > 0.99


def test_places_serve_only_where_no_class_is_a_number():
    words, numbers = (
        quick(BayesianClassifier).fit(X, y) for y in (np.array([*"abc"])[PLACES], PLACES + 1)
    )
    assert tfsvi.metrics.evaluate(words.model_, X, PLACES)["accuracy"] > 0.9
    with pytest.raises(ValueError, match="none of the model's classes"):
        tfsvi.metrics.evaluate(numbers.model_, X, PLACES)
    with pytest.raises(ValueError, match="has the classes"):
        Predictor([words.model_, numbers.model_])
    (model := numbers.model_).compile("adam", run_eagerly=True)
    options = {"num_examples": 400, "return_dict": True, "class_weight": {1: 0, 2: 0, 3: 1}}
    with pytest.raises(ValueError, match="is 0 for every row"):
        model.train_on_batch(X[PLACES < 2], PLACES[PLACES < 2] + 1, **options)


@pytest.mark.parametrize(
    ("label", "message"),
    [("", "is no label"), (" ", "is no label"), (None, "is no label"), ("a ", "only by spaces")],
)
def test_a_blank_label_is_no_class(label, message):
    with pytest.raises(ValueError, match=f"in row 399, which.*{message}"):
        quick(BayesianClassifier).fit(X, pd.Series([*"ab" * 199, "a", label]))


def test_intervals_keep_above_zero_for_each_target_that_does(regressor, tmp_path):
    intervals = regressor.predict_interval(FRAME)
    assert intervals[:, 0].min() == 0 > intervals[:, 1].min()
    regressor.model_.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    predictor = Predictor(model, quantiles=(0.05, 0.95)).calibrate(FRAME, TARGETS)
    path = tfsvi.export.tflite(predictor, tmp_path / "m.tflite").path
    outputs = tfsvi.export._litert.run(path.read_bytes(), {"features": np.float32(FRAME)}, None)
    assert_same(outputs["quantiles"], intervals, atol=0.02)
    assert outputs["lower"][:, 0].min() == 0 > outputs["lower"][:, 1].min()
    model.update(FRAME[:1], [[-1, 0]])
    assert Predictor(model, quantiles=[0.05]).predict(FRAME)["quantiles"][:, 0].min() < 0


def test_typed_numbers_and_polars_give_the_clean_tables_answers(regressor):
    typed = FRAME.astype(float).map(lambda x: str(x).replace(".", ","))
    clean = quick().fit(FRAME.astype(float), TARGETS).predict(FRAME.astype(float))
    assert_same((fitted := quick().fit(typed, TARGETS)).predict(typed), clean)
    arrow = pa.Table.from_pandas(typed[[*"cab"]])
    assert_same(fitted.model_.predict(arrow, verbose=0)["mean"], clean, atol=0.01)
    frame = FRAME.assign(town=np.array([*"xyz"])[PLACES])
    fitted = quick().fit(polars := pl.from_pandas(frame), pl.from_pandas(TARGETS))
    assert list(fitted.feature_names_in_) == list(frame)
    assert_same(fitted.predict(polars), quick().fit(frame, TARGETS).predict(frame))
    assert_same(fitted.model_.predict(polars, verbose=0)["mean"], fitted.predict(frame), atol=0.01)


def test_one_weight_stands_for_each_row():
    fits = (quick(steps=20).fit(X, Y, each) for each in (2, np.full(400, 2)))
    assert_same(*(each.predict(X) for each in fits))
    model = eager(mlp(), likelihoods.Gaussian(0.5, standardize=False))
    assert model.evaluate(X, Y, 400, 0, 2) == pytest.approx(2 * model.evaluate(X, Y, 400, 0))
