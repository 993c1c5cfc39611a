"""Without Micro at hand, the report finds an obstacle in just the files that it cannot run."""

import json
import subprocess

import numpy as np
import pytest
from environments import python_with
from keras import layers, ops
from runners import DRIVER

import tfsvi
from tests.export.files import ending_in_one_output as predictor_of
from tests.helpers import assert_same, client
from tfsvi.export import _micro
from tfsvi.layers import Conv2DFlipout, DenseFlipout


def applying(function, shape=(3, 2), dtype=None):
    return lambda: predictor_of(shape, layers.Lambda(function), dtype=dtype)


def convolution(samples):
    return lambda: predictor_of((4, 4, 1), Conv2DFlipout(2, 3), samples=samples)


def dense(method="local"):
    return lambda: predictor_of((32,), DenseFlipout(32, "relu"), method=method)


# Each has a predictor, the type of its quantisation, and whether Micro runs it.
FILES = {
    "11_convolutions": (convolution(11), None, True),
    "int8_input": (lambda: predictor_of((3,), dtype="int8"), None, True),
    "uint8_input": (lambda: predictor_of((3,), dtype="uint8"), None, False),
    "int64_input": (lambda: predictor_of((3,), dtype="int64"), None, False),
    "float64_input": (lambda: predictor_of((3,), dtype="float64"), None, False),
    "float_sum": (applying(lambda x: ops.sum(x, 1)), None, True),
    "int32_sum": (applying(lambda x: ops.sum(x, 1), dtype="int32"), None, False),
    "int32_product": (applying(lambda x: x * 3, dtype="int32"), None, True),
    "int32_transpose": (applying(lambda x: ops.swapaxes(x, 1, 2), dtype="int32"), None, False),
    "minimum": (applying(lambda x: ops.min(x, 1)), None, True),
    "all": (applying(lambda x: ops.all(x > 1, 1)), None, True),
    "crop_of_4_axes": (lambda: predictor_of((3, 3, 2), layers.Cropping2D(1)), None, True),
    "crop_of_5_axes": (lambda: predictor_of((3, 3, 3, 2), layers.Cropping3D(1)), None, False),
    "transpose_of_6_axes": (
        applying(lambda x: ops.transpose(x, (0, 5, 4, 3, 2, 1)), (2,) * 5),
        None,
        False,
    ),
    "embedding": (lambda: predictor_of((3,), layers.Embedding(3, 2), dtype="int32"), None, False),
    "recurrent": (lambda: predictor_of((4, 3), layers.LSTM(2)), None, True),
    "float16_weights": (dense(), "float16", False),
    "int8_arithmetic": (dense(), "int8", False),
    "int8_weights": (dense("weights"), "int8", True),
}


@pytest.mark.parametrize("name", FILES)
def test_the_report_agrees_with_micro(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_micro, "is_installed", lambda: False)
    make, quantize, runs = FILES[name]
    predictor = make()
    (spec,) = predictor.ensemble.inspector.signature.specs
    x = np.random.default_rng(0).uniform(0, 3, (32, *spec.shape[1:])).astype(spec.dtype.name)
    report = tfsvi.export.tflite(
        predictor, tmp_path / "model", quantize=quantize, batch_size=1, sample_inputs=x
    )
    model = client("litert_client").Model(report.path)
    command = [*python_with("micro", "tflite-micro"), "-E", DRIVER, "micro", report.path, "500000"]
    result = subprocess.run(
        [*command, *model.positions()["outputs"]],
        input=json.dumps([{"features": x.tolist()}]),
        capture_output=True,
        text=True,
    )
    assert (result.returncode == 0) == runs, result.stderr
    assert (not report.obstacles["tflite_micro"]) == runs, report
    if runs:
        assert_same(json.loads(result.stdout)[0], model.predict({"features": x}), 1e-4)
    else:  # a kernel refused, not the driver
        assert "Node" in result.stderr or "builtin opcode" in result.stderr
