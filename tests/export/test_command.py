"""`tfsvi export`."""

import errno
import importlib.metadata
import io
import json
import os
import resource
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from _tfsvi_light.command import main
from tests.export.files import answers
from tests.helpers import QUICK_IMPORT, assert_same, mlp, regression_data, run_python, untrained
from tfsvi import BayesianModel, Predictor, likelihoods
from tfsvi.export._graph import ServingGraph

pytestmark = pytest.mark.slow

X, Y = regression_data(49)


class Unregistered(keras.layers.Identity):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    untrained(mlp()).save(folder / "model.keras")
    untrained(keras.Sequential([keras.Input((3,)), Unregistered(), mlp()])).save(
        folder / "odd.keras"
    )
    mlp().save(folder / "network.keras")
    (folder / "broken.keras").write_text("no archive")
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y)
    np.savez(folder / "named.npz", features=X)
    np.save(folder / "objects.npy", np.array([{}]))
    np.savez(folder / "x.npz", X)
    np.savez(folder / "y.npz", targets=Y)
    np.savez(folder / "both.npz", features=X, targets=Y)
    np.save(folder / "few.npy", Y[:9])
    (folder / "empty.npy").touch()
    for name in ("model.keras", "x.npy", "x.npz"):
        (folder / f"cut_{name}").write_bytes((folder / name).read_bytes()[:-50])
    return folder


@pytest.fixture(autouse=True)
def _in_that_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def status(line):
    try:
        return main(["export", *line.split()])
    except SystemExit as stop:
        return stop.code


def test_a_pipeline_gets_json_and_no_logs_and_the_predictors_answers():
    result, has_imported = installed_command(
        "export model.keras out.tflite --samples 8 --seed 3 --method weights --quantize float16 "
        "--batch-size 49 --calibration-data named.npz y.npy --level 0.8 --json"
    )
    assert (result.stderr, has_imported) == ("", True)
    report = json.loads(result.stdout.removesuffix("True\n"))
    assert report["size"] == Path("out.tflite").stat().st_size
    assert report["inputs"] == {"features": [[49, 3], "float32"]}
    assert report["real_rows"] == 49
    model = keras.saving.load_model("model.keras")
    expected = Predictor(model, samples=8, seed=3, method="weights").calibrate(X, Y, 0.8).predict(X)
    assert_same(answers(Path("out.tflite"), features=X), expected, 1e-4, 1e-5)
    result, has_imported = installed_command("inspect out.tflite")
    assert ("8 samples" in result.stdout, has_imported) == (True, False)


