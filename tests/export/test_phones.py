"""Every kind of TFLite file runs in the API that phones use."""

from importlib import metadata

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from packaging.version import Version

import tfsvi
from tests.helpers import assert_same, regression_data
from tfsvi import Predictor, export, likelihoods
from tfsvi.export import _litert
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(300)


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
