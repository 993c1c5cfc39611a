"""What exported files say about themselves, and the C header that repeats it."""

import json
import pickle
import shutil
import subprocess

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from _tfsvi_light.command import main
from tests.helpers import assert_same, client, mlp, needs_micro, regression_data, untrained
from tfsvi import Predictor, export
from tfsvi.export import _micro
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = regression_data(200)
FRAME = pd.DataFrame(
    {
        "age": np.arange(200) % 61 + 20,
        "town": np.array(["Oslo", "Oslo", "Bonn", None])[np.arange(200) % 4],
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200), "D"),
        "floor": pd.Categorical(np.where(X[:, 0] > -1, 10, 70)),
    }
)
HOSTILE = '*/ "a\\b"??/\n#error é \x1b[2J'


def command(capsys, *arguments):
    capsys.readouterr()
    return main(list(map(str, arguments))), *capsys.readouterr()


def values_in(description):
    inputs = {each["name"]: each for each in description["inputs"]}
    return [value for name in description["input_order"] for value in inputs[name]["values"]]


def test_an_estimator_describes_its_table_after_any_round_trip(tmp_path, capsys):
    fitted = BayesianRegressor(steps=20, rank=8).fit(FRAME, pd.Series(Y[:, 0], name="price"))
    report = export.tflite(pickle.loads(pickle.dumps(fitted)), tmp_path / "model.tflite")
    assert values_in(report.description) == [
        {"label": "age", "min": 20, "typical": 50, "max": 80, "whole": True},
        {"label": "town", "levels": ["Oslo", "", "Bonn"]},
        {"label": "seen", "min": -100, "typical": 0, "max": 120, "whole": True}
        | {"days_since": "2024-04-07", "time_zone": None},
        {"label": "floor", "levels": [10, 70]},
    ]
    assert report.description["heads"][0]["targets"] == ["price"]
    rows = FRAME[:3].astype({"seen": str}).to_dict("list")
    outputs = client("litert_client").Model(report.path).predict(rows)
    assert_same(outputs["quantiles"][:, 0], fitted.predict_interval(FRAME[:3]), 1e-3)

    fitted.model_.save(tmp_path / "model.keras")
    assert command(capsys, "export", tmp_path / "model.keras", tmp_path / "served")[0] == 0
    stored = json.loads((tmp_path / "served/assets.extra/tfsvi.json").read_text())
    assert values_in(stored) == values_in(report.description)
    assert json.loads(command(capsys, "inspect", tmp_path / "served", "--json")[1]) == stored
    text = command(capsys, "inspect", report.path)[1]
    for part in (tfsvi.__version__, "age  20 to 80", "'Oslo', '', 'Bonn'", "'price'", "0.05, 0.95"):
        assert part in text


@needs_micro
def test_a_tables_file_runs_in_micro(tmp_path):
    frame = FRAME.assign(many=[f"{n % 50}a" for n in range(200)], skewed=np.exp(3 * X[:, 1]))
    fitted = BayesianClassifier(steps=20, rank=8).fit(frame, np.where(X[:, 0] > 0, "yes", "no"))
    report = export.tflite(fitted, tmp_path / "model.tflite", batch_size=1, sample_inputs=frame)
    assert report.description["heads"][0]["classes"] == ["no", "yes"]
    assert (report.obstacles["tflite_micro"], bool(report.arena_bytes)) == ([], True)


