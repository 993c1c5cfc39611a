import numpy as np
import pytest

from tests.refinement.models import X, Y, trained


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def model():
    """Refined on `X` and `Y`."""
    model = trained()
    model.refine(X, Y)
    return model
