"""The quick regression that a model's skill is compared with."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.helpers import regression_data
from tfsvi._diagnostics.skill import Targets, reference_skill

X, _ = regression_data(100)


def test_the_reference_equals_refitting_without_each_row():
    x, y = np.float64(X[:40]), np.sin(np.float64(X[:40, :2]))
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    distances = cdist(z, z, "sqeuclidean")
    kernel = np.exp(-distances / (2 * distances.mean()))

    def squared_error(ridge):
        total = 0
        for row in range(40):
            rest = np.arange(40) != row  # the last coefficient is an intercept with no prior
            system = np.pad(kernel[rest][:, rest] + ridge * np.eye(39), (0, 1), constant_values=1)
            system[-1, -1] = 0
            fit = np.linalg.solve(system, np.pad(y[rest], [(0, 1), (0, 0)]))
            total += np.sum((np.append(kernel[row, rest], 1) @ fit - y[row]) ** 2)
        return total

    best = min(map(squared_error, np.geomspace(1e-6, 1e2, 17)))
    expected = 1 - np.sqrt(best / squared_error(1e12))
    assert reference_skill([x], Targets(y, np.ones_like(y))) == pytest.approx(expected)


@pytest.mark.slow
def test_the_reference_finds_nothing_in_noise():
    random = np.random.default_rng(0)
    for rows in [10, 30, 100] * 50:
        x, y = random.normal(size=(rows, 3)), random.standard_t(3, size=(rows, 1))
        assert reference_skill([x], Targets(y, np.ones_like(y))) == 0


def test_the_reference_finds_nothing_in_copies_of_noise_but_learns_a_few_patterns():
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(50, width)).repeat(3, axis=0) for width in (20, 1))
    assert reference_skill([x], Targets(y, np.ones_like(y))) == 0
    bits = random.integers(2, size=(150, 2))
    assert reference_skill([bits], Targets(bits[:, :1] ^ bits[:, 1:], np.ones_like(y))) > 0.99


def test_the_reference_finds_a_faint_signal_in_few_rows():
    random, found = np.random.default_rng(0), []
    for _ in range(50):
        x = random.normal(size=(20, 3))
        y = x[:, :1] + 0.6 * random.normal(size=(20, 1))
        found.append(reference_skill([x], Targets(y, np.ones_like(y))))
    assert np.mean(np.array(found) > 0) > 0.85
