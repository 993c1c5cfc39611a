"""`update`, against the closed forms of a Gaussian process and of a conjugate embedding."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist

import tfsvi
from tests.helpers import assert_same, refinement_of, untrained
from tests.refinement.models import untraced
from tfsvi._data.sources import Batching, read_data
from tfsvi._prediction import chunks
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.new_rows import read_new_rows
from tfsvi._refinement.fitting.update import in_cells
from tfsvi._refinement.patch import JITTER, matern
from tfsvi.layers import DenseFlipout, Variational

pytestmark = pytest.mark.slow

NOISE = 0.3
X = np.random.default_rng(0).uniform(-1, 1, (100, 1))
NEW, GRID = np.linspace(2, 3, 12)[:, None], np.linspace(-1, 4, 40)[:, None]


@pytest.fixture
def model():
    network = keras.Sequential([keras.Input((1,)), DenseFlipout(1)])
    network.layers[0].set_kernel_posterior(1.0, 1e-4)
    model = untrained(network, NOISE)
    model.refine(X, X + NOISE * np.random.default_rng(1).normal(size=X.shape))
    return model


def new_rows(model, x):
    data = read_data(model._inspector, (x, x, None), Batching(None))
    extractor = FeatureExtractor(Snapshot(model._inspector), data.signature)
    return read_new_rows(extractor, refinement_of(model), data.first)[0]


def test_it_is_near_an_exact_gaussian_process_with_the_models_variance_as_its_prior(model):
    new, grid, y = new_rows(model, NEW), new_rows(model, GRID), NEW + 0.4 * np.sin(4 * NEW)

    def kernel(one, other):
        return one.deviations * matern(cdist(one.places, other.places)) * other.deviations.T

    gain = kernel(grid, new) @ np.linalg.inv(kernel(new, new) + NOISE**2 * np.eye(len(NEW)))
    stddev = np.sqrt(np.diag(kernel(grid, grid) - gain @ kernel(new, grid)))[:, None]
    model.update(NEW, y)
    outputs = model.predict(GRID, verbose=0)
    assert (
        np.abs((outputs["mean"] - grid.prior_mean - gain @ (y - new.prior_mean)) / stddev).max()
        < 0.15
    )
    ratios = np.sqrt(outputs["epistemic_variance"]) / stddev
    assert 0.85 < ratios.min() < ratios.max() < 1.6  # it knows each row only by its cell
    assert (stddev / grid.deviations).min() < 0.5


def test_its_variance_is_that_of_the_sparse_process_on_its_points(model):
    """The fully independent training conditional, FITC."""
    new, grid = new_rows(model, NEW), new_rows(model, GRID)
    model.update(NEW, new.prior_mean)
    new = in_cells(new)
    points = refinement_of(model).patches[0].points
    inverse = np.linalg.inv(matern(cdist(points, points)) + JITTER * np.eye(len(points)))

    def kernel(one, other):
        left, right = (x.deviations * matern(cdist(x.places, points)) for x in (one, other))
        return left @ inverse @ right.T

    noise = NOISE**2 + new.deviations[:, 0] ** 2 - np.diag(kernel(new, new))
    gain = kernel(grid, new) @ np.linalg.inv(kernel(new, new) + np.diag(noise))
    expected = grid.deviations[:, 0] ** 2 - np.diag(gain @ kernel(new, grid))
    assert_same(model.predict(GRID, verbose=0)["epistemic_variance"][:, 0], expected, rtol=0.01)


def test_rows_one_by_one_give_what_they_give_together(model):
    other = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))
    other.set_weights(model.get_weights())
    other.refine(X, X + NOISE * np.random.default_rng(1).normal(size=X.shape))
    model.update(NEW[::3], NEW[::3] + 0.5)
    for row in NEW[::3]:
        other.update([row], [row + 0.5])
    together, in_turn = (each.predict(GRID, verbose=0) for each in (model, other))
    stddev = np.sqrt(together["epistemic_variance"])
    assert np.abs((together["mean"] - in_turn["mean"]) / stddev).max() < 0.15
    assert_same(np.sqrt(in_turn["epistemic_variance"]), stddev, rtol=0.1)


def test_float32_resolves_the_novelty_of_rows_that_were_taken_in_far_away(model):
    model.update(far := NEW + 3000, far)
    ensemble = tfsvi.Predictor(model).ensemble
    precise = chunks.predict(dataclasses.replace(ensemble, is_precise=True, is_kept=False), far)
    assert_same(model.predict(far, verbose=0)["novelty"], precise["novelty"], atol=0.005)


def test_one_absurd_target_is_ignored_and_many_are_believed_without_certainty(model):
    before = model.predict(GRID, verbose=0)
    model.update(X[:30], X[:30] + 1e4 * (np.arange(30) == 0)[:, None])
    assert_same(model.predict(GRID, verbose=0)["mean"][:16], before["mean"][:16], atol=0.1)

    def curve(x):
        return 1000 * np.exp(-((x - 6) ** 2))

    later = np.linspace(4, 8, 9)[:, None]
    model.update(later, curve(later))
    outputs = model.predict(between := later[1:] - 0.25, verbose=0)
    assert np.abs(outputs["mean"] - curve(between)).max() < 250
    assert np.abs((outputs["mean"] - curve(between)) / np.sqrt(outputs["variance"])).max() < 4


def test_an_item_gets_its_conjugate_posterior_and_the_others_keep_theirs():
    embedding = Variational(keras.layers.Embedding(6, 1))
    network = keras.Sequential([keras.Input((), dtype="int32"), embedding])
    means = np.array([-1, 0, 1, 2, 0, 0])[:, None]
    embedding.set_kernel_posterior(means, np.array([0.01] * 4 + [1, 1])[:, None])
    model, items = untrained(network, NOISE), np.arange(200, dtype="int32") % 4
    model.refine(items, means[items] + NOISE * np.random.default_rng(0).normal(size=(200, 1)))
    rho = embedding.kernel_rho.numpy()
    model.update(np.full(5, 4, "int32"), np.full(5, 1.5))
    precision, posterior = 1 + 5 / NOISE**2, embedding.posterior()
    assert float(posterior.mean[4, 0]) == pytest.approx(1.5 * (1 - 1 / precision), rel=0.05)
    assert float(posterior.stddev[4, 0]) == pytest.approx(precision**-0.5, rel=0.3)
    others = [0, 1, 2, 3, 5]
    assert np.array_equal(tf.gather(posterior.mean, others), means[others])
    assert np.array_equal(embedding.kernel_rho.numpy()[others], rho[others])
    outputs = untraced(model).predict(np.arange(6, dtype="int32"))
    assert outputs["epistemic_variance"][5] > 0.8 > 0.1 > outputs["epistemic_variance"][4]
    assert outputs["novelty"][5] > 0.95
