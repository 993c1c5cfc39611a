"""An integer file in each runtime, and in the C++ program of `export/micro`."""

import subprocess

import numpy as np
import pytest
import runners
from environments import program, run
from micro_program import built, compiler_options, outputs_in

from tests.export.files import IMAGES, digits_in_integers, only_activations_of
from tests.helpers import assert_same, client

X = np.concatenate([IMAGES[3:200:4], 40 * IMAGES[:2]])
TOLERANCE = {"rtol": 0, "atol": 0.05}  # a feature on the edge between two steps may fall either way


@pytest.fixture(scope="module", params=[8, 16])
def report(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        only_activations_of(request.param, patch)
        return digits_in_integers(tmp_path_factory.mktemp("integers") / "model.tflite")


def assert_answers(outputs, report):
    expected = client("litert_client").Model(report.path).predict({"features": X})
    assert_same(
        {k: np.reshape(v, expected[k].shape) for k, v in outputs.items()}, expected, **TOLERANCE
    )


@pytest.mark.parametrize("runtime", ["litert_on_arm", "tflite_runtime", "micro", "litert_js"])
def test_a_runtime_gives_the_checked_answers(runtime, report):
    rows = X.reshape(len(X), -1) if runtime == "litert_js" else X
    requests = [{"features": [row]} for row in rows.tolist()]
    found = getattr(runners, runtime)(lambda _: report, requests)[: len(X)]
    assert_answers({name: [each[name] for each in found] for name in found[0]}, report)


def test_the_program_gives_the_answers_and_declines_strange_rows(report):
    printed = run([main := built(report)], " ".join(map(str, X.ravel())))
    is_declined = [row.endswith("I don't know") for row in printed.strip().split("\n\n")]
    outputs = outputs_in(printed, report.outputs)
    assert_answers(outputs, report)
    assert is_declined == (outputs["novelty"][:, 0] > 0.95).tolist()
    assert is_declined[-2:] == [True, True]
    short = subprocess.run([main], input="1 2", capture_output=True, text=True)
    assert (short.returncode, short.stdout, "cut short" in short.stderr) == (1, "", True)


def test_the_program_compiles_for_a_cortex_m55(report):
    compiler = program("arm-none-eabi-g++", "Install Debian's `gcc-arm-none-eabi`.")
    run([compiler, "-c", "-mcpu=cortex-m55", "-mfloat-abi=hard", *compiler_options(report)[1]])
    assert report.path.with_name("main").read_bytes()[18:20] == b"\x28\0"  # ELF's code for Arm
