import numpy as np
import pytest

from tests.helpers import assert_same
from tfsvi._utils.anonymity import group_means, neighbour_groups


@pytest.mark.parametrize("seed", range(10))
def test_each_group_has_five_distinct_rows_whatever_the_copies_and_outliers(seed):
    random = np.random.default_rng(seed)
    rows = random.standard_cauchy((random.integers(5, 300), random.integers(1, 20)))
    _, sizes = np.unique(neighbour_groups(rows, 128), return_counts=True)
    assert sizes.min() >= 5
    assert_same(sizes @ group_means(np.tile(rows, (7, 1)), 128), rows.sum(axis=0))


def test_clusters_are_found():
    centers = np.array([[0.0, 0], [0, 5], [5, 0]])
    rows = np.tile(centers, (40, 1)) + 0.3 * np.random.default_rng(0).normal(size=(120, 2))
    assert_same(group_means(rows, 3), centers, atol=0.15)
