"""The README's example and the scripts in `examples/`, run as a user would."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


def run(name):
    return runpy.run_path(ROOT / "examples" / name)


def test_the_readme():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["model"].likelihood.stddev == pytest.approx(0.1, rel=0.25)
    assert Path("model.tflite").is_file()


def test_the_demo():
    names = run("demo.py")
    assert 0.83 < names["scores"]["coverage"] < 0.97
    expected = names["predictor"].predict(names["x_test"][:1])["mean"]
    assert names["on_device"]["mean"] == pytest.approx(expected)
    assert Path("output/diabetes.png").is_file()


def test_the_custom_loop():
    names = run("custom_loop.py")
    assert names["posterior"].mean()[:, 0].numpy() == pytest.approx(names["exact_mean"], abs=0.02)


def test_the_gap():
    mixture = run("gap.py")["predictors"]["A mixture of five"]
    in_the_gap, *amid_the_data = mixture.predict([0, -1.3, 1.3])["epistemic_variance"]
    assert in_the_gap > 2 * max(amid_the_data)


@pytest.mark.filterwarnings("ignore::UserWarning")  # stock TFP's own
def test_stock_tfp():
    names = run("stock_tfp.py")
    assert (names["probabilities"].argmax(axis=1) == names["y_test"]).mean() > 0.9


def test_the_classifier_that_does_not_know():
    names = run("dont_know.py")
    assert names["refused_unknown"] > 4 * names["refused_known"]
    assert names["accuracy_when_answering"] > 0.98


def test_the_forecast():
    names = run("forecast.py")
    assert 0.8 < names["scores"]["coverage"].mean() < 0.97
    assert names["scores"]["rmse"].mean() < names["naive_rmse"]


def test_active_learning():
    curves = run("active_learning.py")["curves"]
    assert curves["where draws disagree"][-1] > curves["at random"][-1] > curves["at random"][0]
