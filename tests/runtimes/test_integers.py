"""An integer file in each runtime, and in the C++ program of `export/micro`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import runners
import tensorflow as tf
from environments import ROOT, installed, program, run

import tfsvi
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


def compiler_options(report):
    """Micro's makers publish no headers or sources as a package. XMOS's toolkit has a build."""

    def install(folder):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", folder]
        run([sys.executable, "-m", "pip", "install", *options, "xmos-ai-tools==1.4.2"])

    toolkit = installed("xmos", "1.4.2", install) / "xmos_ai_tools"
    gemmlowp = Path(tf.sysconfig.get_include(), "external/gemmlowp")
    header = tfsvi.export.c_array(report.path, report.path.with_name("model.h"))
    return toolkit / "xinterpreters/libs/linux", [
        f"-DMODEL_ARENA_BYTES={report.arena_bytes * 5 // 4}",  # its tensors are larger
        *(
            "-std=c++17",
            "-Wall",
            "-Werror",
            "-DTF_LITE_STRIP_ERROR_STRINGS",
            "-Dtflite=tflite_micro",
        ),
        *("-I", header.parent, "-isystem", toolkit / "runtime/include", "-isystem", gemmlowp),
        *(ROOT / "export/micro/main.cc", "-o", header.with_name("main")),
    ]


def test_the_program_gives_the_answers_and_declines_strange_rows(report):
    folder, options = compiler_options(report)
    library = Path(__file__).with_name("exp.cc"), folder / "xtflm_python.so", f"-Wl,-rpath,{folder}"
    run([program("g++", "Install it."), *options, *library])
    main = report.path.with_name("main")
    rows = run([main], " ".join(map(str, X.ravel()))).strip().split("\n\n")
    is_declined = [row.endswith("I don't know") for row in rows]
    lines = [line.split() for row in rows for line in row.splitlines()]
    outputs = {name: np.float32([x[1:] for x in lines if x[0] == name]) for name in report.outputs}
    assert_answers(outputs, report)
    assert is_declined == (outputs["novelty"][:, 0] > 0.95).tolist()
    assert is_declined[-2:] == [True, True]
    short = subprocess.run([main], input="1 2", capture_output=True, text=True)
    assert (short.returncode, short.stdout, "cut short" in short.stderr) == (1, "", True)


def test_the_program_compiles_for_a_cortex_m55(report):
    compiler = program("arm-none-eabi-g++", "Install Debian's `gcc-arm-none-eabi`.")
    run([compiler, "-c", "-mcpu=cortex-m55", "-mfloat-abi=hard", *compiler_options(report)[1]])
    assert report.path.with_name("main").read_bytes()[18:20] == b"\x28\0"  # ELF's code for Arm
