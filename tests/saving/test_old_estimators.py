import json
import pickle

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.helpers import FIXTURES, assert_same, needs_keras_3_16
from tests.tables.test_automatic_size import tariff

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def test_pickles_of_format_version_1_open_whole():
    saved = pickle.loads((FIXTURES / "format_1.pickle").read_bytes())
    released = json.loads((FIXTURES / "format_1_pickle.json").read_text())  # by d1ecb75
    predictions = saved["regressor"].predict(saved["x"], return_std=True)
    assert_same(list(predictions), released["mean_and_stddev"])
    # That release drew each sample's logits once, so its sampling error was larger.
    found = saved["classifier"].predict_proba(saved["x"])
    assert_same(found, released["probabilities"], atol=0.01)
    assert saved["classifier"].classes_.tolist() == ["ash", "beech", "cedar"]


def test_pickles_of_format_version_2_open_whole():
    saved = pickle.loads((FIXTURES / "format_2.pickle").read_bytes())
    assert_same(
        list(saved["regressor"].predict(saved["x"], return_std=True)), saved["mean_and_stddev"]
    )


def test_pickles_of_format_version_3_open_whole():
    saved = pickle.loads((FIXTURES / "format_3.pickle").read_bytes())
    regressor, classifier, x = saved["regressor"], saved["classifier"], saved["x"]
    assert_same(list(regressor.predict(x, return_std=True)), saved["mean_and_stddev"])
    assert_same([classifier.predict_proba(x), classifier.novelty(x)], saved["classes_and_novelty"])


@needs_keras_3_16
def test_a_raw_table_of_format_version_3_opens_whole():
    saved = pickle.loads((FIXTURES / "format_3_table.pickle").read_bytes())
    rows = pd.DataFrame(saved["rows"])
    assert_same(saved["regressor"].predict_interval(rows), saved["intervals"])
    predictor = tfsvi.Predictor(keras.saving.load_model(FIXTURES / "format_3_table.keras"))
    assert_same(predictor.predict(rows)["mean"][:, 0], saved["means"], rtol=1e-3)


@needs_keras_3_16
def test_ramps_of_format_version_3_open_whole():
    rows = tariff(1000, 1)[0][:20]
    estimator, expected = pickle.loads((FIXTURES / "format_3_ramps.pickle").read_bytes())
    assert_same(estimator.predict(rows), expected)
    model = keras.saving.load_model(FIXTURES / "format_3_ramps.keras")
    assert_same(model.predict(rows, verbose=0)["mean"][:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("version", [1, 3])
def test_an_old_estimator_is_pickled_again_updated_and_fitted_again(version):
    saved = pickle.loads((FIXTURES / f"format_{version}.pickle").read_bytes())
    regressor, x = saved["regressor"], np.array(saved["x"])
    again = pickle.loads(pickle.dumps(regressor))
    assert_same(again.predict(x), before := regressor.predict(x), 0, 0)
    assert again.get_params()["refine"] == (version == 3)
    if again.refine:
        assert (again.update(x, before + 1).predict(x) > before).all()
    assert again.set_params(steps=1).fit(x, before).predict(x).shape == before.shape
