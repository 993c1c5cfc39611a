"""Bayesian neural networks for Keras, trained by stochastic variational inference."""

from tfsvi import export, layers, likelihoods, priors
from tfsvi._conversion.from_tfp import from_tfp
from tfsvi._model import BayesianModel
from tfsvi._prediction.predictor import Predictor
from tfsvi.layers._base import kl_divergence

__all__ = [
    "BayesianModel",
    "Predictor",
    "export",
    "from_tfp",
    "kl_divergence",
    "layers",
    "likelihoods",
    "priors",
]
