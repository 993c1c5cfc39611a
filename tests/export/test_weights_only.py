"""`quantize="float16"` and `"int8"`."""

import dataclasses
import re

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from sklearn.datasets import load_diabetes

import tfsvi
from _tfsvi_light.options import QUANTIZER_NAMES
from tests.export.files import answers, ending_in_one_output
from tests.helpers import (
    assert_same,
    compiled,
    untrained,
)
from tfsvi import Predictor, export
from tfsvi.export._quantizers import QUANTIZERS, Int8, Quantizer, encodings
from tfsvi.export._quantizers.weights import find_weights, rewrite
from tfsvi.layers import DenseFlipout, DenseLocalReparameterization

pytestmark = pytest.mark.slow

X, Y = load_diabetes(return_X_y=True)
X = (X / X.std(axis=0)).astype("float32")
SEEN, UNSEEN = X[:240], X[240:]
LIMITS = {"float16": 0.01, "int8": 0.05}


@pytest.fixture(scope="module")
def model():
    """Trained until its variances span four orders of magnitude."""
    keras.utils.set_random_seed(0)
    sizes = [(64, "relu"), (96, "relu"), (1, None)]
    layers = [DenseLocalReparameterization(*size, init_stddev=0.0025) for size in sizes]
    rate = keras.optimizers.schedules.CosineDecay(0.02, 2000)
    model = compiled(keras.Sequential([keras.Input((10,)), *layers]), alpha=0.02, rate=rate)
    model.fit(SEEN, Y[:240], batch_size=64, steps_per_epoch=2000, verbose=0)
    variances = layers[1].kernel_posterior.variance().numpy()
    assert variances.max() > 1e4 * variances.min()
    return model


@pytest.fixture(scope="module")
def int8_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "model.tflite"
    return export.tflite(Predictor(model, samples=16), path, quantize="int8", sample_inputs=SEEN)


def run(file, x, **options):
    return answers(getattr(file, "path", file), options, inputs=x)


def stddev_error(actual, expected, name="epistemic_variance"):
    # A row of dead ReLUs has no epistemic variance at all, or only rounding.
    floor = np.where(expected[name] > 0, 0, 1e-10 * expected.get("variance", 1))
    return np.percentile(np.abs(np.sqrt((actual[name] + floor) / (expected[name] + floor)) - 1), 95)


def wide(outputs=1, init_stddev=0.05):
    layers = [DenseFlipout(64, "relu", init_stddev=init_stddev) for _ in range(2)]
    return keras.Sequential([keras.Input((10,)), *layers, DenseFlipout(outputs, init_stddev=0.05)])


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_a_trained_posterior_keeps_its_uncertainty_on_unseen_rows(method, model, tmp_path):
    predictor = Predictor(model, samples=16, method=method)
    sizes = [export.tflite(predictor, tmp_path / "model").size]
    for quantize, limit in LIMITS.items():
        report = export.tflite(predictor, tmp_path / "model", quantize=quantize, sample_inputs=SEEN)
        sizes.append(report.size)
        for x in (UNSEEN, 3 * UNSEEN):
            actual, expected = run(report, x), predictor.predict(x)
            assert stddev_error(actual, expected) < limit
            shift = np.abs(actual["mean"] - expected["mean"]) / np.sqrt(expected["variance"])
            assert np.percentile(shift, 95) < 2 * limit
        measured = stddev_error(run(report, SEEN), predictor.predict(SEEN))
        assert report.moment_errors["epistemic_stddev"] == pytest.approx(measured, rel=0.01)
    assert 0.7 * sizes[0] > sizes[1] > sizes[2]


def storage(report, name):
    """An older Keras numbers a layer's scope."""
    return {k.replace("_1/", "/").split()[0]: v for k, v in report.weights.items()}[name]


def test_a_weight_stays_exact_where_the_error_demands_it(tmp_path):
    # Two nearly equal inputs with large, opposite weights: rounding them leaves no difference.
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(64, 32)), 2, axis=1).astype("float32")
    large = np.repeat(3000 * random.normal(size=(32, 64)), 2, axis=0) * np.resize([1, -1], (64, 1))
    first, last = DenseFlipout(64, name="first"), DenseFlipout(64, name="last")
    network = keras.Sequential([keras.Input((64,)), first, last])
    first.set_kernel_posterior(large + random.normal(size=(64, 64)) / 8, 0.05)
    predictor = Predictor(untrained(network, stddev=5.0), samples=4)
    report = export.tflite(predictor, tmp_path / "model", quantize="int8", sample_inputs=x)
    assert storage(report, "first/mean") == "float32"
    assert storage(report, "last/mean").startswith("int8")
    assert re.search(r"float32 +first(_1)?/mean \[64, 64\]", str(report))


