"""The page in `export/web`, used as a visitor would."""

import functools
import json
import re

import keras
import numpy as np
import pandas as pd
import pytest
from cases import predictor_and_rows, tflite_file
from environments import in_browser

import tfsvi
from tests import table_rows
from tests.export.files import on_columns
from tests.helpers import mlp, untrained
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor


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
    title = "Calibrated 90% interval" if predictor.level else "Mean ± 2 sd"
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
    assert numbers(shown["figures"]["90% prediction set"]) == members
    assert len(shown["shapes"]) == 3
    listed = np.array([numbers(" ".join(each)) for each in shown["classes"]])
    order = np.argsort(-outputs["probabilities"][0])
    assert listed == pytest.approx(np.c_[order, 100 * outputs["probabilities"][0, order]], abs=0.06)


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


def test_a_wrong_file_is_explained_and_the_loaded_model_stays(tmp_path):
    good = tflite_file("gaussian", tmp_path)
    (tmp_path / "notes.tflite").write_text("not a model")
    (tmp_path / "half.tflite").write_bytes(good.read_bytes()[:5000])
    (tmp_path / "nearly.tflite").write_bytes(good.read_bytes()[:-30])
    files = {"notes": "not a TFLite file", "half": "cut short", "nearly": "cut short"}
    steps = [["choose", tmp_path / f"{name}.tflite"] for name in files]
    texts = {
        "{": "not JSON",
        "[]": "must be an object",
        '{"x": []}': "the inputs are features",
        '{"features": [{}]}': "a list of 8 entries",
        json.dumps({"features": [{"min": "1"}] * 8}): "numbers as min",
        json.dumps({"features": [{"min": 2, "max": 1}] * 8}): "min < max",
    }
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.json").write_text(text)
        steps.append(["choose", good, tmp_path / f"{index}.json"])
    first, *refusals, moved = in_browser(
        tmp_path, ["choose", good], *steps, ["enter", "features[0]", "59"]
    )
    for shown, words in zip(refusals, [*files.values(), *texts.values()], strict=True):
        assert words in shown["message"]
        assert shown["figures"] == first["figures"]
    for shown, step in zip(refusals, steps, strict=True):
        assert (shown["message"].split(":")[0], shown["isError"]) == (step[-1].name, True)
    assert moved["figures"]["Mean"] != first["figures"]["Mean"]
    assert (moved["message"], moved["isError"]) == ("", False)


def test_labels_keep_the_typed_row_and_a_local_model_needs_no_network(tmp_path):
    ranges = settings(tmp_path / "ranges.json", predictor_and_rows("gaussian")[1])
    steps = ["choose", tflite_file("gaussian", tmp_path)], ["enter", "features[3]", "99,5"]
    _, opened, typed, renamed = in_browser(tmp_path, ["go_offline"], *steps, ["choose", ranges])
    assert (opened["message"], opened["visible"]) == ("", True)
    assert typed["figures"]["Mean"] != opened["figures"]["Mean"]
    assert (renamed["values"][3], renamed["axis"]) == ("99,5", "x3")


def test_an_inputs_file_beside_the_page_serves_a_chosen_model_that_it_fits(tmp_path):
    settings(tmp_path / "inputs.json", predictor_and_rows("gaussian")[1])
    other = tfsvi.export.tflite(tfsvi.Predictor(untrained(mlp())), tmp_path / "other.tflite").path
    fits, misfits = in_browser(
        tmp_path, ["choose", tflite_file("gaussian", tmp_path)], ["choose", other]
    )
    assert (fits["labels"][0], fits["message"]) == ("x0", "")
    assert misfits["labels"][0] == "features[0]"
    assert "inputs.json beside the page was not used" in misfits["message"]


@functools.cache
def houses():
    random, rows = np.random.default_rng(0), 600
    frame = pd.DataFrame(
        {
            "Age": random.integers(18, 80, rows),
            "Town": random.choice(["Oslo", "Bonn", "<b>Lyon"], rows),
            "Floor": pd.Categorical(random.choice([10, 70], rows)),
            "Sold": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(random.integers(900, size=rows), "D"),
            "Income": np.where(
                np.arange(rows) % 9, random.lognormal(11, 0.5, rows).round(), np.nan
            ),
        }
    )
    price = 2e6 + 1e4 * frame["Age"] + 3e5 * (frame["Town"] == "Oslo") + random.normal(0, 5e4, rows)
    return frame, price.rename("Price")


