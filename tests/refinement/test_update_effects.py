"""What `update` moves, and what it leaves."""

import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

from tests.helpers import (
    assert_same,
    classification_data,
    compiled,
    mlp,
    untrained,
)
from tests.refinement.models import (
    X,
    Y,
    default,
    quick,
)
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, NegativeBinomial
from tfsvi.sklearn import BayesianClassifier

pytestmark = pytest.mark.slow


def test_unrated_items_stay_unsure_and_news_of_one_is_no_news_of_another(random):
    quality, items = random.normal(size=120), np.int32(random.integers(0, 80, 1600))
    embedding = Variational(keras.layers.Embedding(120, 4))
    model = default((), embedding, DenseFlipout(16, "relu"), DenseFlipout(1), dtype="int32")
    model.fit(items, quality[items] + 0.5 * random.normal(size=1600), 128, epochs=60, verbose=0)
    before = model.predict(everything := np.arange(120, dtype="int32"), verbose=0)
    model.update(np.full(30, 80, "int32"), np.full(30, 2.0))
    after = model.predict(everything, verbose=0)
    variances = before["epistemic_variance"]
    assert variances[80:].mean() > 6 * variances[:80].mean()
    assert after["mean"][80] == pytest.approx(2, abs=0.3)
    assert np.abs(after["mean"] - before["mean"])[81:].mean() < 0.1
    assert_same(after["epistemic_variance"][81:], variances[81:], rtol=0.2)
    assert after["novelty"][81:].min() > 0.95


def test_a_new_level_is_learned_and_says_nothing_of_another(random, tmp_path):
    frame = pd.DataFrame({"size": random.normal(size=700), "town": random.choice([*"abc"], 700)})
    y = frame["size"] + frame.town.map({"a": 0, "b": 2, "c": -2}) + 0.2 * random.normal(size=700)
    regressor, rest = quick().fit(frame[:500], y[:500]), frame[500:]
    before = regressor.predict(rest.assign(town="e"), return_std=True)
    regressor.update(rest[:150].assign(town="d"), rest["size"][:150] + 6)
    assert_same([*regressor.predict(rest.assign(town="e"), return_std=True)], [*before], atol=0.05)
    assert regressor.novelty(rest.assign(town="e")).min() > 0.95
    new = rest[150:].assign(town="D ")
    assert np.median(np.abs(regressor.predict(new) - new["size"] - 6)) < 0.2
    assert np.median(regressor.novelty(new)) < 0.8
    loaded = pickle.loads(pickle.dumps(regressor))
    assert_same(
        loaded.model_.predict(new, verbose=0)["mean"][:, 0], regressor.predict(new), atol=0.02
    )
    with pytest.warns(UserWarning, match=r"leaves out 2 row\(s\), whose level of `X\['town'\]`"):
        regressor.update(rest[:2].assign(town="f"), [9, 9])
    assert_same(regressor.predict(rest.assign(town="e")), before[0], atol=0.05)


def test_an_update_elsewhere_or_of_one_mistyped_count_keeps_what_was_known(random):
    x, new = random.normal(size=(1400, 3)), random.normal(size=(150, 3)) + np.array([0, 0, 8])
    classifier = quick(BayesianClassifier).fit(x[:400], x[:400, 1] > 0)
    before = classifier.predict_proba(x[400:])
    classifier.update(new[:100], new[:100, 1] < 0)
    assert np.abs(classifier.predict_proba(x[400:]) - before).mean() < 0.005
    assert classifier.score(new[100:], new[100:, 1] < 0) > 0.85

    counts = random.poisson(np.exp(0.5 * x[:400, 1]))
    regressor = quick(likelihood=NegativeBinomial()).fit(x[:400], counts)
    mistaken = copy.deepcopy(regressor).update(x[:1], [50_000])
    assert_same(mistaken.predict(x[400:]), regressor.predict(x[400:]), rtol=0.02)


def test_a_classifier_learns_a_new_place_from_update():
    x, y = classification_data(200)
    model = compiled(mlp(3), Categorical(), rate=0.03)
    model.fit(x, y, steps_per_epoch=300, verbose=0)
    model.refine(x, y)
    place = np.float32([[12, 12, -12]]) + 0.1 * x[:20]
    assert model.predict(place, verbose=0)["probabilities"].max() < 0.4
    model.update(place[:10], np.ones(10))
    assert model.predict(place[10:], verbose=0)["probabilities"][:, 1].min() > 0.6


def test_a_new_category_of_an_embedding_is_unknown_and_its_update_spares_the_others():
    kind, size = keras.Input((), dtype="int32"), keras.Input((1,))
    joined = layers.Concatenate()([layers.Embedding(4, 2)(kind), size])
    model, kinds = (
        untrained(keras.Model([kind, size], DenseFlipout(1)(joined)), 0.1),
        np.arange(96) % 3,
    )
    model.refine(known := [kinds, X[:, :1]], y := X[:, 0] + kinds)
    new = [np.full(96, 3), X[:, :1]]
    assert model.predict(new, verbose=0)["epistemic_variance"].min() > 0.5
    model.update(new, X[:, 0] + 10)
    assert_same(model.predict(known, verbose=0)["mean"][:, 0], y, atol=0.2)


def test_update_warns_when_its_rank_is_full(model):
    model.refine(X, Y, rank=16)
    with pytest.warns(UserWarning, match="no room left in its `rank` of 16"):
        model.update(10 * X, Y)
