"""Networks that the plain ELBO trains must also run with every default."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfsvi
from tests.helpers import assert_same, eager, regression_data
from tfsvi._refinement.fitting import refiner
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli

pytestmark = pytest.mark.slow

VOCABULARY = [f"w{at}" for at in range(30)]
WORDS = np.random.default_rng(0).choice(VOCABULARY, (90, 4))
TEXTS = np.array([" ".join(row[: 2 + at % 3]) for at, row in enumerate(WORDS)], object)


def with_defaults(*stack, likelihood=None):
    return eager(keras.Sequential(list(stack)), likelihood, alpha="auto", refine=True)


@pytest.mark.parametrize(
    ("x", "encoder"),
    [
        (WORDS[:, 0], lambda: [layers.StringLookup(vocabulary=VOCABULARY, output_mode="one_hot")]),
        (TEXTS, lambda: [layers.TextVectorization(vocabulary=VOCABULARY, output_mode="count")]),
        (
            TEXTS,
            lambda: [
                layers.TextVectorization(vocabulary=VOCABULARY),
                layers.Embedding(32, 4, mask_zero=True),
                layers.GlobalAveragePooling1D(),
            ],
        ),
    ],
)
def test_a_string_for_each_row(x, encoder, tmp_path, caplog):
    stack = keras.Input((), dtype="string", name="text"), *encoder()
    model = with_defaults(*stack, DenseFlipout(1, init_stddev=0.3), likelihood=Bernoulli())
    model.fit(x, WORDS[:, 0] < "w2", verbose=0)
    outputs = model.predict(x, verbose=0)
    assert "novelty" in outputs
    assert "must be floating" not in caplog.text
    path = tfsvi.export.saved_model(tfsvi.Predictor(model), tmp_path / "1", sample_inputs=x).path
    served = tf.saved_model.load(path).signatures["serving_default"](text=tf.constant(x))
    assert_same(dict(served), outputs, 1e-4, 1e-4)


def test_a_model_still_predicts_whatever_stops_its_refinement(monkeypatch):
    def fail(*_):
        raise LookupError("No gradient.")

    monkeypatch.setattr(refiner, "refine", fail)
    model, (x, y) = with_defaults(keras.Input((3,)), DenseFlipout(1)), regression_data()
    model.fit(x, y, verbose=0)
    with pytest.warns(UserWarning, match="could not refine it. No gradient"):
        assert model.predict(x, verbose=0)["mean"].shape == y.shape
