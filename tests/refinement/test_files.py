"""What a refinement adds to an exported file, and what that file answers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from tests.helpers import assert_same, needs_micro, refinement_of, untrained
from tests.refinement.models import X_NEW, X, outputs
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, Gaussian

pytestmark = pytest.mark.slow


@needs_micro
@pytest.mark.parametrize("width", [8, 64, 640, 5000])
def test_refining_adds_at_most_200_kb_and_the_file_runs_in_micro(random, width, tmp_path):
    hidden = [DenseFlipout(50, "relu")] * (width < 100)
    model = untrained(keras.Sequential([keras.Input((width,)), *hidden, DenseFlipout(1)]))
    x = np.float32(random.normal(size=(1100, width)))

    def exported():
        predictor = tfsvi.Predictor(model, quantiles=(0.05, 0.95) if refinement_of(model) else ())
        return tfsvi.export.tflite(predictor, tmp_path / "model.tflite", batch_size=1)

    before = exported()
    report = model.refine(x, x[:, 0])
    after = exported()
    assert 0.9 * report.size < after.size - before.size < 200_000
    assert after.obstacles["tflite_micro"] == []
    assert "WHILE" not in after.ops


@pytest.mark.parametrize("is_embedding", [True, False])
def test_nor_does_it_add_a_copy_of_a_wrapped_layer(random, is_embedding, tmp_path):
    layer, x = keras.layers.GRU(150), np.float32(random.normal(size=(200, 3, 4)))
    if is_embedding:
        layer, x = keras.layers.Embedding(8000, 8), np.int32(random.integers(0, 8000, 500))
    layers = keras.Input(x.shape[1:], dtype=x.dtype.name), Variational(layer), DenseFlipout(1)
    model = untrained(keras.Sequential(layers))

    def size():
        predictor, path = tfsvi.Predictor(model, samples=4), tmp_path / "model.tflite"
        return tfsvi.export.tflite(predictor, path, batch_size=1, sample_inputs=x[:8]).size

    before = size()
    model.refine(x, random.normal(size=len(x)))
    assert size() - before < 200_000 < 4 * layer.count_params()


def test_several_heads_share_one_novelty_in_one_file(random, tmp_path):
    x, inputs = np.float32(random.normal(size=(400, 2))), keras.Input((2,), name="features")
    hidden = DenseFlipout(16, "relu")(inputs)
    outputs = {"size": DenseFlipout(1)(hidden), "kind": DenseFlipout(2)(hidden)}
    likelihoods = {"size": Gaussian(), "kind": Categorical()}
    model = tfsvi.BayesianModel(keras.Model(inputs, outputs), likelihoods)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    y = {"size": x[:, 0] + 0.1 * random.normal(size=400), "kind": 1 * (x[:, 1] > 0)}
    model.fit(x, y, epochs=30, verbose=0)
    near, far = (model.predict(each, verbose=0) for each in (x, x + 20))
    assert np.mean(near["kind_probabilities"].argmax(axis=1) == y["kind"]) > 0.95
    assert np.median(near["size_variance"]) < 0.03 < 1 < far["size_variance"].min()
    assert far["kind_probabilities"].max() < 0.6 < 0.95 < far["novelty"].min()
    model.update(x[:20] / 10 + 20, {"size": np.full(20, 3.0), "kind": np.ones(20, int)})
    after = model.predict(x[20:40] / 10 + 20, verbose=0)
    assert np.median(after["size_mean"]) == pytest.approx(3, abs=1)
    assert np.median(after["kind_probabilities"][:, 1]) > 0.7
    report = tfsvi.export.tflite(tfsvi.Predictor(model), tmp_path / "heads.tflite", sample_inputs=x)
    assert {"novelty", "size_mean", "kind_probabilities"} <= report.errors.keys()


@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_quantised_files_stay_unsure_far_from_the_rows_that_checked_them(model, quantize, tmp_path):
    path, predictor = tmp_path / "model.tflite", tfsvi.Predictor(model)
    tfsvi.export.tflite(predictor, path, quantize=quantize, sample_inputs=X_NEW)
    far = Interpreter(str(path)).get_signature_runner()(features=X + 8)
    assert_same(far["variance"], predictor.predict(X + 8)["variance"], rtol=0.1)
    assert far["novelty"].min() > 0.95


def test_a_saved_model_gives_novelty_and_nan_for_a_bad_row(model, tmp_path):
    tfsvi.export.saved_model(tfsvi.Predictor(model), tmp_path / "1")
    serve = tf.saved_model.load(tmp_path / "1").signatures["serving_default"]
    assert_same(serve(features=2 * X_NEW[:20]), outputs(model), rtol=1e-3, atol=1e-3)
    answers = serve(features=np.float32([[0, np.nan, 0], [0, 0, 0]]))
    assert np.isnan(answers["novelty"]).tolist() == [True, False]
