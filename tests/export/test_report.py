"""What an export reports of its file."""

import keras
import numpy as np
import pytest

from tests.helpers import deep_mlp, method_of, mlp, regression_data, untrained
from tfsvi import Predictor, export
from tfsvi.export._comparison import monte_carlo_errors
from tfsvi.export._graph import ServingGraph
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, _ = regression_data(70)


@pytest.mark.parametrize("method", ["local", "moments"])
def test_the_report_says_that_it_leaves_out_the_approximation_of_moments(method, tmp_path):
    report = export.saved_model(Predictor(untrained(mlp()), method=method), tmp_path / "model")
    assert report.method == method
    assert ("approximation of moments" in str(report)) == (method == "moments")


def test_the_monte_carlo_error_is_the_distance_from_many_samples(tmp_path):
    model = untrained(deep_mlp(init_stddev=0.3))
    exact = Predictor(model, samples=8192).predict(X)["epistemic_variance"]
    predictors = [Predictor(model, samples=16, seed=10 * i, method="local") for i in range(8)]
    true = [np.sqrt(each.predict(X)["epistemic_variance"] / exact) - 1 for each in predictors]
    model.network.set_weights([9 + each for each in model.network.get_weights()])  # not theirs
    reported = [monte_carlo_errors(ServingGraph(each.ensemble, X, None)) for each in predictors]
    assert np.mean([each["epistemic_stddev"] for each in reported]) == pytest.approx(
        np.percentile(np.abs(true), 95, axis=1).mean(), rel=0.25
    )


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_the_size_is_foreseen(method, tmp_path):
    layers = [keras.Input((3,)), DenseFlipout(256, "relu"), DenseFlipout(256, "relu")]
    network = keras.Sequential([*layers, DenseFlipout(1)])
    network.set_weights(
        [0.1 * np.random.default_rng(0).normal(size=w.shape) for w in network.weights]
    )
    predictor = Predictor(untrained(network), samples=8, method=method)
    foreseen = method_of(predictor).constant_bytes()
    assert export.tflite(predictor, tmp_path / "model").size == pytest.approx(foreseen, rel=0.03)


def test_the_printed_report_leads_with_size_time_error_and_runtimes(tmp_path):
    report = export.tflite(Predictor(untrained(mlp())), tmp_path / "model", sample_inputs=X)
    head, details = str(report).split("\n\n")
    labels = [line[:9].strip() for line in head.splitlines()[1:] if line[:9].strip()]
    assert labels[:5] == ["size", "time", "error", "runs", "not"]
    assert f"{report.size / 1000:.1f} kB" in head
    assert report.obstacles["tflite_micro"][0] in " ".join(head.split())
    assert "FULLY_CONNECTED" in report.to_json()
    assert "FULLY_CONNECTED" not in details
