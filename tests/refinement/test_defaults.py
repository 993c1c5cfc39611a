"""`BayesianModel(network, likelihood)` and the estimators, with nothing else said."""

import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.datasets import load_diabetes

import tfsvi
from tests.helpers import assert_same, needs_micro, refinement_of, untrained
from tfsvi._refinement.fitting import refiner
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, Gaussian, NegativeBinomial
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow


@pytest.fixture
def random():
    return np.random.default_rng(0)


def default(shape, *layers, likelihood=None, dtype="float32", **options):
    network = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model = tfsvi.BayesianModel(network, likelihood or Gaussian(), **options)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    return model


def small(width, **options):
    return default((width,), DenseFlipout(24, "tanh"), DenseFlipout(1), **options)


def coverage(model, x, y):
    return tfsvi.metrics.evaluate(model, x, y)["coverage"]


def quick(kind=BayesianRegressor, **options):
    return kind(steps=800, random_state=0, **options)


def test_a_fit_ends_unsure_away_from_its_rows_and_so_do_its_checkpoints(random, tmp_path):
    x, far = random.uniform(-2, 2, (400, 1)), random.uniform(3.5, 5, (200, 1))
    y, model = np.cos(2 * x) + 0.1 * random.normal(size=x.shape), small(1)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True),
    ]
    model.fit(x, y, epochs=6, steps_per_epoch=150, callbacks=callbacks, verbose=0)
    assert coverage(model, far, np.cos(2 * far)) > 0.85
    expected, loaded = (
        model.predict(far, verbose=0),
        keras.saving.load_model(tmp_path / "last.keras"),
    )
    assert_same(loaded.predict(far, verbose=0), expected)
    for epoch in (1, 5):
        loaded.load_weights(tmp_path / f"{epoch}.weights.h5")
        assert loaded.predict(far, verbose=0)["novelty"].min() > 0.95
    assert len(list(tmp_path.iterdir())) == 7


def test_a_loop_of_fits_solves_once_and_on_the_rows_as_they_were(random, monkeypatch):
    calls, solve = [], refiner.refine
    monkeypatch.setattr(refiner, "refine", lambda *parts: calls.append(1) or solve(*parts))
    x, model = np.float32(random.normal(size=(100, 2))), small(2)
    for _ in range(3):
        model.fit(x, x[:, 0], verbose=0)
    kept, x[:] = x.copy(), 50
    assert np.median(model.predict(kept, verbose=0)["novelty"]) < 0.6
    tfsvi.Predictor(pickle.loads(pickle.dumps(model)))
    assert len(calls) == 1


def test_an_interrupted_fit_leaves_the_model_refined(random):
    def stop(*_):
        raise KeyboardInterrupt

    x, model = random.normal(size=(100, 2)), small(2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, x[:, 0], verbose=0, callbacks=[keras.callbacks.LambdaCallback(None, stop)])
    assert "novelty" in model.predict(x, verbose=0)


def test_without_the_defaults_nothing_is_steered_or_refined_also_after_loading(random, tmp_path):
    x, model = random.normal(size=(100, 2)), small(2, alpha=1.0, refine=False)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.fit(x, x[:, 0], verbose=0).history["alpha"] == [1]
    assert "novelty" not in loaded.predict(x, verbose=0)
    with pytest.raises(ValueError, match=r"`refine` must be one of \[True, False\]"):
        small(2, refine="no")


def test_validation_rows_judge_but_teach_nothing(random):
    x, other = random.normal(size=(2, 300, 2))
    y, found = x[:, 0] + 0.1 * random.normal(size=300), []
    for spread in (0.1, 1):
        model, noise = small(2, alpha=1.0), spread * random.normal(size=300)
        model.fit(
            x, y, steps_per_epoch=500, validation_data=(other, other[:, 0] + noise), verbose=0
        )
        found.append(np.sqrt(np.median(model.predict(x, verbose=0)["variance"])))
    assert found == pytest.approx([0.1, 1], rel=0.3)
    model.fit(x, y, validation_data=(other + 9, other[:, 0]), verbose=0)
    assert model.predict(other + 9, verbose=0)["novelty"].min() > 0.95


