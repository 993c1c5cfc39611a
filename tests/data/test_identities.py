"""The hashes of rows, and the copies that they reveal."""

import numpy as np
from scipy import stats

from tfsvi._data.identities import Copies, identities


def test_identities_are_those_that_saved_models_hold():
    rows = [np.float32([[1, 2.5], [0, 0]]), np.array([["a"], ["é"]], object)]
    assert identities(rows).tolist() == [3390789337496401752, 2951693685311408500]


def test_identities_tell_all_rows_apart_but_for_padding():
    grid = np.stack(np.meshgrid(*[np.arange(-8, 8)] * 4), axis=-1).reshape(-1, 4)
    for rows in (grid, np.float32(grid) / 8):
        found = identities([rows])
        assert len(np.unique(found)) == len(rows)
        assert stats.kstest(found / 2**62, "uniform").pvalue > 0.01
        assert (identities([np.pad(rows, [(0, 0), (0, 3)])]) == found).all()
    assert identities([grid[:1], grid[1:2]]) != identities([grid[1:2], grid[:1]])
    assert identities([np.float32([[-0.0]])]) == identities([np.float32([[0.0]])])


def test_equal_rows_are_copies_unless_their_outcomes_differ_or_they_take_few_values():
    copies = Copies(np.array([7, 5, 7, 9, 5, 7]))
    assert copies.sources().tolist() == [0, 1, 0, 3, 1, 0]
    assert copies.originals().tolist() == [0, 1, 3]
    assert copies.sources(np.array([1, 1, 1, 1, 1, 2])).tolist() == [0, 1, 2, 3, 1, 5]
    assert len(Copies(np.arange(100) % 10).originals()) == 10
    assert len(Copies(np.arange(100) % 9).originals()) == 100
