"""The network that a user would write for each task, with variational layers or with plain ones."""

import keras
from keras import layers

import tfsvi

STEPS, BATCH_SIZE = 5_000, 32
WIDTH, EMBEDDING_WIDTH = 64, 16


def bayesian(task):
    return _network(
        task, tfsvi.layers.DenseFlipout, tfsvi.layers.Conv2DFlipout, tfsvi.layers.Variational
    )


def plain(task):
    return _network(task, layers.Dense, layers.Conv2D, wrapped=lambda layer: layer)


def _network(task, dense, convolution, wrapped):
    if task.family == "embeddings":
        inputs = {name: keras.Input((1,), dtype="int32", name=name) for name in task.vocabulary}
        vectors = [
            wrapped(layers.Embedding(size, EMBEDDING_WIDTH))(inputs[name])
            for name, size in task.vocabulary.items()
        ]
        features = layers.Flatten()(layers.Concatenate()(vectors))
    else:
        inputs = keras.Input(task.x.shape[1:], dtype=task.x.dtype.name, name="features")
        if task.family == "text":
            vectors = layers.Embedding(task.vocabulary, EMBEDDING_WIDTH)(inputs)
            features = layers.GlobalAveragePooling1D()(vectors)
        elif task.family == "images":
            maps = convolution(8, 3, strides=2, padding="same", activation="relu")(inputs)
            maps = convolution(16, 3, strides=2, padding="same", activation="relu")(maps)
            features = layers.Flatten()(maps)
        else:
            features = dense(WIDTH, activation="relu")(inputs)
    hidden = dense(WIDTH, activation="relu")(features)
    return keras.Model(inputs, dense(task.classes or 1)(hidden))
