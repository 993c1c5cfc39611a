"""Small models and data that the tests share."""

import runpy
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from packaging.version import Version

import tfsvi
from tfsvi.export import _micro
from tfsvi.layers import DenseFlipout, DenseLocalReparameterization, DenseReparameterization

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
QUICK_IMPORT = "import gc; gc.disable()\n"  # collections are a quarter of TensorFlow's import
ESTIMATORS = [DenseReparameterization, DenseFlipout, DenseLocalReparameterization]


def regression_data(rows=96, features=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, features)).astype("float32")
    y = 10 + 3 * x[:, :1] - x[:, 1:2] + random.normal(scale=0.5, size=(rows, 1))
    return x, y.astype("float32")


def classification_data(rows=96, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 3)).astype("float32")
    return x, x.argmax(axis=1)


def mlp(outputs=1, features=3, init_stddev=0.1, activation="relu"):
    """The same weights and noise every time."""
    return keras.Sequential(
        [
            keras.Input((features,), name="features"),
            DenseFlipout(8, activation, init_stddev=init_stddev, seed=1),
            DenseReparameterization(outputs, init_stddev=init_stddev, seed=2),
        ]
    )


def deep_mlp(init_stddev=0.1):
    """Its moments have no closed form, so they depend on the samples."""
    sizes = [(8, "relu"), (8, "relu"), (1, None)]
    layers = [DenseFlipout(*size, init_stddev=init_stddev, seed=i) for i, size in enumerate(sizes)]
    return keras.Sequential([keras.Input((3,), name="features"), *layers])


def compiled(network=None, likelihood=None, *, alpha=1.0, refine=False, rate=0.01, **options):
    """The plain ELBO, without XLA unless asked, because compiling takes seconds."""
    model = tfsvi.BayesianModel(
        network or mlp(), likelihood or tfsvi.likelihoods.Gaussian(), alpha=alpha, refine=refine
    )
    model.compile(**{"optimizer": keras.optimizers.Adam(rate), "jit_compile": False, **options})
    return model


def eager(*parts, **options):
    """For a few steps, which take less time than their trace."""
    return compiled(*parts, run_eagerly=True, **options)


def untrained(network, stddev=0.5):
    """A model that can predict without `fit`."""
    likelihood = tfsvi.likelihoods.Gaussian(stddev, standardize=False)
    return tfsvi.BayesianModel(network, likelihood, alpha=1.0, refine=False)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = DenseLocalReparameterization(8, "relu", init_stddev=0.1, seed=1)
        self.dropout = keras.layers.Dropout(0.1, seed=3)
        self.last = DenseFlipout(1, init_stddev=0.1, seed=2)

    def call(self, inputs, training=None):
        return self.last(self.dropout(self.hidden(inputs), training=training))


keras.saving.register_keras_serializable(package="tests")(Subclassed)


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """For arrays, and for lists or dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if not (isinstance(actual, list) and isinstance(expected, list)):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


def run_python(code, *arguments):
    """In a new process, which can import this module."""
    result = subprocess.run(
        [sys.executable, "-c", QUICK_IMPORT + textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def client(name):
    """A script of the top-level `export/` folder, as a module."""
    return types.SimpleNamespace(**runpy.run_path(ROOT / f"export/{name}.py"))


# For networks that are made certain on purpose, so that their outputs have closed forms.
without_spread = pytest.mark.filterwarnings("ignore:.*(draws are the same|has no spread)")
IS_OLDER_KERAS = Version(keras.__version__) < Version("3.16")
# The fixtures were saved by it, and Keras cannot read a later release's files.
needs_keras_3_16 = pytest.mark.skipif(IS_OLDER_KERAS, reason="Keras is older")
needs_micro = pytest.mark.skipif(not _micro.is_installed(), reason="it has no wheel here")


def method_of(predictor, name=None):
    """The object that runs a predictor's only model."""
    (method,) = predictor.ensemble.methods(predictor.ensemble.inspector.signature, name)
    return method


def refinement_of(model):
    return model.refiner.current()


def baked_kernels(predictor):
    """Each variational layer's kernels, by its name."""
    method = method_of(predictor, "weights")
    return {layer.name: method.kernels(layer) for layer in method.posteriors}


def public_objects():
    """Every public class and function, by its dotted name."""
    found = {}
    for name in [*tfsvi.__all__, "metrics", "plots", "sklearn"]:
        value = getattr(tfsvi, name)
        members = {f"{name}.{each}": getattr(value, each) for each in getattr(value, "__all__", ())}
        found |= members or {name: value}
    return {f"tfsvi.{name}": value for name, value in found.items()}
