import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfsvi
from tests.helpers import assert_same, compiled, mlp, regression_data, untrained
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


def scoring(*shape, **options):
    """A classifier of each position, whose logits are about its inputs."""
    layer = tfsvi.layers.DenseFlipout(shape[-1], init_stddev=0.01)
    network = keras.Sequential([keras.Input(shape), keras.layers.Masking(9.0), layer])
    layer.set_kernel_posterior(np.eye(shape[-1]), 0.01)
    return tfsvi.Predictor(
        tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(**options)), samples=4
    )


def labelled(*shape, seed):
    """The last class is about 3% of the labels."""
    random = np.random.default_rng(seed)
    logits = random.normal(size=(*shape, 3)) - [0, 0, 3]
    return logits, np.argmax(logits + random.gumbel(size=logits.shape), axis=-1)


def holds(predictor, x, y):
    return np.take_along_axis(predictor.predict(x)["prediction_set"], y[..., None], -1)[..., 0]


@pytest.mark.slow
def test_by_class_covers_a_rare_class():
    predictor, held_out, (x, y) = scoring(3), labelled(10_000, seed=0), labelled(50_000, seed=1)
    assert holds(predictor.calibrate(*held_out), x, y)[y == 2].mean() < 0.2
    inside = holds(predictor.calibrate(*held_out, by_class=True), x, y)
    assert_same(np.bincount(y, inside) / np.bincount(y), np.full(3, 0.9), atol=0.03)


def test_a_class_with_too_few_rows_is_in_every_set():
    with pytest.warns(UserWarning, match=r"fewer than 9 rows of the classes \[2\]"):
        predictor = scoring(3).calibrate(*labelled(100, seed=0), by_class=True)
    assert predictor.predict(labelled(50, seed=1)[0])["prediction_set"][:, 2].all()


@pytest.mark.filterwarnings("ignore:.*draws are the same")
@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.slow
def test_images_of_any_size_with_ignored_pixels_and_padding(by_class):
    def batches():
        for side in (8, 12):
            x, y = labelled(100, side, side, seed=side)
            x[:, 0], y[:, 0], y[:, 1] = 9.0, 2, 255
            yield x, y

    predictor = scoring(None, None, 3, ignore_class=255).calibrate(batches(), by_class=by_class)
    x, y = labelled(100, 20, 20, seed=0)
    inside = holds(predictor, x, y)
    assert inside[y == 2 if by_class else ...].mean() == pytest.approx(0.905, abs=0.025)


@pytest.mark.slow
def test_one_position_for_each_row_gives_the_usual_threshold():
    x, y = labelled(50, seed=0)
    usual, pooled = scoring(3).calibrate(x, y), scoring(None, 3).calibrate(x[:, None], y[:, None])
    assert holds(usual, x, y).sum() == holds(pooled, x[:, None], y[:, None]).sum() == 46


@pytest.mark.slow
def test_jointly_holds_whole_rows():
    x, y = labelled(199, 5, seed=0)
    assert holds(scoring(5, 3).calibrate(x, y, jointly=True), x, y).all(axis=1).sum() == 180
    with pytest.raises(ValueError, match="cannot both be set"):
        scoring(5, 3).calibrate(x, y, jointly=True, by_class=True)


@pytest.mark.slow
def test_a_data_sets_weights_of_zero_leave_targets_out():
    x, y = labelled(100, seed=0)
    is_known = np.arange(100) < 60
    streamed = scoring(3).calibrate(iter([(x, np.where(is_known, y, 2), is_known)]))
    assert_same(streamed.predict(x), scoring(3).calibrate(x[:60], y[:60]).predict(x))
