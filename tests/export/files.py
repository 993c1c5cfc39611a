"""Small predictors to export, and ways to run what was written."""

import functools

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from sklearn.datasets import load_digits

import tfsvi
from tests.helpers import mlp, regression_data, untrained
from tfsvi import Predictor
from tfsvi.export._quantizers import QUANTIZERS, FullInt8
from tfsvi.layers import DenseFlipout
from tfsvi.sklearn import BayesianRegressor


def answers(path, interpreter_options=None, /, **inputs):
    """Of a SavedModel, or of a TFLite file or its bytes, by the runtime's own API."""
    if isinstance(path, bytes) or path.is_file():
        content = path if isinstance(path, bytes) else path.read_bytes()
        interpreter = Interpreter(model_content=content, **interpreter_options or {})
        return interpreter.get_signature_runner("serving_default")(**inputs)
    loaded = tf.saved_model.load(path)
    return loaded.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@functools.cache
def small():
    return Predictor(untrained(mlp()), samples=8)


def ending_in_one_output(shape, *trunk, dtype=None, samples=4, **options):
    inputs = keras.Input(shape, dtype=dtype, name="features")
    network = keras.Sequential([inputs, *trunk, layers.Flatten(), DenseFlipout(1)])
    return Predictor(untrained(network), samples=samples, **options)


def on_columns(frame, y=None):
    """An untrained network that reads this table, which is quicker to make than an estimator."""
    columns = tfsvi.layers.Columns()
    columns.adapt(frame, y)
    outputs = DenseFlipout(1, init_stddev=0.1)(columns(columns.inputs))
    return Predictor(untrained(keras.Model(columns.inputs, outputs)))


def only_activations_of(bits, monkeypatch):
    """Makes `"full_int8"` a quantiser that has no other choice."""
    fixed = type("Fixed", (FullInt8,), {"activation_bits": (bits,)})
    monkeypatch.setitem(QUANTIZERS, "full_int8", fixed)


DIGITS = load_digits()
IMAGES, LABELS = np.float32(DIGITS.images[..., None] / 16), DIGITS.target


@functools.cache
def digit_classifier():
    """Refined and calibrated. It has never seen `IMAGES[3::4]`."""
    keras.utils.set_random_seed(0)
    trunk = [layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(24, "relu")]
    network = keras.Sequential([keras.Input((8, 8, 1), name="features"), *trunk, DenseFlipout(10)])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical())
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    model.fit(IMAGES[::2], LABELS[::2], 64, 20, verbose=0)
    model.refine(IMAGES[::2], LABELS[::2], 16, verbose=0)
    return Predictor(model, samples=16).calibrate(IMAGES[1::4], LABELS[1::4])


def digits_in_integers(path):
    rows = {"sample_inputs": IMAGES[::2], "calibration_data": (IMAGES[1::4], LABELS[1::4])}
    return tfsvi.export.tflite(digit_classifier(), path, quantize="full_int8", **rows)


DENSE_FILES = ["regression", "classifier", "tanh", "table"]
DENSE_FILES += ["calibrated_regression", "calibrated_classifier"]


@functools.cache
def _dense_model(kind):
    """Refined, with its rows and targets."""
    keras.utils.set_random_seed(0)
    x, y = regression_data(200)
    if kind == "table":  # with a skewed column, and one with holes
        x = np.c_[np.exp(3 * x[:, 0]), np.where(x[:, 1] > 1, np.nan, x[:, 1]), x[:, 2]]
        return BayesianRegressor(random_state=0, steps=20, rank=32).fit(x, y), x, y
    if kind == "classifier":
        y, model = x.argmax(axis=1), tfsvi.BayesianModel(mlp(3), tfsvi.likelihoods.Categorical())
    else:  # by moments, which for tanh come from quadrature
        hidden = [DenseFlipout(8, "tanh" if kind == "tanh" else "relu") for _ in range(2)]
        network = keras.Sequential([keras.Input((3,), name="features"), *hidden, DenseFlipout(1)])
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
    model.compile("adam", run_eagerly=True)
    model.fit(x, y, batch_size=len(x), verbose=0)
    return Predictor(model), x, y


def dense_file(name, folder, **options):
    """The report of one of `DENSE_FILES`, and its rows."""
    predictor, x, y = _dense_model(name.removeprefix("calibrated_"))
    predictor = predictor.calibrate(x, y) if name.startswith("calibrated") else predictor
    return tfsvi.export.tflite(predictor, folder / "m.tflite", sample_inputs=x, **options), x
