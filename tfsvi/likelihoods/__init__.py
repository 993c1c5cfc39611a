"""How targets arise from a network's outputs."""

from tfsvi.likelihoods._base import Likelihood
from tfsvi.likelihoods._classification import Bernoulli, Categorical
from tfsvi.likelihoods._constant_noise import Gaussian, SquaredError, StudentT
from tfsvi.likelihoods._varying_noise import HeteroscedasticGaussian, HeteroscedasticStudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "HeteroscedasticGaussian",
    "HeteroscedasticStudentT",
    "Likelihood",
    "SquaredError",
    "StudentT",
]
