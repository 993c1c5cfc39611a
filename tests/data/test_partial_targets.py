"""Soft labels, missing targets and ignored labels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, classification_data, compiled, eager, mlp, regression_data
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, Categorical, Gaussian

X, LABELS = classification_data(12)
Y = np.c_[regression_data(12)[1], X[:, :1]]
SOFT = np.random.default_rng(0).dirichlet(np.ones(3), 12)
IS_KNOWN = np.random.default_rng(1).random((12, 2)) < 0.6


@pytest.mark.slow
def test_soft_labels_give_the_cross_entropy():
    model = eager(mlp(3, init_stddev=1e-9), Categorical())
    expected = -np.sum(SOFT * special.log_softmax(model.network(X), 1), 1).mean()
    assert model.evaluate(X, SOFT, verbose=0) == pytest.approx(expected, rel=1e-5)
    one_hot, plain = (
        model.evaluate(X, y, verbose=0) for y in (np.eye(3, dtype=int)[LABELS], LABELS)
    )
    assert one_hot == pytest.approx(plain)
    scores = [dict(tfsvi.metrics.evaluate(model, X, y)) for y in (np.eye(3)[LABELS], LABELS)]
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_soft_labels_of_bernoulli_may_come_between_hard_ones():
    model = compiled(mlp(3, init_stddev=1e-9), Bernoulli())
    y = np.r_[np.round(SOFT[:6]), SOFT[6:]]
    p = special.expit(model.network(X))
    expected = -np.sum(y * np.log(p) + (1 - y) * np.log1p(-p), 1).mean()
    stream = tf.data.Dataset.from_tensor_slices((X, y)).batch(6)
    assert model.evaluate(stream, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", [Categorical, Bernoulli])
def test_a_student_learns_its_teachers_probabilities(likelihood):
    x = classification_data(2000)[0]
    teacher = special.softmax(x, axis=1)
    model = compiled(mlp(3), likelihood(), alpha="auto")
    model.fit(x, teacher, epochs=10, verbose=0)
    model.refine(x, teacher)
    model.update(x[:20], teacher[:20])
    assert np.abs(np.mean(model.draws(x, 32), axis=0) - teacher).mean() < 0.04


def test_a_mask_and_weights_of_zero_both_leave_targets_out():
    likelihood = Gaussian(2.0, standardize=False)
    model = eager(mlp(2, init_stddev=1e-9), likelihood, weighted_metrics=["mae"])
    outputs, holes = np.array(model.network(X)), np.where(IS_KNOWN, Y, np.nan)
    loss = -np.sum(stats.norm.logpdf(Y, outputs, 2)[IS_KNOWN]) / 12
    expected = pytest.approx([loss, np.abs(Y - outputs)[IS_KNOWN].mean()], rel=1e-5)
    assert model.evaluate(X, np.ma.masked_invalid(holes), verbose=0) == expected
    assert model.evaluate(X, holes, sample_weight=IS_KNOWN, verbose=0) == expected


def test_the_units_come_from_the_known_targets():
    model, holes = eager(mlp(2)), np.ma.masked_array(Y, ~IS_KNOWN)
    model.fit(X, holes, epochs=0)
    assert_same(model.likelihood._target_mean.numpy(), holes.mean(axis=0).data)
    assert_same(model.likelihood._target_scale.numpy(), holes.std(axis=0).data)


def test_an_ignored_label_counts_for_nothing():
    network = keras.Sequential([keras.Input((None, 3)), DenseFlipout(3, init_stddev=1e-9)])
    model = eager(network, Categorical(ignore_class=255), weighted_metrics=["accuracy"])
    x, y = X.reshape(6, 2, 3), LABELS.reshape(6, 2)
    logs = special.log_softmax(network(x), -1)
    loss = -np.take_along_axis(logs, y[..., None], -1)[IS_KNOWN[:6]].sum() / 6
    expected = [loss, np.mean((logs.argmax(-1) == y)[IS_KNOWN[:6]])]
    found = model.evaluate(x, np.where(IS_KNOWN[:6], y, 255), verbose=0)
    assert found == pytest.approx(expected, rel=1e-5)
    assert Categorical.from_config(model.likelihood.get_config()).ignore_class == 255


@pytest.mark.slow
def test_what_would_mislead_is_refused():
    classifier, holes = eager(mlp(3), Categorical()), np.ma.masked_array(Y, ~IS_KNOWN)
    for message, call in {
        "sum of a soft label": lambda: classifier.fit(X, SOFT / 2),
        "is no probability": lambda: eager(mlp(3), Bernoulli()).fit(X, 2 * SOFT),
        "is a soft label": lambda: tfsvi.Predictor(classifier).calibrate(X, SOFT),
        "masked_invalid": lambda: eager(mlp(2)).fit(X, holes.filled(np.nan)),
        "`weighted_metrics`": lambda: eager(mlp(2), metrics=["mae"]).fit(X, holes),
        "Target 1 is missing": lambda: eager(mlp(2)).fit(
            X, Y, sample_weight=np.tile([1, 0], (12, 1))
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_weights_that_are_shares_get_a_warning():
    with pytest.warns(UserWarning, match="about 0.001. A weight counts as that many rows"):
        eager(mlp(2)).fit(X, Y, sample_weight=np.full(12, 0.001), epochs=0)
