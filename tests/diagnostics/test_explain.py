"""`explain`, against exact Shapley values and a known truth, and scikit-learn's own inspection."""

import itertools
import sys

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import shap
from sklearn import inspection

import tfsvi
from tests.helpers import assert_same, mlp, regression_data, untrained
from tfsvi._diagnostics.shapley import shapley_values
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, Categorical, Gaussian
from tfsvi.sklearn import BayesianClassifier

X, _ = regression_data(20)


@pytest.fixture(autouse=True)
def _figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def total(explanation):
    return explanation.base_values + explanation.values.sum(axis=1)


def strongest(explanation):
    return explanation.feature_names[np.abs(explanation.values).mean(axis=0).argmax()]


def by_every_order(function, row, background):
    values, orders = np.zeros(len(row)), list(itertools.permutations(range(len(row))))
    for order in orders:
        mixed = background.copy()
        for column in order:
            before = function([mixed]).mean()
            mixed[:, column] = row[column]
            values[column] += function([mixed]).mean() - before
    return values / len(orders)


@pytest.mark.parametrize(("triple", "orders", "tolerance"), [(0, 20, 1e-12), (1, 4000, 0.01)])
def test_values_are_exact_for_pairs_and_converge_for_more(triple, orders, tolerance):
    def function(inputs):
        a, b, c, _ = inputs[0].T
        return (np.sin(a) + a * b + triple * a * b * c)[:, None]

    random = np.random.default_rng(0)
    rows, background = random.normal(size=(1, 4)), random.normal(size=(20, 4))
    values, _ = shapley_values(function, [rows], [background], orders, random)
    assert_same(values[0, :, 0], by_every_order(function, rows[0], background), 0, tolerance)


def test_a_sample_of_a_large_background_keeps_its_mean():
    random = np.random.default_rng(0)
    background = random.normal(size=(2000, 1))
    _, base = shapley_values(lambda x: x[0], [background[:1]], [background], 100, random)
    assert abs(base[0] - background.mean()) < 0.01  # a plain sample's error is 0.1


@pytest.mark.slow
def test_it_finds_what_drives_the_mean_the_noise_and_the_novelty(houses):
    frame, _, estimator = houses
    rows, predictor = frame[:8], tfsvi.Predictor(estimator.model_)
    mean, stddev = (tfsvi.explain(predictor, rows, frame, x) for x in ("mean", "stddev"))
    assert (strongest(mean), strongest(stddev)) == ("size", "age")
    assert mean.feature_names == list(frame)
    assert_same([total(mean), total(stddev)], [*estimator.predict(rows, True)], atol=1e-4)

    odd = frame[:1].assign(rooms=40)
    answers = {
        "novelty": estimator.novelty(odd),
        "epistemic_stddev": estimator.predict(odd, True, include_noise=False)[1],
    }
    for output, answer in answers.items():
        explanation = tfsvi.explain(estimator, odd[list(frame)[::-1]], frame, output)
        assert strongest(explanation) == "rooms"
        assert_same(total(explanation), answer, atol=1e-3)


@pytest.mark.slow
def test_shaps_plots_show_the_cells(houses):
    frame, _, estimator = houses
    rows = frame[:6].assign(zip="90210", sold="2023-03-30", town=["Oslo", None] * 3)
    explanation = tfsvi.explain(estimator, rows, background=frame[:5], orders=5)
    for plot in (shap.plots.waterfall, shap.plots.bar):
        plt.figure()
        plot(explanation[0], show=False)
        labels = {each.get_text() for each in plt.gcf().axes[0].get_yticklabels()}
        assert labels >= {"'90210' = zip", "'2023-03-30' = sold", "'Oslo' = town"}
    plt.figure()
    axes = shap.plots.beeswarm(explanation, show=False)
    assert axes.get_yticklabels()[-1].get_text() == strongest(explanation)
    shap.plots.scatter(explanation[:, "town"], show=False)


@pytest.mark.slow
def test_it_repeats_whatever_the_other_rows_and_leaves_numpys_seed(regressor):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    both, alone = (tfsvi.explain(regressor, rows, X, orders=20) for rows in (X[:2], X[1:2]))
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
    assert_same(both.values[1:], alone.values)
    assert (tfsvi.explain(regressor, X[:2], X, orders=20, seed=1).values != both.values).any()
    assert both.feature_names == ["x[0]", "x[1]", "x[2]"]
    assert_same(total(both), regressor.predict(X[:2])["mean"], atol=1e-5)
    assert_same(both.base_values[0], regressor.predict(X)["mean"].mean(axis=0), atol=1e-5)


