"""Each runtime, installed on its own, gives the predictor's answers for each case."""

import json
import platform
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, predictor_and_rows, tflite_file, tflite_report
from environments import arm_python_with, in_browser, python_3_11, python_with, run

import tfsvi
from tests.helpers import assert_same, client

DRIVER = Path(__file__).with_name("driver.py")
LITERT = "ai-edge-litert>=2.4,<3"
BATCHES = [slice(0, 1), slice(1, 8), slice(0, 64)]


def ask(command, requests):
    return json.loads(run(command, json.dumps(requests)))


def assert_answers(actual, expected, case):
    """Within the case's tolerance. A bound may be near 0, so it is judged by its two terms."""
    actual, expected = dict(actual), dict(expected)
    for bound in expected.keys() & {"lower", "upper"}:
        ours, theirs = np.asarray(actual.pop(bound)), expected.pop(bound)
        terms = np.abs(expected["mean"]) + np.abs(theirs - expected["mean"])
        assert ours.shape == theirs.shape
        np.testing.assert_array_less(np.abs(ours - theirs), case.rtol * terms + case.atol)
    assert_same(actual, expected, case.rtol, case.atol)


def litert(name, folder, requests):
    python = python_with("litert", LITERT)
    return ask([*python, DRIVER, "litert", tflite_file(name, folder), platform.machine()], requests)


def litert_on_arm(name, folder, requests):
    python = arm_python_with("arm", LITERT)
    return ask([*python, DRIVER, "litert", tflite_file(name, folder), "aarch64"], requests)


def tflite_runtime(name, folder, requests):
    python = python_with(
        "tflite-runtime", "tflite-runtime==2.14.0", "numpy<2", python=python_3_11()
    )
    return ask([*python, DRIVER, "tflite_runtime", tflite_file(name, folder)], requests)


def micro(name, folder, requests):
    python, report = python_with("micro", "tflite-micro"), tflite_report(name, folder, 1)
    outputs = client("litert_client").Model(report.path).positions()["outputs"]
    return ask([*python, DRIVER, "micro", report.path, str(report.arena_bytes), *outputs], requests)


def litert_js(name, folder, requests):
    files = [tflite_file(name, folder, batch_size) for batch_size in (None, 1, 5)]
    results = in_browser(folder, *(["predict", path, requests] for path in files))
    answers = [outputs for result in results for outputs in result]
    for outputs in answers:  # its rows are always lists
        for scalar in outputs.keys() & {"entropy", "mutual_information", "novelty"}:
            outputs[scalar] = np.squeeze(outputs[scalar], axis=1)
    return answers


def session_loader(name, folder, requests):
    # The TensorFlow inside TF Serving 2.21, which is older than the one that wrote the file.
    python = python_with("tensorflow", "tensorflow-cpu==2.21.*")
    path = tfsvi.export.saved_model(predictor_and_rows(name)[0], folder / name / "1").path
    return ask([*python, DRIVER.parents[1] / "session_loader.py", path], requests)


RUNTIMES = [litert, litert_on_arm, tflite_runtime, micro, litert_js, session_loader]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        (runtime, name)
        for runtime in RUNTIMES
        for name, case in CASES.items()
        if runtime.__name__ not in case.without
    ],
)
def test_a_runtime_gives_the_predictors_answers(runtime, name, folder):
    case, (predictor, x) = CASES[name], predictor_and_rows(name)
    answers = runtime(name, folder, [{"features": x[rows].tolist()} for rows in BATCHES])
    files = max(1, len(answers) // len(BATCHES))
    for rows, outputs in zip(BATCHES * files, answers, strict=True):
        expected = {key: value.astype(float) for key, value in predictor.predict(x[rows]).items()}
        assert_answers(outputs, expected, case)


def assert_only_these_rows_are_nan(outputs, rows):
    for name, values in outputs.items():
        is_nan = np.isnan(np.array(values, float)).reshape(len(values), -1)
        assert is_nan[rows].all(), name
        assert not np.delete(is_nan, rows, axis=0).any(), name


@pytest.mark.parametrize("name", ["deep", "categorical", "moments", "refined"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_answers_a_bad_row_with_nan(runtime, name, folder):
    is_checked = runtime in (litert, litert_on_arm, litert_js)  # their clients refuse NaN
    bad = [1e30] if is_checked else [1e30, np.nan, np.inf, -np.inf]
    x = predictor_and_rows(name)[1][:6].copy()
    x[: len(bad), 2] = bad
    for outputs in runtime(name, folder, [{"features": x.tolist()}]):
        assert_only_these_rows_are_nan(outputs, range(len(bad)))


def test_a_calibrated_bound_is_judged_on_the_scale_of_its_terms():
    expected = {"mean": np.array([150.0]), "lower": np.array([0.01])}
    rounding = np.spacing(np.float32(150))
    assert_answers(
        expected | {"lower": expected["lower"] + rounding}, expected, CASES["calibrated"]
    )
    for name, error in [("lower", 0.031), ("mean", 0.016)]:  # just past 0.01% of 300 and of 150
        with pytest.raises(AssertionError):
            assert_answers(expected | {name: expected[name] + error}, expected, CASES["calibrated"])
