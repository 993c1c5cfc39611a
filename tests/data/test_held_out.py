"""Rows are held out so that they differ from the rest as new rows will."""

import numpy as np
import pytest
import tensorflow as tf

from tests.data.rows import WINDOWS, X, Y, data_of, is_held, stream
from tests.helpers import assert_same, classification_data, regression_data
from tfsvi._data.groups import read_groups
from tfsvi._data.held_out import Survey, held_out_rows
from tfsvi._data.identities import identities


@pytest.mark.parametrize(("rows", "count"), [(10, 2), (100, 20), (1000, 140), (20_000, 512)])
def test_how_many_rows_are_held_out(rows, count):
    assert is_held(data_of(*regression_data(rows))).sum() == count


def test_the_same_rows_are_held_out_in_any_order_and_from_a_stream():
    x, y = regression_data(200)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(200).batch(32)
    assert_same(*(Survey.of(each).choose() for each in (data_of(x, y), data_of(shuffled))), 0, 0)


def test_a_trained_row_is_not_held_out_once_there_are_more():
    x, y = regression_data(3000)
    before, after = is_held(data_of(x[:500], y[:500])), is_held(data_of(x, y))[:500]
    assert after.any()
    assert not (after & ~before).any()


def test_rows_of_weight_0_common_inputs_and_rare_classes_are_not_held_out():
    x, y = classification_data(300)
    x[:100], y[y == 2] = 0, 1
    y[np.argsort(identities([x]))[[1, 2]]] = 2
    weights = np.arange(300) < 250
    held = np.isin(identities([x]), Survey.of(data_of(x, y, weights)).choose())
    assert held.sum() == 50
    assert not held[(np.arange(300) < 100) | ~weights | (y == 2)].any()


def runs_in(marks):
    return np.count_nonzero(np.diff(np.r_[0, marks]) == 1)


@pytest.mark.parametrize(("count", "held"), [(2, 1), (5, 1), (8, 2), (20, 4), (50, 8), (200, 28)])
def test_whole_groups_are_held_out(count, held):
    groups = np.arange(1000) % count
    marks = is_held(data_of(X, Y, groups=groups))
    assert len(set(groups[marks])) == held
    assert not set(groups[marks]) & set(groups[~marks])
    assert (is_held(data_of(stream(X, Y), groups=groups)) == marks).all()


def test_one_group_falls_back_and_a_large_one_stays():
    assert (is_held(data_of(X, Y, groups=["a"] * 1000)) == is_held(data_of(X, Y))).all()
    for groups in (np.arange(1000) < 900, np.arange(1000) >= 900):
        assert (is_held(data_of(X, Y, groups=groups)) == (np.arange(1000) >= 900)).all()


def test_rows_in_order_of_time_are_held_out_in_runs_to_the_last_row():
    x, y = WINDOWS[:1000, :3], WINDOWS[:1000, 3:]
    for data in (data_of(x, y), data_of(stream(x, y)), data_of(X, y)):
        marks = is_held(data)
        assert (marks.sum(), runs_in(marks), marks[-1]) == (140, 5, True)


def test_other_orders_are_not_taken_for_time():
    random = np.random.default_rng(0)
    for rows in [30, 100, 300, 1000, 5000] * 30:
        x = np.c_[random.standard_cauchy(rows), random.random((rows, 2)) < [0.02, 0.5]]
        assert not Survey.of(data_of(x, random.normal(size=rows))).is_in_order()
    classes = classification_data(1000)
    cases = [(X, Y, Y[:, 0]), (X, Y, -Y[:, 0]), (X, Y.round(), Y[:, 0].round())]
    for x, y, key in [*cases, (*classes, (classes[1] + 1) % 3)]:
        order = np.argsort(key, stable=True)
        assert (is_held(data_of(x[order], y[order])) == is_held(data_of(x, y))[order]).all()
    assert not Survey.of(data_of(X.repeat(2, 0), Y.repeat(2, 0))).is_in_order()


def test_runs_within_sorted_classes_leave_each_class_most_of_its_rows():
    y = np.repeat([0, 1, 2], [500, 470, 30])
    marks = is_held(data_of(WINDOWS[:1000, :3], y))
    assert runs_in(marks) < 8
    assert marks[y == 2].sum() == 10


def test_plain_arrays_get_the_rows_that_fit_holds_out():
    (x, labels), groups = classification_data(1000), np.arange(1000) % 50
    series = WINDOWS[:1000, :3], WINDOWS[:1000, 3:]
    for found, data in [
        (held_out_rows([X], Y), data_of(X, Y)),
        (held_out_rows([series[0]], series[1]), data_of(*series)),
        (held_out_rows([x], labels, labels), data_of(x, labels)),
        (held_out_rows([X], Y, groups=read_groups(groups)), data_of(X, Y, groups=groups)),
    ]:
        assert (found == is_held(data)).all()
    text = np.array([f"row {number}" for number in np.random.default_rng(0).permutation(1000)])
    assert held_out_rows([np.where(X > 1, np.nan, X), text], Y, count=300).sum() == 300
