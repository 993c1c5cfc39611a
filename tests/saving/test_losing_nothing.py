"""Saving, exporting and predicting lose nothing, and change nothing."""

import copy
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from tests.helpers import (
    IS_OLDER_KERAS,
    Subclassed,
    assert_same,
    eager,
    mlp,
    regression_data,
    run_python,
    untrained,
)
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout, Variational

pytestmark = pytest.mark.slow

X, Y = regression_data(24)
RANDOM = np.random.default_rng(0)
WORDS, NUMBERS = np.array(["a", "b", "c d", "é", "a", "b"]), np.array([3, 7, 5, 3, 9, 7])
AWKWARD = np.array(["a\nb", "a\nb", "a\nb", "c\u2028", "c\u2028", ""])
IMAGES = RANDOM.uniform(0, 255, (6, 8, 8, 3)).astype("float32")
SOUND = RANDOM.normal(size=(6, 64)).astype("float32")


def served_mean(folder):
    loaded = tf.saved_model.load(folder)
    return loaded.signatures["serving_default"](features=tf.constant(X))["mean"]


def test_an_export_replaces_a_saved_models_files_and_no_others(tmp_path):
    export.saved_model(Predictor(untrained(mlp(2))), tmp_path, warmup=True)
    theirs = ["notes.txt", "assets.extra/labels.txt", "assets/map.txt", "variables/old.txt"]
    for name in theirs:
        (tmp_path / name).write_text(name)
    untrained(mlp()).save(tmp_path / "model.keras")
    predictor = Predictor(keras.saving.load_model(tmp_path / "model.keras"))
    export.saved_model(predictor, tmp_path)
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert (tmp_path / "model.keras").is_file()
    assert_same(served_mean(tmp_path), predictor(X)["mean"])
    warmup = tmp_path / "assets.extra/tf_serving_warmup_requests"
    assert not warmup.exists()  # it was the old model's
    warmup.write_text("by hand")
    export.saved_model(predictor, tmp_path)
    assert warmup.read_text() == "by hand"
    assert not list(tmp_path.glob(".*"))


def test_what_a_killed_export_leaves_goes_with_the_next_and_a_living_ones_stays(tmp_path):
    code = """
        import os, pathlib, sys, tfsvi
        from tests.helpers import mlp, untrained
        pathlib.Path.replace = lambda *_: os._exit(0)
        tfsvi.export.saved_model(tfsvi.Predictor(untrained(mlp())), sys.argv[1])
    """
    run_python(code, tmp_path / "1")
    assert [each.name[:7] for each in tmp_path.iterdir()] == [".tfsvi-"]

    class ExportsMeanwhile(layers.Identity):
        def save_own_variables(self, store):
            export.saved_model(Predictor(untrained(mlp())), tmp_path / "2")

    untrained(keras.Sequential([keras.Input((3,)), ExportsMeanwhile(), mlp()])).save(
        tmp_path / "a.keras"
    )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["2", "a.keras"]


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


def test_every_preprocessing_layer_loads_in_a_new_process(tmp_path):
    expected, rows = {}, {}
    for name, network, x in preprocessed():
        model, rows[name] = untrained(network), x
        expected[name] = model.draws(x, 2, seed=0).numpy()
        model.save(tmp_path / f"{name}.keras")
    of_keras = [
        name
        for name, kind in vars(layers).items()
        if "preprocessing" in getattr(kind, "__module__", "")
    ]
    assert set(of_keras) <= expected.keys() | (UNLOADABLE if IS_OLDER_KERAS else set())
    (tmp_path / "rows").write_bytes(pickle.dumps(rows))
    code = """
        import json, keras, pathlib, pickle, sys, integration.test_losing_nothing
        folder = pathlib.Path(sys.argv[1])
        answers = {}
        for name, x in pickle.loads((folder / "rows").read_bytes()).items():
            model = keras.saving.load_model(folder / f"{name}.keras")
            answers[name] = model.draws(x, 2, seed=0).numpy().tolist()
        print(json.dumps(answers))
    """
    assert_same(json.loads(run_python(code, tmp_path)), expected)


def test_threads_share_a_predictor_and_never_change_the_model():
    (scale,), _ = adapted(layers.Normalization(), X)
    seen = set()

    class Watcher(layers.Identity):
        def call(self, inputs):
            seen.add((id(scale.mean), mixed.dtype_policy.name))
            return inputs

    mixed = layers.Dense(3, dtype="mixed_bfloat16")
    model = untrained(keras.Sequential([keras.Input((3,)), scale, Watcher(), mixed, mlp()]))
    expected, predictor = Predictor(model).draws(X), Predictor(model)
    scale.adapt(5 * X + 1)
    live, interval = model.predict(X, verbose=0), sys.getswitchinterval()
    seen.clear()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            jobs = [
                pool.submit(call, X)
                for call in [predictor.draws, predictor.predict, model.draws] * 8
            ]
            results = [job.result() for job in jobs]
    finally:
        sys.setswitchinterval(interval)
    assert seen == {(id(scale.mean), "mixed_bfloat16")}
    assert_same(results[::3], [expected] * 8)
    assert_same(model.predict(X, verbose=0), live, 0, 0)


def test_adapting_a_layer_again_does_not_reach_a_predictor():
    (lookup,), _ = adapted(layers.IntegerLookup(), NUMBERS)
    first = keras.Input((), dtype="int64")
    model = untrained(keras.Model(first, DenseFlipout(1)(layers.Embedding(9, 2)(lookup(first)))))
    before, predictor = model.predict(NUMBERS, verbose=0), Predictor(model)
    lookup.adapt(NUMBERS + 2)
    assert_same(predictor.predict(NUMBERS), before)
    assert_same(pickle.loads(pickle.dumps(predictor)).predict(NUMBERS), before)


def recurrent():
    body = [layers.Reshape((3, 1)), Variational(layers.SimpleRNN(2)), DenseFlipout(1)]
    return keras.Sequential([keras.Input((3,)), *adapted(layers.Normalization(), X)[0], *body])


@pytest.mark.parametrize("make", [mlp, Subclassed, recurrent])
def test_a_pickled_or_copied_predictor_gives_the_same_answers(make):
    models, frame = [eager(make()), eager(make())], pd.DataFrame(X, columns=list("abc"))
    for model in models:
        model.train_on_batch(frame, Y, num_examples=24)
    predictor = Predictor(models, samples=4, seed=3).calibrate(X, Y)
    models[0].set_weights([each + 1 for each in models[0].get_weights()])
    for other in (pickle.loads(pickle.dumps(predictor)), copy.deepcopy(predictor)):
        assert_same(other.predict(frame[list("cab")]), predictor.predict(X), 0, 0)
        assert (other.samples, other.seed, other.level) == (4, 3, 0.9)
