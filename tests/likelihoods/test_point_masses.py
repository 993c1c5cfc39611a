"""Beta and Hurdle, against SciPy and on made-up rows whose truth is known."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data
from tfsvi import likelihoods
from tfsvi._heads import attach
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Beta, Censored, Gamma, Hurdle, LogNormal

X, Y = regression_data(40)
OUTPUTS = np.linspace(-2, 2, 5, dtype="float32")[:, None]
PRECISION = 6.0


def beta_head(ends=-2.0):
    head = attach("", Beta(), (None, 1), "")
    log_precision, end_logits, _ = head.likelihood.trainable_weights
    log_precision.assign([np.log(PRECISION) / 4])
    end_logits.assign(np.full((2, 1), ends / 4))
    return head


def fractions(rows, seed):
    """Of 20 trials each, so that one in seven is exactly 0 or 1."""
    random = np.random.default_rng(seed)
    mean = special.expit(1.5 * (x := random.uniform(-2, 2, (rows, 1))))
    return x, np.float32(random.binomial(20, mean) / 20), mean


def amounts(rows, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (rows, 1))
    chance, size = special.expit(3 * x - 1), 200 * np.exp(0.3 * x)
    return x, (random.random(x.shape) < chance) * random.gamma(8, size / 8), chance * size


@pytest.fixture(scope="module", params=[fractions, amounts])
def fitted(request):
    """A default fit, and the function that made its rows."""
    likelihood = Beta() if request.param is fractions else Hurdle(Gamma())
    keras.utils.set_random_seed(0)
    layers = [DenseFlipout(8, "tanh"), DenseFlipout(likelihood.outputs_per_target)]
    model = tfsvi.BayesianModel(keras.Sequential([keras.Input((1,)), *layers]), likelihood)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    model.fit(*request.param(12_000, 0)[:2], batch_size=256, epochs=15, verbose=0)
    return model, request.param


def test_beta_has_its_closed_forms():
    head, y = beta_head(), np.float32([[0], [0.3], [1], [0.99], [1]])
    mean, zero, one = special.expit(np.float64([OUTPUTS, -2 - OUTPUTS, -2 + OUTPUTS]))
    between, one = stats.beta(PRECISION * mean, PRECISION * (1 - mean)), (1 - zero) * one
    expected = np.select([y == 0, y == 1], [zero, one], (1 - zero - one) * between.pdf(y))
    assert_same(-head.losses(y, tf.constant(OUTPUTS)), np.log(expected))
    first, second = (one + (1 - zero - one) * between.moment(n) for n in (1, 2))
    distribution = head.likelihood.distribution(tf.constant(OUTPUTS))
    for found in (head.likelihood.moments(OUTPUTS), [distribution.mean(), distribution.variance()]):
        assert_same(list(found[:2]), [first, second - first**2], rtol=1e-4)
    assert_same(distribution.cdf(0.4), zero + (1 - zero - one) * between.cdf(0.4))


def test_betas_information_is_the_variance_of_its_score():
    head, outputs = beta_head(), tf.constant(np.tile(OUTPUTS[1:4], (20_000, 1, 1)), tf.float64)
    y = head.likelihood.distribution(outputs).sample(seed=(0, 0))
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        logs = head.log_likelihoods(y, outputs)
    scores = tape.gradient(logs, outputs)
    assert_same(np.var(scores, axis=0), head.likelihood.information(outputs[0]), rtol=0.05)


@pytest.mark.parametrize(
    ("kind", "truth"),
    [
        (Gamma, stats.expon(scale=np.exp(OUTPUTS))),
        (LogNormal, stats.lognorm(np.log(2) ** 0.5, scale=np.exp(OUTPUTS) / 2**0.5)),
    ],
)
def test_the_hurdle_has_its_closed_forms(kind, truth):
    head, y = attach("", Hurdle(kind()), (None, 2), ""), np.float32([[0], [1], [0], [0.2], [9]])
    outputs, chance = tf.Variable(np.c_[OUTPUTS, -OUTPUTS]), special.expit(-OUTPUTS)
    expected = np.log(np.where(y > 0, chance * truth.pdf(y), 1 - chance))
    with tf.GradientTape() as tape:
        logs = head.log_likelihoods(y, tf.identity(outputs))
    assert_same([logs, -head.losses(y, outputs)], [expected] * 2)
    slopes = tape.gradient(logs, outputs).numpy()
    assert_same(slopes[:, 1:], (y > 0) - chance)
    assert slopes[[0, 2], 0].tolist() == [0, 0]
    first, second = (chance * truth.moment(n) for n in (1, 2))
    assert_same(list(head.likelihood.moments(outputs)[:2]), [first, second - first**2], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Beta, lambda: Hurdle(LogNormal()), lambda: Hurdle(Beta())])
def test_quantiles_of_two_models_and_two_targets_are_exact_at_a_bound(make):
    levels, y, models = np.array([0.1, 0.5, 0.9]), np.clip((Y - 9) / 6, 0, 1), []
    for _ in range(2):
        likelihood = make()
        models.append(eager(mlp(2 * likelihood.outputs_per_target, init_stddev=0.3), likelihood))
        models[-1].fit(X, np.c_[y, y**2], epochs=0)
    predictor = tfsvi.Predictor(models, samples=8, quantiles=levels)
    found = np.moveaxis(predictor.predict(X)["quantiles"], -1, 0)[:, :, None]
    members = predictor.ensemble.distributions(X)
    up_to = np.mean([x.cdf(found) for x in members], axis=(0, 3))
    at = np.mean([x.prob(found) for x in members], axis=(0, 3))
    is_bound = np.isin(found[:, :, 0], [0, 1])
    assert 0.1 < is_bound.mean() < 0.9
    wanted = levels[:, None, None]
    assert np.all((up_to - np.where(is_bound, at, 0) - 2e-3 < wanted) & (wanted < up_to + 2e-3))
    assert np.isfinite(predictor.distribution(X).log_prob(np.c_[y, y**2])).all()


@pytest.mark.slow
def test_the_means_and_the_tails_are_right(fitted):
    model, rows = fitted
    x, y, mean = rows(3000, 1)
    found = tfsvi.Predictor(model, samples=16, quantiles=(0.05, 0.95)).predict(x)
    assert found["mean"].mean() == pytest.approx(mean.mean(), rel=0.03)
    for at, is_beyond in enumerate([np.less, np.greater]):
        end = found["quantiles"][..., at]
        is_inside = ~np.isin(end, [0, 1])  # nothing lies beyond a bound
        assert 0.03 < is_beyond(y, end)[is_inside].mean() < 0.07


@pytest.mark.slow
def test_calibration_mends_a_shift_and_keeps_the_bounds(fitted):
    model, rows = fitted
    (x, y, _), (x_test, y_test, _) = rows(1000, 2), rows(1000, 3)
    shifted, shifted_test = x - 1.2, x_test - 1.2
    assert tfsvi.metrics.evaluate(model, shifted_test[:200], y_test[:200])["coverage"] < 0.8
    found = tfsvi.Predictor(model, samples=16).calibrate(shifted, y).predict(shifted_test)
    assert 0.88 < np.mean((found["lower"] <= y_test) & (y_test <= found["upper"])) < 0.93
    assert found["lower"].min() == 0
    assert rows is amounts or found["upper"].max() <= 1


@pytest.mark.slow
def test_both_files_give_the_predictors_answers(fitted, tmp_path):
    model, rows = fitted
    x, y, _ = rows(300, 2)
    predictor = tfsvi.Predictor(model, samples=8, quantiles=(0.05, 0.95)).calibrate(x, y)
    expected, inputs = predictor.predict(x), np.float32(x)
    del expected["novelty"]  # which has its own tests
    tfsvi.export.saved_model(predictor, tmp_path / "served")
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    served = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    (name,) = served.structured_input_signature[1]
    runner = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    for found in (served(**{name: inputs}), runner(**{name: inputs})):
        assert_same({x: found[x] for x in expected}, expected, rtol=5e-3, atol=1e-4)
        for each in ("quantiles", "lower", "upper"):
            assert np.array_equal(np.isin(found[each], [0, 1]), np.isin(expected[each], [0, 1]))


@pytest.mark.slow
def test_a_loaded_model_learns_from_new_zeros(fitted, tmp_path):
    fitted[0].save(tmp_path / "model.keras")
    model, x = keras.saving.load_model(tmp_path / "model.keras"), np.array([[-1.0], [3.5]])
    before = model.predict(x, verbose=0)
    assert_same(before, fitted[0].predict(x, verbose=0), 0, 0)
    model.update(np.linspace(3.4, 3.6, 200), np.zeros(200))
    near, far = model.predict(x, verbose=0)["mean"] / before["mean"]
    assert near == pytest.approx(1, abs=0.02)
    assert far < 0.3


@pytest.mark.slow
def test_an_end_has_next_to_no_probability_until_a_fit_sees_it():
    model, y = eager(mlp(init_stddev=1e-3), Beta()), special.expit(Y - 10)

    def chances():
        distribution = model.likelihood.distribution(tf.zeros((1, 1)))
        return [distribution.prob(end).numpy().item() for end in (0.0, 1.0)]

    model.fit(X, y, epochs=0)
    assert all(0 < each < 1e-7 for each in chances())
    model.fit(X, np.r_[np.ones((10, 1)), y[10:]], epochs=0)
    assert chances() == pytest.approx([0, 0.25], abs=1e-6)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Beta(), Y, "in row 0.*not at least 0 and at most 1, as Beta needs"),
        (Beta(), -Y / 100, "not at least 0 and at most 1"),
        (Hurdle(Gamma()), Y - 10, "not at least 0, as Hurdle needs"),
        (Hurdle(Beta()), Y, "not at least 0 and at most 1"),
        (Hurdle(Gamma()), 0 * Y, "is 0 in all 40 rows"),
    ],
)
def test_impossible_targets_are_refused(likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        eager(mlp(likelihood.outputs_per_target), likelihood).fit(X, y, verbose=0)


def test_other_mistakes_are_refused():
    for inner in (likelihoods.Poisson(), likelihoods.Gaussian(), likelihoods.Bernoulli()):
        with pytest.raises(ValueError, match="continuous values above 0"):
            tfsvi.BayesianModel(mlp(2), Hurdle(inner))
    for outer, inner in [(Hurdle, Gamma), (Hurdle, Censored(Gamma())), (Censored, Hurdle(Gamma()))]:
        with pytest.raises(TypeError, match="neither Censored nor Hurdle"):
            outer(inner)
    with pytest.raises(ValueError, match="Censored cannot take Beta"):
        tfsvi.BayesianModel(mlp(), Censored(Beta()))
    with pytest.raises(ValueError, match="Hurdle needs 2 outputs for each target"):
        tfsvi.BayesianModel(mlp(), Hurdle(Gamma()))
    with pytest.raises(ValueError, match="ends with a sigmoid"):
        tfsvi.BayesianModel(keras.Sequential([mlp(), keras.layers.Activation("sigmoid")]), Beta())
