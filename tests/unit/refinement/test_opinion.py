"""A classifier's second opinion, against logistic regression and on rows whose truth is known."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from helpers import assert_same, refinement_of
from sklearn.linear_model import LogisticRegression

import tfsvi
from tfsvi._prediction.mean_pass import MeanPass
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.readings import Readings
from tfsvi._training.data.identities import identities
from tfsvi._training.refining import opinion
from tfsvi._training.refining.observations import Observer
from tfsvi._training.refining.rows import Rows
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, Categorical

RANDOM = np.random.default_rng(0)
X, X_NEW = np.float32(RANDOM.normal(size=(2, 240, 12)))
TRUTH = RANDOM.normal(size=(12, 3))
Y, Y_NEW = ((x @ TRUTH + RANDOM.gumbel(size=(240, 3))).argmax(axis=1) for x in (X, X_NEW))
# Drawn here, so that no test's numbers depend on which others ran before it.
ERRORS, UNIFORM = RANDOM.normal(size=TRUTH.shape), RANDOM.random((240, 3))


def classifier(kernel, likelihood=Categorical, held_out=60):
    """As if `alpha="auto"` had trained it to this kernel, without the first rows."""
    network = keras.Sequential([keras.Input((12,)), DenseFlipout(kernel.shape[1])])
    network.layers[0].set_kernel_posterior(kernel, 0.05)
    model = tfsvi.BayesianModel(network, likelihood())
    model._trainer.steering.held_out = identities([X])[:held_out]
    return model


def log_likelihood(model, y=Y_NEW):
    return np.mean(tfsvi.metrics.evaluate(model, X_NEW, y)["log_likelihood"])


def test_the_mode_is_that_of_logistic_regression_on_the_rows_that_are_kept():
    snapshot = Snapshot(classifier(TRUTH)._inspector)
    observe = Observer(MeanPass(snapshot, snapshot.inspector.signature, tf.float64), [], 3)
    x, counts = np.float64(X), 1.0 + np.arange(240) % 3
    rows = Rows(Readings(x @ TRUTH, [], [], x), np.int32(Y[:, None]), counts, np.ones((240, 1)), Y)
    process = opinion._Process(x, rows, observe)
    found = process.axes @ process.mode(0.5, np.arange(40), np.zeros((12, 3)))
    peer = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(x[40:], Y[40:], counts[40:])
    assert_same(found, peer.coef_.T, atol=0.02)


@pytest.mark.slow
def test_the_share_follows_the_networks_worth_and_the_blend_mends_a_poor_one():
    poor, perfect = classifier(TRUTH + 1.5 * ERRORS), classifier(TRUTH)
    before, best = map(log_likelihood, (poor, perfect))
    reports = [each.refine(X, Y) for each in (poor, perfect)]
    assert reports[0].network_share < 0.3 < 0.5 < reports[1].network_share
    assert f"gives {reports[0].network_share:.0%} of the mean" in repr(reports[0])
    assert before < best - 1
    assert log_likelihood(poor) > best - 0.15
    assert log_likelihood(perfect) > best - 0.03


@pytest.mark.slow
def test_the_predictor_gives_the_blend_and_saving_and_update_keep_it(tmp_path):
    model = classifier(0.3 * TRUTH)
    model.refine(X, Y)
    found, (term,) = refinement_of(model).opinion, refinement_of(model).terms
    own = found.coefficients[0] + found.kernel.feature_array(X) @ found.coefficients[1:]
    logits = found.sharpness * (own + found.network_share * (0.3 * X @ TRUTH - own))
    outputs = tfsvi.Predictor(model).predict(X)
    is_familiar = outputs["novelty"] < 0.9
    expected = scipy.special.softmax(logits, axis=1)
    assert_same(outputs["probabilities"][is_familiar], expected[is_familiar], atol=0.03)

    model.save(tmp_path / "model.keras")
    assert_same(
        tfsvi.Predictor(keras.saving.load_model(tmp_path / "model.keras")).predict(X), outputs
    )

    # Labels that agree with the blend pull nowhere, though they are surer than the network.
    model.update(X, expected)
    assert np.abs(refinement_of(model).terms[0].mean - term.mean).max() < 0.03


@pytest.mark.slow
def test_several_labels_with_some_missing_get_one_too():
    y, y_new = (1.0 * (x @ TRUTH > 0) for x in (X, X_NEW))
    model, known = classifier(0.05 * TRUTH, Bernoulli), UNIFORM < 0.7
    before = log_likelihood(model, y_new)
    model.refine(X, np.where(known, y, 1 - y), sample_weight=known)
    assert log_likelihood(model, y_new) > before / 2


@pytest.mark.parametrize(("classes", "held_out"), [(3, 0), (3, 7), (3, 240), (33, 60)])
def test_there_is_none_without_a_fair_comparison_or_with_many_classes(classes, held_out):
    model = classifier(np.zeros((12, classes)), held_out=held_out)
    assert model.refine(X, np.arange(240) % classes).network_share == 1
    assert refinement_of(model).opinion is None


def test_there_is_none_that_would_forget_a_class_which_the_rows_lack_or_hardly_have():
    model, others = classifier(10 * TRUTH), np.flatnonzero(Y != 2)
    for rows in (others, np.r_[others, np.flatnonzero(Y == 2)[:2]]):
        assert model.refine(X[rows], Y[rows]).network_share == 1
    assert model.refine(X, Y, rank=16).network_share == 1  # two inducing points for each class


@pytest.mark.slow
def test_there_is_none_that_would_undo_class_weights():
    x = X[:, :1] * np.eye(12, dtype="float32")[0]
    y = UNIFORM[:, 0] < scipy.special.expit(x[:, 0] - 2)
    model = classifier(np.eye(12)[:, :1], Bernoulli)
    model._trainer.steering.held_out = identities([x])[:60]
    assert model.refine(x, y).network_share == 1
    assert model.refine(x, y, sample_weight=np.exp(2.0 * y)).network_share < 0.9
