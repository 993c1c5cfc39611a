"""Which rows a steered fit trains on, over a series of fits."""

import keras
import numpy as np
import pytest

from tests.data.rows import WINDOWS, X, Y, data_of, is_held
from tests.helpers import assert_same, eager, regression_data
from tfsvi._data.identities import identities
from tfsvi._training.steering.history import History
from tfsvi._training.steering.split import Split


def test_the_other_rows_make_up_the_weight_of_those_held_out():
    x, y = regression_data(100)
    data = data_of(x, y)
    split = Split(data, None, 100, History.of_new_network(), uses_weights=True)
    assert_same(split.data.first.weights[0], np.where(is_held(data), 0, 1.25))
    assert (data.first.weights[0] == 1).all()
    (batch,) = split.monitored.batches
    is_held_out = np.isin(identities(batch.inputs), split.held_out)
    assert sorted(split.monitored.held_out) == np.flatnonzero(is_held_out).tolist()
    assert_same(split.monitored.trained, np.flatnonzero(~is_held_out))
    assert (split.count, is_held_out.sum()) == (80, 20)


@pytest.mark.parametrize("kind", ["random", "time", "groups"])
def test_a_loop_keeps_its_rows_and_never_judges_by_trained_ones(kind):
    x, y = regression_data(1200) if kind != "time" else (WINDOWS[:, :3], WINDOWS[:, 3:])
    history, trained, last = History.of_new_network(), set(), None
    for rows in (400, 400, 401, 450, 450, 1200):
        groups = np.arange(rows) // 10 if kind == "groups" else None
        split = Split(
            data_of(x[:rows], y[:rows], groups=groups), None, rows, history, uses_weights=True
        )
        history, held = split.history, set(split.held_out)
        assert split.is_fair
        assert len(held) >= 70
        assert not held & trained
        assert last is None or rows != last[0] or held == last[1]
        assert kind != "time" or identities([x[rows - 1 : rows]])[0] in held
        trained, last = trained | set(identities([x[:rows]])) - held, (rows, held)


def test_a_network_of_unknown_past_is_steered_but_has_no_fresh_rows():
    split = Split(data_of(X, Y), None, 1000, History(), uses_weights=True)
    assert (len(split.held_out), len(split.fresh()), split.is_fair) == (140, 0, False)


@pytest.mark.slow
def test_a_loaded_model_finds_its_groups_only_if_they_are_the_same(tmp_path):
    model, groups = eager(alpha="auto"), np.arange(1000) % 50
    model.fit(X, Y, 500, groups=groups, verbose=0)
    model.save(tmp_path / "m.keras")
    steering = keras.saving.load_model(tmp_path / "m.keras")._trainer.steering
    held_out = model._trainer.steering.held_out
    assert len(held_out) == 160
    assert_same(steering.held_out_among(data_of(X, Y, groups=groups)), held_out, 0, 0)
    for other in (None, np.arange(1000) // 20):
        assert set(steering.held_out_among(data_of(X, Y, groups=other))) <= set(held_out)
