"""A row that the arithmetic cannot carry gets NaN or an error, never an ordinary answer."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import tfsvi
from tests.helpers import assert_same, deep_mlp, mlp, regression_data, untrained
from tests.prediction.helpers import network
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical

X, Y = regression_data(40)


def plain_trunk():
    return untrained(network(layers.Dense(32, "relu"), layers.Dense(32, "relu"), DenseFlipout(1)))


def deep_classifier():
    body = [DenseFlipout(32, "relu") for _ in range(4)]
    return tfsvi.BayesianModel(network(*body, DenseFlipout(3)), Categorical())


def answers_of_files(predictor, x, folder, **options):
    export.saved_model(predictor, folder / "1")
    loaded = tf.saved_model.load(folder / "1")
    yield {k: v.numpy() for k, v in loaded.signatures["serving_default"](features=x).items()}
    export.tflite(predictor, folder / "model.tflite", sample_inputs=X, **options)
    yield Interpreter(str(folder / "model.tflite")).get_signature_runner()(features=x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "method"),
    [(plain_trunk, "local"), (plain_trunk, "moments"), (deep_classifier, "local")],
)
def test_a_file_answers_a_bad_row_with_nan_and_its_neighbours_as_ever(make, method, tmp_path):
    predictor = Predictor(make(), samples=8, method=method).calibrate(X, Y > 10)
    x = X[:12].copy()
    x[1::2, 0] = np.nan, np.inf, -np.inf, 3e38, 1e20, -1e19
    for outputs in answers_of_files(predictor, x, tmp_path):
        assert_same({k: v[::2] for k, v in outputs.items()}, predictor.predict(x[::2]), 1e-4, 1e-5)
        assert not outputs.pop("prediction_set", np.zeros(12))[1::2].any()
        assert all(np.isnan(value[1::2]).all() for value in outputs.values())


@pytest.mark.slow
def test_python_names_a_row_that_overflows():
    model, x = untrained(deep_mlp()), X.copy()
    x[5, 1] = 1e20
    predictor = Predictor(model, samples=8)
    for call in (
        predictor,
        predictor.predict,
        predictor.distribution,
        predictor.draws,
        model.predict,
    ):
        with pytest.raises(ValueError, match="in row 5 that overflow"):
            call(x)


@pytest.mark.slow
def test_huge_inputs_that_the_network_scales_down_are_answered():
    scaled = untrained(network(layers.Rescaling(1e-25), mlp()))
    assert_same(Predictor(scaled).predict(X * 1e25), Predictor(untrained(mlp())).predict(X), 1e-4)
