import numpy as np
import pytest

from tests.helpers import assert_same
from tfsvi._utils.columns import principal_axes


@pytest.mark.parametrize(("width", "count"), [(40, 3), (40, 40), (300, 3)])
@pytest.mark.parametrize(("differing", "is_lone"), [(1, True), (4, True), (5, False)])
def test_principal_axes_are_the_covariances_without_a_lone_columns_correlations(
    width, count, differing, is_lone
):
    random = np.random.default_rng(0)
    x = (
        random.normal(size=(200, width)) * 0.5 ** np.arange(width)
        + random.normal(size=(200, 1)) / 9
    )
    x[:, 1] = 7 + 5 * (np.arange(200) < differing)
    covariance = np.cov(x.T, bias=True)
    if is_lone:
        others = np.arange(width) != 1
        covariance[1, others] = covariance[others, 1] = 0
    variances, axes = principal_axes(x - x.mean(axis=0), count)
    assert_same(variances, np.linalg.eigvalsh(covariance)[::-1][:count])
    assert_same(covariance @ axes, axes * variances, atol=1e-4)


def test_the_quick_principal_axes_are_the_exact_ones():
    x = np.random.default_rng(0).normal(size=(300, 400)) * 0.7 ** np.arange(400)
    variances, axes = principal_axes(x, 4)
    _, singular, rows = np.linalg.svd(x, full_matrices=False)
    assert_same(variances, singular[:4] ** 2 / 300, rtol=1e-3)
    assert_same(np.abs(rows[:4] @ axes), np.eye(4), atol=0.01)


@pytest.mark.parametrize("width", [30, 300])
def test_the_axes_keep_their_signs_whatever_the_order_of_the_rows(width):
    x = np.random.default_rng(0).normal(size=(50, width)) * 0.8 ** np.arange(width)
    assert_same([*principal_axes(x, 5)], [*principal_axes(-x[::-1], 5)])


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_singular_matrix_has_the_same_orthonormal_axes_every_time(rank):
    random = np.random.default_rng(0)
    x = random.normal(size=(20, rank)) @ random.normal(size=(rank, 400))
    variances, axes = principal_axes(x, 10)
    assert_same(variances.sum(), np.sum(x**2) / 20)
    assert_same(axes.T @ axes, np.eye(10))
    assert_same(principal_axes(x, 10)[1], axes, 0, 0)