def test_a_keras_model_takes_names_from_fit_and_ranges_from_the_rows(tmp_path):
    model = untrained(mlp(2))
    model.compile("adam", run_eagerly=True)
    frame, targets = pd.DataFrame(X, columns=["a", "b", "c"]), pd.DataFrame({"u": Y[:, 0], "v": 1})
    model.fit(frame[:8], targets[:8], verbose=0)
    predictor = pickle.loads(pickle.dumps(Predictor(model).calibrate(frame, targets, 0.8)))
    found = export.saved_model(predictor, tmp_path / "1", sample_inputs=frame).description
    assert (found["level"], found["heads"][0]["targets"]) == (0.8, ["u", "v"])
    assert [x["label"] for x in values_in(found)] == ["a", "b", "c"]
    assert [x["max"] for x in values_in(found)] == [3.5, 3, 2]
    assert X.max(axis=0).round(1).tolist() == pytest.approx([3.1, 2.6, 2])
    made_up = export.saved_model(predictor, tmp_path / "1", labels={"features": list("xyz")})
    assert values_in(made_up.description) == [{"label": each} for each in "xyz"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"], r"keys \['features', 'targets'\]\. Received: list"),
        ({"classes": ["a"]}, r"Received: \['classes'\]"),
        ({"features": "abc"}, "a list of 3 names"),
        ({"targets": ["a", "b"]}, "a list of 1 names"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export.tflite(Predictor(untrained(mlp())), tmp_path / "model", labels=labels)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    inputs = [keras.Input((1,), name=name) for name in ("a b", "a-b", "größe")]
    outputs = tfsvi.layers.DenseFlipout(2)(keras.layers.concatenate(inputs))
    model = tfsvi.BayesianModel(keras.Model(inputs, outputs), tfsvi.likelihoods.Categorical())
    labels = {"classes": [HOSTILE, 7], "a b": [HOSTILE]}
    path = tmp_path_factory.mktemp("hostile") / "model.tflite"
    return export.tflite(Predictor(model), path, batch_size=1, labels=labels)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_header_holds_the_file_and_its_text_stays_text(language, hostile, tmp_path, capsys):
    line = "c-array", hostile.path, tmp_path / "2 Net.h", "--arena-bytes", 999
    assert command(capsys, *line)[0] == 0
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "2 Net.h"
        int main(void) {
          printf("%d %d %s|", MODEL_2_NET_ARENA_BYTES, (int)((size_t)model_2_net_data % 16),
                 model_2_net_output_names[MODEL_2_NET_OUTPUT_ENTROPY]);
          printf("%s|", model_2_net_classes[0]);
          fwrite(model_2_net_data, 1, sizeof model_2_net_data, stdout);
        }""")
    flags = ["-x", language, "-trigraphs", "-Wall", "-Werror"]
    subprocess.run(["cc", *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    assert printed == f"999 0 entropy|{HOSTILE}|".encode() + hostile.path.read_bytes()
    assert "\x1b" not in command(capsys, "inspect", hostile.path)[1]


@needs_micro
def test_the_header_has_the_reports_arena(hostile, tmp_path, monkeypatch):
    header = export.c_array(hostile.path, tmp_path / "model.h")
    assert f"MODEL_ARENA_BYTES {hostile.arena_bytes}\n" in header.read_text()
    monkeypatch.setattr(_micro, "is_installed", lambda: False)
    with pytest.raises(ImportError, match=r"`micro` extra.*or pass `arena_bytes`"):
        export.c_array(hostile.path, header)


def test_files_that_cannot_be_read_are_explained(hostile, tmp_path, capsys):
    content = hostile.path.read_bytes()
    (tmp_path / "notes").write_text("no model")
    (tmp_path / "cut").write_bytes(content[:-9])
    (tmp_path / "stub").write_bytes(content[:40])
    open_batch = export.tflite(Predictor(untrained(mlp())), tmp_path / "open").path
    for line, message in [
        (["inspect", tmp_path / "notes"], "holds no description"),
        (["inspect", tmp_path], "holds no description"),
        (["inspect", tmp_path / "stub"], "cut short"),
        (["inspect", tmp_path / "absent"], "absent"),
        (["c-array", tmp_path / "cut", tmp_path / "m.h", "--arena-bytes", 9], "cut short"),
        (["c-array", open_batch, tmp_path / "m.h"], "batch_size=1"),
        (["c-array", hostile.path, open_batch], "must end in .h"),
        (["export", open_batch, "m.tflite", "--labels", tmp_path / "notes"], "must be a JSON file"),
    ]:
        status, printed, said = command(capsys, *line)
        assert (status, printed, message in said) == (2, "", True), said
    assert not (tmp_path / "m.h").exists()
