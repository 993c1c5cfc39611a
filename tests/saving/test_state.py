"""A model's state is one object, which belongs to the model and not to the user's network."""

import dataclasses
import types

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.helpers import Subclassed, assert_same, eager, mlp, regression_data
from tfsvi._network.memory import Memory
from tfsvi._saving import records
from tfsvi._saving.state import ModelState
from tfsvi._training.progress import Position
from tfsvi._training.steering.controller import Controller
from tfsvi._training.steering.history import History
from tfsvi.layers import DenseFlipout
from tfsvi.layers._inputs import InputUnits

X, Y = regression_data(64)


def test_a_state_comes_back_from_its_array():
    units = {2: InputUnits([1.5], [4.0])}
    memory = Memory(None, {"class": ["array", "items"]}, ["a", "b"], ["y"], True, units)
    state = ModelState(memory, Position(3, 4), Controller(alpha=0.5), monitored_rows=2**40, rank=16)
    loaded = ModelState.from_array(state.to_array())
    assert dataclasses.replace(loaded, history=None) == dataclasses.replace(state, history=None)


def test_its_array_holds_no_identities_of_rows():
    identities = np.array([2**50 + 12345, 2**51 + 54321])
    history = History(identities, identities + 1, 2**62, 0, 7, identities)
    saved = ModelState.from_array(ModelState(history=history).to_array()).history
    assert not any(map(len, (saved.held_out, saved.trained, saved.last_choice)))
    assert saved.bound == 2**50


def test_a_record_names_only_the_classes_that_it_is_given():
    with pytest.raises(KeyError, match="Position"):
        records.from_bytes(records.to_bytes([Position()]), [Controller])


@pytest.mark.slow
def test_nothing_is_set_on_the_users_layers():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), DenseFlipout(1)])
    network(X)
    before = [set(vars(each)) for each in (network, *network.layers)]
    eager(network, alpha="auto").fit(1000 * X, Y, verbose=0)
    assert [set(vars(each)) for each in (network, *network.layers)] == before


@pytest.mark.slow
def test_any_model_of_a_network_knows_its_inputs_and_the_names_of_their_columns():
    model, frame = eager(Subclassed()), pd.DataFrame(X, columns=list("abc"))
    model.train_on_batch(frame, Y, num_examples=64)
    expected = tfsvi.Predictor(model).predict(X)
    parts = {"network": model.network, "likelihood": model.likelihood}
    for other in (tfsvi.BayesianModel(**parts), types.SimpleNamespace(**parts)):
        assert_same(tfsvi.Predictor(other).predict(frame[list("cab")]), expected)
    with_its_head = keras.Sequential([keras.Input((3,)), mlp(8), model.network.last])
    assert not eager(with_its_head).state.memory.columns
