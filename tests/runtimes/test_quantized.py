"""A quantised file gives, in each runtime, the answers on which its export was checked."""

import keras
import numpy as np
import pytest
import runners

import tfsvi
from tests.helpers import assert_same, client, untrained

X = np.random.default_rng(0).normal(size=(64, 16)).astype("float32")
RUNTIMES = ["litert", "litert_on_arm", "tflite_runtime", "litert_js"]


@pytest.fixture(
    scope="module",
    params=[
        ("local", "float16", {"float16"}),
        ("local", "int8", {"rank 4", "int8 arithmetic", "int8"}),
        ("moments", "int8", {"rank 4", "int8 arithmetic"}),
        ("weights", "int8", {"int8"}),
    ],
    ids=lambda each: "-".join(each[:2]),
)
def report(request, tmp_path_factory):
    method, quantize, encodings = request.param
    keras.utils.set_random_seed(0)
    sizes = [(64, "relu"), (64, "relu"), (1, None)]
    layers = [tfsvi.layers.DenseFlipout(*size, init_stddev=0.05) for size in sizes]
    model = untrained(keras.Sequential([keras.Input((16,), name="features"), *layers]))
    predictor = tfsvi.Predictor(model, samples=16, method=method)
    file = tmp_path_factory.mktemp("quantized") / "model.tflite"
    report = tfsvi.export.tflite(predictor, file, quantize=quantize, sample_inputs=X)
    assert {*report.weights.values()} == encodings
    return report


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_gives_the_checked_answers(runtime, report):
    outputs, *_ = getattr(runners, runtime)(lambda _: report, [{"features": X.tolist()}])
    # An input on the edge between two int8 steps may fall either way.
    assert_same(
        outputs, client("litert_client").Model(report.path).predict({"features": X}), 5e-3, 1e-3
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_runtime_answers_a_bad_row_with_nan(runtime, report):
    bad, x = [1e30, np.nan, np.inf] if runtime == "tflite_runtime" else [1e30], X[:6].copy()
    x[: len(bad), 2] = bad
    outputs, *_ = getattr(runners, runtime)(lambda _: report, [{"features": x.tolist()}])
    runners.assert_only_these_rows_are_nan(outputs, range(len(bad)))
