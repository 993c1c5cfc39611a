import numpy as np
import tensorflow as tf

from tests.helpers import assert_same
from tfsvi.posteriors import MeanField
from tfsvi.priors import Normal

RANDOM = np.random.default_rng(0)
MEAN, STDDEV, X = (
    RANDOM.normal(size=(3, 2)),
    RANDOM.uniform(0.2, 1, (3, 2)),
    RANDOM.normal(size=(4, 3)),
)
POSTERIOR = MeanField(
    tf.constant(MEAN), tf.constant(STDDEV), Normal(scale=2.0), tf.ones((3, 2), tf.float64)
)


def test_the_moments_of_a_product_are_those_of_its_draws():
    products = X @ POSTERIOR.draw(RANDOM.normal(size=(40_000, 3, 2))).numpy()
    assert_same(POSTERIOR.output_mean(tf.constant(X)), products.mean(axis=0), atol=0.02)
    assert_same(POSTERIOR.output_variance(X**2), products.var(axis=0), rtol=0.03)


def test_the_kl_is_to_the_prior_about_its_center():
    exact = np.sum(np.log(2 / STDDEV) + (STDDEV**2 + (MEAN - 1) ** 2) / 8 - 0.5)
    assert_same(POSTERIOR.kl_divergence(), exact)


def test_a_frozen_one_puts_nothing_but_its_products_into_a_graph():
    frozen = POSTERIOR.frozen(tf.float32)
    both = tf.function(
        lambda x: [frozen.output_mean(x), frozen.output_variance(x)], autograph=False
    )
    graph = both.get_concrete_function(tf.TensorSpec((None, 3))).graph
    assert {op.type for op in graph.get_operations()} <= {
        "Const",
        "Identity",
        "MatMul",
        "Placeholder",
    }
