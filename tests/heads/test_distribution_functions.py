"""The cdfs that TFLite can run, and the supports, against SciPy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tensorflow_probability import distributions as tfd

from tests.helpers import assert_same
from tfsvi._heads.cdf import cdf
from tfsvi._heads.support import Support

SHAPES = np.float32([0.1, 0.5, 1, 3, 30, 1e4])


RATES = np.float32([0.01, 0.3, 1, 3, 30, 1e6])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tfd.Normal(RATES, RATES), stats.norm(RATES, RATES)),
        (tfd.LogNormal(0.0, SHAPES[:4]), stats.lognorm(SHAPES[:4])),
        (tfd.StudentT(SHAPES + 2, 1.0, 2.0), stats.t(SHAPES + 2.0, 1, 2)),
        (tfd.Gamma(SHAPES, 2.0), stats.gamma(SHAPES, scale=0.5)),
        (tfd.Beta(SHAPES[:, None], SHAPES[2:]), stats.beta(SHAPES[:, None], SHAPES[2:])),
        (tfd.Poisson(RATES), stats.poisson(RATES)),
        (
            tfd.NegativeBinomial(SHAPES[:, None], np.log(RATES / SHAPES[:, None])),
            stats.nbinom(SHAPES[:, None], 1 / (1 + np.float64(RATES) / SHAPES[:, None])),
        ),
        (tfd.Geometric(probs=0.2), stats.geom(0.2, loc=-1)),
    ],
)
def test_the_portable_distribution_functions(ours, theirs):
    y = np.float32(theirs.ppf(np.linspace(0.005, 0.999, 50)[:, None, None]))
    found = cdf(ours, tf.constant(y + Support.of(ours).is_discrete))
    assert_same(found, theirs.cdf(np.float64(y)), atol=4e-4)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (tfd.Laplace([0.0, 1], 1.0), Support()),
        (tfd.Uniform([0.0, 1], 3.0), Support()),
        (tfd.Gamma([1.0, 2], 1.0), Support(0, is_open=True)),
        (tfd.Exponential([1.0, 2]), Support(0)),
        (tfd.Beta([1.0, 2], 1.0), Support(0, 1, is_open=True)),
        (tfd.Poisson([1e3, 1e6]), Support(0, is_discrete=True)),
    ],
)
def test_the_support_follows_from_the_distribution(distribution, expected):
    support = Support.of(distribution)
    assert support == expected
    assert_same(support.from_line(support.to_line(tf.constant([0.25, 0.5]))), np.array([0.25, 0.5]))
