import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tfsvi._noise import Noise

COUNT = 100_000
LIMIT = 4 / np.sqrt(COUNT)  # four standard errors of a correlation


def normal(seed=(7, 0), stream=0):
    return Noise.from_seed(seed).stream(stream).normal(tf.TensorShape([COUNT])).numpy()


def test_values_are_standard_normal():
    values = normal()
    assert stats.kstest(values, "norm").pvalue > 0.01
    assert abs(stats.kurtosis(values)) < 4 * np.sqrt(24 / COUNT)


@pytest.mark.parametrize("other", [{"seed": (7, 1)}, {"seed": (8, 0)}, {"stream": 1}])
def test_steps_seeds_and_streams_are_uncorrelated(other):
    for power in (1, 2):
        assert abs(np.corrcoef(normal() ** power, normal(**other) ** power)[0, 1]) < LIMIT


@pytest.mark.parametrize("lag", [1, 2, 50, 256])
def test_neighbours_are_uncorrelated(lag):
    values = normal()
    assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < LIMIT


def test_signs_are_fair_and_uncorrelated():
    signs = Noise.from_seed((1, 2)).signs_for_rows(COUNT, 4).numpy()
    assert set(np.unique(signs)) == {-1, 1}
    assert np.abs(signs.mean(axis=0)).max() < LIMIT
    assert np.abs(np.corrcoef(signs.T) - np.eye(4)).max() < LIMIT


def test_a_row_gets_the_same_noise_in_any_batch():
    whole = Noise.from_seed((1, 2)).normal_for_rows(10, 3)
    part = Noise.from_seed((1, 2), first_row=6).normal_for_rows(4, 3)
    np.testing.assert_array_equal(part, whole[6:])


def test_xla_gives_the_same_values():
    def draw(seed):
        return Noise.from_seed(seed).normal_for_rows(100, 7)

    seed = tf.constant([3, 4])
    np.testing.assert_allclose(tf.function(draw, jit_compile=True)(seed), draw(seed), atol=1e-5)