def as_typed(row):
    (cells,) = row.astype(object).where(row.notna(), "").values
    return [str(each).removesuffix(" 00:00:00") for each in cells]


@pytest.mark.parametrize("size", [(1280, 720), (360, 640)])
def test_an_estimator_answers_a_typed_row_as_it_does_in_python(size, tmp_path):
    (frame, price), rows = houses(), [houses()[0][at : at + 1] for at in (0, 1)]
    regressor = BayesianRegressor(random_state=0).fit(frame, price)
    tfsvi.export.tflite(regressor, tmp_path / "model.tflite")
    _, *typed, nudged, _, (before, swiped), far, wrong = in_browser(
        tmp_path,
        ["resize", *size],
        *(["type_row", *as_typed(row)] for row in rows),
        ["press", "Tab"],
        ["screenshot", tmp_path / "page.png"],
        ["swipe", "Age"],
        ["enter", "Age", "590"],
        ["enter", "Sold", "2024-02-30"],
    )
    for shown, row in zip(typed, rows, strict=True):
        mean, stddev = regressor.predict(row, return_std=True)
        assert numbers(shown["figures"]["Mean of Price"]) == pytest.approx(
            mean, abs=0.02 * stddev[0]
        )
        assert numbers(shown["figures"]["Total sd"]) == pytest.approx(stddev, rel=0.01)
        interval = pytest.approx(regressor.predict_interval(row)[0], abs=0.02 * stddev[0])
        assert numbers(shown["figures"]["90% interval"]) == interval
        assert shown["labels"] == list(frame)
        assert ("unlike" in shown["warning"]) == (regressor.novelty(row)[0] > 0.95)
    for shown in (*typed, nudged, far):
        assert (shown["cut"], shown["overflows"]) == (False, False)
        assert (shown["answerInView"], shown["focusInView"]) == (True, True)
    assert swiped["values"] == before["values"]
    assert swiped["scrolled"] > before["scrolled"] or size[0] > 1000
    assert "unlike those" in far["warning"]
    assert far["remarks"] == ["The data had 18 to 79."]
    assert (wrong["figures"], "needs a date" in wrong["warning"]) == ({}, True)


def test_the_page_gives_the_shared_tables_answers(tmp_path):
    tfsvi.export.tflite(table_rows.regressor(), tmp_path / "model.tflite")
    shown = {"": "(missing)", "unseen": "(another)"}
    rows = [
        {name: "" if cell is None else str(cell) for name, cell in sent.items()}
        | {x: shown.get(clean[x], str(clean[x])) for x in ("rooms", "postcode", "town", "floor")}
        for sent, clean in zip(table_rows.SENT, table_rows.CLEAN, strict=True)
    ]
    figures = [x["figures"] for x in in_browser(tmp_path, *(["fill_row", row] for row in rows))]
    table_rows.assert_expected(
        *([float(x[name]) for x in figures] for name in ("Mean", "Total sd"))
    )


@pytest.mark.parametrize("size", [(1280, 720), (360, 640)])
def test_each_kind_of_column_gets_a_control_that_suits_it(size, tmp_path):
    random, long = np.random.default_rng(0), "average_monthly_household_electricityConsumption"
    days = pd.Timestamp("2022-01-03") + pd.to_timedelta(random.integers(0, 680, 900), "D")
    frame = pd.DataFrame(
        {
            "day": days,
            "year": random.integers(1990, 2020, 900),
            "is new": random.random(900) < 0.5,
            "wait": pd.to_timedelta(random.uniform(0, 90, 900), "h"),
            long: random.normal(size=900),
        }
    )
    y = 10.0 * (days.dayofweek > 4) + random.normal(size=900)
    regressor = BayesianRegressor(random_state=0, steps=3000, refine=False).fit(frame, y)
    tfsvi.export.tflite(regressor, tmp_path / "model.tflite")
    slides = [["slide", *each] for each in [("year", 2001.4), ("is new", 0.7), ("day", 3.3)]]
    first, *_, slid, outside = in_browser(
        tmp_path, ["resize", *size], *slides, ["enter", "year", "2030"]
    )
    assert first["labels"] == ["day", "year", "is new", "wait (days)", long]
    assert first["modes"] == ["text", *["decimal"] * 4]
    assert (first["brokenWords"], first["overflows"], first["warning"]) == ([], False, "")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d 2001 1", " ".join(slid["values"][:3]))
    assert "year is outside the range" in outside["warning"]
    band, _, line = (np.array(each)[:, 1] for each in slid["shapes"])
    assert np.ptp(line) < 0.5 * np.ptp(band)  # the weekend's rise is no season
    assert "one day of the week" in slid["caption"]


