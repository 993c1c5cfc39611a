"""The networks that several benchmarks train."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import tfsvi

SAMPLES = 32
PLAIN_ELBO = {"alpha": 1.0, "refine": False}  # the work that the peers do
IMAGE_BATCH, DROPOUT = 128, 0.2
KEPT = Path("output/networks")


def dense(widths, activation="relu", layer="DenseFlipout", jit_compile="auto", **options):
    """An untrained model, compiled with Adam. With several outputs it is a classifier."""
    keras.utils.set_random_seed(0)
    kind = getattr(tfsvi.layers, layer)
    hidden = [kind(units, activation) for units in widths[1:-1]]
    network = keras.Sequential([keras.Input(widths[:1]), *hidden, kind(widths[-1])])
    model = tfsvi.BayesianModel(network, _likelihood(widths[-1]), **options)
    model.compile("adam", jit_compile=jit_compile)
    return model


def on_table(
    x, y, hidden, activation="relu", *, skips=False, steps=6000, alpha=1.0, normalize=True
):
    """A trained, unrefined model. It is a classifier if `y` holds integers."""
    keras.utils.set_random_seed(0)
    outputs = int(y.max()) + 1 if y.dtype.kind == "i" else 1
    inputs = values = keras.Input(x.shape[1:])
    if normalize:
        spread = np.where(x.std(axis=0) > 1e-6, x.std(axis=0), 1.0)
        values = layers.Normalization(mean=x.mean(axis=0), variance=spread**2)(values)
    kind = tfsvi.layers.DenseLocalReparameterization
    for index, units in enumerate(hidden):
        branch = kind(units, activation, init_stddev=0.0025)(values)
        values = values + branch if skips and index else branch
    network = keras.Model(inputs, kind(outputs, init_stddev=0.0025)(values))
    schedules = keras.optimizers.schedules
    warm_up = schedules.PolynomialDecay(0.0, int(0.3 * steps), end_learning_rate=alpha)
    model = tfsvi.BayesianModel(network, _likelihood(outputs), alpha=warm_up, refine=False)
    model.compile(keras.optimizers.Adam(schedules.CosineDecay(0.01, steps), clipnorm=10.0))
    model.fit(x, y, batch_size=64, steps_per_epoch=steps, verbose=0)
    return model


def _likelihood(outputs):
    return tfsvi.likelihoods.Gaussian() if outputs == 1 else tfsvi.likelihoods.Categorical()


def goodness_of_fit(model, x, y):
    """A cell that shows that a posterior has learned, and has not fallen back to its prior."""
    outputs = model.predict(x, verbose=0)
    if "probabilities" in outputs:
        return f"accuracy {np.mean(outputs['probabilities'].argmax(axis=1) == y):.2f}"
    return f"R² {1 - np.mean((outputs['mean'][:, 0] - y) ** 2) / y.var():.2f}"


def fit_with_decay(model, x, y, rate, epochs, **options):
    """Trains a plain or a Bayesian model with Adam, whose rate falls to 0 along a cosine."""
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * -(-len(x) // IMAGE_BATCH))
    model.compile(keras.optimizers.Adam(schedule), steps_per_execution=32, **options)
    model.fit(x, y, IMAGE_BATCH, epochs, verbose=0)
    return model


def plain_classifier(images, epochs, *, rate=0.003, seed=0, start=None):
    """Two convolutions and two dense layers, trained from new weights or from `start`'s."""
    if start is None:
        keras.utils.set_random_seed(seed)
    network = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 5, 2, activation="relu"),
            layers.Conv2D(32, 3, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, "relu"),
            layers.Dropout(DROPOUT),
            layers.Dense(8, "softmax"),
        ]
    )
    if start is not None:
        network.set_weights(start.get_weights())
    loss = "sparse_categorical_crossentropy"
    return fit_with_decay(network, images.x, images.y, rate, epochs, loss=loss)


def image_classifiers(images, left_out, members=1):
    """Plain networks, and an unrefined model that is the first with a Bayesian last layer."""

    def converted():
        network = tfsvi.bayesianize(plain[0], verbose=False)
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Categorical(), refine=False)
        return fit_with_decay(model, images.x, images.y, rate=0.001, epochs=2)

    name = "without_{}_{}".format(*left_out)
    plain = [
        kept(f"{name}/{seed}", lambda seed=seed: plain_classifier(images, epochs=6, seed=seed))
        for seed in range(members)
    ]
    return plain, kept(f"{name}/converted", converted)


def kept(name, train):
    """The model that `train` gives. It is saved in `KEPT`, which is deleted to train anew."""
    file = KEPT / f"{name}.keras"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        train().save(file)
    return keras.saving.load_model(file)
