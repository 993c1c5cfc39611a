"""The page in `export/web`, used as a visitor would."""

import json
import re

import keras
import numpy as np
import pytest
from cases import predictor_and_rows, tflite_file
from environments import in_browser
from helpers import untrained

import tfsvi
from tfsvi.layers import DenseFlipout


def settings(path, x):
    """Sliders that start at the first row."""
    sliders = [
        {"label": f"x{index}", "min": min(column), "max": max(column), "value": column[0]}
        for index, column in enumerate(x.T.tolist())
    ]
    path.write_text(json.dumps({"features": sliders}))
    return path


def numbers(text):
    return [float(each) for each in re.findall(r"-?\d[\d.e+-]*", text)]


def four_digits(values):
    return pytest.approx(np.ravel(values).tolist(), rel=1e-3)


@pytest.mark.parametrize("name", ["gaussian", "calibrated"])
def test_the_figures_and_the_band_follow_a_slider(name, tmp_path):
    predictor, x = predictor_and_rows(name)
    tflite_file(name, tmp_path).rename(tmp_path / "model.tflite")
    settings(tmp_path / "inputs.json", x)
    first, moved = in_browser(tmp_path, ["look"], ["slide", "x2", 25])
    row = x[:1].copy()
    assert numbers(first["figures"]["Mean"]) == four_digits(predictor.predict(row)["mean"])
    assert (first["axis"], moved["axis"], moved["message"]) == ("x0", "x2", "")

    band, _, line = map(np.array, moved["shapes"])
    rows = row.repeat(1 + len(line), axis=0)
    rows[:, 2] = [25, *np.linspace(x[:, 2].min(), x[:, 2].max(), len(line))]
    outputs = {key: value[:, 0] for key, value in predictor.predict(rows).items()}
    mean, width = outputs["mean"], 2 * np.sqrt(outputs["variance"])
    low, high = outputs.get("lower", mean - width), outputs.get("upper", mean + width)
    title = "Calibrated interval" if predictor.level else "Mean ± 2 sd"
    assert numbers(moved["figures"][title]) == four_digits([low[0], high[0]])
    values, heights = np.r_[low[1:], high[:0:-1], mean[1:]], np.r_[band[:, 1], line[:, 1]]
    scale = np.polyfit(values, heights, 1)
    assert scale[0] < 0
    assert np.polyval(scale, values) == pytest.approx(heights, abs=0.01)  # pixels


def test_a_classifier_shows_its_probabilities_and_its_set(tmp_path):
    predictor, x = predictor_and_rows("prediction_set")
    files = [tflite_file("prediction_set", tmp_path), settings(tmp_path / "ranges.json", x)]
    empty, shown = in_browser(tmp_path, ["look"], ["choose", *files])
    assert "Open a TFLite file" in empty["message"]
    outputs = predictor.predict(x[:1])
    best = [outputs["probabilities"].argmax(), 100 * outputs["probabilities"].max()]
    assert numbers(shown["figures"]["Most probable"]) == pytest.approx(best, abs=0.06)
    members = np.flatnonzero(outputs["prediction_set"]).tolist()
    assert numbers(shown["figures"]["Prediction set"]) == members
    assert len(shown["shapes"]) == 3


def test_several_inputs_and_outputs_with_names_that_stay_text(tmp_path):
    name = '<b>size & "weight"'
    size, kind = keras.Input((1,), name=name), keras.Input((), dtype="int32", name="kind")
    joined = keras.ops.concatenate([size, keras.layers.Embedding(2, 2)(kind)], 1)
    predictor = tfsvi.Predictor(untrained(keras.Model([size, kind], DenseFlipout(2)(joined))))
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    steps = [["slide", "kind", 0], ["slide", name, 2], ["select", "Output 1"]]
    *_, shown = in_browser(tmp_path, *steps)
    assert (sorted(shown["labels"]), shown["axis"]) == ([name, "kind"], name)
    mean = predictor.predict({name: [[2]], "kind": [0]})["mean"][0, 1]
    assert numbers(shown["figures"]["Mean"]) == four_digits(mean)


def test_a_wrong_file_is_explained_and_the_page_recovers(tmp_path):
    good = tflite_file("gaussian", tmp_path)
    (tmp_path / "notes.tflite").write_text("not a model")
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "backwards.json").write_text('{"features": [{"min": 2, "max": 1}]}')
    *refusals, recovered = in_browser(
        tmp_path,
        ["choose", tmp_path / "notes.tflite"],
        ["choose", good, tmp_path / "broken.json"],
        ["choose", good, tmp_path / "backwards.json"],
        ["choose", good],
    )
    for shown, words in zip(refusals, ["not a TFLite file", "not JSON", "min < max"], strict=True):
        assert words in shown["message"]
        assert not shown["visible"]
    assert (recovered["message"], recovered["visible"]) == ("", True)
