"""Whatever fits also exports, and every kind of file runs in the API that phones use."""

from importlib import metadata

import keras
import numpy as np
import pandas as pd
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from packaging.version import Version

import tfsvi
from tests.helpers import assert_same, client, regression_data, untrained
from tests.session_loader import RefusedError, Served
from tfsvi import Predictor, export, likelihoods
from tfsvi.export import _litert
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.layers import DenseFlipout
from tfsvi.sklearn import BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = regression_data(300)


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


@pytest.mark.parametrize("names", [["x", "X", "self", ""], ["tfsvi_input_1", "é", "class", "mean"]])
def test_any_column_name(names, tmp_path):
    frame = pd.DataFrame(X, columns=names[1:]).assign(**{"town": ["a", "b"] * 150})
    frame.columns = [*names[1:], names[0]]
    fitted, rows = quick().fit(frame, Y), frame.to_dict("list")
    served = Served(export.saved_model(fitted, tmp_path / "1", warmup=True).path)
    lite = client("litert_client").Model(export.tflite(fitted, tmp_path / "m").path)
    for outputs in (served.run(rows), lite.predict(rows)):
        assert_same(outputs["mean"], fitted.predict(frame), atol=1e-3)


def test_many_targets(tmp_path):
    y = np.sin(X @ np.random.default_rng(0).normal(size=(3, 40)))
    fitted = quick(refine=True, rank=32).fit(X, y)
    content = export.tflite(fitted, tmp_path / "m").path.read_bytes()
    assert_same(_litert.run(content, {"features": X}, None)["mean"], fitted.predict(X), atol=1e-3)


def test_many_levels_that_are_numbers(tmp_path):
    frame = pd.DataFrame(
        {"shop": pd.Categorical(np.arange(300) % 50 * 3), "town": ["a", "b"] * 150}
    )
    fitted = quick().fit(frame, Y)
    for batch_size in (None, 1):
        report = export.tflite(fitted, tmp_path / "m", batch_size=batch_size)
        outputs = client("litert_client").Model(report.path).predict(frame.to_dict("list"))
        assert_same(outputs["mean"], fitted.predict(frame), atol=1e-3)
    assert report.obstacles["tflite_micro"] == []


def test_a_refined_recurrent_network_whose_last_layers_are_sampled(tmp_path):
    last = [DenseFlipout(units, kind, init_stddev=0.2) for units, kind in ((8, "relu"), (1, None))]
    model = untrained(keras.Sequential([keras.Input((3, 1)), keras.layers.GRU(4), *last]))
    report = model.refine(x := X[..., None], X[:, 2] / 4, rank=16)
    assert len(report.sampled_layers) == 2
    expected = (predictor := Predictor(model)).predict(x)
    content = export.tflite(predictor, tmp_path / "m", batch_size=1).path.read_bytes()
    served = Served(export.saved_model(predictor, tmp_path / "1").path)
    for outputs in (_litert.run(content, {"inputs": x}, 1), served.run({"inputs": x})):
        assert_same(outputs["epistemic_variance"], expected["epistemic_variance"], rtol=1e-3)


def test_the_servers_session_refuses_every_wrong_shape(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.exp(3 * X[:, 1]), "c": X[:, 2]})
    sequences = keras.Sequential([keras.Input((None, 2), name="features"), DenseFlipout(1)])
    row, ones = {"a": [1.0], "b": [1.0], "c": [1.0], "town": ["x"]}, np.ones
    others = [{"a": [1.0, 2.0]}, {"b": [[1.0]]}, {"b": [[1.0, 2.0]]}, {"town": "x"}, {"c": []}]
    matrices = [{"features": ones(x)} for x in [(2, 3), (1, 1), (1, 4), 3, (1, 1, 3), ()]]
    cases = [
        (quick().fit(X, Y), *matrices),
        (quick().fit(frame, Y), *matrices),
        (quick().fit(frame.assign(town=["x", "y"] * 150), Y), row, *(row | x for x in others)),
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


@pytest.fixture(scope="module")
def predictors():
    trunk = [keras.Input((3,), name="features"), keras.layers.Dense(96, "relu")]
    labels, found = X.argmax(axis=1), {}
    for kind, likelihood, y in [
        ("regression", likelihoods.Gaussian(0.5, standardize=False), Y - 10),
        ("classifier", likelihoods.Categorical(), labels),
    ]:
        keras.utils.set_random_seed(0)
        network = keras.Sequential([*trunk, DenseFlipout(1 if y is not labels else 3)])
        (model := tfsvi.BayesianModel(network, likelihood)).refine(X, y, 32)
        quantiles = () if y is labels else (0.05, 0.95)
        found[kind] = Predictor(model, samples=8, quantiles=quantiles).calibrate(X, y), y
    return found


@pytest.mark.parametrize("kind", ["regression", "classifier"])
@pytest.mark.parametrize("quantize", [None, "float16", "int8", "full_int8"])
def test_a_file_runs_as_the_snippets_for_phones_run_it(kind, quantize, predictors, tmp_path):
    if kind == "classifier" and Version(metadata.version("ai-edge-litert")) < Version("2.4"):
        pytest.skip("its Python buffers hold no booleans")
    predictor, y = predictors[kind]
    options = {"quantize": quantize, "batch_size": 1, "calibration_data": (X, y)}
    report, key = export.tflite(predictor, tmp_path / "m.tflite", **options), "serving_default"
    model = CompiledModel.from_file(str(report.path))
    abouts = {each["name"]: each for each in report.description["outputs"]}
    inputs = {"features": model.create_input_buffer_by_name(key, "features")}
    outputs = {name: model.create_output_buffer_by_name(key, name) for name in abouts}
    inputs["features"].write(X[:1])
    model.run_by_name(key, inputs, outputs)
    found = {
        name: outputs[name].read(np.prod(x["shape"]), np.dtype(x["dtype"]).type).reshape(x["shape"])
        for name, x in abouts.items()
    }
    assert_same(found, _litert.run(report.path.read_bytes(), {"features": X[:1]}, 1), 1e-4, 1e-5)

    # LiteRT's NPU compilers give up a graph if they cannot read an op's options.
    file = Flatbuffer(report.path.read_bytes())
    for op in (op for graph in file.model.subgraphs for op in graph.operators):
        if (name := file.name_of(op)) in ("ADD", "SUB", "MUL", "DIV", "CONCATENATION", "MEAN"):
            assert op.builtinOptionsType != schema.BuiltinOptions.NONE, name
