"""What is saved comes back whole."""

import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import tfsvi
from tests.helpers import (
    FIXTURES,
    Subclassed,
    assert_same,
    compiled,
    eager,
    mlp,
    needs_keras_3_16,
    regression_data,
    untrained,
)
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, SquaredError

pytestmark = pytest.mark.slow

X, Y = regression_data()


@pytest.mark.parametrize(
    ("network", "likelihood", "y"),
    [
        (Subclassed, SquaredError, Y),
        (lambda: mlp(3), Categorical, X.argmax(axis=1)),
    ],
)
def test_a_loaded_model_predicts_and_goes_on_training_as_if_never_saved(
    network, likelihood, y, tmp_path
):
    warm_up = keras.optimizers.schedules.PolynomialDecay(0.0, 20, 1.0)
    model = eager(network(), likelihood(), alpha=warm_up, metrics=["mae"] * (y is Y))
    model.fit(X, y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.predict(X, verbose=0), model.predict(X, verbose=0), 0, 0)
    histories = [each.fit(X, y, verbose=0).history for each in (loaded, model)]
    assert histories[0] == histories[1]
    assert histories[0]["alpha"] == pytest.approx([0.25])


def test_a_model_that_was_compiled_and_never_fitted_loads_and_trains(tmp_path):
    (model := eager(rate=0.03)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(X, Y, verbose=0)
    assert_same(loaded.get_weights(), model.get_weights(), 0, 0)


def test_weights_load_into_a_new_model(tmp_path):
    model, fresh = eager(), eager()
    model.fit(X, Y, verbose=0)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.optimizer.build(fresh.trainable_weights)
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_same(fresh.predict(X, verbose=0), model.predict(X, verbose=0), 0, 0)


def test_a_plain_keras_model_keeps_its_kl_weight(tmp_path):
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1, kl_weight=0.1)])
    network.save(tmp_path / "plain.keras")
    assert_same(keras.saving.load_model(tmp_path / "plain.keras").losses, network.losses)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    model, path = compiled(), tmp_path / "model.keras"
    model.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(DenseFlipout, "save_own_variables", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def twice_in_a_sequential(shared):
    return keras.Sequential([keras.Input((3,)), shared, DenseFlipout(3), shared, DenseFlipout(1)])


def in_two_models(shared):
    x = keras.Input((3,))
    return keras.Model(x, keras.Sequential([shared, DenseFlipout(1)])(shared(x)))


@pytest.mark.parametrize("make", [twice_in_a_sequential, in_two_models])
def test_sharing_that_keras_would_not_load_is_refused_and_the_remedy_works(make, tmp_path):
    model, other = (untrained(make(DenseFlipout(3, name="shared"))) for _ in range(2))
    with pytest.raises(ValueError, match=r"'shared' is in two models.*save_weights"):
        model.save(tmp_path / "model.keras")
    assert not list(tmp_path.iterdir())
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert_same(other.draws(X, seed=0), model.draws(X, seed=0))


@needs_keras_3_16
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_version_4_opens_whole_and_exports(tmp_path):
    saved = pickle.loads((FIXTURES / "format_4.pickle").read_bytes())
    rows, model = pd.DataFrame(saved["rows"]), keras.saving.load_model(FIXTURES / "format_4.keras")
    assert_same(saved["regressor"].predict_interval(rows), saved["intervals"])
    classifier = saved["classifier"]
    found = [classifier.predict_proba(rows), classifier.novelty(rows)]
    assert_same(found, saved["classes_and_novelty"])
    predictor = tfsvi.Predictor(model, quantiles=(0.05, 0.95))
    assert_same(predictor.predict(rows)["quantiles"], saved["intervals"], 1e-3, 1e-3)
    assert_same(saved["exact"].predict([[2.0]]), np.sin([2.0]), atol=1e-3)
    for each in (predictor, saved["exact"]):
        assert tfsvi.export.tflite(each, tmp_path / "model.tflite").size
    steered = keras.saving.load_model(FIXTURES / "format_4_steered.keras")
    assert "novelty" in steered.predict(X, verbose=0)
    assert not steered.refine(X, Y, rank=8).may_hide_overfitting  # it finds its held-out rows


def recurrent():
    scale = layers.Normalization()
    scale.adapt(X)
    body = [layers.Reshape((3, 1)), Variational(layers.SimpleRNN(2)), DenseFlipout(1)]
    return keras.Sequential([keras.Input((3,)), scale, *body])


@pytest.mark.parametrize("make", [mlp, Subclassed, recurrent])
def test_a_pickled_or_copied_predictor_gives_the_same_answers(make):
    models, frame = [eager(make()), eager(make())], pd.DataFrame(X, columns=list("abc"))
    for model in models:
        model.train_on_batch(frame, Y, num_examples=len(X))
    predictor = tfsvi.Predictor(models, samples=4, seed=3).calibrate(X, Y)
    models[0].set_weights([each + 1 for each in models[0].get_weights()])
    for other in (pickle.loads(pickle.dumps(predictor)), copy.deepcopy(predictor)):
        assert_same(other.predict(frame[list("cab")]), predictor.predict(X), 0, 0)
        assert (other.samples, other.seed, other.level) == (4, 3, 0.9)
