"""The README's example and the scripts in `examples/`, run as a user would."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.docs.snippets import snippets_of
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def run(name):
    return runpy.run_path(ROOT / "examples" / name)


def test_the_readme():
    (code,) = snippets_of("README.md")
    exec(code, names := {})
    assert names["model"].likelihood.stddev == pytest.approx(0.1, rel=0.25)
    near, far = np.sqrt(names["outputs"]["variance"][:, 0])
    assert near < 0.15 < 0.5 < far
    assert list(names["outputs"]["novelty"] > 0.95) == [False, True]
    assert Path("model.tflite").is_file()


def test_the_tutorial():
    Path("examples").symlink_to(ROOT / "examples")
    names = run("demo.py")
    assert 0.83 < names["scores"]["coverage"] < 0.97
    assert names["scores"]["rmse"] < names["y_test"].std() / 2

    familiar, in_centimetres, new_species = (
        np.mean(names["predictor"].predict(names[rows])["novelty"] > 0.95)
        for rows in ("x_test", "in_centimetres", "new_species")
    )
    assert familiar < 0.15 < 0.95 < min(in_centimetres, new_species)

    cells = ["Gentoo", "Biscoe", pd.Timestamp("2009-11-20"), "female", 46.0, 14.2, 214.0]
    expected = names["calibrated"].predict(pd.DataFrame([cells], columns=names["x"].columns))
    for name in ("mean", "lower", "upper"):
        assert names["answer"][name] == pytest.approx(expected[name], rel=1e-4)
    assert names["answer"]["novelty"] < 0.95
    assert Path("output/penguins_check.png").is_file()


def test_the_custom_loop():
    names = run("custom_loop.py")
    assert names["posterior"].mean()[:, 0].numpy() == pytest.approx(names["exact_mean"], abs=0.02)


def test_the_gap():
    names, gap = run("gap.py"), np.linspace(-0.6, 0.6, 25)
    outputs = [each.predict(gap) for each in names["predictors"].values()]
    errors = [np.abs(each["mean"][:, 0] - names["curve"](gap)) for each in outputs]
    trained, refined, updated = (np.sqrt(each["variance"][:, 0]) for each in outputs)
    assert (errors[1] / refined).max() < 2 < (errors[0] / trained).max()
    assert errors[2].max() < 0.3
    assert updated.max() < refined.max() / 2


@pytest.mark.filterwarnings("ignore::UserWarning")  # stock TFP's own
def test_stock_tfp():
    names = run("stock_tfp.py")
    assert (names["probabilities"].argmax(axis=1) == names["y_test"]).mean() > 0.9


def test_the_classifier_that_does_not_know():
    names = run("dont_know.py")
    familiar, unseen, *others = (each.mean() for each in names["declined"])
    assert familiar < 0.09 < 0.6 < unseen
    assert min(others) > 0.95
    assert names["accuracy_when_answering"] > 0.98


def test_the_forecast():
    names = run("forecast.py")
    assert 0.8 < names["scores"]["coverage"].mean() < 0.97
    assert names["scores"]["rmse"].mean() < names["naive_rmse"]
    assert min(names["totals_held"], names["days_held"]) > 0.8


def test_batches():
    errors = run("batches.py")["errors"]
    assert errors[True] < 0.35 < errors[False] / 2


def test_active_learning():
    curves = run("active_learning.py")["curves"]
    assert curves["where in doubt"][-1] > curves["at random"][-1] > curves["at random"][0]


def test_optimisation():
    errors = run("optimisation.py")["y"]
    assert errors.min() < 54.2 < errors[:5].min()


def test_keeping_on_learning():
    names = run("keep_learning.py")
    truth, frozen, learning = names["truth"].to_numpy(), names["frozen"], names["learning"]
    is_held = (learning["lower"] <= truth) & (truth <= learning["upper"])
    assert all(0.87 < each.mean() < 0.93 for each in np.array_split(is_held, 4))
    assert np.abs(learning["mean"] - truth).mean() < 0.7 * np.abs(frozen["mean"] - truth).mean()
    assert learning["drift"][:200].max() < 0.5 < learning["drift"][800:1000].min()


def test_lending():
    names = run("lending.py")
    costs = names["paid"].mean()
    assert costs.idxmin() == "least cost"
    assert costs.idxmax() == "lend if probably good"
    assert names["outputs"]["expected_cost"].mean() == pytest.approx(costs.min(), abs=0.08)


def test_the_bandit():
    names = run("bandit.py")
    last = slice(names["NEW_FILES"][-1], None)
    assert names["rewards"][last].mean() > 0.7
    assert 0 < names["explored"][last].mean() < 0.1
