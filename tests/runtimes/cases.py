"""The predictors that every runtime must reproduce: small networks, trained on real tables."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_diabetes, load_wine

import tfsvi
from tfsvi.likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian


@dataclasses.dataclass
class Case:
    likelihood: type
    hidden: tuple[tuple[int, str], ...] = ((50, "relu"),)
    skips: bool = False  # around each hidden layer but the first
    calibrated: bool = False
    is_default: bool = False  # steered and refined, and else trained on the plain ELBO
    predictor: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `Predictor`
    rtol: float = 1e-4
    atol: float = 1e-6


DEEP = ((16, "relu"), (16, "relu"))
LOCAL = {"method": "local"}
CASES = {
    "gaussian": Case(Gaussian),
    "heteroscedastic": Case(HeteroscedasticGaussian),
    "calibrated": Case(HeteroscedasticGaussian, calibrated=True),
    "categorical": Case(Categorical),
    "prediction_set": Case(Categorical, calibrated=True),
    "bernoulli": Case(Bernoulli),
    "weights": Case(Gaussian, predictor={"method": "weights"}),
    "moments": Case(Gaussian, DEEP, predictor={"method": "moments"}),
    "deep": Case(Gaussian, DEEP, predictor=LOCAL),
    "deep_heteroscedastic": Case(HeteroscedasticGaussian, DEEP),
    "skips": Case(Gaussian, DEEP, skips=True, predictor=LOCAL),
    "deep_tanh": Case(Gaussian, ((16, "tanh"), (16, "tanh"))),
    # A refinement's sums cancel, so each runtime rounds them in its own way.
    "refined": Case(HeteroscedasticGaussian, is_default=True, rtol=1e-3, atol=1e-3),
    "refined_categorical": Case(Categorical, is_default=True, atol=1e-3),
}


@functools.cache
def trained(likelihood, hidden, skips, is_default=False):
    """The model, and 64 rows that it has not seen, with their targets."""
    is_regression = likelihood in (Gaussian, HeteroscedasticGaussian)
    x, y = (
        load_diabetes(return_X_y=True, scaled=False)
        if is_regression
        else load_wine(return_X_y=True)
    )
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order, :8].astype("float32"), (y == 1 if likelihood is Bernoulli else y)[order]
    keras.utils.set_random_seed(0)
    scale = keras.layers.Normalization()
    scale.adapt(x[64:])
    inputs = keras.Input((8,), name="features")
    values = scale(inputs)
    for index, layer in enumerate(hidden):
        branch = tfsvi.layers.DenseFlipout(*layer)(values)
        values = values + branch if skips and index else branch
    last = tfsvi.layers.DenseFlipout(
        {HeteroscedasticGaussian: 2, Categorical: 3}.get(likelihood, 1)
    )
    options = {} if is_default else {"alpha": 1.0, "refine": False}
    model = tfsvi.BayesianModel(keras.Model(inputs, last(values)), likelihood(), **options)
    model.compile(optimizer=keras.optimizers.Adam(0.01), jit_compile=False)
    model.fit(x[64:], y[64:], epochs=60, verbose=0)
    return model, x[:64], y[:64]


@functools.cache
def predictor_and_rows(name):
    case = CASES[name]
    model, x, y = trained(case.likelihood, case.hidden, case.skips, case.is_default)
    predictor = tfsvi.Predictor(model, **{"samples": 16, **case.predictor})
    return (predictor.calibrate(x, y) if case.calibrated else predictor), x


@functools.cache
def tflite_report(name, folder, batch_size=None):
    predictor, x = predictor_and_rows(name)
    path = folder / f"{name}-{batch_size}.tflite"
    return tfsvi.export.tflite(predictor, path, batch_size=batch_size, sample_inputs=x)


def tflite_file(*arguments):
    return tflite_report(*arguments).path
