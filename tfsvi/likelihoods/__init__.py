"""How targets arise from a network's outputs. For one of your own, subclass `Likelihood`."""

# A new built-in likelihood is a registered class in the file of its kind. Import and list it
# below, and add it to `docs/reference.md` and to `tests/likelihoods/test_families.py`.
# Its base gives it all but its distribution:
#   LocationScale (_regression.py)    real values, as a location plus scaled noise
#   Standardized (_standardized.py)   other real values, which the network sees standardised
#   LogLink (_log_link.py)            counts and amounts, whose log mean the network gives
#   Wrapper (_base.py)                a likelihood that is made of another
#   BuiltIn (_base.py)                anything else
# For quantiles in a TFLite file, also give a new TFP family its function in `_heads/cdf.py`.
# Limit a link that saturates, as `LogLink` does, or the variance is 0 far from the data.

from tfsvi.likelihoods._amounts import Gamma, LogNormal
from tfsvi.likelihoods._base import Likelihood
from tfsvi.likelihoods._censored import Censored
from tfsvi.likelihoods._classification import Bernoulli, Categorical
from tfsvi.likelihoods._constant_noise import Gaussian, SquaredError, StudentT
from tfsvi.likelihoods._correlated import CorrelatedGaussian
from tfsvi.likelihoods._counts import NegativeBinomial, Poisson
from tfsvi.likelihoods._fractions import Beta
from tfsvi.likelihoods._hurdle import Hurdle
from tfsvi.likelihoods._mixture import GaussianMixture
from tfsvi.likelihoods._varying_noise import HeteroscedasticGaussian, HeteroscedasticStudentT

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Censored",
    "CorrelatedGaussian",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "HeteroscedasticGaussian",
    "HeteroscedasticStudentT",
    "Hurdle",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Poisson",
    "SquaredError",
    "StudentT",
]
