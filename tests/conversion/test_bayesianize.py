"""Conversion of plain networks, and the way back."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfsvi
from tests.helpers import (
    Subclassed,
    assert_same,
    compiled,
    eager,
    mlp,
    untrained,
)
from tfsvi import Predictor, bayesianize, mean_network
from tfsvi.layers._base import variational_layers
from tfsvi.likelihoods import Categorical

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(4, 6, 6, 4)).astype("float32")
INPUTS = {"image": IMAGES, "words": np.int32([[1, 2, 0], [3, 0, 0], [1, 1, 2], [4, 3, 0]])}
LABELS = np.array([0, 1, 2, 0])


def quiet(network, **options):
    return bayesianize(network, verbose=False, **options)


def converted_names(network):
    return {each.name for each in variational_layers(network)}


def with_random_weights(network):
    for weight in network.weights:
        weight.assign(RANDOM.uniform(0.1 if "variance" in weight.name else -0.5, 0.5, weight.shape))
    return network


def every_kind():
    image = keras.Input((6, 6, 4), name="image")
    words = keras.Input((3,), dtype="int32", name="words")
    seen = layers.Conv2D(4, (3, 2), groups=2, activation="tanh")(image)
    seen = layers.BatchNormalization()(layers.DepthwiseConv2D(2)(seen))
    seen = layers.Conv2D(4, 2, activation="tanh")(layers.Conv2DTranspose(4, 2)(seen))
    seen = layers.Conv1D(4, 2, padding="causal", dilation_rate=2)(layers.Reshape((-1, 4))(seen))
    steps = layers.Embedding(5, 4, mask_zero=True)(words)
    steps = layers.MultiHeadAttention(1, 2)(steps, steps)
    parts = [layers.GlobalMaxPooling1D()(seen), layers.LSTM(2)(steps), layers.GRU(2)(steps)]
    outputs = layers.Dense(3, "softmax")(layers.Concatenate()(parts))
    return with_random_weights(keras.Model({"image": image, "words": words}, outputs))


def nested():
    shared = layers.Dense(3, "tanh", name="shared")
    trunk = [keras.Input((3,)), shared, layers.BatchNormalization(name="norm")]
    x = keras.Input((3,), name="features")
    hidden = keras.Sequential([*trunk, layers.Dense(3, name="inner")], name="trunk")(x)
    head = keras.Sequential([layers.Dense(2, name="head"), layers.Softmax()])
    return with_random_weights(keras.Model(x, head(layers.Add()([shared(hidden), x]))))


@pytest.mark.slow
def test_every_kind_of_layer_converts_and_comes_back():
    source = every_kind()
    weights, config = source.get_weights(), source.to_json()
    network = quiet(source, layers="all", relative_stddev=1e-8)
    assert len(variational_layers(network)) == 10
    assert_same(ops.softmax(network(INPUTS)), source(INPUTS))

    plain = mean_network(network)
    assert [(type(x), x.name) for x in plain.layers] == [(type(x), x.name) for x in source.layers]
    assert_same(plain.get_weights(), weights, 0, 0)
    for weight in (*network.weights, *plain.weights):
        weight.assign(weight * 0)
    assert_same(source.get_weights(), weights, 0, 0)
    assert source.to_json() == config


@pytest.mark.slow
def test_every_kind_of_layer_trains_and_exports(tmp_path):
    model = eager(quiet(every_kind(), layers="all"), Categorical(), rate=0.03)
    losses = model.fit(INPUTS, LABELS, epochs=14, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    predictor = Predictor(model, samples=2)
    assert predictor(INPUTS)["mutual_information"].numpy().min() > 1e-5
    # Each export compares what it wrote with the predictor, and raises if they differ.
    report = tfsvi.export.tflite(
        predictor, tmp_path / "m.tflite", batch_size=2, sample_inputs=INPUTS
    )
    assert not [op for op in report.ops if op.startswith("Flex") or "RANDOM" in op]
    assert report.inputs == {"image": ((2, 6, 6, 4), "float32"), "words": ((2, 3), "int32")}
    tfsvi.export.saved_model(predictor, tmp_path / "saved", sample_inputs=INPUTS)


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("MobileNet", {"alpha": 0.25}, 32),
        ("MobileNetV2", {"alpha": 0.35}, 32),
        ("MobileNetV3Small", {}, 32),
        ("ResNet50", {}, 32),
    ],
)
@pytest.mark.slow
def test_keras_applications_keep_their_outputs(name, options, size):
    make = getattr(keras.applications, name)
    source = make(input_shape=(size, size, 3), weights=None, classes=5, **options)
    x = RANDOM.uniform(0, 255, (8, size, size, 3)).astype("float32")
    for layer in source.layers:
        layer.momentum = 0.0
    source(x, training=True)  # with its initial statistics, the signal would fade to nothing
    expected = source(x).numpy()
    assert expected.std(axis=0).min() > 0.001
    selection = "all" if name == "MobileNet" else "last"
    network = quiet(source, layers=selection, relative_stddev=1e-9)
    assert_same(ops.softmax(network(x)), expected, atol=1e-4)


@pytest.mark.parametrize("flatten", [layers.Flatten, lambda: layers.Reshape((3,))])
@pytest.mark.slow
def test_a_1x1_convolution_on_a_1x1_map_is_dense(flatten):
    pool = [keras.Input((None, None, 4)), layers.GlobalAveragePooling2D(keepdims=True)]
    head = [layers.Conv2D(5, 1), layers.ReLU(), layers.Dropout(0.5), layers.Conv2D(3, 1), flatten()]
    conv = keras.Sequential([*pool, *head, layers.Activation("softmax")])
    pool = [keras.Input((None, None, 4)), layers.GlobalAveragePooling2D()]
    dense = keras.Sequential([*pool, layers.Dense(5, "relu"), layers.Dense(3)])
    dense.set_weights([each.squeeze() for each in conv.get_weights()])
    models = [
        tfsvi.BayesianModel(quiet(each, layers="all", relative_stddev=1), Categorical())
        for each in (conv, dense)
    ]
    for method in ("local", "moments"):  # with samples enough that no logits are redrawn
        assert_same(*(Predictor(each, samples=300, method=method)(IMAGES) for each in models))


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (lambda: [layers.Conv1D(2, 2, name="c"), layers.Flatten()], "'c' .* or an image"),
        (lambda: [layers.MaxPool1D(2), layers.Conv1D(2, 1)], "outputs a map"),
        (
            lambda: [layers.MaxPool1D(2), layers.Conv1D(2, 1), layers.Reshape((2, 1), name="r")],
            "'r' .* of this shape",
        ),
    ],
)
@pytest.mark.slow
def test_moments_refuses_maps_by_name(tail, message):
    network = quiet(keras.Sequential([keras.Input((2, 3)), *tail()]))
    with pytest.raises(ValueError, match=message):
        Predictor(untrained(network), method="moments")


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        ("last", {"head"}),
        ("all", {"shared", "inner", "head"}),
        (["inner", "head"], {"inner", "head"}),
        (["trunk"], {"shared", "inner"}),
        (lambda layer: layer.units == 3, {"shared", "inner"}),
    ],
)
def test_selections_enter_nested_models_and_keep_shared_layers_shared(selection, names):
    source, x = nested(), RANDOM.normal(size=(4, 3))
    network = quiet(source, layers=selection, relative_stddev=1e-8)
    assert converted_names(network) == names
    assert network.get_layer("shared") is network.get_layer("trunk").get_layer("shared")
    assert network.inputs[0].name == "features"
    assert_same(ops.softmax(network(x)), source(x))


def test_it_says_what_it_did(capsys):
    source = nested()
    bayesianize(source, layers=["shared", "head"], freeze=True)
    assert capsys.readouterr().out.splitlines() == [
        "Converted from Dense to DenseLocalReparameterization: shared, head",
        "Skipped and frozen, as each has no kernel: norm",
        "Skipped and frozen, as each was not selected: inner",
        f"Outputs logits: the softmax of '{source.layers[-1].layers[-1].name}' is left out",
    ]


@pytest.mark.slow
def test_what_is_frozen_and_a_centred_prior_survive_saving(tmp_path):
    source = keras.Sequential([keras.Input((3,)), nested().get_layer("trunk"), layers.Dense(2)])
    source.get_layer("trunk").trainable = False
    assert len(quiet(source).trainable_weights) == 3
    prior = tfsvi.priors.Normal(scale=0.1)
    network = quiet(source, layers=["inner"], freeze=True, prior=prior, center_prior=True)
    network.save(tmp_path / "network.keras")
    loaded = keras.saving.load_model(tmp_path / "network.keras")
    layer, trained = (each.get_layer("trunk").get_layer("inner") for each in (loaded, source))
    assert list(map(id, loaded.trainable_weights)) == list(map(id, layer.trainable_weights))
    assert len(layer.trainable_weights) == 3
    assert_same(layer.kernel_prior.mean(), trained.kernel.numpy())
    layer.set_kernel_posterior(trained.kernel.numpy() + 0.2, 0.1)
    assert float(tfsvi.kl_divergence(loaded)) == pytest.approx(9 * 2.0, rel=1e-4)


def test_scales_follow_the_weights_and_have_a_floor():
    source = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(1)])
    source.layers[0].kernel.assign([[0.0, -4.0], [3.0, 0.0]])
    source.layers[1].kernel.assign([[0.0], [0.0]])
    first, second = quiet(source, layers="all", relative_stddev=0.1).layers
    assert_same(first.kernel_posterior.stddev(), np.array([[0.025, 0.4], [0.3, 0.025]]))
    assert_same(second.kernel_posterior.stddev(), np.full((2, 1), 1e-4), atol=0)


@pytest.mark.parametrize(
    ("end", "squash"),
    [
        (lambda x: layers.Flatten()(layers.Conv1D(1, 2, activation="sigmoid")(x)), ops.sigmoid),
        (lambda x: ops.softmax(layers.Dense(2)(x)), ops.softmax),
        (lambda x: ops.sigmoid(layers.Dense(2)(x))[:, 0], ops.copy),
        (lambda x: layers.Flatten()(layers.Dense(2, "softmax")(x)), ops.copy),
        (lambda x: layers.TimeDistributed(layers.Dense(2, "softmax"))(x), ops.softmax),
        (lambda x: layers.SimpleRNN(2, "sigmoid")(x), ops.copy),
    ],
)
def test_only_a_final_softmax_or_sigmoid_is_left_out(end, squash):
    inputs, x = keras.Input((3, 2)), RANDOM.normal(size=(4, 3, 2))
    source = keras.Model(inputs, end(inputs))
    assert_same(squash(quiet(source, relative_stddev=1e-8)(x)), source(x))
    assert_same(quiet(source, relative_stddev=1e-8, logits=False)(x), source(x))


@pytest.mark.parametrize(("activation", "last_share"), [("softmax", 0.5), (None, 0.1)])
def test_a_classifiers_head_starts_wider(activation, last_share):
    stack = [layers.Dense(2, each, kernel_initializer="ones") for each in ("relu", activation)]
    network = quiet(keras.Sequential([keras.Input((3,)), *stack]), layers="all")
    found = [np.mean(each.kernel_posterior.stddev()) for each in network.layers]
    assert found == pytest.approx([0.1, last_share], rel=1e-4)


class Scaled(layers.Layer):
    """Not registered, and with a weight that has no telling name."""

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def build(self, input_shape):
        self.w = self.add_weight(shape=(input_shape[-1], 2))

    def call(self, inputs):
        return self.factor * (inputs @ self.w)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.slow
def test_preprocessing_lambdas_and_layers_of_ones_own_are_copied():
    text = np.array([["a b c"], ["c c d"]], object)
    vectorize, scale = layers.TextVectorization(output_mode="tf_idf"), layers.Normalization()
    vectorize.adapt(text)
    scale.adapt(vectorize(text))
    own = [layers.Lambda(lambda x: tf.sin(x)), Scaled(3.0), layers.Dense(1, lambda x: x * 2)]
    source = keras.Sequential([keras.Input((1,), dtype="string"), vectorize, scale, *own])
    network = quiet(source, layers="all", relative_stddev=1e-8)
    assert len(variational_layers(network)) == 2
    assert_same(network(tf.constant(text)), source(tf.constant(text)))


def forgetful():
    layer = Scaled()
    layer.factor = 5.0
    return keras.Sequential([keras.Input((3,)), layer])


def ends_in_a_shared_sigmoid():
    x, layer = keras.Input((3,)), layers.Dense(3, "sigmoid")
    return keras.Model(x, layer(layer(x)))


def tied():
    layer = layers.Dense(3)
    return keras.Sequential([keras.Input((2, 3)), layer, layers.TimeDistributed(layer)])


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: quiet(Subclassed()), "must be a Functional model.*convert its parts"),
        (lambda: quiet("model.keras"), "must be a Keras 3 model"),
        (lambda: quiet(nested(), layers="head"), "`layers` must be .* Received: 'head'"),
        (lambda: quiet(nested(), layers=["haed"]), "no such layer.*inner, shared, head"),
        (lambda: quiet(nested(), layers=["norm"]), "'norm' .* has no kernel"),
        (lambda: quiet(nested(), layers=lambda _: False), "selects no layer"),
        (lambda: quiet(nested(), relative_stddev=0), "`relative_stddev` must be"),
        (lambda: quiet(nested(), prior=1.0), "`prior` must come from"),
        (lambda: quiet(mlp()), "is variational already"),
        (lambda: quiet(forgetful()), "differs from it"),
        (lambda: quiet(ends_in_a_shared_sigmoid()), "also calls elsewhere"),
        (lambda: quiet(tied()), "share the weight"),
        (lambda: mean_network(nested()), "has no variational layer"),
        (lambda: mean_network(compiled()), "pass `.network`"),
        (lambda: mean_network(keras.Sequential([keras.Input((3,)), Subclassed()])), "code of its"),
    ],
)
def test_what_cannot_be_converted_is_refused(convert, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert()
