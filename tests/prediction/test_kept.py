"""`model.predict` keeps its graph for as long as the model stays as it is."""

import keras
import pytest

import tfsvi
from tests.helpers import assert_same, mlp, regression_data, untrained

pytestmark = pytest.mark.slow

X, Y = regression_data(200)


def test_predict_keeps_its_graph_until_anything_changes(monkeypatch):
    normalization = keras.layers.Normalization()
    network = keras.Sequential([keras.Input((3,)), normalization, *mlp().layers])
    model, made = untrained(network), []
    snapshot = model._snapshot
    monkeypatch.setattr(type(model), "_snapshot", lambda _: made.append(1) or snapshot())
    changes = [
        lambda: None,
        lambda: network.layers[-1].bias.assign([1.0]),
        lambda: normalization.adapt(5 * X),
        lambda: setattr(network.layers[1], "activation", keras.activations.tanh),
        lambda: model.refine(X, Y, rank=8, verbose=0),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        for _ in range(2):
            assert_same(model.predict(X, verbose=0), tfsvi.Predictor(model).predict(X), 1e-3, 1e-4)
        assert len(made) == count
