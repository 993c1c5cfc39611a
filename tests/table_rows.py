"""One table of rows and expected answers, for the estimator, every client and the page."""

import functools

import numpy as np
import pandas as pd

from tfsvi.sklearn import BayesianRegressor

ROW = {
    "rooms": "2",
    "postcode": "90210",
    "town": "Oslo",
    "floor": 10,
    "at": "2023-05-31 14:00",
    "self": 0.0,
    "income": 2e7,
}
# A column, a cell as someone may send it, and the clean value whose answer it must get.
CELLS = [
    ("rooms", 1, "1"),
    ("rooms", 1.0, "1"),
    ("rooms", "3+", "3+"),
    ("rooms", 0, "unseen"),
    ("postcode", 1234, "01234"),
    ("postcode", "1234", "01234"),
    ("town", " TROMSØ ", "Tromsø"),
    ("town", None, ""),
    ("town", float("nan"), ""),
    ("floor", "70", 70),
    ("at", "20230531", "2023-05-31"),
    ("at", 20230531, "2023-05-31"),
    ("at", "2023-05-31T04:00:00Z", "2023-05-31 06:00"),
    ("at", "2023-01-31T04:00:00Z", "2023-01-31 05:00"),
    ("at", "2023-05-31T23:00:00-05:00", "2023-06-01 06:00"),
    ("at", None, ""),
    ("self", True, 1.0),
    ("self", "true", 1.0),
    ("income", None, np.nan),
    ("income", "", np.nan),
    ("income", "1.5e7", 1.5e7),
    ("income", 30_000_001, 3e7),
]
SENT, CLEAN = ([ROW | {cell[0]: cell[side]} for cell in CELLS] for side in (1, 2))
COLUMNS = {name: [row[name] for row in SENT] for name in ROW}


@functools.cache
def regressor():
    """Each column moves its target by many times the noise."""
    random, rows = np.random.default_rng(0), 900
    hours = pd.to_timedelta(random.integers(365 * 24, size=rows), "h")
    frame = pd.DataFrame(
        {
            "rooms": random.choice(["1", "2", "3+"], rows, p=[0.5, 0.3, 0.2]),
            "postcode": random.choice(["01234", "90210"], rows),
            "town": random.choice(["Oslo", "Tromsø", None], rows),
            "floor": pd.Categorical(random.choice([10, 70], rows)),
            "at": pd.Timestamp("2023-01-01", tz="Europe/Oslo") + hours,
            "self": random.random(rows) < 0.5,
            "income": np.where(np.arange(rows) % 9, random.uniform(1e7, 4e7, rows), np.nan),
        }
    )
    y = sum(pd.factorize(frame[name])[0] for name in ("rooms", "postcode", "town", "floor", "self"))
    y = y + 4 * np.cos(frame["at"].dt.hour * np.pi / 12) + frame["income"].fillna(0) / 1e7
    estimator = BayesianRegressor(random_state=0, steps=1500, rank=64)
    return estimator.fit(frame, y + random.normal(0, 0.2, rows))


def assert_expected(means, deviations):
    mean, stddev = regressor().predict(pd.DataFrame(CLEAN), return_std=True)
    np.testing.assert_array_less(np.abs(np.ravel(means) - mean), 0.02 * stddev)
    np.testing.assert_allclose(np.ravel(deviations), stddev, rtol=0.01)
