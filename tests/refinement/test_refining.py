"""What `refine` and `update` take, what they refuse, and how long a refinement lasts."""

import json
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import tfsvi
from tests.helpers import (
    FIXTURES,
    assert_same,
    classification_data,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    refinement_of,
    regression_data,
    untrained,
)
from tfsvi._data import sample
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical

pytestmark = pytest.mark.slow

X, Y = regression_data()
X_NEW, Y_NEW = regression_data(400, seed=1)


@pytest.fixture(scope="module")
def weights():
    keras.utils.set_random_seed(0)
    model = compiled(rate=0.03)
    model.fit(X, Y, steps_per_epoch=500, verbose=0)
    return model.get_weights()


@pytest.fixture
def make(weights):
    def trained():
        model = eager()
        model.fit(X, Y, len(X), verbose=0)
        model.set_weights(weights)
        return model

    return trained


@pytest.fixture
def model(make):
    model = make()
    model.refine(X, Y)
    return model


def outputs(model):
    return model.predict(2 * X_NEW[:20], verbose=0)


def batches(size=20):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


def test_rows_in_any_form_give_the_same_refinement(model):
    expected, wild = outputs(model), np.full((4, 3), 50.0)
    for data, options in [
        ((X.astype(float).tolist(), Y[:, 0]), {}),
        ((batches(),), {}),
        ((batches(32).repeat(),), {"num_examples": 96}),
        ((batches(7).as_numpy_iterator(),), {"num_examples": 96}),
        ((np.r_[X, wild], np.r_[Y, wild[:, :1]]), {"sample_weight": np.arange(100) < 96}),
        ((pd.DataFrame(X), pd.Series(Y[:, 0])), {}),
    ]:
        model.refine(*data, **options)
        assert_same(outputs(model), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("groups", [None, np.arange(96) % 24])
def test_the_order_of_the_rows_changes_nothing(model, groups):
    model.refine(X, Y, groups=groups)
    expected, order = outputs(model), np.random.default_rng(0).permutation(96)
    model.refine(X[order], Y[order], groups=None if groups is None else groups[order])
    assert_same(outputs(model), expected)


def test_memory_does_not_grow_with_the_rows(monkeypatch, capsys):
    monkeypatch.setattr(sample, "_MOST_ROWS", 200)
    model, peaks = untrained(mlp()), []
    for count in (8192, 8 * 8192):
        data = tf.data.Dataset.from_tensor_slices(regression_data(count)).batch(32)
        tracemalloc.start()
        report = model.refine(data, rank=64, verbose=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert report.rows == count
        assert "200/200" in capsys.readouterr().out
    assert peaks[1] < 1.3 * peaks[0]


def test_masked_positions_do_not_count():
    x = np.random.default_rng(0).integers(1, 9, (40, 6)) * (np.arange(6) < 4)
    network = keras.Sequential(
        [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), DenseFlipout(1)]
    )
    model, found = untrained(network), []
    for padding in (0, 1000):
        model.refine(x, np.where(x, x / 9, padding)[..., None])
        found.append(model.predict(x, verbose=0))
    assert_same(*found)


def test_the_size_follows_the_rank_and_the_report_says_who_judged(make):
    model = make()
    small, large = (model.refine(X, Y, rank) for rank in (64, 640))
    assert 8 < large.size / small.size < 11
    assert (small.judges, small.may_hide_overfitting) == (0, True)
    assert "check the coverage on new ones" in repr(small)
    assert small.sampled_layers == tuple(layer.name for layer in model.network.layers)
    steered = eager(alpha="auto")
    steered.fit(X, Y, len(X), verbose=0)
    assert "19 rows that training never saw" in repr(steered.refine(X, Y))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y), {"rank": 4}, "`rank` must be an integer"),
        ((X, Y), {"rank": 10**6}, "`rank` must be .* 4,?096"),
        ((X[:1], Y[:1]), {}, "at least 2 rows"),
        ((X,), {}, "`y`"),
        ((X, Y[:5]), {}, "rows"),
        ((X, np.where(Y > 12, np.nan, Y)), {}, "`y` has nan"),
        ((X, Y), {"sample_weight": np.zeros(96)}, "`sample_weight`"),
        ((1e30 * X, Y), {}, "overflow"),
        ((batches().repeat(),), {}, "num_examples"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(model, data, options, message):
    before = refinement_of(model)
    with pytest.raises(ValueError, match=message):
        model.refine(*data, **options)
    assert refinement_of(model) is before


def test_a_failed_solve_or_update_leaves_the_model_as_it_was(model, monkeypatch):
    before = refinement_of(model)
    spoiled = ((X, Y * (np.nan if index else 1)) for index in range(2))
    with pytest.raises(ValueError, match="`y` has nan"):
        model.update(spoiled, num_examples=192)
    monkeypatch.setattr(np.linalg, "solve", lambda *_: np.linalg.cholesky(-np.eye(1)))
    with pytest.raises(ValueError, match=r"could not solve.*as it was"):
        model.refine(X, Y)
    with pytest.raises(ValueError, match=r"could not solve.*as it was"):
        model.update(X, Y)
    assert refinement_of(model) is before


def test_a_later_fit_refines_again_on_its_own_rows(model):
    model.refine(X, Y, rank=64)
    assert model.predict(X + 5, verbose=0)["novelty"].mean() > 0.95
    model.fit(X + 5, Y, 96, verbose=0)
    assert model.predict(X + 5, verbose=0)["novelty"].mean() < 0.6
    assert refinement_of(model).rank == 64


def test_a_stale_refinement_is_never_used_silently(model, make):
    with pytest.raises(ValueError, match="this one is not"):
        make().update(X, Y)
    model.train_on_batch(X, Y)
    with pytest.warns(UserWarning, match="weights have changed since it was refined"):
        assert "novelty" not in outputs(model)
    with pytest.raises(ValueError, match="weights have changed since"):
        model.update(X, Y)


def test_a_predictor_keeps_the_refinement_that_it_was_made_with(model):
    predictor, before = tfsvi.Predictor(model), outputs(model)
    model.update(2 * X_NEW[:20], Y_NEW[:20])
    assert_same(predictor.predict(2 * X_NEW[:20]), before)
    assert outputs(model)["novelty"].max() < 0.9 < before["novelty"].max()


def test_update_warns_when_its_rank_is_full(model):
    model.refine(X, Y, rank=16)
    with pytest.warns(UserWarning, match="no room left in its `rank` of 16"):
        model.update(10 * X, Y)


def test_weights_files_carry_the_refinement_or_its_absence(model, make, tmp_path):
    other, expected = make(), outputs(model)
    model.save_weights(tmp_path / "refined.weights.h5")
    other.save_weights(tmp_path / "plain.weights.h5")
    other.load_weights(tmp_path / "refined.weights.h5")
    model.load_weights(tmp_path / "plain.weights.h5")
    assert_same(outputs(other), expected, 0, 0)
    assert "novelty" not in outputs(model)


def test_a_fit_that_resumes_from_a_backup_ends_refined(model, make, tmp_path):
    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def fit(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        model.fit(X, Y, 96, epochs=2, verbose=0, callbacks=[backup, *callbacks])

    with pytest.raises(KeyboardInterrupt):
        fit(model, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    fit(resumed := make())
    assert "novelty" in outputs(resumed)


@needs_keras_3_16
def test_format_version_3_opens_whole():
    expected = json.loads((FIXTURES / "format_3.json").read_text())
    model = keras.saving.load_model(FIXTURES / "format_3.keras")
    assert_same(outputs(model), {k: np.array(v) for k, v in expected["saved"].items()}, 1e-3, 1e-3)
    model.update(X_NEW[:5], Y_NEW[:5])
    assert_same(
        outputs(model), {k: np.array(v) for k, v in expected["updated"].items()}, 1e-3, 1e-3
    )


def test_mixtures_and_conformal_intervals(model, make):
    other = make()
    partly, plain = tfsvi.Predictor([other, model]), outputs(other)
    assert_same(partly.predict(2 * X_NEW[:20])["novelty"], outputs(model)["novelty"])
    mean = (plain["mean"] + outputs(model)["mean"]) / 2
    assert_same(partly.distribution(2 * X_NEW[:20]).mean(), mean, rtol=1e-3)
    other.refine(X[:50], Y[:50] + 1)
    mixture = tfsvi.Predictor([model, other])
    first, second = (tfsvi.Predictor(each).predict(2 * X_NEW[:20]) for each in (model, other))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    for name in ("variance", "epistemic_variance"):
        mean[name] += (first["mean"] - second["mean"]) ** 2 / 4
    assert_same(mixture.predict(2 * X_NEW[:20]), mean)
    calibrated = mixture.calibrate(X_NEW[:200], Y_NEW[:200], level=0.8)
    scores = tfsvi.metrics.evaluate(calibrated, X_NEW[200:], Y_NEW[200:])
    assert scores["coverage"] == pytest.approx(0.8, abs=0.08)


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


def test_two_replicas_refine_as_one_device(model):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        mirrored = compiled()
        mirrored.fit(X, Y, verbose=0)
        mirrored.set_weights(model.get_weights())
        mirrored.refine(batches())
    for each in (model, mirrored):
        each.update(X_NEW[:5], Y_NEW[:5])
    assert_same(outputs(mirrored), outputs(model), rtol=2e-3, atol=2e-3)
    mirrored.fit(X, Y, verbose=0)
    assert "novelty" in outputs(mirrored)


def test_a_classifier_learns_a_new_place_from_update():
    x, y = classification_data(200)
    model = compiled(mlp(3), Categorical(), rate=0.03)
    model.fit(x, y, steps_per_epoch=300, verbose=0)
    model.refine(x, y)
    place = np.float32([[12, 12, -12]]) + 0.1 * x[:20]
    assert model.predict(place, verbose=0)["probabilities"].max() < 0.4
    model.update(place[:10], np.ones(10))
    assert model.predict(place[10:], verbose=0)["probabilities"][:, 1].min() > 0.6


@pytest.mark.parametrize("columns", [1, 10, 100])
def test_a_twentieth_of_fresh_rows_is_flagged(columns):
    x = np.random.default_rng(0).standard_t(8, size=(4000, columns))
    model = untrained(mlp(features=columns))
    model.refine(x[:1500], x[:1500, 0], rank=128)
    novelty = model.predict(x[1500:], verbose=0)["novelty"]
    assert 0.03 <= np.mean(novelty > 0.95) <= 0.08
    assert np.mean(novelty > 0.5) == pytest.approx(0.5, abs=0.06)


def test_repeated_rows_are_familiar_and_a_new_value_of_a_constant_column_is_not():
    x = np.c_[np.random.default_rng(0).integers(0, 2, (200, 2)), np.ones(200)]
    model = untrained(mlp())
    model.refine(x, x[:, 0])
    assert model.predict(x, verbose=0)["novelty"].max() < 0.95
    assert model.predict(x + np.array([0, 0, 1]), verbose=0)["novelty"].min() > 0.95


def test_copies_of_a_row_do_not_vouch_for_it(model):
    copies = np.random.default_rng(0).permutation(np.arange(3 * 96) % 96)
    model.refine(X[copies], Y[copies])
    assert 0.84 < tfsvi.metrics.evaluate(model, X_NEW, Y_NEW)["coverage"] < 0.96
    assert np.mean(model.predict(X_NEW, verbose=0)["novelty"] > 0.95) < 0.1


def test_num_examples_only_ends_a_stream_or_makes_rows_count_for_less(model):
    expected = outputs(model)
    for data in [(X, Y), (batches(),), (batches().as_numpy_iterator(),)]:
        assert model.refine(*data, num_examples=10**7).rows == 96
        assert_same(outputs(model), expected, rtol=2e-3, atol=2e-3)
    model.update(X_NEW[:96], Y_NEW[:96], num_examples=24)
    expected = outputs(model)
    model.refine(X, Y)
    model.update(X_NEW[:96], Y_NEW[:96], sample_weight=np.full(96, 0.25))
    assert_same(outputs(model), expected)


def test_masked_padding_changes_nothing():
    parts = layers.Masking(), layers.GRU(6), DenseFlipout(1)
    model, x = untrained(keras.Sequential([keras.Input((None, 1)), *parts])), X[..., None]
    model.refine(x, Y - 10)
    padded = np.pad(x, [(0, 0), (0, 9), (0, 0)])
    assert_same(*(model.predict(each, 96, verbose=0) for each in (padded, x)), rtol=1e-3, atol=1e-3)


def test_a_new_category_of_an_embedding_is_unknown_and_its_update_spares_the_others():
    kind, size = keras.Input((), dtype="int32"), keras.Input((1,))
    joined = layers.Concatenate()([layers.Embedding(4, 2)(kind), size])
    model, kinds = (
        untrained(keras.Model([kind, size], DenseFlipout(1)(joined)), 0.1),
        np.arange(96) % 3,
    )
    model.refine(known := [kinds, X[:, :1]], y := X[:, 0] + kinds)
    new = [np.full(96, 3), X[:, :1]]
    assert model.predict(new, verbose=0)["epistemic_variance"].min() > 0.5
    model.update(new, X[:, 0] + 10)
    assert_same(model.predict(known, verbose=0)["mean"][:, 0], y, atol=0.2)


def test_what_follows_the_last_dense_layer_stays_even_if_the_rows_do_not_show_it():
    x, offset = keras.Input((1,)), keras.Input((1,))
    dense = DenseFlipout(1, kernel_initializer="ones", init_stddev=1e-3)
    rows, zeros = np.abs(X[:, :1]) + 1, np.zeros((96, 1))
    bounded = untrained(keras.Model(x, layers.ReLU()(dense(x))), 0.01)
    bounded.refine(rows, rows)
    assert bounded.predict([[-1.0], [2.0]], verbose=0)["mean"][0] == 0
    shifted = untrained(keras.Model([x, offset], dense(x) + offset), 0.01)
    shifted.refine([rows, zeros], rows)
    assert_same(shifted.predict([rows, zeros + 20], verbose=0)["mean"], rows + 20, atol=0.1)


@pytest.mark.parametrize("targets", [10, 70])
def test_many_targets_keep_each_its_own_noise(targets):
    random, noises = np.random.default_rng(0), np.resize([0.01, 1, 0.1, 3, 0.3], targets)
    x = random.normal(size=(1200, 3))
    y = x @ (slopes := random.normal(size=(3, targets))) + noises * random.normal(
        size=(1200, targets)
    )
    x = np.r_[x, more := random.normal(size=(4000, 3))]  # so that chance adds little to the worst
    y = np.r_[y, more @ slopes + noises * random.normal(size=(4000, targets))]
    model = compiled(keras.Sequential([keras.Input((3,)), DenseFlipout(targets)]), rate=0.03)
    model.fit(x[:300], y[:300], steps_per_epoch=600, verbose=0)
    model.refine(x[:300], y[:300], rank=64)
    outputs = model.predict(x[300:], verbose=0)
    ratios = np.sqrt(np.mean((y[300:] - outputs["mean"]) ** 2 / outputs["variance"], axis=0))
    assert 0.6 < ratios.min() < ratios.max() < 1.25
    is_noisy = noises > 0.01  # the others' errors are mostly the mean's
    assert_same(np.sqrt(outputs["aleatoric_variance"][0, is_noisy]), noises[is_noisy], rtol=0.3)


def test_a_wide_last_layer_takes_no_memory_by_its_square():
    model = untrained(keras.Sequential([keras.Input((100_000,)), DenseFlipout(1)]))
    report = model.refine(np.random.default_rng(0).normal(size=(8, 100_000)), Y[:8], rank=8)
    assert report.size < 4000


def test_weights_that_training_switched_off_do_not_fit_the_noise_again():
    x = np.random.default_rng(0).normal(size=(1600, 25))
    x, y = x[:, 1:], 2 * x[:, 1] + x[:, 0]
    model = compiled(mlp(features=24))
    model.fit(x[:600], y[:600], steps_per_epoch=600, verbose=0)
    model.refine(x[:600], y[:600])
    assert tfsvi.metrics.evaluate(model, x[600:], y[600:])["rmse"] < 1.13
