"""What `novelty` flags, and how often."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.datasets import load_diabetes

from tests.helpers import assert_same, mlp, refinement_of, untrained
from tests.refinement.models import X_NEW, X, Y, default, outputs, quick, untraced
from tfsvi._refinement import views
from tfsvi._refinement.fitting.cross_validation import Folds
from tfsvi._refinement.fitting.novelty import fit_novelty
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("width", [3, 30])
def test_on_average_it_is_the_share_of_fresh_rows_that_are_less_novel(width):
    folds = Folds(np.zeros(200, bool), np.zeros(200, bool), np.arange(200))
    random, shares = np.random.default_rng(0), []
    for _ in range(20):
        known, fresh = random.normal(size=(200, width)), random.normal(size=(2000, width))
        novelty = fit_novelty({"inputs": known}, [], folds, rank=320)
        (measure,) = novelty.measure({"inputs": tf.constant(fresh)})
        found = novelty.rank(measure.with_excess)
        shares.append([np.mean(found > level) for level in (0.8, 0.95)])
    assert np.mean(shares, axis=0) == pytest.approx([0.2, 0.05], rel=0.25)


@pytest.mark.parametrize("columns", [1, 10, 100])
def test_a_twentieth_of_fresh_rows_is_flagged(columns):
    x = np.random.default_rng(0).standard_t(8, size=(4000, columns))
    model = untrained(mlp(features=columns))
    model.refine(x[:1500], x[:1500, 0], rank=128)
    novelty = model.predict(x[1500:], verbose=0)["novelty"]
    assert 0.03 <= np.mean(novelty > 0.95) <= 0.08
    assert np.mean(novelty > 0.5) == pytest.approx(0.5, abs=0.06)


def test_repeated_rows_are_familiar_and_a_new_value_of_a_constant_column_is_not():
    x = np.c_[np.random.default_rng(0).integers(0, 2, (200, 2)), np.ones(200)]
    model = untrained(mlp())
    model.refine(x, x[:, 0])
    assert model.predict(x, verbose=0)["novelty"].max() < 0.95
    assert model.predict(x + np.array([0, 0, 1]), verbose=0)["novelty"].min() > 0.95


def test_a_typical_row_is_familiar_and_one_impossible_value_is_not():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    regressor, typical = quick().fit(x, y), x.quantile([0.5], interpolation="lower")
    assert regressor.novelty(typical) < 0.3
    changes = [{"bmi": 6.0}, {"bp": 25.0}, {"age": 125.0}, {"s6": 10.0}, {"sex": 4.0}]
    assert regressor.novelty(pd.concat([typical.assign(**x) for x in changes])).min() > 0.95


def test_gibberish_is_flagged_and_gets_no_sure_answer(random):
    def texts(count, chances):
        tokens = random.choice(np.arange(1, 500), (count, 24), p=chances / chances.sum())
        return np.int32(tokens * (np.arange(24) < random.integers(8, 25, (count, 1))))

    zipf, tone = 1 / np.arange(1, 500), random.normal(size=500) * (np.arange(500) > 0)
    layers = keras.layers.Embedding(500, 8), keras.layers.GlobalAveragePooling1D(), DenseFlipout(2)
    model, x = default((24,), *layers, likelihood=Categorical(), dtype="int32"), texts(1500, zipf)
    model.fit(x, 1 * (tone[x].sum(axis=1) > 0), epochs=10, verbose=0)
    assert 0.02 < np.mean(model.predict(texts(1000, zipf), verbose=0)["novelty"] > 0.95) < 0.09
    for chances in (np.ones(499), np.eye(499)[0]):  # any words, and unknown ones alone
        outputs = model.predict(texts(200, chances), verbose=0)
        assert np.mean(outputs["novelty"] > 0.95) > 0.9
        assert np.median(outputs["probabilities"].max(axis=1)) < 0.8


def test_a_new_kind_of_view_is_used_by_later_refinements_alone(monkeypatch):
    class Product(views.ActivationView):
        def read(self, mean_pass, trace):
            (inputs,) = trace.entrance.values()
            return inputs.values[:, :1] * inputs.values[:, 1:2]

    model = untrained(mlp())
    model.refine(X, Y - 10)
    before = outputs(model)
    monkeypatch.setitem(views.VIEWS, "product", Product())
    assert_same(untraced(model).predict(2 * X_NEW[:20]), before)
    model.refine(X, Y - 10)
    assert [each.view for each in refinement_of(model).novelty.distances] == ["inputs", "product"]
    assert np.abs(outputs(model)["novelty"] - before["novelty"]).max() > 0.01
