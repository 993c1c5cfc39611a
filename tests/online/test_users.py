"""What users pass, keep and ship."""

import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.export.files import answers
from tests.helpers import FIXTURES, assert_same, mlp, needs_keras_3_16, untrained
from tests.online.streams import classifier, coverage, online, regressor, rows
from tfsvi import OnlinePredictor, export, likelihoods
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

X, Y = rows(40, 5)


@functools.cache
def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"state": random.choice(["NY", "TX"], 700), "age": random.normal(size=700)}
    )
    return frame, 5 + frame["age"] + (frame["state"] == "NY") + random.normal(0, 0.3, 700)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": np.zeros((40, 7))}, r"`state` must have the shape \(40, \d+\).*\(40, 7\)"),
        ({"target": Y[:3]}, "`target` has 3 rows, but `x` has 40"),
        ({"target": np.nan * Y[:3]}, "`target` has 3 rows, but `x` has 40"),
        ({"target": np.hstack([Y, Y])}, r"`target` has shape \(40, 2\)"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        online().predict(X, **arguments)


def test_another_models_state_is_refused():
    other = OnlinePredictor(regressor(), *rows(1000, 7))
    state = other.replay(X, Y)["next_state"]
    assert state[0, 0] == other.mark
    assert other.state_size == online().state_size
    with pytest.raises(ValueError, match="from another model"):
        online().predict(X, state)
    with pytest.raises(ValueError, match="`state` has nan"):
        other.predict(X, np.nan * state)
    with pytest.raises(ValueError, match="is not a label from 0 to 2"):
        online(classifier).predict(X[:1], target=[3])


def test_what_cannot_learn_is_refused():
    def predictor(network, likelihood):
        return tfsvi.Predictor(tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False))

    noise = functools.partial(likelihoods.Gaussian, 1.0, standardize=False)
    sequences = keras.Sequential([keras.Input((None, 3)), tfsvi.layers.DenseFlipout(1)])
    for own, message in [
        (predictor(mlp(), likelihoods.Censored(noise())), "Censored"),
        (predictor(sequences, noise()), "one vector"),
        (predictor(mlp(), {"price": noise()}), r"predictor\['price'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            OnlinePredictor(own, X, Y)
    with pytest.raises(TypeError, match="its `replay`"):
        tfsvi.metrics.evaluate(online(), X, Y)
    with pytest.raises(ValueError, match="at least 20 outcomes"):
        OnlinePredictor(regressor(), X[:19], Y[:19])
    with pytest.raises(ValueError, match="`groups` has 3 labels"):
        OnlinePredictor(regressor(), X, Y, groups=[1, 2, 3])


def test_targets_may_come_as_people_have_them():
    y = np.where(np.arange(40) % 3, Y[:, 0], np.nan)
    listed = [None if np.isnan(each) else float(each) for each in y]
    expected = online().replay(X, y[:, None])
    for given in (listed, pd.Series(listed, dtype="Float64"), np.ma.masked_invalid(y)):
        assert_same(online().replay(X, given), expected)
    state = expected["next_state"]
    assert_same(
        online().predict(X[:1], state[0].tolist(), 2), online().predict(X[:1], state, [[2]])
    )


def test_a_classifier_takes_its_labels_by_name(tmp_path):
    frame, y = table()
    labels = pd.Series(np.where(y > 5.5, "high", "low"))
    estimator = BayesianClassifier(steps=300, random_state=0).fit(frame[:100], labels[:100])
    own = OnlinePredictor(estimator, frame[100:200], labels[100:200])
    named = own.predict(frame[:3], target=["low", None, "high"])
    assert_same(named, own.predict(frame[:3], target=[1, np.nan, 0]))
    assert_same(named, own.predict(frame[:3], target=["low", np.nan, "high"]))

    report = export.saved_model(own, tmp_path / "1", sample_inputs=frame, warmup=True)
    assert list(report.inputs) == ["state", "age", "online_state", "target"]
    assert report.description["online"]["state"] == "online_state"


def test_a_floor_under_the_intervals_gives_way_to_a_target_below_it():
    frame, y = table()
    estimator = BayesianRegressor(steps=300, random_state=0).fit(frame[:100], y[:100])
    own = OnlinePredictor(estimator, frame[100:200], y[100:200])
    assert own.predict(frame.assign(age=-20))["lower"].min() == 0
    later = y[200:].to_numpy()[:, None] - 10
    assert 0.87 <= coverage(own.replay(frame[200:], later), later) <= 0.93


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return export.tflite(online(), tmp_path_factory.mktemp("online") / "m.tflite").path


def test_a_file_keeps_its_state_through_a_bad_row_or_target(file):
    state = online().replay(X, Y + 1)["next_state"].repeat(4, axis=0)
    x, target = X[:4].copy(), np.float32([[1], [1], [np.inf], [1]])
    x[0, 0], x[1, 0] = np.nan, 1e38
    outputs = answers(file, features=x, state=state, target=target)
    assert np.isnan([outputs[name][:2] for name in ("mean", "lower", "upper")]).all()
    assert_same(outputs["next_state"][:2], state[:2], rtol=0, atol=0)
    expected = online().predict(x[2:], state[2:], [np.nan, 1])
    assert_same({name: each[2:] for name, each in outputs.items()}, expected, atol=1e-5)


def test_a_file_starts_afresh_from_a_state_that_is_not_its_own(file):
    state = online().replay(X, Y + 1)["next_state"].repeat(3, axis=0)
    state[0, 0], state[1, 5], state[2, 9] = 123, np.nan, np.inf
    outputs = answers(file, features=X[:3], state=state, target=Y[:3])
    assert_same(outputs, online().predict(X[:3], target=Y[:3]), atol=1e-5)


@pytest.mark.parametrize("predictor", [regressor, classifier])
def test_a_pickle_takes_the_same_states(predictor):
    x, y = rows(20, 1, predictor())
    state = online(predictor).replay(x, y)["next_state"]
    loaded = pickle.loads(pickle.dumps(online(predictor)))
    assert_same(loaded.predict(x, state, y), online(predictor).predict(x, state, y))


@needs_keras_3_16
def test_format_version_4_opens_with_its_state():
    saved = pickle.loads((FIXTURES / "format_4_online.pickle").read_bytes())
    outputs = saved["online"].predict(saved["x"], saved["state"], saved["y"])
    assert_same(outputs, saved["outputs"], atol=1e-5)


def test_several_labels_and_draws_follow_what_is_learned(tmp_path):
    model = tfsvi.BayesianModel(mlp(2), likelihoods.Bernoulli(), alpha=1.0, refine=False)
    own = OnlinePredictor(tfsvi.Predictor(model, samples=8, output_draws=True), X, X[:, :2] > 0)
    outputs = own.predict(X, own.replay(X, np.tile([1, 0], (40, 1)))["next_state"])
    assert_same(outputs["probabilities"][..., 1].mean(axis=0), [1, 0], atol=0.1)
    assert_same(outputs["draws"].mean(axis=1), outputs["probabilities"][..., 1], atol=0.01)
    report = export.tflite(own, tmp_path / "m.tflite", quantize="float16", batch_size=2)
    assert report.inputs["target"] == ((2, 2), "float32")


def test_a_mixtures_draws_have_the_learned_mean_and_variance():
    models = [untrained(mlp()), untrained(mlp(activation="tanh"))]
    own = OnlinePredictor(tfsvi.Predictor(models, samples=8, output_draws=True), X, Y)
    outputs = own.predict(X, own.replay(X, Y + 2)["next_state"])
    assert_same(outputs["draws"].mean(axis=1), outputs["mean"], atol=1e-4)
    assert_same(outputs["draws"].var(axis=1), outputs["epistemic_variance"], rtol=1e-3)
