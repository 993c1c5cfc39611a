"""Variational embeddings, beside many independent draws of their tables."""

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.helpers import assert_same, untrained
from tests.prediction.helpers import outputs_of
from tfsvi.layers import DenseFlipout, Variational

ITEMS, WIDTH = 2000, 8
PAIRS = [np.array([[0], [1], [1], [7]]), np.array([[0], [0], [5], [7]])]


def embedding():
    layer = Variational(layers.Embedding(ITEMS, WIDTH))
    layer(PAIRS[0])
    random = np.random.default_rng(0)
    layer.set_kernel_posterior(*random.uniform(0.1, 1, (2, ITEMS, WIDTH)))
    return layer


def ratings(first, second):
    inputs = [keras.Input((1,), dtype="int32", name=name) for name in ("user", "item")]
    product = layers.Flatten()(first(inputs[0]) * second(inputs[1]))
    return untrained(keras.Model(inputs, DenseFlipout(1, kernel_initializer="ones")(product)))


@pytest.mark.slow
def test_a_product_of_two_lookups_has_its_closed_form():
    tables = embedding(), embedding()
    (m, s), (n, t) = (
        [x.numpy()[items[:, 0]] for x in (table.posterior().mean, table.posterior().stddev)]
        for table, items in zip(tables, PAIRS, strict=True)
    )
    outputs = outputs_of(ratings(*tables), PAIRS, samples=4000)
    squares = (m**2 + s**2) * (n**2 + t**2)
    variance = np.sum((1 + 0.02**2) * squares - (m * n) ** 2, axis=1)
    assert_same(outputs["mean"][:, 0], np.sum(m * n, axis=1), rtol=1e-3)
    assert_same(outputs["epistemic_variance"][:, 0], variance, rtol=0.05)


@pytest.mark.slow
def test_a_table_that_a_row_reads_twice_is_drawn_whole():
    model = ratings(*[embedding()] * 2)
    local, whole = (outputs_of(model, PAIRS, samples=8, method=x) for x in ("local", "weights"))
    assert_same(local["mean"], whole["mean"], rtol=0.02)  # but for the last layer's noise


@pytest.mark.slow
def test_the_file_holds_no_table_for_each_sample(tmp_path):
    predictor = tfsvi.Predictor(ratings(embedding(), embedding()))
    size = tfsvi.export.tflite(predictor, tmp_path / "model", sample_inputs=PAIRS).size
    assert size < 2.2 * (2 * 4 * ITEMS * WIDTH)