def test_a_row_does_not_depend_on_its_batch_mates(int8_file):
    assert "int8 arithmetic" in int8_file.weights.values()
    batch = np.concatenate([UNSEEN[:1], 1000 * UNSEEN[1:9]])
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        alone, among = (
            run(int8_file, x, experimental_op_resolver_type=resolver) for x in (batch[:1], batch)
        )
        assert_same({name: value[:1] for name, value in among.items()}, alone)


def test_a_runtime_without_xnnpack_is_within_tolerance_too(int8_file, model):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    actual = run(int8_file, UNSEEN, experimental_op_resolver_type=plain)
    assert stddev_error(actual, Predictor(model, samples=16).predict(UNSEEN)) < 0.05


def test_constants_are_aligned_and_have_one_scale_each(int8_file):
    content = int8_file.path.read_bytes()
    file, start = schema.ModelT.InitFromPackedBuf(content), np.frombuffer(content, "u1").ctypes.data
    buffers = [each.data for each in file.buffers if each.data is not None]
    assert {(data.ctypes.data - start) % 16 for data in buffers} == {0}
    integers = [each for each in file.subgraphs[0].tensors if each.type == schema.TensorType.INT8]
    assert {len(each.quantization.scale) for each in integers} == {1}


@pytest.mark.parametrize("init_stddev", [1e-9, 1e3])
def test_variances_beyond_float16s_range_are_rescaled(init_stddev, tmp_path):
    layer = DenseFlipout(256, kernel_initializer="zeros", init_stddev=init_stddev, name="only")
    predictor = Predictor(untrained(keras.Sequential([keras.Input((10,)), layer])), samples=4)
    report = export.tflite(predictor, tmp_path / "model", quantize="float16")
    assert storage(report, "only/variance") == "float16"
    assert stddev_error(run(report, X), predictor.predict(X)) < 1e-3


def test_int8_without_real_rows_warns_and_spares_the_variances(model, tmp_path):
    with pytest.warns(UserWarning, match="0 real rows.*`sample_inputs`") as caught:
        report = export.tflite(Predictor(model, samples=16), tmp_path / "model", quantize="int8")
    assert caught[0].filename == __file__
    assert {kind for name, kind in report.weights.items() if "variance" in name} == {"float16"}
    assert "int8" in report.weights.values()
    assert "made-up rows" in str(report)


def classifier():
    return tfsvi.BayesianModel(wide(3), tfsvi.likelihoods.Categorical())


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (classifier, "mutual_information"),
        (lambda: [untrained(wide()), untrained(wide(init_stddev=0.1))], "epistemic_variance"),
    ],
)
def test_classifiers_and_mixtures(make, name, tmp_path):
    predictor = Predictor(make(), samples=16)
    report = export.tflite(predictor, tmp_path / "model", quantize="int8", sample_inputs=SEEN)
    assert {"int8 arithmetic", "rank 4"} <= {*report.weights.values()}
    assert stddev_error(run(report, UNSEEN), predictor.predict(UNSEEN), name) < 0.05


def image_trunk():
    layers = [
        keras.Input((8, 8, 3)),
        keras.layers.Conv2D(32, 3, activation="relu6", bias_initializer="ones"),
        keras.layers.DepthwiseConv2D(5, activation="relu", bias_initializer="ones"),
        keras.layers.Flatten(),
        keras.layers.Dense(32, "relu", bias_initializer="ones"),
    ]
    return layers, np.random.default_rng(0).normal(scale=9, size=(2, 8, 8, 3)).astype("float32"), 3


def text_trunk():
    layers = [
        keras.Input((4,), dtype="int32"),
        keras.layers.Embedding(20, 32),
        keras.layers.GRU(16),
    ]
    return layers, np.arange(8, dtype="int32").reshape(2, 4), 3


def dense_trunk():
    positive = keras.layers.Dense(64, "relu", kernel_initializer=keras.initializers.Constant(0.1))
    return [keras.Input((4, 16)), keras.layers.Flatten(), positive], np.ones((2, 4, 16), "f4"), 1


@pytest.mark.parametrize("make", [image_trunk, text_trunk, dense_trunk])
def test_every_encoding_of_a_plain_trunk_computes_what_the_original_did(make, tmp_path):
    layers, x, count = make()
    network = keras.Sequential([*layers, DenseFlipout(1, init_stddev=0.1)])
    report = export.tflite(Predictor(untrained(network), samples=4), tmp_path / "m", batch_size=2)
    content, expected = report.path.read_bytes(), run(report, x)
    weights = find_weights(content)
    assert len(weights) == count
    for weight in weights:
        for encoding in weight.encoder(weight.values):
            rewritten = rewrite(content, {weight: encoding})
            assert len(rewritten) < len(content)
            error = 1e-3 if encoding.label == "float16" else 2e-2
            assert_same(run(rewritten, x), expected, rtol=error, atol=error * 1e-2)


