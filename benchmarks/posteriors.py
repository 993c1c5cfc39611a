"""Posteriors trained on real data, for the benchmarks of exported files."""

from pathlib import Path

import keras
import numpy as np
from sklearn import datasets

import tfsvi

BUNDLED = {
    "diabetes": datasets.load_diabetes,
    "breast cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
}


def uci_tables(folder):
    """(x, y) by name, from `NAME/data/data.txt` and its lists of feature and target columns."""
    tables = {}
    for file in sorted(Path(folder).glob("*/data/data.txt")):
        table = np.loadtxt(file)
        features, target = (
            np.loadtxt(file.with_name(f"index_{part}.txt"), int) for part in ("features", "target")
        )
        tables[file.parent.parent.name] = table[:, features], table[:, target]
    return tables


def split(x, y):
    """Three quarters to train on, and the rest."""
    order = np.random.default_rng(0).permutation(len(x))
    parts = np.split(order, [3 * len(x) // 4])
    return [(x[rows].astype("float32"), y[rows]) for rows in parts]


def trained(x, y, hidden, activation="relu", *, skips=False, steps=6000, alpha=1.0, normalize=True):
    """A classifier if `y` holds integers, else a regressor."""
    keras.utils.set_random_seed(0)
    is_classifier = y.dtype.kind == "i"
    inputs = values = keras.Input(x.shape[1:])
    if normalize:
        spread = np.where(x.std(axis=0) > 1e-6, x.std(axis=0), 1.0)
        values = keras.layers.Normalization(mean=x.mean(axis=0), variance=spread**2)(values)
    dense = tfsvi.layers.DenseLocalReparameterization
    for index, units in enumerate(hidden):
        branch = dense(units, activation, init_stddev=0.0025)(values)
        values = values + branch if skips and index else branch
    outputs = dense(int(y.max()) + 1 if is_classifier else 1, init_stddev=0.0025)(values)
    likelihood = tfsvi.likelihoods.Categorical() if is_classifier else tfsvi.likelihoods.Gaussian()
    schedules = keras.optimizers.schedules
    warm_up = schedules.PolynomialDecay(0.0, int(0.3 * steps), end_learning_rate=alpha)
    model = tfsvi.BayesianModel(
        keras.Model(inputs, outputs), likelihood, alpha=warm_up, refine=False
    )
    model.compile(keras.optimizers.Adam(schedules.CosineDecay(0.01, steps), clipnorm=10.0))
    model.fit(x, y, batch_size=64, steps_per_epoch=steps, verbose=0)
    return model


def score(outputs, y):
    """Shows that a posterior has learned, and has not fallen back to its prior."""
    if "probabilities" in outputs:
        return f"accuracy {np.mean(outputs['probabilities'].argmax(axis=1) == y):.2f}"
    return f"R² {1 - np.mean((outputs['mean'][:, 0] - y) ** 2) / y.var():.2f}"
