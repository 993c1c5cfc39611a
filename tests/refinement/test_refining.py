"""What `refine` and `update` take, and what they refuse."""

import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from tests.helpers import assert_same, eager, mlp, refinement_of, regression_data, untrained
from tests.refinement.models import X_NEW, Y_NEW, X, Y, batches, outputs, trained
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow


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


def test_memory_does_not_grow_with_the_rows(capsys):
    model, peaks = untrained(mlp()), []
    for count in (16 * 8192, 64 * 8192):
        data = tf.data.Dataset.from_tensor_slices(regression_data(count)).batch(512)
        tracemalloc.start()
        report = model.refine(data, rank=8, verbose=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert report.rows == count
        assert "8192/8192" in capsys.readouterr().out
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


def test_the_size_follows_the_rank_and_the_report_says_who_judged():
    model = trained()
    small, large = (model.refine(X, Y, rank) for rank in (64, 640))
    assert 8 < large.size / small.size < 11
    assert (small.judges, small.may_hide_overfitting) == (0, True)
    assert "check the coverage on new ones" in repr(small)
    assert small.sampled_layers == tuple(layer.name for layer in model.network.layers)
    steered = eager(alpha="auto")
    steered.fit(X, Y, len(X), verbose=0)
    assert "19 rows that training never saw" in repr(steered.refine(X, Y))


@pytest.fixture(scope="module")
def shared():
    model = trained()
    model.refine(X, Y)
    return model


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
def test_bad_input_leaves_the_model_as_it_was(shared, data, options, message):
    model, before = shared, refinement_of(shared)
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


def test_a_wide_last_layer_takes_no_memory_by_its_square():
    model = untrained(keras.Sequential([keras.Input((100_000,)), DenseFlipout(1)]))
    report = model.refine(np.random.default_rng(0).normal(size=(8, 100_000)), Y[:8], rank=8)
    assert report.size < 4000