@pytest.mark.slow
def test_several_inputs_and_heads():
    inputs = {
        "item": keras.Input((), dtype="int32", name="item"),
        "past": keras.Input((2, 2), name="past"),
    }
    parts = keras.layers.Embedding(5, 2)(inputs["item"]), keras.layers.Flatten()(inputs["past"])
    hidden = keras.layers.Concatenate()(parts)
    sizes = {"price": 1, "kind": 3, "tags": 2}
    network = keras.Model(inputs, {name: DenseFlipout(n)(hidden) for name, n in sizes.items()})
    heads = {"price": Gaussian(1, standardize=False), "kind": Categorical(), "tags": Bernoulli()}
    predictor = tfsvi.Predictor(tfsvi.BayesianModel(network, heads), samples=4)
    x = {"item": np.arange(5), "past": X.ravel()[:20].reshape(5, 2, 2)}
    outputs = predictor.predict(x)

    price = tfsvi.explain(predictor, x, x, "price_stddev", orders=5)
    assert price.feature_names[:3] == ["item", "past[0, 0]", "past[0, 1]"]
    assert_same(total(price), np.sqrt(outputs["price_variance"][:, 0]))
    assert_same(total(tfsvi.explain(predictor["kind"], x, x)), outputs["kind_probabilities"])
    tags = tfsvi.explain(predictor, x, x, "tags_probabilities", orders=5)
    assert_same(total(tags), outputs["tags_probabilities"][..., 1])
    with pytest.raises(ValueError, match=r"one of .*'price_mean'.*Received: 'mean'"):
        tfsvi.explain(predictor, x, x)


def test_a_frame_names_the_columns_of_a_model_that_knows_none():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    found = tfsvi.explain(untrained(mlp()), frame[:1], frame[["c", "b", "a"]][:1], orders=1)
    assert found.feature_names == ["a", "b", "c"]
    assert_same(found.values, np.zeros((1, 3)))
    lone = frame[["b"]]
    assert tfsvi.explain(untrained(mlp(features=1)), lone[:1], lone).feature_names == ["b"]


@pytest.mark.slow
def test_a_predictor_with_quantiles_explains_its_own_answers():
    predictor = tfsvi.Predictor(untrained(mlp()), samples=8, quantiles=[0.1, 0.9])
    outputs = predictor.predict(X[:2])
    for name in ("mean", "quantiles"):
        explanation = tfsvi.explain(predictor, X[:2], X[:4], name, orders=4)
        assert_same(total(explanation), outputs[name][:, 0])


def test_what_cannot_be_explained_is_refused(regressor, monkeypatch):
    with pytest.raises(ValueError, match="Only a refined model has `novelty`"):
        tfsvi.explain(regressor, X, X, "novelty")
    with pytest.raises(ValueError, match=r"`background` has shape \(20, 2\)"):
        tfsvi.explain(regressor, X, X[:, :2])
    with pytest.raises(ValueError, match="no finite mean for `background`"):
        tfsvi.explain(regressor, X[:1], 1e30 * X, orders=1)
    with pytest.raises(ValueError, match="784 values in a row"):
        tfsvi.explain(untrained(mlp(features=784)), np.ones((1, 784)), np.ones((1, 784)))
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ModuleNotFoundError, match="`explain` extra"):
        tfsvi.explain(regressor, X, X)


@pytest.mark.slow
def test_scikit_learns_inspection_takes_raw_frames(houses):
    frame, y, estimator = houses
    rows = frame[:200]
    found = inspection.permutation_importance(estimator, rows, y[:200], n_repeats=1, random_state=0)
    assert list(frame.columns[np.argsort(-found.importances_mean)[:2]]) == ["size", "town"]
    line = inspection.partial_dependence(estimator, rows, ["size"], grid_resolution=2)
    assert np.diff(line["average"][0]) / np.diff(line["grid_values"][0]) == pytest.approx(3, 0.1)

    # scikit-learn makes a column's grid only of floats or categories, without empty cells.
    rows = rows.fillna({"town": "unknown"}).astype({"rooms": float})
    display = inspection.PartialDependenceDisplay.from_estimator(
        estimator, rows, ["town", "rooms"], categorical_features=["town"], grid_resolution=3
    )
    (bergen, oslo, _), rooms = (each["average"][0] for each in display.pd_results)
    assert oslo - bergen == pytest.approx(2, abs=0.3)
    assert rooms[-1] - rooms[0] == pytest.approx(1.6, abs=0.4)


@pytest.mark.slow
def test_a_classifiers_explanation_has_its_classes(houses):
    frame, y, _ = houses
    estimator = BayesianClassifier(random_state=0, steps=200, refine=False)
    estimator.fit(frame, np.where(y > 2, "dear", "cheap"))
    explanation = tfsvi.explain(estimator, frame[:4], frame, orders=10)
    assert strongest(explanation[:, :, "dear"]) == "size"
    assert_same(total(explanation), estimator.predict_proba(frame[:4]), atol=1e-5)
