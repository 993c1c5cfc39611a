"""A new process gets the same models: from a seed, and from files with any preprocessing."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfsvi
from tests.helpers import (
    FIXTURES,
    IS_OLDER_KERAS,
    assert_same,
    regression_data,
    run_python,
    untrained,
)
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(24)
RANDOM = np.random.default_rng(0)
WORDS, NUMBERS = np.array(["a", "b", "c d", "é", "a", "b"]), np.array([3, 7, 5, 3, 9, 7])
AWKWARD = np.array(["a\nb", "a\nb", "a\nb", "c\u2028", "c\u2028", ""])
IMAGES = RANDOM.uniform(0, 255, (6, 8, 8, 3)).astype("float32")
SOUND = RANDOM.normal(size=(6, 64)).astype("float32")


def adapted(layer, x):
    layer.adapt(x)
    return [layer], x


def embedded(body, x):
    return [*body, layers.Embedding(20, 2)], x


def random_images(name, *arguments, **options):
    return lambda: ([getattr(layers, name)(*arguments, **options)], IMAGES)


PREPROCESSING = {
    "StringLookup": lambda: adapted(layers.StringLookup(output_mode="one_hot"), WORDS),
    "StringLookup, int": lambda: embedded(*adapted(layers.StringLookup(), WORDS)),
    "StringLookup, tf-idf": lambda: adapted(
        layers.StringLookup(output_mode="tf_idf"), WORDS[:, None]
    ),
    "StringLookup, line breaks": lambda: embedded(*adapted(layers.StringLookup(), AWKWARD)),
    "IntegerLookup": lambda: adapted(layers.IntegerLookup(output_mode="one_hot"), NUMBERS),
    "TextVectorization": lambda: adapted(layers.TextVectorization(output_mode="multi_hot"), WORDS),
    "TextVectorization, tf-idf": lambda: adapted(
        layers.TextVectorization(output_mode="tf_idf"), WORDS
    ),
    "TextVectorization, int": lambda: embedded(
        *adapted(layers.TextVectorization(output_sequence_length=3), WORDS)
    ),
    "TextVectorization, any length": lambda: (
        [*embedded(*adapted(layers.TextVectorization(), WORDS))[0], layers.GRU(2)],
        WORDS,
    ),
    "Normalization": lambda: adapted(layers.Normalization(), X),
    "Discretization": lambda: embedded(*adapted(layers.Discretization(num_bins=3), X)),
    "Hashing": lambda: embedded([layers.Hashing(5)], WORDS),
    "CategoryEncoding": lambda: ([layers.CategoryEncoding(10, output_mode="one_hot")], NUMBERS),
    "Pipeline": lambda: embedded(
        [layers.Pipeline(adapted(layers.StringLookup(), WORDS)[0])], WORDS
    ),
    "MelSpectrogram": lambda: ([layers.MelSpectrogram(16, 4, num_mel_bins=4)], SOUND),
    "STFTSpectrogram": lambda: ([layers.STFTSpectrogram(frame_length=16)], SOUND[..., None]),
    "Rescaling": random_images("Rescaling", 0.1, 1),
    "RandomCrop": random_images("RandomCrop", 8, 8),
    "RandomTranslation": random_images("RandomTranslation", 0.1, 0.1),
    "RandomPosterization": random_images("RandomPosterization", 4),
    "RandomHue": random_images("RandomHue", 0.1),
    "MaxNumBoundingBoxes": random_images("MaxNumBoundingBoxes", 3),
    **{name: random_images(name, 4, 4) for name in ("Resizing", "CenterCrop")},
}
for name in [
    "Brightness",
    "Contrast",
    "ColorDegeneration",
    "Rotation",
    "Saturation",
    "Sharpness",
    "Zoom",
]:
    PREPROCESSING[f"Random{name}"] = random_images(f"Random{name}", 0.1)
WITHOUT_ARGUMENTS = """
    AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization MixUp
    Mosaic RandAugment RandomColorJitter RandomElasticTransform RandomErasing RandomFlip
    RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective RandomShear Solarization
