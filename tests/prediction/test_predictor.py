import tracemalloc
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import tfsvi
from tests.helpers import (
    Subclassed,
    assert_same,
    deep_mlp,
    eager,
    mlp,
    regression_data,
    untrained,
)
from tests.prediction.helpers import outputs_of
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical, Gaussian

X, Y = regression_data(12)
METHODS = ["weights", "local", "auto"]


@pytest.mark.slow
def test_regression_outputs_are_the_formulas_on_the_draws():
    predictor = Predictor(untrained(mlp(2), [0.5, 2]), samples=16, method="weights")
    draws = predictor.draws(X).numpy().astype("float64")
    noise = np.broadcast_to([0.25, 4], (12, 2))
    expected = {
        "mean": draws.mean(axis=0),
        "variance": draws.var(axis=0) + noise,
        "epistemic_variance": draws.var(axis=0),
        "aleatoric_variance": noise,
    }
    assert draws.shape == (16, 12, 2)
    assert_same(predictor(X), expected)
    y = np.hstack([Y, Y]) / 10
    densities = stats.norm.logpdf(y, draws, [0.5, 2]).sum(axis=-1)
    assert_same(predictor.distribution(X).log_prob(y), special.logsumexp(densities, 0) - np.log(16))


@pytest.mark.slow
def test_classification_outputs_are_the_formulas_on_the_draws():
    model = tfsvi.BayesianModel(mlp(4, init_stddev=1.0), Categorical())
    predictor = Predictor(model, samples=16, method="weights")
    draws = predictor.draws(X).numpy().astype("float64")
    mean, labels = draws.mean(axis=0), np.arange(12) % 4
    entropy = stats.entropy(mean, axis=-1)
    information = entropy - stats.entropy(draws, axis=-1).mean(axis=0)
    expected = {"probabilities": mean, "entropy": entropy, "mutual_information": information}
    assert_same(predictor(X), expected)
    assert_same(predictor.distribution(X).log_prob(labels), np.log(mean[np.arange(12), labels]))


@pytest.mark.parametrize("method", ["weights", "local"])
def test_a_linear_model_has_its_closed_form(method):
    layer, mean, stddev = DenseFlipout(1), np.array([[1.0], [-2], [3]]), np.array([[1], [0.1], [2]])
    model = untrained(keras.Sequential([keras.Input((3,)), layer]))
    layer.set_kernel_posterior(mean, stddev)
    outputs = Predictor(model, samples=20_000, method=method)(X)
    assert_same(outputs["mean"], X @ mean, atol=1e-3)
    assert_same(outputs["epistemic_variance"], X**2 @ stddev**2, rtol=0.03)


@pytest.mark.slow
def test_local_noise_has_the_distribution_of_weight_draws():
    model = untrained(mlp(init_stddev=0.5))
    local, weights = (outputs_of(model, X, samples=20_000, method=x) for x in ("local", "weights"))
    assert_same(local["epistemic_variance"], weights["epistemic_variance"], rtol=0.08)
    assert (np.abs(local["mean"] - weights["mean"]) < 0.04 * np.sqrt(weights["variance"])).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_the_distribution_agrees_with_the_outputs_and_never_broadcasts(method):
    predictor = Predictor(untrained(mlp()), method=method)
    distribution, outputs = predictor.distribution(X), predictor(X)
    assert_same(distribution.mean(), outputs["mean"])
    assert_same(distribution.variance(), outputs["variance"])
    assert distribution.log_prob(Y[:, 0].astype("float64")).shape == (12,)
    assert_same(distribution.log_prob(Y[:, 0]), distribution.log_prob(Y))
    assert distribution.log_prob(distribution.sample(5, seed=0)).shape == (5, 12)
    with pytest.raises(ValueError, match="one target for each row"):
        distribution.log_prob(Y[:5])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_an_answer_depends_on_the_seed_and_not_on_the_batch(method):
    model = untrained(deep_mlp())
    whole = Predictor(model, method=method).predict(X)
    again = Predictor(model, method=method)
    assert_same(again.predict(X, batch_size=5), whole)
    assert_same(again(X[7:8]), {name: value[7:8] for name, value in whole.items()})
    assert_same(again.predict(tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)), whole)
    other = Predictor(model, method=method, seed=1).predict(X)
    is_same = np.allclose(other["epistemic_variance"], whole["epistemic_variance"], rtol=1e-3)
    assert is_same == (method == "auto")  # whose moments have no sampling error


