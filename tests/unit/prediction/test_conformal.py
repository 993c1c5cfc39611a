import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_same, compiled, mlp, regression_data, untrained

import tfsvi
from tfsvi import Predictor
from tfsvi.likelihoods import Bernoulli, Categorical

X, Y = regression_data()


def skewed(rows, seed):
    """Three targets: a long right tail, a long left tail, and noise that grows with an input."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).astype("float32")
    tails = random.lognormal(0, 1.2, rows), -random.exponential(50, rows)
    return x, x + np.column_stack([*tails, np.exp(x[:, 0]) * random.gamma(0.5, size=rows)])


@pytest.mark.slow
def test_the_tflite_file_covers_each_output_under_skewed_noise(tmp_path):
    model = compiled(mlp(3))
    model.fit(*skewed(500, 0), epochs=10, verbose=0)
    predictor = Predictor(model, samples=16).calibrate(*skewed(4000, 1), level=0.8)
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    x, y = skewed(20_000, 2)
    outputs = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(features=x)
    covered = (outputs["lower"] <= y) & (y <= outputs["upper"])
    assert_same(covered.mean(axis=0), np.full(3, 0.8), atol=0.02)  # 3 standard errors
    uncalibrated = np.abs(y - outputs["mean"]) <= 1.2816 * np.sqrt(outputs["variance"])
    assert np.abs(uncalibrated.mean(axis=0) - 0.8).max() > 0.08


@pytest.mark.parametrize(("rows", "level", "inside"), [(9, 0.9, 9), (19, 0.9, 18), (20, 0.5, 11)])
def test_the_threshold_has_the_finite_sample_rank(rows, level, inside):
    x, y = X[:rows], Y[:rows]
    outputs = Predictor(untrained(mlp())).calibrate(x, y, level).predict(x)
    assert np.sum((outputs["lower"] <= y) & (y <= outputs["upper"])) == inside


@pytest.mark.slow
def test_the_original_is_unchanged_and_the_saved_model_has_the_bounds(tmp_path):
    predictor = Predictor(untrained(mlp()))
    before = predictor(X)
    calibrated = predictor.calibrate(X.tolist(), Y[:, 0])
    assert (predictor.level, calibrated.level) == (None, 0.9)
    assert_same(predictor(X), before)
    tfsvi.export.saved_model(calibrated, tmp_path / "1")
    loaded = tf.saved_model.load(tmp_path / "1")
    served = loaded.signatures["serving_default"](features=tf.constant(X))
    assert served.keys() == {*before, "lower", "upper"}
    assert_same(served, calibrated(X))


@pytest.mark.parametrize("likelihood", [Categorical, Bernoulli])
@pytest.mark.slow
def test_prediction_sets_cover_from_the_tflite_file(likelihood, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(12_000, 3)).astype("float32")
    noisy = x + random.normal(size=x.shape)
    y = noisy.argmax(axis=1) if likelihood is Categorical else (noisy > [0, 1, -1]).astype(int)
    model = compiled(mlp(3), likelihood())
    model.fit(x[:500], y[:500], epochs=5, verbose=0)
    predictor = Predictor(model, samples=16).calibrate(x[500:4000], y[500:4000])
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    run = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    sets = run(features=x[4000:])["prediction_set"]
    covered = np.take_along_axis(sets, y[4000:, ..., None], axis=-1)
    assert np.abs(covered.mean(axis=0) - 0.9).max() < 0.02
    assert sets.mean() < 0.8


def test_mistakes():
    predictor = Predictor(untrained(mlp()))
    with pytest.raises(ValueError, match=r"`level=0.99` needs at least 99 rows, but `x` has 96"):
        predictor.calibrate(X, Y, 0.99)
    with pytest.raises(ValueError, match="`level` must lie between 0 and 1"):
        predictor.calibrate(X, Y, 90)
    with pytest.raises(ValueError, match="`y` has 95 rows"):
        predictor.calibrate(X, Y[1:])
