"""Each runtime, installed on its own, gives the predictor's answers for each case."""

import functools

import numpy as np
import pytest
import runners
from cases import CASES, predictor_and_rows, tflite_report
from environments import ROOT, python_with

import tfsvi
from tests.helpers import assert_same

RUNTIMES = ["litert", "litert_on_arm", "tflite_runtime", "micro", "litert_js", "session_loader"]
BATCHES = [slice(0, 1), slice(1, 8), slice(0, 64)]


def assert_answers(actual, expected, case):
    """Within the case's tolerance. A bound may be near 0, so it is judged by its two terms."""
    actual, expected = dict(actual), dict(expected)
    for bound in expected.keys() & {"lower", "upper"}:
        ours, theirs = np.asarray(actual.pop(bound)), expected.pop(bound)
        terms = np.abs(expected["mean"]) + np.abs(theirs - expected["mean"])
        assert ours.shape == theirs.shape
        np.testing.assert_array_less(np.abs(ours - theirs), case.rtol * terms + case.atol)
    assert_same(actual, expected, case.rtol, case.atol)


def answers_in(runtime, name, folder, requests):
    if runtime != "session_loader":
        return getattr(runners, runtime)(functools.partial(tflite_report, name, folder), requests)
    # The TensorFlow inside TF Serving 2.21, which is older than the one that wrote the file.
    python = python_with("tensorflow", "tensorflow-cpu==2.21.*")
    path = tfsvi.export.saved_model(predictor_and_rows(name)[0], folder / name / "1").path
    return runners.ask([*python, ROOT / "tests/session_loader.py", path], requests)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_gives_the_predictors_answers(runtime, name, folder):
    case, (predictor, x) = CASES[name], predictor_and_rows(name)
    answers = answers_in(
        runtime, name, folder, [{"features": x[rows].tolist()} for rows in BATCHES]
    )
    files = max(1, len(answers) // len(BATCHES))
    for rows, outputs in zip(BATCHES * files, answers, strict=True):
        expected = {key: value.astype(float) for key, value in predictor.predict(x[rows]).items()}
        assert_answers(outputs, expected, case)


@pytest.mark.parametrize("name", ["deep", "categorical", "moments", "refined"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_answers_a_bad_row_with_nan(runtime, name, folder):
    is_checked = runtime.startswith("litert")  # their clients refuse NaN
    bad = [1e30] if is_checked else [1e30, np.nan, np.inf, -np.inf]
    x = predictor_and_rows(name)[1][:6].copy()
    x[: len(bad), 2] = bad
    for outputs in answers_in(runtime, name, folder, [{"features": x.tolist()}]):
        runners.assert_only_these_rows_are_nan(outputs, range(len(bad)))


def test_a_calibrated_bound_is_judged_on_the_scale_of_its_terms():
    expected = {"mean": np.array([150.0]), "lower": np.array([0.01])}
    rounding = np.spacing(np.float32(150))
    assert_answers(
        expected | {"lower": expected["lower"] + rounding}, expected, CASES["calibrated"]
    )
    for name, error in [("lower", 0.031), ("mean", 0.016)]:  # just past 0.01% of 300 and of 150
        with pytest.raises(AssertionError):
            assert_answers(expected | {name: expected[name] + error}, expected, CASES["calibrated"])
