import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tfsvi._utils.noise import Noise, _to_normal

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
    signs = np.hstack(Noise.from_seed((1, 2)).signs_for_rows(COUNT, [2, 2]))
    assert set(np.unique(signs)) == {-1, 1}
    assert np.abs(signs.mean(axis=0)).max() < LIMIT
    assert np.abs(np.corrcoef(signs.T) - np.eye(4)).max() < LIMIT


def test_a_row_gets_the_same_noise_in_any_batch():
    whole = Noise.from_seed((1, 2)).normal_for_rows(10, 3)
    part = Noise.from_seed((1, 2), first_row=6).normal_for_rows(4, 3)
    np.testing.assert_array_equal(part, whole[6:])


@pytest.mark.slow
def test_xla_gives_the_same_values():
    def draw(seed):
        return Noise.from_seed(seed).normal_for_rows(100, 7)

    seed = tf.constant([3, 4])
    np.testing.assert_allclose(tf.function(draw, jit_compile=True)(seed), draw(seed), atol=1e-5)


@pytest.mark.parametrize("lag", [(1, 0), (0, 1), (1, 1), (1, -1), (32, 0)])
def test_a_matrix_has_no_pattern_across_its_rows_and_columns(lag):
    values = Noise.from_seed((5, 6)).normal_for_rows(COUNT // 50, 50).numpy()
    for power in (1, 2):
        pair = [each.ravel() ** power for each in (values, np.roll(values, lag, (0, 1)))]
        assert abs(np.corrcoef(pair)[0, 1]) < LIMIT


def test_a_column_of_signs_is_uncorrelated_across_rows_and_steps():
    now, later = (Noise.from_seed((1, step)).signs_for_rows(COUNT, [64])[0] for step in (2, 3))
    for other in (np.roll(now, 1, axis=0), later):
        assert np.abs(np.mean(now * other, axis=0)).max() < LIMIT


def test_bits_become_their_normal_quantiles():
    cells = np.unique(np.geomspace(1, 2**22, 1000).astype("uint32")) - 1
    cells = np.concatenate([cells, 2**23 - 1 - cells])
    exact = stats.norm.ppf((cells + 0.5) / 2**23)
    np.testing.assert_allclose(_to_normal(tf.constant(cells << 9)), exact, rtol=1e-5)