def test_factors_recover_a_few_narrow_units_among_many_near_the_prior():
    random = np.random.default_rng(0)
    kernel = np.outer(random.uniform(0.5, 1, 128), random.uniform(0.5, 1, 128)).astype("float32")
    kernel[[3, 50, 99]] *= 10 ** random.uniform(-6, 0, (3, 128))
    kernel[:, [7, 8]] *= 10 ** random.uniform(-6, 0, (128, 2))
    encoding = encodings.dense_encodings(kernel)[0]
    assert encoding.label == "rank 8"
    assert min(encoding.values.min(), encoding.projection.min()) >= 0
    assert_same(encoding.values @ encoding.projection, kernel, atol=0)


def test_a_quantised_file_that_is_out_of_tolerance_is_not_written(model, tmp_path, monkeypatch):
    class Int3(Quantizer):
        tolerance = Int8.tolerance

        def apply(self, graph, content):
            plan = {x: y for x in find_weights(content) for y in x.encodings() if y.label == "int8"}
            crude = {x: dataclasses.replace(y, values=y.values // 32 * 32) for x, y in plan.items()}
            return rewrite(content, crude)

    assert [None, *QUANTIZER_NAMES] == list(QUANTIZERS)  # the command line offers them all
    monkeypatch.setitem(QUANTIZERS, "int3", Int3)
    with pytest.raises(RuntimeError, match="past the tolerance"):
        export.tflite(Predictor(model), tmp_path / "model", quantize="int3", sample_inputs=SEEN)
    assert not list(tmp_path.iterdir())


def test_intervals_are_calibrated_again_on_the_file(model, tmp_path):
    x, y = UNSEEN[:199], Y[240:439, None]
    # On other targets, so that a threshold that was merely kept would show.
    predictor = Predictor(model, samples=16).calibrate(x, y + 100, level=0.8)
    before = predictor.predict(x)
    report = export.tflite(predictor, tmp_path / "model", quantize="int8", calibration_data=(x, y))
    outputs = run(report, x)
    assert report.real_rows == 199
    assert {*report.weights.values()} != {"float32"}
    stddev = np.sqrt(outputs["variance"])
    threshold = np.sort(np.abs(y - outputs["mean"]) / stddev, axis=0)[159]
    assert_same(outputs["upper"] - outputs["mean"], threshold * stddev, rtol=3e-5)
    assert np.sum((outputs["lower"] <= y) & (y <= outputs["upper"])) == 160
    assert_same(predictor.predict(x), before)


def test_sets_are_calibrated_again_in_a_fixed_batch(tmp_path):
    x, y = X[:99], np.arange(99) % 3
    predictor = Predictor(classifier(), samples=8).calibrate(x, y)
    options = {"quantize": "int8", "batch_size": 7, "calibration_data": (x, y)}
    report = export.tflite(predictor, tmp_path / "model", **options)
    sets = np.concatenate(
        [run(report, rows)["prediction_set"] for rows in np.resize(x, (15, 7, 10))]
    )
    assert sets[np.arange(99), y].sum() == 90


def test_bad_options_are_refused(model, tmp_path):
    plain = Predictor(model, samples=2)
    calibrated = plain.calibrate(X, Y)
    for predictor, options, message in [
        (
            plain,
            {"quantize": "int4"},
            r"`quantize` must be one of \[None, 'float16', 'int8', 'full_int8'\]",
        ),
        (plain, {"calibration_data": (X, Y)}, "`predictor` is not calibrated"),
        (calibrated, {"quantize": "float16"}, r"Pass .* `calibration_data=\(x, y\)`"),
        (calibrated, {"calibration_data": X}, "must be a pair"),
        (calibrated, {"calibration_data": (X, Y[1:])}, "`calibration_data.*441 rows"),
        (calibrated, {"calibration_data": (X[:5], Y[:5])}, "`calibration_data.*at least 9 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            export.tflite(predictor, tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("activation", "label", "before", "after"),
    [
        (None, "int8 arithmetic", "1.13.1", "2.3.0"),
        (None, "float16", "1.13.1", "1.15.0"),
        ("gelu", "int8 arithmetic", "2.9.0", "2.9.0"),
    ],
)
def test_the_oldest_runtime_follows_the_rewritten_ops(activation, label, before, after, tmp_path):
    def oldest_runtime(content):
        model = flatbuffer_utils.read_model_from_bytearray(content)
        (entry,) = [each for each in model.metadata if each.name == b"min_runtime_version"]
        return bytes(model.buffers[entry.buffer].data).decode()

    predictor = ending_in_one_output((32,), keras.layers.Dense(32, activation))
    content = export.tflite(predictor, tmp_path / "model", batch_size=1).path.read_bytes()
    (weight,) = find_weights(content)
    (encoding,) = [each for each in weight.encoder(weight.values) if each.label == label]
    assert oldest_runtime(content) == before.ljust(16, "\0")
    assert oldest_runtime(rewrite(content, {weight: encoding})) == after.ljust(16, "\0")
