"""`quantize="full_int8"`."""

import functools
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers

from tests.export.files import (
    IMAGES,
    LABELS,
    digit_classifier,
    digits_in_integers,
    only_activations_of,
)
from tests.helpers import client, eager, mlp, needs_micro, untrained
from tfsvi import Predictor, export, likelihoods
from tfsvi.export import _micro
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow


def answers(report, x):
    return client("litert_client").Model(report.path).predict({"features": x})


def integer_kernels(path):
    file = Flatbuffer(path.read_bytes())
    products = [op for op in file.graph.operators if "CONV" in file.name_of(op)]
    return [file.dtype(op.inputs[0]) for op in products if file.dtype(op.inputs[1]) == "int8"]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return digits_in_integers(tmp_path_factory.mktemp("digits") / "model.tflite")


def test_fresh_rows_keep_their_scores(digits):
    x, y = IMAGES[3::4], LABELS[3::4]

    def scores(outputs):
        rows = np.arange(len(y))
        own = np.log(outputs["probabilities"][rows, y]), outputs["prediction_set"][rows, y]
        return np.mean([*own, outputs["novelty"] > 0.95], axis=1)

    assert scores(answers(digits, x)) == pytest.approx(
        scores(digit_classifier().predict(x)), abs=0.015
    )
    assert integer_kernels(digits.path) == ["int8", "int8"]
    assert digits.inputs == {"features": ((1, 8, 8, 1), "float32")}
    assert {dtype for _, dtype in digits.outputs.values()} == {"float32"}
    assert [v for k, v in digits.weights.items() if "[24, 288]" in k] == ["int8 x int8"]


def test_runtimes_round_pixels_to_the_same_integers(digits):
    """TFLite Micro has LiteRT's reference kernels, which break a tie otherwise than XNNPACK."""

    def novelties(kernels):
        interpreter = Interpreter(str(digits.path), experimental_op_resolver_type=kernels)
        run = interpreter.get_signature_runner()
        return np.ravel([run(features=row[None])["novelty"] for row in IMAGES[3::4]])

    gaps = np.abs(novelties(OpResolverType.AUTO) - novelties(OpResolverType.BUILTIN_REF))
    assert np.median(gaps) < 1e-5


def test_the_reported_loss_is_the_divergence(digits):
    ours, theirs = (
        f(IMAGES[::2]) for f in (digit_classifier().predict, lambda x: answers(digits, x))
    )
    loss = scipy.stats.entropy(ours["probabilities"], theirs["probabilities"], axis=1).mean()
    assert digits.average_errors["log_likelihood"] == pytest.approx(loss, rel=0.02)


@pytest.mark.parametrize("strange", [16 * IMAGES[:9], IMAGES[:9] - 1])
def test_a_clipped_image_is_declined(strange, digits):
    outputs = answers(digits, strange)
    np.testing.assert_allclose(outputs["probabilities"], 0.1, rtol=1e-4)
    assert (outputs["novelty"] == 1).all()
    assert outputs["clipped"].all()
    assert outputs["prediction_set"].all()


@needs_micro
def test_micro_runs_it_and_vela_takes_the_whole_trunk(digits):
    assert (digits.obstacles["tflite_micro"], bool(digits.arena_bytes)) == ([], True)
    options = ["--accelerator-config=ethos-u55-128", "--output-dir", digits.path.parent]
    command = [sys.executable, "-m", "ethosu.vela", *options, digits.path]
    subprocess.run(command, check=True, capture_output=True)
    compiled = digits.path.with_name("model_vela.tflite")
    assert integer_kernels(compiled) == []
    file, before = (Flatbuffer(each.read_bytes()) for each in (compiled, digits.path))
    assert file.count_ops()["CUSTOM"] == 1
    assert list(file.positions("outputs")) == list(before.positions("outputs"))
    with pytest.raises(ValueError, match="Vela has compiled, pass `arena_bytes`"):
        export.c_array(compiled, compiled.with_suffix(".h"))
    header = export.c_array(compiled, compiled.with_suffix(".h"), arena_bytes=50_000)
    assert "ADD(AddEthosU)" in header.read_text()


def regression(shape, trunk, stddev=0.1, **options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape, name="features")
    outputs = DenseFlipout(2, init_stddev=0.05)(layers.Flatten()(trunk(inputs)))
    return Predictor(untrained(keras.Model(inputs, outputs), stddev), samples=8, **options)


def stack(*makers):
    return lambda x: functools.reduce(lambda x, make: make()(x), makers, x)


def residual(x):
    x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    y = layers.DepthwiseConv2D(3, use_bias=False)(layers.ZeroPadding2D()(x))
    x = layers.MaxPooling2D()(layers.LeakyReLU()(x + y))
    x = layers.BatchNormalization(gamma_initializer="uniform", beta_initializer="uniform")(x)
    x = layers.Conv2D(6, 2, padding="same")(layers.AveragePooling2D(1)(x))
    return layers.Dense(5)(layers.GlobalAveragePooling2D()(x))


