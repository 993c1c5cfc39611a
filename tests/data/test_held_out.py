"""Rows are held out as the future will differ, and refining gets a sample of them."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.helpers import (
    assert_same,
    classification_data,
    compiled,
    eager,
    mlp,
    refinement_of,
    regression_data,
)
from tfsvi._data import subsets
from tfsvi._data.groups import read_groups
from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import identities
from tfsvi._data.sample import sample_of
from tfsvi._data.sources import Batching, read_data
from tfsvi._refinement.fitting.refine import _groups_of_copies
from tfsvi._refinement.fitting.refiner import Refiner
from tfsvi._training.steering.history import History
from tfsvi._training.steering.split import Split
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data(1000)
SERIES = np.float32(np.random.default_rng(0).normal(size=1300).cumsum())
WINDOWS = np.lib.stride_tricks.sliding_window_view(SERIES, 4)


@pytest.fixture(scope="module")
def data_of():
    models = compiled(), compiled(mlp(3), Categorical())

    def read(x, y=None, weights=None, groups=None, **options):
        model = models[y is not None and y.dtype.kind == "i"]
        return read_data(
            model._inspector, (x, y, weights), Batching(None, **options), groups=groups
        )

    return read


def is_held(data):
    return np.isin((survey := Survey.of(data)).found, survey.choose())


def runs_in(marks):
    return np.count_nonzero(np.diff(np.r_[0, marks]) == 1)


def stream(*arrays, size=32):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


def test_labels_of_any_type_give_the_same_groups():
    numbers, names = [3, 1, 3, 2], ["c", "a", "c", "b"]
    for alike in (
        [numbers, np.float32(numbers), pd.Series(numbers, dtype="Int64"), tf.constant(numbers)],
        [names, np.array(names)[:, None], pd.Series(names), pd.Categorical(names)],
        [[*zip(names, numbers, strict=True)], pd.MultiIndex.from_arrays([names, numbers])],
        [[1, "1", 1, None.__class__]],
    ):
        for each in alike:
            assert (found := read_groups(each)).tolist() == read_groups(alike[0]).tolist()
            assert found[0] == found[2]
            assert len(set(found)) == 3


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2], "has 2 labels, but `x` has 3 rows"),
        (["a", None, "b"], "no label for 1 row.*row 1"),
        (np.array([1, 2, np.nan]), "first for row 2"),
        (pd.Series([1, pd.NA, 2], dtype="string"), "no label"),
        (pd.to_datetime(["2020", None, "2021"]), "no label"),
        ("abc", "one label for each row. Received a str"),
        (np.ones((3, 2)), r"of shape \(3, 2\)"),
        ([[1], [2], [3]], "hashable"),
    ],
)
def test_bad_groups_are_refused(data_of, groups, message):
    with pytest.raises((ValueError, TypeError), match=message):
        data_of(X[:3], Y[:3], groups=groups)


@pytest.mark.parametrize(("count", "held"), [(2, 1), (5, 1), (8, 2), (20, 4), (50, 8), (200, 28)])
def test_whole_groups_are_held_out(data_of, count, held):
    groups = np.arange(1000) % count
    marks = is_held(data_of(X, Y, groups=groups))
    assert len(set(groups[marks])) == held
    assert not set(groups[marks]) & set(groups[~marks])
    assert (is_held(data_of(stream(X, Y), groups=groups)) == marks).all()


def test_one_group_falls_back_and_a_large_one_stays(data_of):
    assert (is_held(data_of(X, Y, groups=["a"] * 1000)) == is_held(data_of(X, Y))).all()
    for groups in (np.arange(1000) < 900, np.arange(1000) >= 900):
        assert (is_held(data_of(X, Y, groups=groups)) == (np.arange(1000) >= 900)).all()


def test_a_stream_with_groups_must_keep_its_order_and_length():
    model, rows = eager(alpha="auto"), tf.data.Dataset.from_tensor_slices((X, Y))
    with pytest.raises(ValueError, match="another order in each pass"):
        model.fit(rows.shuffle(9).batch(32), groups=np.arange(1000), verbose=0)
    with pytest.raises(ValueError, match="999 labels, but `x` has 1,000"):
        model.fit(rows.batch(32), groups=np.arange(999), verbose=0)


def test_rows_in_order_of_time_are_held_out_in_runs_to_the_last_row(data_of):
    x, y = WINDOWS[:1000, :3], WINDOWS[:1000, 3:]
    for data in (data_of(x, y), data_of(stream(x, y)), data_of(X, y)):
        marks = is_held(data)
        assert (marks.sum(), runs_in(marks), marks[-1]) == (140, 5, True)


def test_other_orders_are_not_taken_for_time(data_of):
    random = np.random.default_rng(0)
    for rows in [30, 100, 300, 1000, 5000] * 30:
        x = np.c_[random.standard_cauchy(rows), random.random((rows, 2)) < [0.02, 0.5]]
        assert not Survey.of(data_of(x, random.normal(size=rows))).probe.is_informative()
    classes = classification_data(1000)
    cases = [(X, Y, Y[:, 0]), (X, Y, -Y[:, 0]), (X, Y.round(), Y[:, 0].round())]
    for x, y, key in [*cases, (*classes, (classes[1] + 1) % 3)]:
        order = np.argsort(key, stable=True)
        assert (is_held(data_of(x[order], y[order])) == is_held(data_of(x, y))[order]).all()
    assert not Survey.of(data_of(X.repeat(2, 0), Y.repeat(2, 0))).probe.is_informative()


def test_runs_within_sorted_classes_leave_each_class_most_of_its_rows(data_of):
    y = np.repeat([0, 1, 2], [500, 470, 30])
    marks = is_held(data_of(WINDOWS[:1000, :3], y))
    assert runs_in(marks) < 8
    assert marks[y == 2].sum() == 10


@pytest.mark.parametrize("kind", ["random", "time", "groups"])
def test_a_loop_keeps_its_rows_and_never_judges_by_trained_ones(data_of, kind):
    x, y = regression_data(1200) if kind != "time" else (WINDOWS[:, :3], WINDOWS[:, 3:])
    history, trained, last = History.of_new_network(), set(), None
    for rows in (400, 400, 401, 450, 450, 1200):
        groups = np.arange(rows) // 10 if kind == "groups" else None
        split = Split(data_of(x[:rows], y[:rows], groups=groups), None, rows, history)
        history, held = split.history, set(split.held_out)
        assert split.is_fair
        assert len(held) >= 70
        assert not held & trained
        assert last is None or rows != last[0] or held == last[1]
        assert kind != "time" or identities([x[rows - 1 : rows]])[0] in held
        trained, last = trained | set(identities([x[:rows]])) - held, (rows, held)


def test_a_network_of_unknown_past_is_steered_but_has_no_fresh_rows(data_of):
    split = Split(data_of(X, Y), None, 1000, History())
    assert (len(split.held_out), len(split.fresh()), split.is_fair) == (140, 0, False)


def test_a_loaded_model_finds_its_groups_only_if_they_are_the_same(data_of, tmp_path):
    model, groups = eager(alpha="auto"), np.arange(1000) % 50
    model.fit(X, Y, 500, groups=groups, verbose=0)
    model.save(tmp_path / "m.keras")
    steering = keras.saving.load_model(tmp_path / "m.keras")._trainer.steering
    held_out = model._trainer.steering.held_out
    assert len(held_out) == 160
    assert_same(steering.held_out_among(data_of(X, Y, groups=groups)), held_out, 0, 0)
    for other in (None, np.arange(1000) // 20):
        assert set(steering.held_out_among(data_of(X, Y, groups=other))) <= set(held_out)


def test_fit_hands_refining_its_rows(monkeypatch):
    monkeypatch.setattr(Refiner, "_solved", lambda _, signature, sample: found.append(sample))
    found, (x, y) = [], classification_data(500)
    x[:, 0] = np.random.default_rng(0).permutation(500)
    weights, groups = np.arange(500) % 5, x[:, 0] // 10
    for split in (0, 0.2):
        model = eager(mlp(3), Categorical(), alpha="auto", refine=True)
        options = {"sample_weight": weights, "class_weight": {0: 1, 1: 3, 2: 1}, "groups": groups}
        model.fit(x, y, 250, validation_split=split, verbose=0, **options)
        refinement_of(model)
        (batch,), is_fresh, is_validation, own, count = found.pop()
        rows = np.argsort(x[:, 0])[batch.inputs[0][:, 0].astype(int)]
        assert sorted(rows) == np.flatnonzero(weights).tolist()
        assert_same(batch.weights[0], (weights * np.where(y == 1, 3, 1))[rows])
        assert not np.shares_memory(batch.inputs[0], x)
        assert (is_validation == (rows >= 500 * (1 - split))).all()
        is_held_out = np.isin(identities(batch.inputs), model._trainer.steering.held_out)
        assert is_fresh.any()
        assert (is_fresh == (is_validation | is_held_out)).all()
        assert len({*zip(own, groups[rows], strict=True)}) == len(set(own)) == 50
        assert count == 400 * (1 - split)


def test_the_sample_is_bounded_and_the_same_for_any_batching(data_of):
    x, y = regression_data(30_000)
    y[:, 0] = np.random.default_rng(0).permutation(30_000)
    held_out = Survey.of(data_of(x, y)).choose()
    generator = data_of(stream(x, y, size=999).as_numpy_iterator(), takes_steps=False)
    generator.count(30_000)
    validation = data_of(*regression_data(3000, seed=1))
    first, *others = (
        sample_of(each, held_out, validation)
        for each in (data_of(x, y), data_of(stream(x, y, size=50)), generator)
    )
    assert (first.batches[0].size, first.count) == (512 + 8192 + 1024, 30_000)
    assert (first.is_fresh.sum(), first.is_validation.sum()) == (512 + 1024, 1024)
    places = np.flatnonzero(np.isin(y, first.batches[0].targets[0][~first.is_fresh]))
    assert np.ptp(np.bincount(places // 3000)) < 150
    for other in others:
        np.testing.assert_equal(other, first)


def test_large_rows_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(subsets, "_MOST_BYTES", 2**20)
    x = np.random.default_rng(0).normal(size=(1000, 1022))
    model = compiled(mlp(features=1022), Gaussian())
    data = read_data(model._inspector, (x, Y, None), Batching(None))
    (batch,) = sample_of(data, NO_ROWS).batches
    assert 0.99 * 2**20 < sum(each.nbytes for each in batch.flat()) <= 2**20


def test_the_samples_groups_are_runs_or_else_copies(data_of):
    groups = sample_of(data_of(WINDOWS[:1000, :3], WINDOWS[:1000, 3:]), NO_ROWS).groups
    assert (np.diff(groups) >= 0).all()
    assert set(np.bincount(groups)[1:]) == {28}
    sample = sample_of(data_of(np.tile(X, (2, 1)), np.tile(Y, (2, 1))), NO_ROWS)
    assert sample.groups is None
    groups = _groups_of_copies(sample)
    assert (groups[:1000] == groups[1000:]).all()
    assert len(set(groups)) == 1000