@pytest.mark.parametrize("is_estimator", [False, True])
def test_new_groups_are_covered(random, is_estimator):
    groups = np.repeat(np.arange(260), 10)
    x = random.normal(size=(260, 4))[groups] + 0.02 * random.normal(size=(2600, 4))
    y = x[:, 0] + random.normal(size=260)[groups] + 0.1 * random.normal(size=2600)
    rows = random.permutation(600)
    if is_estimator:
        model = quick().fit(x[rows], y[rows], groups=groups[rows].astype(str)).model_
    else:
        model = small(4)
        model.fit(x[rows], y[rows], steps_per_epoch=1500, groups=groups[rows], verbose=0)
    assert 0.8 < coverage(model, x[600:], y[600:]) < 0.98
    assert np.mean(model.predict(x[600:], verbose=0)["novelty"] > 0.95) < 0.2


def test_overlapping_windows_and_uneven_weights_are_covered(random):
    series = np.convolve(random.normal(size=8100), np.hanning(30), "valid")
    series += 0.1 * random.normal(size=len(series))
    windows = np.lib.stride_tricks.sliding_window_view(series, 24)
    model = small(16)
    model.fit(windows[:2000, :16], windows[:2000, -1], steps_per_epoch=1500, verbose=0)
    assert 0.8 < coverage(model, windows[2100:, :16], windows[2100:, -1]) < 0.97

    x = random.normal(size=(2600, 5))
    y, weights = x[:, 0] + random.normal(size=2600), random.lognormal(2, 1, 600)
    model = small(5)
    model.fit(x[:600], y[:600], sample_weight=weights, steps_per_epoch=1500, verbose=0)
    assert 0.82 < coverage(model, x[600:], y[600:]) < 0.97


def test_more_columns_than_rows_are_covered(random):
    x = random.normal(size=(1120, 200))
    y = x[:, :4].sum(axis=1) + random.normal(size=len(x))
    regressor = BayesianRegressor(random_state=0).fit(x[:120], y[:120])
    assert 0.83 < coverage(regressor.model_, x[120:], y[120:]) < 0.98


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


def test_a_typical_row_is_familiar_and_one_impossible_value_is_not():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    regressor, typical = quick().fit(x, y), x.quantile([0.5], interpolation="lower")
    assert regressor.novelty(typical) < 0.3
    changes = [{"bmi": 6.0}, {"bp": 25.0}, {"age": 125.0}, {"s6": 10.0}, {"sex": 4.0}]
    assert regressor.novelty(pd.concat([typical.assign(**x) for x in changes])).min() > 0.95


def test_gibberish_is_flagged_and_gets_no_sure_answer(random):
    def texts(count, chances):
        tokens = random.choice(np.arange(1, 500), (count, 24), p=chances / chances.sum())
        return np.int32(tokens * (np.arange(24) < random.integers(8, 25, (count, 1))))

    zipf, tone = 1 / np.arange(1, 500), random.normal(size=500) * (np.arange(500) > 0)
    layers = keras.layers.Embedding(500, 8), keras.layers.GlobalAveragePooling1D(), DenseFlipout(2)
    model, x = default((24,), *layers, likelihood=Categorical(), dtype="int32"), texts(1500, zipf)
    model.fit(x, 1 * (tone[x].sum(axis=1) > 0), epochs=10, verbose=0)
    assert 0.02 < np.mean(model.predict(texts(1000, zipf), verbose=0)["novelty"] > 0.95) < 0.09
    for chances in (np.ones(499), np.eye(499)[0]):  # any words, and unknown ones alone
        outputs = model.predict(texts(200, chances), verbose=0)
        assert np.mean(outputs["novelty"] > 0.95) > 0.9
        assert np.median(outputs["probabilities"].max(axis=1)) < 0.8


