"""A likelihood and a prior that are defined outside the package."""

import pickle

import keras
import numpy as np
import pytest
import scoringrules
import tensorflow as tf
import tensorflow_probability as tfp
from ai_edge_litert.interpreter import Interpreter
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, compiled, eager, mlp, regression_data
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Likelihood

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (3000, 3)).astype("float32")
SCALE = 0.3 + 0.2 * X[:, 1:2]
Y = (2 * X[:, :1] + RANDOM.laplace(scale=SCALE)).astype("float32")
TRAIN, HELD_OUT, TEST = ((X[at : at + 1000], Y[at : at + 1000]) for at in (0, 1000, 2000))


@keras.saving.register_keras_serializable()
class Laplace(tfsvi.likelihoods.Likelihood):
    outputs_per_target = 2

    def distribution(self, outputs):
        loc, raw_scale = tf.split(outputs, 2, axis=-1)
        return tfp.distributions.Laplace(loc, tf.nn.softplus(raw_scale))


@pytest.fixture(scope="module")
def model():
    model = compiled(
        mlp(2, init_stddev=0.02), Laplace(), rate=keras.optimizers.schedules.CosineDecay(0.03, 1000)
    )
    model.fit(*TRAIN, batch_size=100, epochs=100, verbose=0)
    return model


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
def test_it_fits_and_predicts_the_truth(model, method):
    outputs = Predictor(model, method=method).predict(X)
    assert np.abs(outputs["mean"] - 2 * X[:, :1]).mean() < 0.05
    assert np.abs(np.sqrt(outputs["aleatoric_variance"] / 2) / SCALE - 1).mean() < 0.15


def test_its_scores_are_scipys_on_the_same_draws(model):
    predictor, (x, y) = Predictor(model, samples=16), TEST
    parts = predictor.distribution(x).components_distribution.distribution
    exact = stats.laplace(parts.loc.numpy().astype(float), parts.scale.numpy().astype(float))
    log_likelihoods = special.logsumexp(exact.logpdf(y[:, None]), axis=1)[:, 0] - np.log(16)
    scores = tfsvi.metrics.evaluate(predictor, x, y)
    assert scores["log_likelihood"] == pytest.approx(log_likelihoods.mean(), rel=1e-6)
    assert_same(predictor.distribution(x).log_prob(y), log_likelihoods, atol=1e-5)
    truth = scoringrules.crps_laplace(y, 2 * x[:, :1], SCALE[2000:]).mean()
    assert scores["crps"] == pytest.approx(truth, rel=0.02)
    assert scores["coverage"] == pytest.approx(0.9, abs=0.03)


def test_it_calibrates_saves_loads_and_exports(model, tmp_path):
    model.save(tmp_path / "model.keras")
    loaded, (x, y) = keras.saving.load_model(tmp_path / "model.keras"), TEST
    predictor = Predictor(loaded, samples=16).calibrate(*HELD_OUT, level=0.8)
    outputs = predictor.predict(x)
    assert_same(outputs["variance"], Predictor(model, samples=16).predict(x)["variance"], 0, 0)
    assert np.mean((outputs["lower"] <= y) & (y <= outputs["upper"])) == pytest.approx(
        0.8, abs=0.04
    )
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    assert_same(
        Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(features=x),
        outputs,
        1e-4,
        1e-5,
    )
    tfsvi.export.saved_model(predictor, tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1")
    assert_same(served.signatures["serving_default"](features=x), outputs, 1e-4, 1e-5)


def test_its_models_mix(model):
    mixture, (x, y) = Predictor([model, tfsvi.BayesianModel(mlp(2), Laplace())], samples=8), TEST
    distribution = mixture.distribution(x)
    assert_same(distribution.variance(), mixture.predict(x)["variance"], 1e-4)
    scores = tfsvi.metrics.evaluate(mixture, x, y)
    assert scores["log_likelihood"] == pytest.approx(np.mean(distribution.log_prob(y)), rel=1e-5)


@keras.saving.register_keras_serializable(package="tests")
class Counts(Likelihood):
    """It has a weight without a name, and a distribution without quantiles."""

    def build(self, input_shape):
        self.level = self.add_weight(shape=input_shape[-1:], initializer="zeros")

    def distribution(self, outputs):
        return tfp.distributions.Poisson(log_rate=outputs + self.level)


def test_a_likelihoods_own_weights_train_and_are_saved_and_frozen(tmp_path):
    x, y, model = X[:200], np.full(200, 3), eager(likelihood=Counts())
    model.train_on_batch(x, y, num_examples=200)
    assert model.likelihood.level.numpy() > 0
    predictor = Predictor(model, samples=4, method="weights")
    rates = predictor.draws(x).numpy()
    model.save(tmp_path / "model.keras")
    model.likelihood.level.assign([9.0])
    loaded = Predictor(
        keras.saving.load_model(tmp_path / "model.keras"), samples=4, method="weights"
    )
    for each in (predictor, loaded, pickle.loads(pickle.dumps(predictor))):
        scores = tfsvi.metrics.evaluate(each, x, y)
        assert scores["log_likelihood"] == pytest.approx(
            np.log(stats.poisson.pmf(3, rates).mean(0)).mean(), rel=1e-5
        )


def returning(distribution):
    return type("Mine", (Likelihood,), {"distribution": lambda _, outputs: distribution(outputs)})()


def test_a_bernoulli_makes_a_classifier():
    probit = returning(
        lambda outputs: tfp.distributions.Bernoulli(probs=tfp.bijectors.NormalCDF()(outputs))
    )
    predictor = Predictor(tfsvi.BayesianModel(mlp(), probit), method="weights")
    assert_same(predictor(X[:9])["probabilities"][:, 1:], np.mean(predictor.draws(X[:9]), axis=0))


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (lambda outputs: outputs, "must return a TFP distribution of batch shape"),
        (lambda outputs: tfp.distributions.Normal(outputs[..., 0], 1.0), "Keep the last axis"),
        (lambda outputs: tfp.distributions.Cauchy(outputs, 1.0), "with a mean and a variance"),
    ],
)
def test_a_distribution_that_cannot_serve_is_refused_at_once(distribution, message):
    with pytest.raises(ValueError, match=message):
        tfsvi.BayesianModel(mlp(), returning(distribution))


