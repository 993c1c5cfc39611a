"""Whatever table fits also exports."""

import keras
import numpy as np
import pandas as pd
import pytest

from tests.export.files import answers, on_columns, small
from tests.helpers import assert_same, client, regression_data, untrained
from tests.session_loader import RefusedError, Served
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout
from tfsvi.sklearn import BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = regression_data(300)
SKEWED = pd.DataFrame({"a": X[:, 0], "b": np.exp(3 * X[:, 1]), "c": X[:, 2]})


def quick(**options):
    return BayesianRegressor(**{"random_state": 0, "steps": 20, "refine": False, **options})


def test_times_with_offsets_and_a_sharp_daily_cycle(tmp_path):
    hours = pd.to_timedelta(np.random.default_rng(0).integers(0, 3650 * 24, 600), "h")
    times = (pd.Timestamp("2012-01-01", tz="UTC") + hours).tz_convert("Europe/Oslo")
    frame = pd.DataFrame({"at": [each.isoformat() for each in times]})
    fitted = quick(steps=3000).fit(frame, 10 * np.sin(times.tz_convert("UTC").hour * np.pi / 4))
    served = Served(export.saved_model(fitted, tmp_path / "1", sample_inputs=frame).path)
    lite = client("litert_client").Model(export.tflite(fitted, tmp_path / "m").path)
    for outputs in (served.run(rows := frame.to_dict("list")), lite.predict(rows)):
        assert_same(outputs["mean"][:, 0], fitted.predict(frame), atol=0.05)


def test_any_column_name(tmp_path):
    names = ["X", "self", "", "é", "class", "mean"]
    frame = pd.DataFrame(np.c_[X, X**2], columns=names)
    frame = frame.assign(x=["a", "b"] * 150, tfsvi_input_1=["c", "d", "e"] * 100)
    fitted, rows = quick().fit(frame, Y), frame.to_dict("list")
    served = Served(export.saved_model(fitted, tmp_path / "1", warmup=True).path)
    lite = client("litert_client").Model(export.tflite(fitted, tmp_path / "m").path)
    for outputs in (served.run(rows), lite.predict(rows)):
        assert_same(outputs["mean"], fitted.predict(frame), atol=1e-3)


@pytest.fixture(scope="module")
def of_many_targets():
    y = np.sin(X @ np.random.default_rng(0).normal(size=(3, 40)))
    return quick(refine=True, rank=32).fit(SKEWED, y)


def test_many_targets(of_many_targets, tmp_path):
    path = export.tflite(of_many_targets, tmp_path / "m").path
    outputs = answers(path, features=np.float32(SKEWED))
    assert_same(outputs["mean"], of_many_targets.predict(SKEWED), atol=1e-3)


def test_many_levels_that_are_numbers(tmp_path):
    shops = pd.Categorical(np.arange(300) % 50 * 3)
    frame = pd.DataFrame({"shop": shops, "town": ["a", "b"] * 150})
    predictor = on_columns(frame, Y)
    for batch_size in (None, 1):
        report = export.tflite(predictor, tmp_path / "m", batch_size=batch_size)
        outputs = client("litert_client").Model(report.path).predict(frame.to_dict("list"))
        assert_same(outputs["mean"], predictor.predict(frame)["mean"], atol=1e-3)
    assert report.obstacles["tflite_micro"] == []


def test_the_servers_session_refuses_every_wrong_shape(of_many_targets, tmp_path):
    sequences = keras.Sequential([keras.Input((None, 2), name="features"), DenseFlipout(1)])
    row, ones = {"a": [1.0], "b": [1.0], "c": [1.0], "town": ["x"]}, np.ones
    others = [{"a": [1.0, 2.0]}, {"b": [[1.0]]}, {"b": [[1.0, 2.0]]}, {"town": "x"}, {"c": []}]
    matrices = [{"features": ones(x)} for x in [(2, 3), (1, 1), (1, 4), 3, (1, 1, 3), ()]]
    cases = [
        (of_many_targets, *matrices),
        (small(), *matrices),
        (on_columns(SKEWED.assign(town=["x", "y"] * 150), Y), row, *(row | x for x in others)),
        (
            Predictor(untrained(sequences)),
            *({"features": ones(x)} for x in [(2, 5, 2), (1, 2, 1), (1, 2)]),
        ),
    ]
    for index, (predictor, right, *wrongs) in enumerate(cases):
        served = Served(export.saved_model(predictor, tmp_path / f"m{index}").path)
        assert np.isfinite(served.run(right)["mean"]).all()
        for wrong in wrongs:
            with pytest.raises(RefusedError, match="must have the shape"):
                served.run(wrong)
