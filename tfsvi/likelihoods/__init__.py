"""How targets arise from a network's outputs."""

from tfsvi.likelihoods._amounts import Gamma, LogNormal
from tfsvi.likelihoods._base import Likelihood
from tfsvi.likelihoods._censored import Censored
from tfsvi.likelihoods._classification import Bernoulli, Categorical
from tfsvi.likelihoods._constant_noise import Gaussian, SquaredError, StudentT
from tfsvi.likelihoods._correlated import CorrelatedGaussian
from tfsvi.likelihoods._counts import NegativeBinomial, Poisson
from tfsvi.likelihoods._mixture import GaussianMixture
from tfsvi.likelihoods._varying_noise import HeteroscedasticGaussian, HeteroscedasticStudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Censored",
    "CorrelatedGaussian",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "HeteroscedasticGaussian",
    "HeteroscedasticStudentT",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Poisson",
    "SquaredError",
    "StudentT",
]
