import pytest

from tests.helpers import mlp, untrained
from tests.training.fits import _without_grappler, reusable  # noqa: F401
from tfsvi import BayesianModel, Predictor
from tfsvi.likelihoods import Categorical


@pytest.fixture(scope="session")
def regressor():
    return Predictor(untrained(mlp(2, init_stddev=0.3), [0.5, 2]), samples=20, method="weights")


@pytest.fixture(scope="session")
def classifier():
    return Predictor(BayesianModel(mlp(3, init_stddev=0.3), Categorical()))
