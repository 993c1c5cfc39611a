"""Bayesian neural networks for Keras, trained by stochastic variational inference."""

import importlib
from types import ModuleType

from _tfsvi_light import __version__ as __version__
from tfsvi import export, layers, likelihoods, posteriors, priors, schedules
from tfsvi._conversion.bayesianize import bayesianize, mean_network
from tfsvi._conversion.from_tfp import from_tfp
from tfsvi._diagnostics.explanation import explain
from tfsvi._saving.migrations import table_layers as _table_layers  # noqa: F401 (saved models may hold these)
from tfsvi._saving.migrations.class_names import add_old_class_names as _add_old_class_names
from tfsvi._tables import ramps as _ramps  # noqa: F401
from tfsvi.layers._base import kl_divergence
from tfsvi.likelihoods import _for_tables  # noqa: F401
from tfsvi.model import BayesianModel
from tfsvi.online import OnlinePredictor
from tfsvi.predictor import Predictor

__all__ = [
    "BayesianModel",
    "OnlinePredictor",
    "Predictor",
    "bayesianize",
    "explain",
    "export",
    "from_tfp",
    "kl_divergence",
    "layers",
    "likelihoods",
    "mean_network",
    "posteriors",
    "priors",
    "schedules",
]

_add_old_class_names()


def __getattr__(name: str) -> ModuleType:
    """Imports the modules that are slow to load, or need an extra, on first use."""
    if name not in ("metrics", "plots", "sklearn"):
        raise AttributeError(f"module 'tfsvi' has no attribute {name!r}")
    try:
        return importlib.import_module(f"tfsvi.{name}")
    except ModuleNotFoundError as error:
        if name != "metrics":
            error.add_note(f"Install tfsvi with its `{name}` extra.")
        raise