def test_a_budget_reaches_the_export(capsys):
    assert status("model.keras fits.tflite --max-bytes 50000 --output-draws --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["max_bytes"], "draws" in report["outputs"]) == (50_000, True)
    assert status("model.keras tight.tflite --max-bytes 500") == 2
    assert "least size" in capsys.readouterr().err
    assert not Path("tight.tflite").exists()


def test_costs_and_groups_reach_the_predictor(capsys):
    BayesianModel(mlp(2), likelihoods.Categorical()).save("classes.keras")
    Path("costs.json").write_text('{"keep": [0, 5], "drop": [1, 0]}')
    np.save("grouped.npy", np.c_[X[:, :2], X[:, 2] > 0])
    np.save("labels.npy", np.int32(X[:, 0] > 0))
    options = "--costs costs.json --calibration-data grouped.npy labels.npy --by 2 --json"
    assert status(f"classes.keras decides.tflite {options}") == 0
    description = json.loads(capsys.readouterr().out)["description"]
    assert (description["groups"], description["heads"][0]["actions"]) == ([0, 1], ["keep", "drop"])


def test_any_other_output_is_a_saved_model(capsys):
    assert status("model.keras model.keras served/1 --sample-inputs x.npy --warmup") == 0
    assert "49 real rows" in capsys.readouterr().out
    assert Path("served/1/assets.extra/tf_serving_warmup_requests").is_file()
    model = keras.saving.load_model("model.keras")
    assert_same(answers(Path("served/1"), features=X), Predictor([model, model]).predict(X))


@pytest.mark.parametrize("output", ["model.v2", "out.savedmodel", "model.tf", "insisted.tflit/"])
def test_a_folder_may_have_a_dot_in_its_name(output):
    assert status(f"model.keras {output} --samples 2") == 0
    assert Path(output, "saved_model.pb").is_file()


def test_an_archive_of_one_array_stands_for_that_array():
    line = "model.keras one.tflite --sample-inputs x.npz --calibration-data x.npz y.npz"
    assert status(line) == 0
    expected = Predictor(keras.saving.load_model("model.keras")).calibrate(X, Y).predict(X)
    assert_same(answers(Path("one.tflite"), features=X), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("output", ["full.tflite", "full"])
def test_a_full_disk_is_named(output, folder, capsys):
    before, limits = set(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        code = status(f"model.keras {output}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith(f"tfsvi: error: There is no room to write {output}: File too large")
    assert code == 2
    assert set(folder.iterdir()) == before


def test_a_report_that_cannot_be_printed_is_an_error(capsys, monkeypatch):
    class FullDisk(io.RawIOBase):
        def writable(self):
            return True

        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BufferedWriter(FullDisk())))
    assert status("model.keras unreported.tflite --samples 2") == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert "unreported.tflite was written, but its report was not" in error
    assert "No space left on device" in error
    assert sys.stdout.closed  # or Python would flush it at exit, and end with status 120


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.keras", "required: OUTPUT"),
        ("missing.keras no.tflite", "MODEL does not exist. Received: missing.keras"),
        ("broken.keras no.tflite", "MODEL cannot be loaded"),
        ("odd.keras no.tflite", "Could not locate class 'Unregistered'"),
        ("network.keras no.tflite", "Received a Sequential"),
        ("model.keras no.tflite --import nowhere", "--import nowhere failed"),
        ("model.keras no.tflite --quantize int4", "invalid choice: 'int4'"),
        ("model.keras no --quantize int8", "end OUTPUT in .tflite"),
        ("model.keras no.tflite --warmup", "--warmup does not apply"),
        ("model.keras no.tflite --samples 0", "--samples: must be an integer of at least 1"),
        ("model.keras no.tflite --level 0.9", "--level needs held-out rows"),
        ("model.keras no.tflite --sample-inputs gone.npy", "cannot read gone.npy"),
        ("model.keras no.tflite --sample-inputs objects.npy", "without Python objects"),
        ("model.keras no.tflite --sample-inputs y.npy", "the model needs (rows, 3)"),
        ("model.keras network.keras", "not a SavedModel"),
        ("model.keras network.keras", "network_serving/1"),
        ("model.keras no.tflit", "Pass no.tflite for a TFLite file, or no.tflit/ for"),
        ("model.keras no.TFLTIE", "Pass no.tflite for"),
        ("model.keras no.lite --quantize int8", "Pass no.tflite for"),
        ("model.keras no.onnx", "Pass no.tflite for"),
        ("model.keras no.keras", "Pass no.tflite for"),
        ("cut_model.keras no.tflite", "cut_model.keras. It is not a whole archive"),
        ("model.keras no.tflite --sample-inputs cut_x.npy", "cut short or damaged"),
        ("model.keras no.tflite --sample-inputs cut_x.npz", "cut short or damaged"),
        ("model.keras no.tflite --calibration-data x.npy empty.npy", "cut short or damaged"),
        ("model.keras no.tflite --calibration-data y.npy x.npy", "-data x.npy y.npy`"),
        ("model.keras no.tflite --calibration-data y.npz both.npz", "-data both.npz y.npz`"),
        ("model.keras no.tflite --calibration-data x.npy both.npz", "['features', 'targets']"),
        ("model.keras no.tflite --calibration-data x.npy few.npy", "`y` from few.npy: `y` has 9"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(line, message, folder, capsys):
    before = set(folder.iterdir())
    assert status(line) == 2
    printed = capsys.readouterr()
    (error,) = printed.err.splitlines()
    assert error.startswith("tfsvi: error: ")
    assert message in error
    assert not printed.out
    assert set(folder.iterdir()) == before


@pytest.mark.filterwarnings("always::UserWarning")
def test_a_wrong_file_gets_status_1_and_a_warning_gets_one_line(monkeypatch, capsys):
    serve = ServingGraph.serve
    monkeypatch.setattr(
        ServingGraph, "serve", lambda *inputs: {k: 2 * v for k, v in serve(*inputs).items()}
    )
    assert status("model.keras wrong.tflite --quantize int8") == 1
    warning, error = capsys.readouterr().err.splitlines()
    assert warning.startswith('tfsvi: warning: `quantize="int8"` has 0 real rows')
    assert "past the tolerance" in error
    assert not Path("wrong.tflite").exists()


def installed_command(line):
    """As its script runs it. Returns the result, and whether TensorFlow was imported."""
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name="tfsvi")
    code = (
        "import atexit, sys; atexit.register(lambda: print('tensorflow' in sys.modules));"
        f"from {entry.module} import {entry.attr}; sys.exit({entry.attr}())"
    )
    quiet = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-c", QUICK_IMPORT + code, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=quiet)
    return result, result.stdout.split()[-1] == "True"


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "export --help",
        "export model.keras out.tflite --sample 8",
        "export model.keras out.tflite --samples 0",
        "export model.keras out.tflite --method weight",
        "export model.keras out.tflite --warmup",
        "export model.keras out.tflit",
        "export absent.keras out.tflite",
    ],
)
def test_help_and_refusals_need_no_tensorflow(line):
    result, has_imported = installed_command(line)
    assert (result.returncode, has_imported) == (0 if "--help" in line else 2, False)


def test_a_terminal_is_told_each_step(monkeypatch, capfd):
    monkeypatch.setattr("os.isatty", lambda descriptor: descriptor == 2)
    monkeypatch.setattr(sys, "argv", ["tfsvi", "export", "model.keras", "steps.tflite"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("tfsvi", run_name="__main__")  # as `python -m tfsvi` does
    steps = ["Loading TensorFlow", "Reading the files", "Converting and checking"]
    printed = capfd.readouterr()
    assert printed.err.splitlines() == [f"{each} ..." for each in steps]
    assert printed.out.startswith("steps.tflite")


def test_the_library_leaves_logging_as_the_user_set_it():
    code = """
        import logging, os, sys, tensorflow as tf, absl.logging
        logging.basicConfig(level=logging.INFO, force=True)
        tf.get_logger().setLevel("ERROR")
        def settings():
            loggers = map(logging.getLogger, [None, "tensorflow", "absl"])
            own = [(each.level, list(each.handlers)) for each in loggers]
            return own, absl.logging.get_verbosity(), os.environ.get("TF_CPP_MIN_LOG_LEVEL")
        before = settings()
        import tfsvi
        from tests import helpers
        predictor = tfsvi.Predictor(helpers.untrained(helpers.mlp()))
        tfsvi.export.tflite(predictor, sys.argv[1] + ".tflite")
        tfsvi.export.saved_model(predictor, sys.argv[1])
        print(settings() == before)
    """
    assert run_python(code, Path("logged").resolve()).split()[-1] == "True"
