"""The `groups` of `fit`."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.data.rows import X, Y, data_of
from tests.helpers import eager
from tfsvi._data.groups import read_groups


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
def test_bad_groups_are_refused(groups, message):
    with pytest.raises((ValueError, TypeError), match=message):
        data_of(X[:3], Y[:3], groups=groups)


def test_a_stream_with_groups_must_keep_its_order_and_length():
    model, rows = eager(alpha="auto"), tf.data.Dataset.from_tensor_slices((X, Y))
    with pytest.raises(ValueError, match="another order in each pass"):
        model.fit(rows.shuffle(9).batch(32), groups=np.arange(1000), verbose=0)
    with pytest.raises(ValueError, match="999 labels, but `x` has 1,000"):
        model.fit(rows.batch(32), groups=np.arange(999), verbose=0)
