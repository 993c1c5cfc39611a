"""Inside, a model has named heads. `BayesianModel` makes one, and these tests make two."""

import keras
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from helpers import assert_same, classification_data, regression_data
from scipy import special, stats

import tfsvi
from tfsvi._network.batch import read_batch
from tfsvi._network.inspector import Inspector
from tfsvi._network.structure import apply_mean_kernel
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._training.objective import Objective
from tfsvi.layers import DenseFlipout
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data(8)
LABELS = classification_data(8)[1]


def two_heads(stddev):
    inputs = keras.Input((3,))
    hidden = DenseFlipout(4, "tanh", init_stddev=stddev)(inputs)
    network = keras.Model(
        inputs, [DenseFlipout(units, init_stddev=stddev)(hidden) for units in (1, 3)]
    )
    return Inspector(network, {"price": Gaussian(2.0, standardize=False), "kind": Categorical()})


def test_the_data_losses_add_up_and_the_kl_counts_once():
    inspector = two_heads(1e-9)
    signature, (prices, logits) = inspector.signature, inspector.network(X)
    batch = read_batch(signature, inspector.heads(signature), X, {"kind": LABELS, "price": Y})
    terms, _ = Objective(inspector, keras.Variable(0)).terms(signature, batch.map(tf.constant))
    each = stats.norm.logpdf(Y, prices, 2)[:, 0] + special.log_softmax(logits, 1)[range(8), LABELS]
    assert float(terms.data_loss) == pytest.approx(-each.mean(), rel=1e-5)
    assert float(terms.loss) == pytest.approx(float(terms.data_loss + terms.kl))


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_outputs_carry_their_heads_names(method):
    inspector = two_heads(0.01)
    outputs = Ensemble([Snapshot(inspector)], method=method).summarize(
        inspector.signature, tf.constant(X)
    )
    with sampling(apply_mean_kernel):
        prices, logits = inspector.network(X)
    assert_same(outputs["price_mean"], prices, atol=0.003)
    assert_same(outputs["kind_probabilities"], special.softmax(logits, 1), atol=0.003)


def test_a_new_distribution_drops_the_shortcuts_of_a_built_in_likelihood():
    class Positive(tfsvi.likelihoods.Gaussian):
        def distribution(self, outputs):
            return tfp.distributions.LogNormal(outputs, 1.0)

    outputs, y = tf.zeros((1, 1)), tf.fill((1, 1), 2.0)
    assert_same(Positive().data_loss(y, outputs), -stats.lognorm(1).logpdf([[2.0]]))
    assert_same(Positive().moments(outputs)[0], [[stats.lognorm(1).mean()]])
    assert tfsvi.likelihoods.Gaussian.has_additive_noise
    assert not Positive.has_additive_noise
