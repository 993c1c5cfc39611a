import numpy as np
import pandas as pd
import pytest

from tests.helpers import mlp, untrained
from tests.training.fits import _without_grappler, reusable  # noqa: F401
from tfsvi import BayesianModel, Predictor
from tfsvi.likelihoods import Categorical
from tfsvi.sklearn import BayesianRegressor


@pytest.fixture(scope="session")
def regressor():
    return Predictor(untrained(mlp(2, init_stddev=0.3), [0.5, 2]), samples=20, method="weights")


@pytest.fixture(scope="session")
def classifier():
    return Predictor(BayesianModel(mlp(3, init_stddev=0.3), Categorical()))


@pytest.fixture(scope="session")
def houses():
    """A raw table, its targets and an estimator. `size` drives the mean, and `age` the noise."""
    random, rows = np.random.default_rng(0), 800
    frame = pd.DataFrame(
        {
            "size": random.normal(size=rows),
            "age": random.uniform(-1, 1, rows),
            "town": random.choice(["Oslo", "Bergen", None], rows),
            "zip": pd.Categorical(random.choice(["90210", "01230"], rows)),
            "sold": pd.Timestamp("2023-01-10") + pd.to_timedelta(random.integers(0, 99, rows), "D"),
            "rooms": random.integers(1, 6, rows),
            "rent/year": np.where(random.random(rows) < 0.2, np.nan, random.uniform(1, 9, rows)),
        }
    )
    y = 3 * frame["size"] + 2 * (frame["town"] == "Oslo") + 0.4 * frame["rooms"]
    y += np.exp(frame["age"]) * random.normal(size=rows)
    return frame, y, BayesianRegressor(random_state=0, steps=1500, rank=64).fit(frame, y)
