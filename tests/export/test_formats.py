import dataclasses
import json
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from tests.export.files import answers, contents
from tests.helpers import (
    Subclassed,
    assert_same,
    compiled,
    deep_mlp,
    eager,
    method_of,
    mlp,
    regression_data,
    run_python,
    untrained,
)
from tests.prediction.test_weights import (
    masked_sequence,
    shared_layer,
    skip_connections,
    time_distributed,
)
from tfsvi import Predictor, export
from tfsvi.export._comparison import monte_carlo_errors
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


@pytest.mark.parametrize("write", EXPORTS)
def test_a_file_gives_the_predictors_answers_at_any_batch_size(write, predictor, tmp_path):
    path = tmp_path / "new folder" / "model"
    report = write(predictor, path)
    for rows in (1, 7, 70):
        assert_same(answers(path, features=X[:rows]), predictor.predict(X[:rows]), rtol=1e-4)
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


@pytest.mark.parametrize(
    ("write", "product"), [(export.saved_model, "MatMul"), (export.tflite, "FULLY_CONNECTED")]
)
def test_the_report_as_json(write, product, predictor, tmp_path):
    report = write(predictor, tmp_path / "model", sample_inputs=X)
    fields = json.loads(report.to_json())
    assert list(fields) == [field.name for field in dataclasses.fields(export.Report)]
    assert fields["path"] == str(tmp_path / "model")
    assert fields["inputs"] == {"features": [[None, 3], "float32"]}
    assert fields["ops"][product] == 4
    assert fields["real_rows"] == 64
    assert fields["latency"] > 0
    assert max(fields["moment_errors"].values()) < 1e-5
    assert fields["monte_carlo_errors"]["epistemic_stddev"] > 0.01
    assert "95th percentile of 64 real rows" in str(report)


@pytest.mark.parametrize("method", ["local", "moments"])
def test_the_report_says_that_it_leaves_out_the_approximation_of_moments(method, tmp_path):
    report = export.saved_model(Predictor(untrained(mlp()), method=method), tmp_path / "model")
    assert report.method == method
    assert ("approximation of moments" in str(report)) == (method == "moments")


def test_the_monte_carlo_error_is_the_distance_from_many_samples(tmp_path):
    model = untrained(deep_mlp(init_stddev=0.3))
    exact = Predictor(model, samples=8192).predict(X)["epistemic_variance"]
    predictors = [Predictor(model, samples=16, seed=10 * seed) for seed in range(8)]
    true = [np.sqrt(each.predict(X)["epistemic_variance"] / exact) - 1 for each in predictors]
    model.network.set_weights([9 + each for each in model.network.get_weights()])  # not theirs
    reported = [monte_carlo_errors(ServingGraph(each.ensemble, X, None)) for each in predictors]
    assert np.mean([each["epistemic_stddev"] for each in reported]) == pytest.approx(
        np.percentile(np.abs(true), 95, axis=1).mean(), rel=0.25
    )


@pytest.mark.parametrize("write", EXPORTS)
def test_a_model_past_2_gb_is_refused_before_its_kernels_are_drawn(write, tmp_path):
    model = untrained(keras.Sequential([keras.Input((1024,)), DenseFlipout(1024)]))
    predictor = Predictor(model, samples=512, method="weights")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"2\.0 GB of float32 constants.*fewer samples"):
            write(predictor, tmp_path / "model")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert not contents(tmp_path)


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_the_size_is_foreseen(method, tmp_path):
    layers = [keras.Input((3,)), DenseFlipout(256, "relu"), DenseFlipout(256, "relu")]
    network = keras.Sequential([*layers, DenseFlipout(1)])
    network.set_weights(
        [0.1 * np.random.default_rng(0).normal(size=w.shape) for w in network.weights]
    )
    predictor = Predictor(untrained(network), samples=8, method=method)
    foreseen = method_of(predictor).constant_bytes()
    assert export.tflite(predictor, tmp_path / "model").size == pytest.approx(foreseen, rel=0.03)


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


def test_a_saved_model_needs_no_tfsvi_and_no_xla(predictor, tmp_path):
    export.saved_model(predictor, tmp_path / "1")
    assert b"_XlaMustCompile" not in (tmp_path / "1/saved_model.pb").read_bytes()
    code = """
        import sys, tensorflow.compat.v1 as tf
        with tf.Session(graph=tf.Graph()) as session:
            served = tf.saved_model.load(session, ["serve"], sys.argv[1]).signature_def
            inputs, outputs = served["serving_default"].inputs, served["serving_default"].outputs
            feed = {inputs["features"].name: [[1, 2, 3]]}
            print(session.run(outputs["variance"].name, feed)[0, 0])
        assert "tfsvi" not in sys.modules
    """
    expected = predictor.predict([[1, 2, 3]])["variance"].item()
    assert float(run_python(code, tmp_path / "1")) == pytest.approx(expected)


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


@pytest.mark.parametrize("write", EXPORTS)
def test_a_folder_of_other_files_is_never_replaced(write, predictor, tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    with pytest.raises(OSError, match="`path`"):
        write(predictor, tmp_path)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"keep"}


class AlwaysNoisy(keras.layers.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


def test_what_cannot_be_exported_is_refused(tmp_path):
    noisy = untrained(keras.Sequential([keras.Input((3,)), AlwaysNoisy(), mlp()]))
    with pytest.raises(ValueError, match="random numbers of its own"):
        export.saved_model(Predictor(noisy), tmp_path / "model")
    with pytest.raises(TypeError, match=r"Pass `tfsvi.Predictor\(model\)`"):
        export.tflite(noisy, tmp_path / "model")
    with pytest.raises(ValueError, match="built-in ops cannot run"):
        export.tflite(Predictor(untrained(masked_sequence()[0])), tmp_path / "model")
    assert not contents(tmp_path)