"""
PREPROCESSING |= {name: random_images(name) for name in WITHOUT_ARGUMENTS.split()}


@keras.saving.register_keras_serializable(package="tests")
class ReadsWords(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lookup, self.last = layers.StringLookup(output_mode="one_hot"), DenseFlipout(1)

    def call(self, words):
        return self.last(tf.cast(self.lookup(words), tf.float32))


UNLOADABLE = {"TextVectorization, tf-idf", "Equalization"}  # by Keras 3.13, in any model


def preprocessed():
    """Each layer's name, a model that starts with it, and rows for that."""
    for name, make in PREPROCESSING.items():
        if IS_OLDER_KERAS and (name in UNLOADABLE or not hasattr(layers, name.split(",")[0])):
            continue
        body, x = make()
        first = keras.Input(x.shape[1:], dtype="string" if x.dtype.kind == "U" else x.dtype.name)
        yield name, keras.Sequential([first, *body, layers.Flatten(), DenseFlipout(1)]), x
    (subclassed := ReadsWords()).lookup.adapt(WORDS)
    yield "subclassed", subclassed, WORDS
    left, right = (keras.Input((1,), dtype="int64") for _ in range(2))
    crossed = layers.HashedCrossing(4, output_mode="one_hot")((left, right))
    yield "HashedCrossing", keras.Model([left, right], DenseFlipout(1)(crossed)), [NUMBERS] * 2
    space = keras.utils.FeatureSpace({"word": "string_categorical", "size": "float_normalized"})
    table = {"word": WORDS, "size": X[:6, 0]}
    space.adapt(tf.data.Dataset.from_tensor_slices(table))
    last = DenseFlipout(1)(space.get_encoded_features())
    yield "FeatureSpace", keras.Model(space.get_inputs(), last), table


def trained():
    keras.utils.set_random_seed(7)
    network = keras.Sequential([DenseFlipout(4), DenseFlipout(1)])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
    model.compile("adam", jit_compile=False)
    model.fit(*regression_data(), epochs=3, verbose=0)
    return model


def answers_from(folder):
    """What the new process runs."""
    if not IS_OLDER_KERAS:  # importing tfsvi has registered each of its layers
        keras.saving.load_model(FIXTURES / "format_1_layers.keras")
    models = {"seed": trained(), "file": keras.saving.load_model(folder / "trained.keras")}
    answers = {name: model.predict(X, verbose=0) for name, model in models.items()}
    for name, x in pickle.loads((folder / "rows").read_bytes()).items():
        model = keras.saving.load_model(folder / f"{name}.keras")
        answers[name] = model.draws(x, 2, seed=0).numpy()
    (folder / "answers").write_bytes(pickle.dumps(answers))


def test_a_new_process_gets_the_same_models(tmp_path):
    (first := trained()).save(tmp_path / "trained.keras")
    expected, rows = {}, {}
    for name, network, x in preprocessed():
        model, rows[name] = untrained(network), x
        expected[name] = model.draws(x, 2, seed=0).numpy()
        model.save(tmp_path / f"{name}.keras")
    modules = {name: getattr(kind, "__module__", "") for name, kind in vars(layers).items()}
    of_keras = {name for name, module in modules.items() if "preprocessing" in module}
    assert of_keras <= expected.keys() | (UNLOADABLE if IS_OLDER_KERAS else set())
    (tmp_path / "rows").write_bytes(pickle.dumps(rows))
    code = """
        import pathlib, sys
        from tests.saving.test_new_process import answers_from
        answers_from(pathlib.Path(sys.argv[1]))
    """
    run_python(code, tmp_path)
    answers = pickle.loads((tmp_path / "answers").read_bytes())
    for source in ("seed", "file"):
        assert_same(answers.pop(source), first.predict(X, verbose=0), 0, 0)
    assert_same(answers, expected)
