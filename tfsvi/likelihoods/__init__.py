"""How targets arise from a network's outputs."""

from tfsvi.likelihoods._classification import Categorical
from tfsvi.likelihoods._regression import Gaussian, SquaredError

__all__ = ["Categorical", "Gaussian", "SquaredError"]
