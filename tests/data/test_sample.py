"""The sample of a fit's rows that refining gets."""

import numpy as np
import pytest

from tests.data.rows import WINDOWS, X, Y, data_of, stream
from tests.helpers import assert_same, classification_data, compiled, eager, mlp, regression_data
from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import identities
from tfsvi._data.sample import sample_of
from tfsvi.likelihoods import Categorical


@pytest.mark.slow
def test_the_sample_is_bounded_and_the_same_for_any_batching():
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


def test_the_samples_groups_are_runs_or_else_copies():
    groups = sample_of(data_of(WINDOWS[:1000, :3], WINDOWS[:1000, 3:]), NO_ROWS).groups
    assert (np.diff(groups) >= 0).all()
    assert set(np.bincount(groups)[1:]) == {28}
    groups = sample_of(data_of(np.tile(X, (2, 1)), np.tile(Y, (2, 1))), NO_ROWS).groups
    assert (groups[:1000] == groups[1000:]).all()
    assert len(set(groups)) == 1000


@pytest.mark.slow
def test_large_rows_are_bounded_in_bytes():
    width = 2**14 - 2
    x = np.random.default_rng(0).random((1100, width), np.float32)
    data = data_of(x, np.zeros(1100), model=compiled(mlp(features=width)))
    (batch,) = sample_of(data, NO_ROWS).batches
    assert 0.99 * 2**26 < sum(each.nbytes for each in batch.flat()) <= 2**26


@pytest.mark.slow
@pytest.mark.parametrize("split", [0, 0.2])
def test_fit_hands_refining_its_rows(split, monkeypatch):
    def spy(*arguments):
        samples.append(sample_of(*arguments))
        return samples[-1]

    monkeypatch.setattr("tfsvi._training.trainable_model.sample_of", spy)
    samples, (x, y) = [], classification_data(500)
    x[:, 0] = np.random.default_rng(0).permutation(500)
    weights, groups = np.arange(500) % 5, x[:, 0] // 10
    model = eager(mlp(3), Categorical(), alpha="auto", refine=True)
    options = {"sample_weight": weights, "class_weight": {0: 1, 1: 3, 2: 1}, "groups": groups}
    model.fit(x, y, 250, validation_split=split, verbose=0, **options)
    (((batch,), is_fresh, is_validation, own, count),) = samples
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
