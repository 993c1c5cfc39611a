import sys

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from scipy import sparse

import tfsvi
from tests.helpers import (
    assert_same,
    classification_data,
    compiled,
    mlp,
    regression_data,
    untrained,
)
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data()
LABELS = classification_data()[1]


def spoiled(array, value, row=70):
    array = array.astype("float64")
    array[row, ...] = value
    return array


def batches(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(32)


def assert_fit_refuses(model, arguments, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments)
    assert_same(model.get_weights(), before, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": spoiled(X, np.nan)}, "`x` has nan in row 70, column 0"),
        ({"x": spoiled(X, 1e300)}, "row 70.*not a finite float32"),
        ({"y": spoiled(Y, np.inf)}, "`y` has inf in row 70"),
        ({"y": pd.Series([None, *Y[1:, 0]], dtype="Float64")}, "`y`.*(row 0|missing)"),
        ({"x": np.ma.masked_greater(X, 2)}, "is masked"),
        ({"x": X[:0], "y": Y[:0]}, "`x` has no rows"),
        ({"y": Y[:90]}, "`y` has 90 rows, but `x` has 96"),
        ({"x": X[:, :2]}, r"`x` has shape \(96, 2\), but the model needs \(rows, 3\)"),
        ({"y": X}, r"`y` has shape \(96, 3\), but the model needs \(rows, 1\)"),
        ({"y": None}, "`y` is missing"),
        ({"y": 1e9 + 1e-3 * Y.astype("float64")}, "float32 cannot carry"),
        ({"x": pd.DataFrame({"a": X[:, 0], "b": "text", "c": 1})}, "Encode text as numbers"),
        ({"x": sparse.csr_array(X)}, "must be a dense"),
        ({"x": [[1, 2, 3], [1, 2]]}, "same length"),
        ({"sample_weight": spoiled(np.ones(96), -1)}, "row 70, which is negative"),
        ({"sample_weight": np.ones(5)}, "`sample_weight` has 5 rows"),
        ({"sample_weight": np.zeros(96)}, "0 for every row"),
        ({"class_weight": {0: 2}}, "`class_weight` needs classes"),
        ({"validation_data": (spoiled(X, np.nan), Y)}, r"`validation_data\[0\]` has nan in row 70"),
        ({"validation_data": X}, "`validation_data` must be"),
        ({"validation_split": 1.0}, "leaves no rows"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"x": batches(spoiled(X, np.nan), Y), "y": None}, "In batch 2.*nan in row 6"),
        ({"x": batches(X, Y).unbatch(), "y": None}, "must yield batches"),
        ({"x": batches(X, Y).take(0), "y": None}, "`x` has no rows"),
        ({"x": batches(X, Y)}, "`y` cannot be given beside a data set"),
        ({"x": batches(X, Y).repeat(), "y": None}, "Pass `steps_per_epoch`"),
        ({"x": batches(X, Y).repeat(), "y": None, "steps_per_epoch": 2}, "`num_examples=N`"),
        ({"x": batches(X, Y), "y": None, "validation_split": 0.1}, "needs arrays"),
    ],
)
def test_fit_refuses_before_any_weight_changes(arguments, message):
    assert_fit_refuses(compiled(), {"x": X, "y": Y, **arguments}, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": spoiled(LABELS, 3)}, "`y` has 3 in row 70, which is not a label from 0 to 2"),
        ({"y": spoiled(LABELS, -1)}, "`y` has -1 in row 70"),
        ({"y": spoiled(LABELS, 0.5)}, "not a whole number"),
        ({"y": np.eye(4)[LABELS]}, "or each class's probability"),
        ({"y": np.array(["a", "b", "c"])[LABELS]}, "Encode it as numbers"),
        ({"class_weight": {3: 1.0}}, "the key 3"),
    ],
)
def test_fit_refuses_bad_labels(arguments, message):
    assert_fit_refuses(compiled(mlp(3), Categorical()), {"x": X, "y": LABELS, **arguments}, message)


def ending_in(*layers):
    return keras.Sequential([keras.Input((3,)), *layers])


def two_outputs():
    inputs = keras.Input((3,))
    return keras.Model(inputs, [DenseFlipout(1)(inputs), DenseFlipout(1)(inputs)])


def each_step_of_unknown_length():
    wrapped = keras.layers.TimeDistributed(DenseFlipout(1))
    return keras.Sequential([keras.Input((None, 3)), wrapped])


FALLING = keras.optimizers.schedules.PolynomialDecay(1.0, 2, -1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compiled(ending_in(keras.layers.Dense(1))), "no variational layer"),
        (lambda: compiled(keras.Sequential([keras.layers.Dense(1)])).fit(X, Y), "no variational"),
        (lambda: compiled(alpha=-1), "`alpha` must be a finite number of at least 0. Received: -1"),
        (lambda: compiled(alpha=FALLING).fit(X, Y), r"`alpha\(2\)` must be"),
        (lambda: compiled(loss="mse"), "the likelihood is the loss"),
        (lambda: compiled(likelihood="gaussian"), "`likelihood` must be an object"),
        (lambda: compiled(likelihood=Gaussian([1, 2])), "`stddev` has shape"),
        (lambda: compiled(ending_in(DenseFlipout(1, kl_weight=0.1))), "count twice"),
        (lambda: compiled(ending_in(DenseFlipout(3, "softmax")), Categorical()), "needs logits"),
        (lambda: compiled(ending_in(mlp(3), keras.layers.Softmax()), Categorical()), "logits"),
        (lambda: compiled(mlp(1), Categorical()), "a logit for each class"),
        (lambda: compiled(two_outputs()), "one output tensor"),
        (lambda: compiled(each_step_of_unknown_length()), "takes sequences as it is"),
        (lambda: compiled(tf_keras.Sequential()), "`tfsvi.from_tfp`"),
        (lambda: untrained(mlp()).fit(X, Y), "Call `model.compile"),
        (lambda: compiled().export("unused"), "one random draw"),
        (lambda: tfsvi.Predictor(untrained(mlp()), samples=0), "`samples` must be .* Received: 0"),
        (lambda: tfsvi.Predictor(untrained(mlp()), method="other"), "`method` must be one of"),
        (lambda: tfsvi.Predictor(mlp()), "Wrap the network"),
        (lambda: tfsvi.Predictor(untrained(keras.Sequential([DenseFlipout(1)]))), "no weights"),
        (lambda: tfsvi.Predictor(untrained(mlp()))(spoiled(X, np.nan)), "nan in row 70"),
        (lambda: tfsvi.Predictor(untrained(mlp()))(tf.constant(spoiled(X, np.nan))), "row 70"),
        (lambda: untrained(mlp()).predict(X[0]), r"a single row is `x\[None\]`"),
        (lambda: untrained(mlp()).draws(X, samples=0), "`samples` must be"),
    ],
)
def test_a_wrong_model_or_call_is_refused(make, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        make()


def test_predicting_with_noise_that_was_never_learned_warns():
    with pytest.warns(UserWarning, match="has not seen any data"):
        tfsvi.Predictor(compiled())


@pytest.mark.parametrize(
    ("extra", "needed"), [("plots", "matplotlib.pyplot"), ("sklearn", "sklearn.base")]
)
def test_a_missing_extra_is_named(extra, needed, monkeypatch):
    monkeypatch.delitem(sys.modules, f"tfsvi.{extra}", raising=False)
    monkeypatch.delitem(vars(tfsvi), extra, raising=False)
    monkeypatch.setitem(sys.modules, needed, None)
    with pytest.raises(ModuleNotFoundError, match=f"`{extra}` extra"):
        getattr(tfsvi, extra)
