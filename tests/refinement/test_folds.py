import numpy as np
import pytest

from tfsvi._refinement.fitting.cross_validation import Folds


def test_fresh_rows_alone_count_and_uneven_weights_count_as_fewer_rows():
    is_fresh = np.arange(1000) < 100
    folds = Folds(is_fresh, np.zeros(1000, bool), np.arange(1000))
    weights = folds.effective_weights(np.full((1000, 1), 50.0))
    assert [weights[is_fresh].sum(), weights[~is_fresh].sum()] == pytest.approx([100, 0])
    uneven = folds._replace(is_fresh=np.zeros(1000, bool)).effective_weights(
        1 + 2.0 * (np.arange(1000) % 2)[:, None]
    )
    assert uneven.sum() == pytest.approx(2000**2 / 5000)


def test_the_scored_rows_are_whole_groups_and_hold_every_fresh_row():
    groups = np.arange(20_000) // 400
    folds = Folds(groups == 31, np.zeros(20_000, bool), groups)
    folds = folds.take(folds.thinned())
    is_scored = folds.is_scored()
    assert is_scored[folds.is_fresh].all()
    assert set(np.bincount(folds.groups, is_scored)) == {0, 256}
    assert 1500 < is_scored.sum() < 1800