def test_unrated_items_stay_unsure_and_news_of_one_is_no_news_of_another(random):
    quality, items = random.normal(size=120), np.int32(random.integers(0, 80, 1600))
    embedding = Variational(keras.layers.Embedding(120, 4))
    model = default((), embedding, DenseFlipout(16, "relu"), DenseFlipout(1), dtype="int32")
    model.fit(items, quality[items] + 0.5 * random.normal(size=1600), 128, epochs=60, verbose=0)
    before = model.predict(everything := np.arange(120, dtype="int32"), verbose=0)
    model.update(np.full(30, 80, "int32"), np.full(30, 2.0))
    after = model.predict(everything, verbose=0)
    variances = before["epistemic_variance"]
    assert variances[80:].mean() > 6 * variances[:80].mean()
    assert after["mean"][80] == pytest.approx(2, abs=0.3)
    assert np.abs(after["mean"] - before["mean"])[81:].mean() < 0.1
    assert_same(after["epistemic_variance"][81:], variances[81:], rtol=0.2)
    assert after["novelty"][81:].min() > 0.95


def test_a_new_level_is_learned_and_says_nothing_of_another(random, tmp_path):
    frame = pd.DataFrame({"size": random.normal(size=700), "town": random.choice([*"abc"], 700)})
    y = frame["size"] + frame.town.map({"a": 0, "b": 2, "c": -2}) + 0.2 * random.normal(size=700)
    regressor, rest = quick().fit(frame[:500], y[:500]), frame[500:]
    before = regressor.predict(rest.assign(town="e"), return_std=True)
    regressor.update(rest[:150].assign(town="d"), rest["size"][:150] + 6)
    assert_same([*regressor.predict(rest.assign(town="e"), return_std=True)], [*before], atol=0.05)
    assert regressor.novelty(rest.assign(town="e")).min() > 0.95
    new = rest[150:].assign(town="D ")
    assert np.median(np.abs(regressor.predict(new) - new["size"] - 6)) < 0.2
    assert np.median(regressor.novelty(new)) < 0.8
    loaded = pickle.loads(pickle.dumps(regressor))
    assert_same(
        loaded.model_.predict(new, verbose=0)["mean"][:, 0], regressor.predict(new), atol=0.02
    )
    with pytest.warns(UserWarning, match=r"leaves out 2 row\(s\), whose level of `X\['town'\]`"):
        regressor.update(rest[:2].assign(town="f"), [9, 9])
    assert_same(regressor.predict(rest.assign(town="e")), before[0], atol=0.05)


def test_an_update_elsewhere_or_of_one_mistyped_count_keeps_what_was_known(random):
    x, new = random.normal(size=(1400, 3)), random.normal(size=(150, 3)) + np.array([0, 0, 8])
    classifier = quick(BayesianClassifier).fit(x[:400], x[:400, 1] > 0)
    before = classifier.predict_proba(x[400:])
    classifier.update(new[:100], new[:100, 1] < 0)
    assert np.abs(classifier.predict_proba(x[400:]) - before).mean() < 0.005
    assert classifier.score(new[100:], new[100:, 1] < 0) > 0.85

    counts = random.poisson(np.exp(0.5 * x[:400, 1]))
    regressor = quick(likelihood=NegativeBinomial()).fit(x[:400], counts)
    mistaken = copy.deepcopy(regressor).update(x[:1], [50_000])
    assert_same(mistaken.predict(x[400:]), regressor.predict(x[400:]), rtol=0.02)


def test_exact_targets_far_past_the_first_scale_are_not_met_with_certainty():
    def curve(x):
        return 0.01 * np.cos(3 * x[:, 0]) + 20 * np.exp(-3 * (x[:, 0] - 2) ** 2)

    first, later = np.linspace(-3, -0.5, 6)[:, None], np.linspace(0.5, 3, 8)[:, None]
    regressor = quick(noise=0).fit(first, curve(first)).update(later, curve(later))
    assert_same(regressor.predict(np.r_[first, later]), curve(np.r_[first, later]), atol=1e-3)
    mean, stddev = regressor.predict(later - 0.15, return_std=True, include_noise=False)
    assert np.abs((mean - curve(later - 0.15)) / stddev).max() < 4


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


def test_a_generator_and_a_data_set_end_refined(random):
    x = np.float32(random.normal(size=(320, 2)))
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(32)
    endless = {"steps_per_epoch": 10, "num_examples": 320}
    for data, options in [(batches, {}), (batches.repeat().as_numpy_iterator(), endless)]:
        model = small(2)
        model.fit(data, epochs=2, verbose=0, **options)
        assert model.predict(x + 9, verbose=0)["novelty"].min() > 0.95
