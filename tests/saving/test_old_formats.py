"""What each released format saved opens whole. The fixtures were written by those releases."""

import json
import pickle
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.helpers import (
    FIXTURES,
    assert_same,
    deep_mlp,
    eager,
    mlp,
    needs_keras_3_16,
    regression_data,
    untrained,
)
from tfsvi.layers import DenseFlipout
from tfsvi.layers._base import variational_layers

pytestmark = [pytest.mark.slow, needs_keras_3_16]

X, Y = regression_data()
PICKLED = {
    1: ["model"],
    2: ["model", "predictor", "calibrated", "mixed"],
    3: ["model", "predictor", "calibrated", "mixed", "refined", "classifier", "estimator's"],
}


def expected_of(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def arrays(outputs):
    return {name: np.array(values) for name, values in outputs.items()}


def loaded(name):
    model = keras.saving.load_model(FIXTURES / f"{name}.keras")
    model.jit_compile, model.run_eagerly = False, True  # a few steps take less than their trace
    return model


def test_format_version_1_opens_whole():
    model, expected = loaded("format_1"), expected_of("format_1")
    layers = model.network.layers[1:]
    assert_same([each.kernel_posterior.mean() for each in layers], expected["means"])
    assert_same([each.kernel_posterior.stddev() for each in layers], expected["stddevs"])
    assert float(tfsvi.kl_divergence(model)) == pytest.approx(expected["kl"])
    assert model.optimizer.iterations == expected["steps"]

    # With many samples, so that this holds whichever noise a release bakes.
    outputs = tfsvi.Predictor(model, samples=100_000).predict(expected["x"])
    assert_same(outputs, arrays(expected["outputs"]), rtol=0.02)
    assert model.fit(X, Y, verbose=0).history["alpha"] == pytest.approx([expected["next_alpha"]])


def test_weights_of_format_version_1_predict_and_train_as_they_did():
    model, expected = eager(deep_mlp()), expected_of("format_1_weights")
    model.optimizer.build(model.trainable_weights)
    model.load_weights(FIXTURES / "format_1.weights.h5")
    for method in ("weights", "moments"):
        outputs = tfsvi.Predictor(model, method=method).predict(X[:4])
        assert_same(outputs, arrays(expected[method]), rtol=1e-4)
    outputs, sampled = model.predict(X[:4], verbose=0), arrays(expected["local"])
    stddev = np.sqrt(sampled["epistemic_variance"])  # these have the old default's sampling error
    assert (np.abs(outputs["mean"] - sampled["mean"]) < 0.05 * stddev).all()
    assert_same(np.sqrt(outputs["epistemic_variance"]), stddev, rtol=0.1)
    losses = model.fit(X, Y, verbose=0).history["loss"]
    assert losses == pytest.approx([expected["next_loss"]], rel=1e-5)


def test_every_kind_of_layer_of_format_version_1_opens_whole():
    model, expected = loaded("format_1_layers"), expected_of("format_1_layers")
    assert float(tfsvi.kl_divergence(model)) == pytest.approx(expected["kl"], rel=1e-5)
    for layer in variational_layers(model):  # so that this holds whichever noise is drawn
        posterior = layer.kernel_posterior
        layer.set_kernel_posterior(posterior.mean() + posterior.stddev(), 1e-12)
    assert_same(model.draws(arrays(expected["x"]))[0], np.array(expected["probabilities"]))


def test_adapted_lookups_of_format_version_1_open():
    model, expected = loaded("format_1_lookups"), expected_of("format_1_lookups")
    assert_same(model.draws(expected["x"], 2, seed=0), np.array(expected["draws"]))


def test_format_version_2_opens_whole():
    model, expected = loaded("format_2"), expected_of("format_2")
    x = {"word": expected["words"], "sizes": pd.DataFrame(expected["sizes"])[["b", "a"]]}
    assert_same(model.draws(x, 2, seed=0), np.array(expected["draws"]))
    alphas = model.fit(x, expected["y"], verbose=0).history["alpha"]
    assert alphas == pytest.approx([expected["next_alpha"]])


def test_a_second_opinion_of_format_version_3_opens_whole():
    outputs = tfsvi.Predictor(loaded("format_3_opinion"), samples=20_000).predict(X[:4])
    assert_same(outputs, arrays(expected_of("format_3_opinion")), atol=2e-3)


def test_a_noise_pattern_of_format_version_3_opens_whole():
    expected = expected_of("format_3_noise")
    outputs = tfsvi.Predictor(loaded("format_3_noise"), samples=20_000).predict(expected["x"])
    assert_same(outputs, arrays(expected["outputs"]), rtol=0.02)
    assert outputs["aleatoric_variance"].max() > 2 * outputs["aleatoric_variance"].min()


@pytest.mark.parametrize(("version", "name"), [(v, x) for v in PICKLED for x in PICKLED[v]])
def test_a_pickle_answers_as_it_did_and_pickles_again(version, name):
    saved = pickle.loads((FIXTURES / f"format_{version}_objects.pickle").read_bytes())[name]
    rows = saved["rows"]
    x = pd.DataFrame(rows) if isinstance(rows, dict) else np.array(rows)
    opened = pickle.loads(saved["pickle"])
    outputs = opened.predict(x, verbose=0)
    assert_same(outputs, arrays(saved["outputs"]), rtol=1e-3, atol=1e-4)
    assert_same(pickle.loads(pickle.dumps(opened)).predict(x, verbose=0), outputs, 0, 0)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_training_goes_on_from_a_backup_as_it_did(version, tmp_path):
    zipfile.ZipFile(FIXTURES / f"format_{version}_backup.zip").extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    layers = DenseFlipout(4, "relu"), keras.layers.Dropout(0.1), DenseFlipout(1)
    network = keras.Sequential([keras.Input((3,)), *layers])
    model = eager(network, alpha="auto" if version == 3 else 0.5, rate=0.05)
    backup = keras.callbacks.BackupAndRestore(tmp_path, save_freq=2)
    history = model.fit(X, Y, epochs=3, callbacks=[backup], verbose=0)
    assert history.epoch == expected["epochs"]
    assert model.optimizer.iterations == 9
    assert_same(history.history, expected["history"], rtol=1e-4)


def test_a_newer_format_is_refused():
    config = json.loads(zipfile.ZipFile(FIXTURES / "format_1.keras").read("config.json"))["config"]
    newer = {"format_version": 99}
    for read in (
        lambda: tfsvi.BayesianModel.from_config(config | newer),
        lambda: eager().load_own_variables(newer),
        lambda: tfsvi.Predictor(untrained(mlp())).__setstate__(newer),
    ):
        with pytest.raises(ValueError, match=r"format version 99.*Upgrade tfsvi"):
            read()
