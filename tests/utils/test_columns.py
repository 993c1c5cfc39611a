import numpy as np
import pytest

from tests.helpers import assert_same
from tfsvi._utils.columns import principal_axes


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize(("differing", "is_lone"), [(1, True), (4, True), (5, False)])
def test_principal_axes_are_the_covariances_without_a_lone_columns_correlations(
    count, differing, is_lone
):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 40)) * 0.5 ** np.arange(40) + random.normal(size=(200, 1)) / 9
    x[:, 1] = 7 + 5 * (np.arange(200) < differing)
    covariance = np.cov(x.T, bias=True)
    if is_lone:
        others = np.arange(40) != 1
        covariance[1, others] = covariance[others, 1] = 0
    variances, axes = principal_axes(x - x.mean(axis=0), count)
    assert_same(variances, np.linalg.eigvalsh(covariance)[::-1][:count])
    assert_same(covariance @ axes, axes * variances, atol=1e-4)
