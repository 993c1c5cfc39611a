"""Nested, indirect, stateful and recurrent networks."""

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.helpers import assert_same, compiled, eager, mlp, regression_data, untrained
from tests.prediction.helpers import network, outputs_of
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data(40)


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
@pytest.mark.parametrize("likelihood", [lambda: Gaussian(1.0), Categorical])
@pytest.mark.slow
def test_nesting_changes_no_answer(method, likelihood):
    a, b, c = (DenseFlipout(6, name, init_stddev=0.2) for name in ("relu", "relu", None))
    nest = keras.Sequential
    forms = [network(a, b, c), network(nest([a, b, c])), network(a, nest([nest([b]), c]))]
    flat, *others = (
        Predictor(tfsvi.BayesianModel(each, likelihood()), samples=8, method=method)(X)
        for each in forms
    )
    for other in others:
        assert_same(other, flat)


@pytest.mark.slow
def test_nesting_changes_no_training_step():
    models = [eager(mlp()), eager(network(mlp()))]
    flat, nested = (each.fit(X, Y, batch_size=8, verbose=0).history for each in models)
    assert nested == flat


@pytest.mark.parametrize("method", ["local", "weights"])
@pytest.mark.slow
def test_a_layer_may_be_called_through_a_closure(method):
    class Indirect(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = mlp()
            self.run = lambda x: self.inner(x)

        def call(self, inputs):
            return self.run(inputs)

    model = untrained(Indirect())
    model(X)
    assert_same(model.draws(X, 4, seed=0), untrained(mlp()).draws(X, 4, seed=0))
    draws = model.draws(X, 4000, seed=0).numpy()
    outputs = outputs_of(model, X, samples=1000, method=method)
    assert_same(np.sqrt(outputs["epistemic_variance"]), draws.std(axis=0), rtol=0.1)


def test_a_stateful_layer_is_refused_by_name():
    body = [layers.LSTM(2, stateful=True, name="memory"), DenseFlipout(1)]
    with pytest.raises(ValueError, match="'memory' has `stateful=True`"):
        untrained(keras.Sequential([keras.Input((4, 3), batch_size=8), *body]))


@pytest.mark.slow
def test_metrics_run_a_wrapped_layer_from_the_predictors_trace():
    calls = []

    def counted(values):
        calls.append(1)
        return values

    body = [layers.Reshape((3, 1)), Variational(layers.SimpleRNN(2, counted)), DenseFlipout(1)]
    predictor = Predictor(untrained(network(*body)), samples=4)
    mean = predictor.predict(X)["mean"]
    calls.clear()
    scores = tfsvi.metrics.evaluate(predictor, X, Y)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((mean - Y) ** 2)))
    assert not calls


@pytest.mark.parametrize("wrap", [Variational, lambda layer: layer])
@pytest.mark.slow
def test_a_recurrent_network_trains_without_a_warning_by_default(wrap):
    model = compiled(
        network(layers.Reshape((3, 1)), wrap(layers.GRU(2)), DenseFlipout(1)), jit_compile="auto"
    )
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"])
