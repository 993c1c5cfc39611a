"""What keeps a TFLite file off the GPU delegate or TFLite Micro."""

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.export.files import ending_in_one_output
from tests.helpers import client, mlp, needs_micro, regression_data, untrained, without_spread
from tfsvi import Predictor, export, likelihoods
from tfsvi.export import _micro, _tflite
from tfsvi.layers import Conv2DFlipout, DenseFlipout

pytestmark = pytest.mark.slow

X, _ = regression_data()
MEAN = "its OpenGL backend has a MEAN only over height and width"  # as every guard has another


@without_spread
def test_the_report_says_what_keeps_a_file_off_a_device(tmp_path):
    def obstacles(predictor, **options):
        return export.tflite(predictor, tmp_path / "model", **options).obstacles

    predictor = Predictor(untrained(mlp()), samples=16)
    open_shape = "an input's shape is open (see `batch_size`)"
    assert obstacles(predictor, batch_size=1) == {"gpu_delegate": [MEAN], "tflite_micro": []}
    assert obstacles(predictor) == {
        "gpu_delegate": [open_shape, "its OpenGL backend has no LESS, SELECT_V2", MEAN],
        "tflite_micro": [open_shape],
    }
    trunk = [keras.Input((3,)), keras.layers.Dense(128, "gelu"), keras.layers.Dense(3)]
    network = keras.Sequential([*trunk, keras.layers.Activation("log_softmax"), mlp()])
    assert obstacles(
        Predictor(untrained(network), samples=1), batch_size=1, quantize="float16"
    ) == {
        "gpu_delegate": ["it has no LOG_SOFTMAX", MEAN],
        "tflite_micro": ["it has no GELU", "it takes no float16 weights"],
    }


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: ending_in_one_output((3,), dtype="uint8"), ["it has no CAST of uint8"]),
        (lambda: ending_in_one_output((3,), dtype="float64"), ["it has no CAST of float64"]),
        (
            lambda: ending_in_one_output((3, 3, 3, 2), layers.Cropping3D(1)),
            ["its STRIDED_SLICE takes at most 4 axes, not 5"],
        ),
    ],
)
def test_the_report_knows_the_limits_of_micros_kernels(make, expected, tmp_path):
    report = export.tflite(make(), tmp_path / "model", batch_size=1)
    assert report.obstacles["tflite_micro"] == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (keras.ops.ceil, ["it has no CEIL"]),
        (keras.ops.floor, ["its OpenCL and Metal backends have no FLOOR"]),
        (lambda x: keras.ops.max(x, axis=1), ["its OpenGL backend has no REDUCE_MAX"]),
        (
            lambda x: keras.ops.cast(x, "int16"),
            ["it has no CAST, RESHAPE of int16", "its OpenGL backend has no CAST"],
        ),
        (
            lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x),
            ["it refuses this use of NOT_EQUAL", "its OpenGL backend has no NOT_EQUAL, SELECT_V2"],
        ),
        (
            lambda x: keras.ops.matmul(x[:, None], np.float32([[[1], [2]], [[3], [4]]])),
            [
                "its BATCH_MATMUL takes no stack of constant kernels",
                "its OpenGL backend has no BATCH_MATMUL",
            ],
        ),
    ],
)
@without_spread
def test_the_report_says_which_gpu_backend_refuses_an_op(function, expected, tmp_path):
    predictor = ending_in_one_output((3, 2), layers.Lambda(function), samples=1)
    report = export.tflite(predictor, tmp_path / "model", batch_size=1)
    assert report.obstacles["gpu_delegate"] == [*expected, MEAN]


def with_a_skip():
    inputs = keras.Input((4, 3), name="features")
    outputs = DenseFlipout(1)(layers.Flatten()(inputs + DenseFlipout(3, "tanh")(inputs)))
    return Predictor(untrained(keras.Model(inputs, outputs)), samples=130)


def with_a_likelihood(likelihood, **options):
    model = tfsvi.BayesianModel(mlp(likelihood.outputs_per_target), likelihood)
    model.compile("adam", run_eagerly=True)
    model.fit(X[:8], np.arange(1, 9), verbose=0)
    return Predictor(model, samples=12, **options)


@needs_micro
@pytest.mark.parametrize(
    "make",
    [
        with_a_skip,
        lambda: ending_in_one_output((4, 4, 1), Conv2DFlipout(2, 3), samples=23, method="weights"),
        lambda: with_a_likelihood(likelihoods.LogNormal(), quantiles=(0.1, 0.9)),
        lambda: with_a_likelihood(likelihoods.StudentT(), quantiles=(0.1, 0.9)),
        lambda: with_a_likelihood(likelihoods.NegativeBinomial(), quantiles=(0.1, 0.9)),
        lambda: with_a_likelihood(likelihoods.Poisson()),  # whose outputs share a tensor
        lambda: with_a_likelihood(likelihoods.Gamma(), quantiles=(0.1, 0.9)),
    ],
)
def test_our_own_graphs_run_in_micro(make, tmp_path):
    report = export.tflite(make(), tmp_path / "model", batch_size=1)
    assert report.obstacles["tflite_micro"] == []
    assert not {"TILE", "SELECT", "REDUCE_MIN"} & report.ops.keys()
    assert report.arena_bytes


@needs_micro
def test_the_arena_is_the_smallest_that_micro_accepts(tmp_path):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    report = export.tflite(Predictor(untrained(mlp())), tmp_path / "model", batch_size=1)
    assert f"{report.arena_bytes:,} bytes" in " ".join(str(report).split())
    Interpreter.from_file(str(report.path), arena_size=report.arena_bytes).invoke()
    with pytest.raises(RuntimeError, match="allocate"):
        Interpreter.from_file(str(report.path), arena_size=int(0.95 * report.arena_bytes))


@needs_micro
def test_the_verdict_comes_from_the_run(tmp_path, monkeypatch):
    def verdict(predictor):
        report = export.tflite(predictor, tmp_path / "model", batch_size=1)
        return report.arena_bytes, report.obstacles["tflite_micro"]

    def off_by_a_tenth(*arguments, run=_micro.run):
        trial = run(*arguments)
        return trial._replace(outputs={k: 1.1 * v for k, v in trial.outputs.items()})

    def foreseeing(*reasons):
        """As tables that are out of date would."""
        monkeypatch.setattr(_tflite, "find_obstacles", lambda _: {"tflite_micro": list(reasons)})

    foreseeing("it has no ADD")
    plain = ending_in_one_output((3,))
    assert verdict(plain)[1] == []
    foreseeing()
    arena, (said,) = verdict(ending_in_one_output((3,), layers.Activation("gelu")))
    assert (arena, "GELU" in said, said[:8]) == (None, True, "it said:")
    monkeypatch.setattr(_micro, "run", off_by_a_tenth)
    assert verdict(plain) == (None, ["its answers are not LiteRT's"])
    monkeypatch.setattr(_micro, "is_installed", lambda: False)
    assert verdict(plain) == (None, [])


def test_equal_outputs_each_have_a_position(tmp_path):
    predictor = with_a_likelihood(likelihoods.Poisson())
    report = export.tflite(predictor, tmp_path / "model")
    positions = client("litert_client").Model(report.path).positions()["outputs"]
    assert positions == [each["name"] for each in report.description["outputs"]]
    assert sorted(positions) == sorted(predictor.predict(X))
