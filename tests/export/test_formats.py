"""Both formats give the predictor's answers, for any kind of network."""

import dataclasses
import json

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import tfsvi
from tests.export.files import answers, contents
from tests.helpers import (
    Subclassed,
    assert_same,
    client,
    compiled,
    eager,
    mlp,
    regression_data,
    untrained,
)
from tests.prediction.test_weights import (
    shared_layer,
    skip_connections,
    time_distributed,
)
from tests.session_loader import Served
from tfsvi import Predictor, export
from tfsvi.export import _litert
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(70)
EXPORTS = [export.saved_model, export.tflite]


@pytest.fixture(scope="module")
def predictor():
    scale = keras.layers.Normalization()
    scale.adapt(X)
    model = eager(
        keras.Sequential([keras.Input((3,), name="features"), scale, mlp(activation="tanh")])
    )
    model.fit(X, Y, epochs=5, verbose=0)
    return Predictor(model, samples=16)


def tflite_ops(path):
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    return {names[op.builtinCode] for op in model.operatorCodes}


@pytest.fixture(scope="module", params=EXPORTS)
def report(request, predictor, tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "new folder" / "model"
    return request.param(predictor, path, sample_inputs=X)


def test_a_file_gives_the_predictors_answers_at_any_batch_size(report, predictor):
    for rows in (1, 7, 70):
        assert_same(answers(report.path, features=X[:rows]), predictor.predict(X[:rows]), rtol=1e-4)
    assert report.inputs == {"features": ((None, 3), "float32")}
    assert report.errors.keys() == report.outputs.keys() == predictor(X).keys()
    assert "epistemic_variance  float32[any, 1]" in str(report)


@pytest.mark.parametrize("method", ["local", "weights"])
def test_a_classifier_has_only_built_in_ops_and_no_random_one(method, tmp_path):
    model = tfsvi.BayesianModel(mlp(3, init_stddev=1.0), tfsvi.likelihoods.Categorical())
    predictor, path = Predictor(model, samples=8, method=method), tmp_path / "model.tflite"
    export.tflite(predictor, path)
    ops = tflite_ops(path)
    assert "EXP" in ops
    assert not [op for op in ops if op == "CUSTOM" or "RANDOM" in op or "VAR" in op]
    assert_same(answers(path, features=X), predictor.predict(X), atol=1e-5)


def test_the_report_as_json(report):
    fields = json.loads(report.to_json())
    assert list(fields) == [field.name for field in dataclasses.fields(export.Report)]
    assert fields["path"] == str(report.path)
    assert fields["inputs"] == {"features": [[None, 3], "float32"]}
    assert fields["ops"]["FULLY_CONNECTED" if report.path.is_file() else "MatMul"] == 4
    assert fields["real_rows"] == 64
    assert fields["latency"] > 0
    assert max(fields["moment_errors"].values()) < 1e-5
    assert fields["monte_carlo_errors"]["epistemic_stddev"] > 0.01
    assert "95th percentile of 64 real rows" in str(report)


def test_a_fixed_batch_size_is_in_the_file(predictor, tmp_path):
    report = export.tflite(predictor, tmp_path / "model", batch_size=9, sample_inputs=X[:2])
    assert report.size == report.path.stat().st_size
    assert Interpreter(str(report.path)).get_input_details()[0]["shape_signature"].tolist() == [
        9,
        3,
    ]
    assert_same(answers(report.path, features=X[:9]), predictor.predict(X[:9]), rtol=1e-4)


def test_tiny_variances_survive_in_tflite(tmp_path):
    predictor = Predictor(
        untrained(
            keras.Sequential(
                [keras.Input((3,)), DenseFlipout(1, kernel_initializer="zeros", init_stddev=1e-9)]
            )
        )
    )
    export.tflite(predictor, tmp_path / "model")
    variance = answers(tmp_path / "model", inputs=X)["epistemic_variance"]
    assert_same(variance, 1e-18 * (X**2).sum(axis=1, keepdims=True), rtol=1e-3, atol=0)


@pytest.mark.parametrize("write", EXPORTS)
@pytest.mark.parametrize(
    "make", [skip_connections, shared_layer, time_distributed, lambda: (Subclassed(), X)]
)
def test_other_kinds_of_network_export(write, make, tmp_path):
    network, x = make()
    model, x = untrained(network), x.astype("float32")
    model(x)
    predictor = Predictor(model, samples=4)
    write(predictor, tmp_path / "model")
    assert_same(answers(tmp_path / "model", inputs=x), predictor.predict(x), 1e-4, 1e-5)


def test_moments_export_with_the_inputs_joined_to_an_uncertain_tensor(tmp_path):
    inputs = keras.Input((3,))
    joined = keras.layers.Concatenate()([inputs, DenseFlipout(4, init_stddev=0.1)(inputs)])
    model = untrained(keras.Model(inputs, DenseFlipout(1, init_stddev=0.1)(joined)))
    predictor = Predictor(model, method="moments")
    export.tflite(predictor, tmp_path / "model")
    assert_same(answers(tmp_path / "model", inputs=X), predictor.predict(X), 1e-4, 1e-5)


@pytest.mark.parametrize("write", EXPORTS)
@pytest.mark.parametrize("names", [("size", "kind"), ("Sepal length (cm)", "2nd-kind")])
def test_inputs_keep_their_names_and_types(write, names, tmp_path):
    size = keras.Input((1,), name=names[0])
    kind = keras.Input((), dtype="int32", name=names[1])
    joined = keras.ops.concatenate([size, keras.layers.Embedding(3, 2)(kind)], 1)
    network = keras.Model(dict(zip(names, (size, kind), strict=True)), DenseFlipout(1)(joined))
    predictor = Predictor(untrained(network))
    inputs = dict(zip(names, (X[:3, :1], np.arange(3, dtype="int32")), strict=True))
    write(predictor, tmp_path / "model")
    assert_same(answers(tmp_path / "model", **inputs), predictor.predict(inputs), 1e-4)


def test_text_trains_and_its_vocabulary_is_saved(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    model = compiled(
        keras.Sequential([keras.Input((), dtype="string"), lookup, mlp()]), jit_compile="auto"
    )
    words = np.array(["a", "b", "c", "a"])
    model.fit(words, [1, 2, 3, 1], batch_size=2, verbose=0)
    export.saved_model(Predictor(model), tmp_path / "model")
    assert_same(answers(tmp_path / "model", inputs=words), model.predict(words, verbose=0))


@pytest.mark.parametrize("write", EXPORTS)
def test_a_wrong_or_interrupted_export_leaves_the_old_file(write, predictor, tmp_path, monkeypatch):
    write(Predictor(untrained(mlp())), tmp_path / "model")
    before, serve, save = contents(tmp_path), ServingGraph.serve, ServingGraph.save

    def one_percent_off(self, *inputs):
        outputs = serve(self, *inputs)
        return outputs | {"epistemic_variance": 1.01 * outputs["epistemic_variance"]}

    def interrupted(self, folder, **signatures):
        save(self, folder, **signatures)
        raise KeyboardInterrupt

    for name, fault, error in [
        ("serve", one_percent_off, RuntimeError),
        ("save", interrupted, KeyboardInterrupt),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(ServingGraph, name, fault)
            with pytest.raises(error):
                write(predictor, tmp_path / "model")
        assert contents(tmp_path) == before
    write(predictor, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert_same(answers(tmp_path / "model", features=X), predictor.predict(X), rtol=1e-4)


def test_a_refined_recurrent_network_whose_last_layers_are_sampled(tmp_path):
    last = [DenseFlipout(units, kind, init_stddev=0.2) for units, kind in ((8, "relu"), (1, None))]
    model = untrained(keras.Sequential([keras.Input((3, 1)), keras.layers.GRU(4), *last]))
    x = regression_data(300)[0][..., None]
    report = model.refine(x, x[:, 2] / 4, rank=16)
    assert len(report.sampled_layers) == 2
    expected = (predictor := Predictor(model)).predict(x)
    content = export.tflite(predictor, tmp_path / "m", batch_size=1).path.read_bytes()
    served = Served(export.saved_model(predictor, tmp_path / "1").path)
    for outputs in (_litert.run(content, {"inputs": x}, 1), served.run({"inputs": x})):
        assert_same(outputs["epistemic_variance"], expected["epistemic_variance"], rtol=1e-3)


def test_shared_vectors_leave_a_file_as_the_stock_writer_has_it(predictor, tmp_path):
    content = export.tflite(predictor, tmp_path / "model", batch_size=1).path.read_bytes()
    file = Flatbuffer(content)
    shared, stock = file.content(), flatbuffer_utils.convert_object_to_bytearray(file.model)
    assert len(shared) < len(stock) - 8 * len(file.graph.operators)
    rewritten = flatbuffer_utils.convert_object_to_bytearray(Flatbuffer(shared).model)
    assert rewritten == flatbuffer_utils.convert_object_to_bytearray(Flatbuffer(bytes(stock)).model)


@pytest.mark.slow
def test_the_median_alone_exports_with_an_open_batch(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
    network = keras.Sequential([keras.Input((2,)), tfsvi.layers.DenseFlipout(1)])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(0.1, standardize=False))
    model.refine(x, x[:, 0], verbose=0)
    report = tfsvi.export.tflite(tfsvi.Predictor(model, quantiles=(0.5,)), tmp_path / "m.tflite")
    found = client("litert_client").Model(report.path).predict({"inputs": x})
    assert_same(found["quantiles"][..., 0], model.predict(x, verbose=0)["mean"])
