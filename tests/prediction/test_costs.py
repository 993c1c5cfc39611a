"""`Predictor(costs=)`, on networks whose probabilities are known."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import special

import tfsvi
from tests.export.files import answers
from tests.helpers import assert_same, eager, mlp, needs_micro, untrained, without_spread
from tests.prediction.helpers import network, outputs_of
from tfsvi import Predictor, export
from tfsvi._prediction.costs import decide
from tfsvi.export import _micro
from tfsvi.export._comparison import EXACT, Comparison
from tfsvi.export._graph import ServingGraph
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, Categorical, Gaussian

X = np.random.default_rng(0).normal(0, 6, (400, 3)).astype("float32")
LENDING = {"lend": [0, 5], "refuse": [1, 0], "ask": [0.6, 0.6]}
COSTS = np.array(list(LENDING.values()))


def classifier(outputs=2, likelihood=Categorical, classes=()):
    model = eager(mlp(outputs, init_stddev=0.3), likelihood())
    model.state.memory.classes = list(classes)  # as an estimator's
    return model


@without_spread
def test_the_action_has_the_least_cost_under_the_true_probability():
    model = eager(network(DenseFlipout(1)), Bernoulli())
    model.network.layers[0].set_kernel_posterior([[1], [0], [0]], 1e-6)
    risk, outputs = special.expit(X[:, 0]), outputs_of(model, X, costs=COSTS)
    assert outputs["action"].dtype == np.int32
    assert_same(outputs["action"], np.select([risk < 0.12, risk > 0.4], [0, 1], 2))
    assert_same(outputs["expected_cost"], np.minimum(np.minimum(5 * risk, 1 - risk), 0.6), 1e-4)


def test_a_tie_goes_to_the_first_action_and_no_answer_gives_none():
    found = decide(np.float32([[0.5, 0.5], [np.nan] * 2]), np.float32([[9, 9], [0, -2], [-2, 0]]))
    assert_same(found, {"action": [1, -1], "expected_cost": np.array([-1, np.nan])})


def test_each_of_several_labels_gets_an_action():
    outputs = outputs_of(classifier(4, Bernoulli), X, costs=COSTS)
    assert_same(outputs["action"], np.argmin(outputs["probabilities"] @ COSTS.T, axis=-1))


@pytest.mark.parametrize(
    ("classes", "columns", "order"),
    [
        (["bad", "good"], ["good", "bad"], [1, 0]),
        (["False", "True"], [True, False], [1, 0]),
        (["1.0", "2.0"], [2, 1], [1, 0]),
        (["1", "2"], None, [0, 1]),
        ([], [1, 0], [1, 0]),
        ([], ["repaid", "lost"], [0, 1]),
    ],
)
def test_a_table_of_costs_is_matched_with_the_classes(classes, columns, order):
    predictor = Predictor(classifier(classes=classes), costs=pd.DataFrame(COSTS, columns=columns))
    assert_same(predictor.costs, COSTS[:, order])


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        (COSTS.T, r"\[actions, classes\], with the model's 2 classes.*\(2, 3\)\. Transpose"),
        ([1, 5], r"Received shape \(2,\)\. Pass a row for each action"),
        ([[0, 5], [1]], "`costs` must be a dense, rectangular array"),
        ([[0, np.inf], [1, 0]], "`costs` must be finite"),
        (pd.DataFrame(COSTS, columns=["good", "ugly"]), r"each of the classes \['bad', 'good'\]"),
    ],
)
def test_costs_that_do_not_fit_are_refused(costs, message):
    with pytest.raises(ValueError, match=message):
        Predictor(classifier(classes=["bad", "good"]), costs=costs)


def test_a_regression_has_no_costs():
    with pytest.raises(ValueError, match="`costs` needs a classifier"):
        Predictor(untrained(mlp()), costs=COSTS)


@pytest.mark.slow
def test_heads_take_costs_by_name():
    inputs, widths = keras.Input((3,)), {"late": 1, "kind": 3, "price": 1}
    outputs = {name: DenseFlipout(width)(inputs) for name, width in widths.items()}
    heads = {"late": Bernoulli(), "kind": Categorical(), "price": Gaussian(1, standardize=False)}
    model = tfsvi.BayesianModel(keras.Model(inputs, outputs), heads)
    predictor = Predictor(model, costs={"late": LENDING})
    found = predictor.predict(X)
    assert_same(found["late_action"], np.argmin(found["late_probabilities"] @ COSTS.T, axis=1))
    assert "kind_action" not in found
    assert predictor["kind"].costs is None
    assert_same(predictor["late"].costs, COSTS)
    for costs in (COSTS, {"price": COSTS}):
        with pytest.raises(ValueError, match=r"a dict with a matrix for some of the heads"):
            Predictor(model, costs=costs)


@needs_micro
@pytest.mark.slow
def test_both_files_of_a_pickled_predictor_decide_and_name_the_actions(tmp_path):
    predictor = pickle.loads(pickle.dumps(Predictor(classifier(), samples=8, costs=LENDING)))
    expected = predictor.predict(X)["action"]
    assert set(expected) == {0, 1, 2}
    rows = np.vstack([X, np.full((1, 3), np.nan, "float32")])
    served = export.saved_model(predictor, tmp_path / "1", labels={"actions": list("abc")})
    assert served.description["heads"][0]["actions"] == ["a", "b", "c"]
    assert_same(answers(served.path, features=rows)["action"], [*expected, -1])

    report = export.tflite(predictor, tmp_path / "model.tflite", batch_size=1)
    head, names = report.description["heads"][0], [x["name"] for x in report.description["outputs"]]
    assert (head["actions"], head["costs"]) == (list(LENDING), COSTS.tolist())
    assert answers(report.path, features=rows[-1:])["action"].tolist() == [-1]
    in_micro = _micro.run(report.path.read_bytes(), [rows[:, None]], names).outputs
    assert_same(in_micro["action"], [*expected, -1])


@pytest.mark.slow
def test_an_export_forgives_a_tie_and_no_other_action():
    costs = [*COSTS, COSTS[2] + 1e-7]
    graph = ServingGraph(Predictor(classifier(), samples=8, costs=costs).ensemble, X)
    action = graph.expected["action"]
    assert 2 in action

    def share(other):
        changed = {"action": np.where(action == 2, other, action)}
        return Comparison(graph, graph.expected | changed, EXACT).share

    assert share(3) < 1 < min(share(1), share(-1))


@pytest.mark.slow
def test_quantising_leaves_costs_of_many_sizes_exact(tmp_path):
    costs = 10 ** np.random.default_rng(0).uniform(-2, 5, (20, 16))
    model = eager(network(layers.Dense(32, "relu"), DenseFlipout(16)), Categorical())
    predictor, path = Predictor(model, samples=8, costs=costs), tmp_path / "model.tflite"
    report = export.tflite(predictor, path, quantize="int8", sample_inputs=X)
    found = answers(path, features=X)
    assert any("int8" in each for each in report.weights.values())
    assert_same(found["expected_cost"], np.min(found["probabilities"] @ costs.T, axis=1), 1e-3)


@pytest.mark.slow
def test_a_clipped_row_gets_the_action_for_equal_probabilities(tmp_path):
    model = eager(network(layers.Dense(16, "relu"), DenseFlipout(2)), Categorical())
    predictor = Predictor(model, samples=4, costs=[[0, 1], [1, 0], [0.4, 0.4]], output_draws=True)
    report = export.tflite(predictor, tmp_path / "model", quantize="full_int8", sample_inputs=X)
    found = answers(report.path, features=100 * X[:1])
    assert (found["clipped"], found["action"], found["action"].dtype) == (1, 2, np.int32)
    assert_same(found["draws"].mean(axis=1), found["probabilities"])