def test_a_classifier_shows_its_own_class_names(tmp_path):
    frame, _ = houses()
    x = frame[["Age", "Floor"]]
    classifier = BayesianClassifier(random_state=0).fit(
        x, np.where(x["Age"] > 50, "old", "<i>young")
    )
    tfsvi.export.tflite(classifier, tmp_path / "model.tflite")
    (shown,) = in_browser(tmp_path, ["type_row", "52", "70"])
    row = pd.DataFrame({"Age": [52], "Floor": [70]})
    name, share = shown["figures"]["Most probable"].split(", ")
    assert (name, shown["legend"]) == (classifier.predict(row)[0], ["<i>young", "old"])
    assert numbers(share) == pytest.approx([100 * classifier.predict_proba(row).max()], abs=0.1)


def test_each_head_has_its_own_view(tmp_path):
    inputs = keras.Input((2,), name="features")
    network = keras.Model(
        inputs, {"cost": DenseFlipout(1)(inputs), "kind": DenseFlipout(2)(inputs)}
    )
    heads = {"cost": Gaussian(0.5, standardize=False), "kind": Categorical()}
    predictor = tfsvi.Predictor(tfsvi.BayesianModel(network, heads))
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite", labels={"kind_classes": ["a", "b"]})
    _, cost, kind = in_browser(
        tmp_path, ["type_row", "1", "2"], ["select", "cost"], ["select", "kind"]
    )
    assert numbers(cost["figures"]["Mean"]) == four_digits(predictor.predict([[1, 2]])["cost_mean"])
    assert kind["legend"] == ["a", "b"]


def test_the_answer_leads_with_the_action_of_least_cost(tmp_path):
    model = tfsvi.BayesianModel(mlp(2), Categorical())
    predictor = tfsvi.Predictor(model, costs=[[0, 5], [1, 0], [0.3, 0.3]], output_draws=True)
    actions = ["lend", "refuse", "<b>ask"]
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite", labels={"actions": actions})
    x = np.random.default_rng(0).integers(-9, 9, (200, 3))
    x = x[np.unique(predictor.predict(x)["action"], return_index=True)[1]]
    shown, outputs = (
        in_browser(tmp_path, *(["type_row", *map(str, r)] for r in x)),
        predictor.predict(x),
    )
    assert len(x) > 1
    for each, action, cost in zip(shown, outputs["action"], outputs["expected_cost"], strict=True):
        assert next(iter(each["figures"].items())) == ("Best action", actions[action])
        assert numbers(each["figures"]["Expected cost"]) == four_digits(cost)


def test_each_draw_is_a_curve(tmp_path):
    predictor = tfsvi.Predictor(untrained(mlp(2, 1, init_stddev=0.3)), samples=4, output_draws=True)
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    (tmp_path / "inputs.json").write_text('{"features": [{"min": -1, "max": 2}]}')
    shown, _ = in_browser(tmp_path, ["select", "Output 1"], ["screenshot", tmp_path / "page.png"])
    heights = np.array(shown["shapes"][2:])[..., 1]
    outputs = predictor.predict(np.linspace(-1, 2, heights.shape[1])[:, None])
    values = np.c_[outputs["mean"][:, 1], outputs["draws"][..., 1]].T
    scale = np.polyfit(values.ravel(), heights.ravel(), 1)
    assert np.polyval(scale, values) == pytest.approx(heights, abs=0.01)  # pixels
    assert shown["legend"].count("Draws") == 1


@pytest.mark.parametrize(("by", "known", "other"), [("Town", "Oslo", "Bonn"), ("Age", "30", "31")])
def test_a_group_that_was_not_calibrated_is_named(by, known, other, tmp_path):
    frame = houses()[0][["Town", "Age"]]
    rows, predictor = frame.assign(Town="Oslo", Age=30), on_columns(frame)
    tfsvi.export.tflite(predictor.calibrate(rows, frame["Age"], by=by), tmp_path / "model.tflite")
    shown = in_browser(tmp_path, ["fill_row", {by: known}], ["fill_row", {by: other}])
    assert [f"not calibrated for this {by}" in each["warning"] for each in shown] == [False, True]