@pytest.mark.slow
def test_a_large_mean_does_not_swamp_the_variance():
    x, y = regression_data()
    results = []
    for offset in (0, 1e5):
        model = eager(optimizer=keras.optimizers.SGD(0.0), likelihood=Gaussian(1.0))
        model.fit(x, y.astype("float64") + offset, verbose=0)
        results.append(model.predict(x, verbose=0)["epistemic_variance"])
    assert_same(*results)


@pytest.mark.slow
def test_it_is_a_snapshot_and_model_predict_is_not():
    scale = keras.layers.Normalization()
    scale.adapt(X)
    model = eager(keras.Sequential([keras.Input((3,)), scale, keras.layers.Dense(3), mlp()]))
    model.fit(X, Y, verbose=0)
    before, predictor = model.predict(X, verbose=0), Predictor(model)
    draws = Predictor(model).draws(X)
    scale.adapt(5 * X)
    model.fit(X, Y, verbose=0)
    assert_same(predictor.predict(X), before)
    assert_same(predictor.draws(X), draws)
    assert_same(model.predict(X, verbose=0), Predictor(model).predict(X))
    assert not np.allclose(model.predict_on_batch(X)["mean"], before["mean"])


@pytest.mark.slow
def test_it_runs_inside_a_tf_function_and_has_gradients():
    predictor, x = Predictor(untrained(mlp())), tf.constant(X)
    assert_same(tf.function(predictor)(x), predictor.predict(X))
    assert_same(predictor(tf.Variable(x)), predictor.predict(X))
    with tf.GradientTape() as tape:
        tape.watch(x)
        mean = predictor(x)["mean"]
    step = np.array([1e-3, 0, 0], "float32")
    slope = (predictor(X + step)["mean"] - predictor(X - step)["mean"]) / 2e-3
    assert_same(tape.gradient(mean, x)[:, :1], slope, atol=0.02)


@pytest.mark.slow
def test_every_entry_point_runs_inside_a_users_tf_function():
    model = untrained(mlp())
    predictor = Predictor(model)

    def everything(x, y):
        scores = predictor.distribution(x).log_prob(y)
        return [scores, predictor.draws(x), tfsvi.kl_divergence(model), tf.shape(model(x))]

    assert_same(tf.function(everything)(tf.constant(X), tf.constant(Y)), everything(X, Y))


@pytest.mark.slow
def test_it_reads_only_the_network_and_the_likelihood():
    parts = types.SimpleNamespace(network=mlp(), likelihood=Gaussian(0.5, standardize=False))
    assert_same(Predictor(parts)(X), untrained(mlp()).predict(X, verbose=0))


def test_model_draws_are_fresh_consistent_functions():
    model = untrained(Subclassed())
    draws = model.draws(X, samples=5, seed=3)
    assert draws.shape == (5, 12, 1)
    assert_same(model.draws(X[4:6], samples=5, seed=3), draws[:, 4:6])
    assert not np.allclose(model.draws(X), model.draws(X))


@pytest.mark.slow
def test_predict_keeps_no_more_than_its_outputs_and_one_chunk():
    sizes = []

    class Watcher(keras.layers.Layer):
        def call(self, inputs):
            tf.numpy_function(lambda size: sizes.append(size) or size, [tf.size(inputs)], tf.int32)
            return inputs

    model = untrained(
        keras.Sequential([keras.Input((3,)), DenseFlipout(50), Watcher(), DenseFlipout(1)])
    )
    x, predictor = np.zeros((20_000, 3), "float32"), Predictor(model, samples=100, method="local")
    predictor(X)
    tracemalloc.start()
    predictor.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == (20_000 + 12) * 100 * 50
    assert max(sizes) <= 2**21
    assert peak < 20_000 * 100
