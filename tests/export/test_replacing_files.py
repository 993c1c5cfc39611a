"""An export replaces its own files, and leaves no others behind."""

import subprocess
import sys

import keras
import pytest
from keras import layers

from tests.export.files import answers
from tests.helpers import assert_same, mlp, regression_data, untrained
from tfsvi import Predictor, export
from tfsvi._utils import files

pytestmark = pytest.mark.slow

X, Y = regression_data(24)


def test_an_export_replaces_a_saved_models_files_and_no_others(tmp_path):
    export.saved_model(Predictor(untrained(mlp(2))), tmp_path, warmup=True)
    theirs = ["notes.txt", "assets.extra/labels.txt", "assets/map.txt", "variables/old.txt"]
    for name in theirs:
        (tmp_path / name).write_text(name)
    untrained(mlp()).save(tmp_path / "model.keras")
    predictor = Predictor(keras.saving.load_model(tmp_path / "model.keras"))
    export.saved_model(predictor, tmp_path)
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert (tmp_path / "model.keras").is_file()
    assert_same(answers(tmp_path, features=X)["mean"], predictor(X)["mean"])
    warmup = tmp_path / "assets.extra/tf_serving_warmup_requests"
    assert not warmup.exists()  # it was the old model's
    warmup.write_text("by hand")
    export.saved_model(predictor, tmp_path)
    assert warmup.read_text() == "by hand"
    assert not list(tmp_path.glob(".*"))


def test_what_a_killed_export_leaves_goes_with_the_next_and_a_living_ones_stays(tmp_path):
    killed = """if True:
        import os, pathlib, runpy, sys
        with runpy.run_path(sys.argv[1])["staging"](pathlib.Path(sys.argv[2])):
            os._exit(0)
    """
    subprocess.run([sys.executable, "-c", killed, files.__file__, tmp_path], check=True)
    assert [each.name[:7] for each in tmp_path.iterdir()] == [".tfsvi-"]

    class ExportsMeanwhile(layers.Identity):
        def save_own_variables(self, store):
            export.saved_model(Predictor(untrained(mlp())), tmp_path / "2")

    untrained(keras.Sequential([keras.Input((3,)), ExportsMeanwhile(), mlp()])).save(
        tmp_path / "a.keras"
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["2", "a.keras"]