@keras.saving.register_keras_serializable(package="tests")
class LaplacePrior(tfsvi.priors.Prior):
    def distribution(self, mean, stddev):
        return tfp.distributions.Laplace(0.0, [0.5, 2.0])


def test_a_prior_needs_only_its_distribution(tmp_path):
    layer = DenseFlipout(2, prior=LaplacePrior(), init_stddev=0.4)
    model, (x, y) = eager(keras.Sequential([keras.Input((3,)), layer])), regression_data(8)
    model.train_on_batch(x, np.hstack([y, y]), num_examples=8)
    model.save(tmp_path / "model.keras")
    mean, stddev, scale = (
        layer.kernel_mean.numpy(),
        layer.kernel_posterior.stddev().numpy(),
        np.array([0.5, 2]),
    )
    cross_entropy = (
        np.log(2 * scale) + stats.foldnorm(abs(mean) / stddev, scale=stddev).mean() / scale
    )
    exact = np.sum(cross_entropy - stats.norm(mean, stddev).entropy())
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert float(tfsvi.kl_divergence(each)) == pytest.approx(exact, rel=0.01)


def test_a_new_distribution_drops_the_shortcuts_of_a_built_in_likelihood():
    class Positive(tfsvi.likelihoods.Gaussian):
        def distribution(self, outputs):
            return tfp.distributions.LogNormal(outputs, 1.0)

    outputs, y = tf.zeros((1, 1)), tf.fill((1, 1), 2.0)
    assert_same(Positive().data_loss(y, outputs), -stats.lognorm(1).logpdf([[2.0]]))
    assert_same(Positive().moments(outputs)[0], [[stats.lognorm(1).mean()]])
    assert tfsvi.likelihoods.Gaussian.has_additive_noise
    assert not Positive.has_additive_noise


def test_shortcuts_go_with_the_distribution_wherever_a_class_is_defined():
    def subclass(base, **members):
        return type("Mine", (base,), {"__module__": "tfsvi.likelihoods._mine", **members})

    def distribution(self, outputs):
        return tfp.distributions.Exponential(tf.exp(-outputs))

    def moments(self, outputs):
        return tf.exp(outputs), tf.exp(2 * outputs), 0.0

    gamma = tfsvi.likelihoods.Gamma
    assert subclass(gamma).data_loss is gamma.data_loss
    replaced = subclass(gamma, distribution=distribution, moments=moments)
    assert (replaced.data_loss, replaced.moments) == (Likelihood.data_loss, moments)
    own = subclass(Likelihood, distribution=distribution, moments=moments)
    assert subclass(own, distribution=distribution).moments is moments
