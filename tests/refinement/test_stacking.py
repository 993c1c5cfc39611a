import numpy as np

from tests.helpers import assert_same
from tfsvi._refinement.fitting.stacking import Prior, most_probable

TARGETS = np.random.default_rng(0).normal(size=(60, 2))


def test_the_most_probable_parameters_are_those_of_a_conjugate_model():
    def log_likelihood(first, second):
        return -np.sum((TARGETS - first) ** 2, axis=0) / 2 - (second - 5) ** 2 / 2

    found = most_probable(log_likelihood, [Prior(1, 0.2, -9, 9), Prior(0, 1, 0, 2)], 2)
    assert_same(found, np.array([(TARGETS.sum(axis=0) + 25) / 85, [2, 2]]), atol=1e-3)
