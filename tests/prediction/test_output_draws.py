"""`Predictor(output_draws=True)`, beside many independent draws of the weights."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.export.files import answers
from tests.heads.test_several_heads import heads, two_outputs
from tests.helpers import assert_same, deep_mlp, eager, mlp, untrained
from tests.prediction.helpers import network, outputs_of
from tests.prediction.test_lookups import ITEMS, PAIRS, WIDTH, embedding, ratings
from tests.refinement import models
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Poisson

X = 3 * models.X_NEW[:12]


def assert_moments_of_draws(outputs, head=""):
    draws = np.float64(outputs[f"{head}draws"])
    assert_same(draws.mean(axis=1), outputs[f"{head}mean"], atol=1e-5)
    assert_same(draws.var(axis=1), outputs[f"{head}epistemic_variance"], 1e-3)


def correlations(draws):
    """Between rows, of `[rows, samples, 1]`."""
    return np.corrcoef(np.array(draws)[..., 0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "local", "moments", "weights"])
def test_draws_have_the_moments_that_the_predictor_has_without_them(method):
    model, options = untrained(deep_mlp(0.3)), {"samples": 8, "method": method}
    outputs = outputs_of(model, X, output_draws=True, **options)
    assert_moments_of_draws(outputs)
    assert outputs.pop("draws").shape == (12, 8, 1)
    assert_same(outputs, outputs_of(model, X, **options), 1e-3, 1e-5)


@pytest.mark.slow
def test_rows_correlate_as_under_the_posterior():
    model = untrained(deep_mlp(0.3))
    exact = correlations(np.swapaxes(model.draws(X, 10_000, seed=0), 0, 1))
    assert exact.min() < 0.2  # where noise that all rows share would give 1
    found = outputs_of(model, X, samples=256, output_draws=True)["draws"]
    assert_same(correlations(found), exact, atol=0.15)


@pytest.mark.slow
def test_the_files_of_a_refined_mixture_give_one_function_in_each_column(tmp_path):
    members = [models.trained(), models.trained()]
    for model, rows in zip(members, (slice(48), slice(48, None)), strict=True):
        model.refine(models.X[rows], models.Y[rows], 16, verbose=0)
    predictor = pickle.loads(pickle.dumps(Predictor(members, samples=16, output_draws=True)))
    expected = outputs_of(members, X, samples=16) | {"draws": np.swapaxes(predictor.draws(X), 0, 1)}
    for write, name in ((export.tflite, "model.tflite"), (export.saved_model, "1")):
        path = write(predictor, tmp_path / name).path
        found = answers(path, features=np.vstack([X, X + 1e-3])[::-1].copy())
        moved, same = ({k: v[::-1][at:][:12] for k, v in found.items()} for at in (12, 0))
        assert_moments_of_draws(same)
        assert_same(same, expected, 1e-3)
        assert_same(moved["draws"], expected["draws"], atol=0.03)


@pytest.mark.slow
def test_each_head_has_draws():
    outputs = outputs_of(eager(two_outputs(0.3), heads()), X, samples=8, output_draws=True)
    assert_moments_of_draws(outputs, "price_")
    assert outputs["kind_draws"].shape == (12, 8, 3)
    assert_same(outputs["kind_draws"].mean(axis=1), outputs["kind_probabilities"])


@pytest.mark.slow
def test_draws_of_a_rate_stay_positive():
    model = eager(mlp(init_stddev=0.3), Poisson())
    outputs = outputs_of(model, X, samples=8, output_draws=True)
    assert_moments_of_draws(outputs)
    assert outputs["draws"].min() > 0


@pytest.mark.slow
def test_items_are_drawn_independently_from_a_file_that_holds_no_copies(tmp_path):
    tables = embedding(), embedding()
    tables[0].set_kernel_posterior(1.0, 1e-6)
    tables[1].set_kernel_posterior(0.0, 1.0)
    model = ratings(*tables)
    model.network.layers[-1].set_kernel_posterior(1.0, 1e-6)
    report = export.tflite(Predictor(model, output_draws=True), tmp_path / "model")
    assert report.size < 2.5 * (2 * 4 * ITEMS * WIDTH)  # the means and the deviations are 2

    items = np.arange(ITEMS, dtype="int32")[:, None]
    outputs = answers(report.path, user=0 * items, item=items)
    assert_moments_of_draws(outputs)
    draws = outputs["draws"][..., 0]
    assert_same(answers(report.path, user=items[:1], item=items[7:8])["draws"][0, :, 0], draws[7])
    assert_same(draws.var(axis=0), np.full(64, WIDTH), 0.15)
    pairs = np.corrcoef(draws)[np.triu_indices(ITEMS, 1)]
    assert pairs.std() == pytest.approx(63**-0.5, 0.03)  # as of independent noise
    assert np.abs(pairs).max() < 0.7
    winners = draws.argmax(axis=0)
    assert len(set(winners)) > 56
    assert np.histogram(winners, 4, (0, ITEMS))[0].min() > 6


@pytest.mark.slow
def test_an_item_has_one_noise_wherever_a_row_reads_it():
    model = ratings(*[embedding()] * 2)
    found = outputs_of(model, PAIRS, samples=2000, output_draws=True)
    exact = np.array(model.draws(PAIRS, 500, seed=0))  # of which each holds a whole table
    assert_same(found["mean"], exact.mean(axis=0), 0.1)
    swapped = outputs_of(model, PAIRS[::-1], samples=2000, output_draws=True)
    assert_same(swapped["draws"], found["draws"], atol=1e-5)


@pytest.mark.slow
def test_padding_changes_no_draw():
    table = Variational(layers.Embedding(9, 4, mask_zero=True), init_stddev=0.5)
    body = [table, layers.GlobalAveragePooling1D(), DenseFlipout(1)]
    model = untrained(keras.Sequential([keras.Input((None,), dtype="int32"), *body]))
    short, padded = (outputs_of(model, [x], output_draws=True) for x in ([3, 5], [3, 5, 0, 0]))
    assert_same(padded, short, atol=1e-5)


def test_the_option_is_a_flag():
    with pytest.raises(ValueError, match="`output_draws` must be one of"):
        tfsvi.Predictor(untrained(network(DenseFlipout(1))), output_draws=8)