def sequence(x):
    x = layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="tanh")(x)
    return layers.Dense(3, "relu")(layers.concatenate([x, layers.Dense(2)(x)]))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("shape", "trunk", "products"), [((6, 6, 2), residual, 4), ((8, 2), sequence, 3)]
)
def test_each_kind_of_layer_follows_float32(shape, trunk, products, bits, tmp_path, monkeypatch):
    only_activations_of(bits, monkeypatch)
    random = np.random.default_rng(0)
    levels = random.uniform(-3, 3, (360, *[1] * len(shape)))  # which pooling does not average out
    x = np.float32(levels + random.normal(size=(360, *shape)))
    predictor = regression(shape, trunk, stddev=0.3)
    options = {"quantize": "full_int8", "sample_inputs": x[:300], "batch_size": 3}
    report = export.tflite(predictor, tmp_path / "model", **options)
    assert integer_kernels(report.path) == [f"int{bits}"] * products
    assert bool(report.arena_bytes) == _micro.is_installed(), report.obstacles
    x = 0.8 * x[300:]
    x[4] *= 100
    ours, theirs = predictor.predict(x), answers(report, x)
    error = np.delete(theirs["mean"] - ours["mean"], 4, axis=0)
    assert error.std() < 0.05 * np.delete(ours["mean"], 4, axis=0).std()
    epistemic = theirs["epistemic_variance"]  # only the wild row of its batch is declined
    assert (epistemic[4] > 4 * np.delete(ours["mean"], 4, axis=0).var(axis=0)).all()
    np.testing.assert_allclose(epistemic[[3, 5]], ours["epistemic_variance"][[3, 5]], rtol=0.1)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("sign", [1, -1])
def test_clipping_inside_the_trunk_is_noticed(sign, bits, tmp_path, monkeypatch):
    """The inputs stay in their range, but their sum leaves its own."""
    only_activations_of(bits, monkeypatch)
    x = np.random.default_rng(0).uniform(-1, 1, (200, 900)).astype("float32")
    trunk = layers.Dense(2, kernel_initializer="ones")
    predictor = regression((900,), trunk, stddev=3, quantiles=(0.1, 0.9))
    report = export.tflite(predictor, tmp_path / "model", quantize="full_int8", sample_inputs=x)
    familiar, outputs = predictor.predict(x), answers(report, np.full((1, 900), sign))
    together = familiar["mean"].var(axis=0) + familiar["variance"].mean(axis=0)
    assert outputs["variance"][0] == pytest.approx(9 * together, rel=1e-3)
    assert (outputs["quantiles"][..., 1] > familiar["quantiles"][..., 1].max(axis=0)).all()
    assert (outputs["clipped"].tolist(), answers(report, x)["clipped"].any()) == ([1], False)


@pytest.mark.parametrize("likelihood", [likelihoods.LogNormal, likelihoods.Poisson])
def test_a_declined_rows_interval_holds_those_of_all_familiar_rows(likelihood, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2)).astype("float32")
    y, x[7, 1] = np.ceil(np.exp(3 * x[:, 0])), 2  # an extreme that no checked row has
    inputs = keras.Input((2,), name="features")
    model = eager(
        keras.Sequential([inputs, layers.Dense(4), DenseFlipout(1)]), likelihood(), rate=0.1
    )
    model.fit(x[8:108], y[8:108], epochs=8, verbose=0)
    predictor, held_out = Predictor(model, samples=8), (x[100:400], y[100:400])
    options = {"quantize": "full_int8", "sample_inputs": x, "calibration_data": held_out}
    report = export.tflite(predictor.calibrate(*held_out), tmp_path / "model", **options)
    familiar, declined = answers(report, x), answers(report, [[90, 0]])
    assert (familiar["clipped"].any(), declined["clipped"].all()) == (False, True)
    assert (
        0
        <= declined["lower"]
        <= familiar["lower"].min()
        < familiar["upper"].max()
        < declined["upper"]
    )
    assert declined["mean"] == pytest.approx(familiar["mean"].mean(), rel=0.1)
    assert declined["variance"] > 4 * familiar["variance"].max()


def test_a_row_of_nan_gets_nan(digits):
    x = np.where(np.arange(8)[:, None] == 3, np.nan, IMAGES[:1]).astype("float32")
    outputs = Interpreter(str(digits.path)).get_signature_runner()(features=x)
    assert all(
        np.isnan(outputs[name]).all() for name in outputs.keys() - {"prediction_set", "clipped"}
    )


def test_what_integers_would_spoil_is_refused_with_the_remedy(tmp_path):
    def attempt(predictor, rows):
        export.tflite(predictor, tmp_path / "model", quantize="full_int8", sample_inputs=rows)

    x = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
    with pytest.raises(ValueError, match=r"at least 100 real rows\. Received: 99"):
        attempt(regression((3,), layers.Dense(4)), x[:99])
    with pytest.raises(ValueError, match="Make only the last layers variational"):
        attempt(Predictor(untrained(mlp())), x)
    lookup = layers.Lambda(
        lambda x: x @ np.eye(3, 2, dtype="float32")
    )  # a product, but not learned
    with pytest.raises(ValueError, match="as an estimator must"):
        attempt(regression((3,), lookup), x)
    # The column that matters has weights too small to survive beside the others'.
    kernel = keras.initializers.Constant(tf.constant([[1.0] * 4, [1] * 4, [1e-3] * 4]))
    with pytest.raises(RuntimeError, match=r"on average.*nothing was written.*`Normalization`"):
        attempt(regression((3,), layers.Dense(4, kernel_initializer=kernel)), x * [1, 1, 3000])
    assert not list(tmp_path.iterdir())
