"""The parts of `alpha="auto"`: the rows that it holds out, its measurement and its rule."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, classification_data, compiled, mlp, regression_data
from tfsvi._data.held_out import Survey
from tfsvi._data.identities import identities
from tfsvi._data.sources import Batching, read_data
from tfsvi._training.distributed.cluster import Solo
from tfsvi._training.steering.best import BestWeights
from tfsvi._training.steering.controller import Controller
from tfsvi._training.steering.gauge import DRAWS, Gauge
from tfsvi._training.steering.history import History
from tfsvi._training.steering.split import Split
from tfsvi.likelihoods import Categorical, Gaussian


def data_of(x, y=None, weights=None, model=None):
    return read_data((model or compiled())._inspector, (x, y, weights), Batching(None))


def held_out_rows(x, y, **options):
    return np.isin(identities([x]), Survey.of(data_of(x, y, **options)).choose())


def test_identities_are_those_that_saved_models_hold():
    rows = [np.float32([[1, 2.5], [0, 0]]), np.array([["a"], ["é"]], object)]
    assert identities(rows).tolist() == [3390789337496401752, 2951693685311408500]


def test_identities_tell_all_rows_apart_but_for_padding():
    grid = np.stack(np.meshgrid(*[np.arange(-8, 8)] * 4), axis=-1).reshape(-1, 4)
    for rows in (grid, np.float32(grid) / 8):
        found = identities([rows])
        assert len(np.unique(found)) == len(rows)
        assert stats.kstest(found / 2**62, "uniform").pvalue > 0.01
        assert (identities([np.pad(rows, [(0, 0), (0, 3)])]) == found).all()
    assert identities([grid[:1], grid[1:2]]) != identities([grid[1:2], grid[:1]])
    assert identities([np.float32([[-0.0]])]) == identities([np.float32([[0.0]])])


@pytest.mark.parametrize(("rows", "count"), [(10, 2), (100, 20), (1000, 140), (20_000, 512)])
def test_how_many_rows_are_held_out(rows, count):
    assert held_out_rows(*regression_data(rows)).sum() == count


def test_the_same_rows_are_held_out_in_any_order_and_from_a_stream():
    x, y = regression_data(200)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(200).batch(32)
    assert_same(*(Survey.of(each).choose() for each in (data_of(x, y), data_of(shuffled))), 0, 0)


def test_a_trained_row_is_not_held_out_once_there_are_more():
    x, y = regression_data(3000)
    before, after = held_out_rows(x[:500], y[:500]), held_out_rows(x, y)[:500]
    assert after.any()
    assert not (after & ~before).any()


def test_rows_of_weight_0_common_inputs_and_rare_classes_are_not_held_out():
    x, y = classification_data(300)
    x[:100], y[y == 2] = 0, 1
    y[np.argsort(identities([x]))[[1, 2]]] = 2
    weights = np.arange(300) < 250
    held = held_out_rows(x, y, weights=weights, model=compiled(mlp(3), Categorical()))
    assert held.sum() == 50
    assert not held[(np.arange(300) < 100) | ~weights | (y == 2)].any()


def test_the_other_rows_make_up_the_weight_of_those_held_out():
    x, y = regression_data(100)
    split = Split(data := data_of(x, y), None, 100, History.of_new_network())
    assert_same(split.data.first.weights[0], np.where(held_out_rows(x, y), 0, 1.25))
    assert (data.first.weights[0] == 1).all()
    (measured,) = split.measured
    assert (np.isin(identities(measured.inputs), split.held_out) == split.is_judge).all()
    assert (split.count, split.is_judge.sum()) == (80, 20)


def test_the_gauge_gives_the_loss_of_the_mixture_of_its_draws():
    model = compiled(mlp(2, init_stddev=0.3), Gaussian(0.7, standardize=False))
    x, weights = regression_data(20)[0], np.linspace(0, 2, 20)
    data, objective = data_of(x, x[:, :2], weights, model), model._trainer.objective
    losses, sums, kl, _ = Gauge(objective, data.signature)([data.first])
    draws = [objective.draw(data.signature, [tf.constant(x)], fixed=n)[0] for n in range(DRAWS)]
    assert np.std(draws, axis=0).min() > 0
    densities = special.logsumexp(stats.norm.logpdf(x[:, :2], draws, 0.7), axis=0, b=1 / DRAWS)
    assert_same([losses, sums], [-weights * densities.sum(axis=1), 2 * weights], 1e-4)
    assert kl == pytest.approx(float(tfsvi.kl_divergence(model.network)))


def test_the_gauge_leaves_out_masked_positions():
    layers = [keras.layers.Embedding(5, 4, mask_zero=True), tfsvi.layers.DenseFlipout(1)]
    model = compiled(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
    x = np.array([[1, 2, 0], [3, 0, 0]])
    data = data_of(x, np.where(x, 0.0, 1e3)[..., None], model=model)
    losses, sums, *_ = Gauge(model._trainer.objective, data.signature)([data.first])
    assert sums.tolist() == [2, 1]
    assert losses.max() < 5


@pytest.mark.parametrize(
    ("rise", "groups", "kept"),
    [
        (np.resize([1.1, -0.9], 100), np.arange(100), 2),
        (np.resize([1.3, -0.7], 100), np.arange(100), 1),
        (np.resize([1.3, -0.7], 100), np.arange(100) % 4, 2),
        (np.r_[np.nan, np.zeros(99)], np.arange(100), 1),
    ],
)
def test_the_best_weights_come_back_only_beyond_chance(rise, groups, kept):
    weight, losses = keras.Variable(1.0), np.linspace(0, 50, 100)
    best = BestWeights([weight], None, Solo())
    best.offer(losses, groups)
    weight.assign(2.0)
    best.finish(lambda: losses + rise, is_short=False)
    assert weight.numpy() == kept
    assert best.resume()
    assert weight.numpy() == 2


def settled(losses_at, kl_per_row=1e4):
    """The alphas of the last steps, for a model whose losses follow alpha with a lag."""
    controller, log_alpha, alphas = Controller(), 0.0, []
    spread = np.resize([-0.7, 0.7], 100)
    for _ in range(400):
        log_alpha += 0.1 * (math.log(controller.alpha) - log_alpha)
        held_out, trained = losses_at(log_alpha)
        controller = controller.after(held_out + spread, trained + spread, kl_per_row)
        alphas.append(controller.alpha)
    return np.array(alphas[-50:])


@pytest.mark.parametrize("luck", [-0.3, 0, 0.3, 3])
def test_alpha_settles_near_the_best_held_out_loss_however_hard_those_rows_are(luck):
    def losses_at(log_alpha):
        trained = 0.4 * log_alpha
        return luck + 0.2 * (log_alpha + 2) ** 2 - 0.7, trained

    held_out = np.array([losses_at(math.log(each))[0] for each in settled(losses_at)])
    assert held_out.max() < losses_at(-2)[0] + 0.7 / math.sqrt(100)  # its standard error


@pytest.mark.parametrize(("kl_per_row", "alpha"), [(0.01, 1), (3, 0.05)])
def test_a_network_that_cannot_overfit_keeps_a_price_on_its_kl(kl_per_row, alpha):
    assert_same(settled(lambda each: (each, each), kl_per_row), np.full(50, alpha))


def test_a_loss_that_is_not_finite_is_passed_over():
    before = Controller().after(np.ones(5), np.ones(5), 100)
    after = before.after(np.array([1, np.inf]), np.ones(5), 100)
    assert after[2:] == before[2:]
    assert after.log_base == before.log_base
