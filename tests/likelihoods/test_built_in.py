import keras
import numpy as np
import pytest
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, compiled, eager, mlp, regression_data, without_spread
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Bernoulli, HeteroscedasticGaussian, HeteroscedasticStudentT, StudentT

X, Y = regression_data()
TARGETS = np.hstack([Y, 100 * X[:, 2:]])
LABELS = X[:, :2] > 0


def certain(outputs):
    """A network whose draws all agree, and its outputs on X."""
    network = mlp(outputs, init_stddev=1e-9)
    return network, network(X).numpy().astype("float64")


@pytest.mark.parametrize(
    ("likelihood", "df", "width"),
    [
        (HeteroscedasticGaussian(), np.inf, 4),
        (HeteroscedasticStudentT(5), 5, 4),
        (StudentT(3), 3, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:StudentT has not seen any data")  # at a rate of 0
@without_spread
@pytest.mark.slow
def test_the_loss_and_the_outputs_are_scipys_in_the_targets_units(likelihood, df, width):
    network, raw = certain(width)
    model = eager(network, likelihood, optimizer=keras.optimizers.SGD(0.0))
    loss = model.fit(X, TARGETS, verbose=0).history["data_loss"]
    scale = np.where(raw[:, 2:] < 0, np.exp(raw[:, 2:]), 1 + raw[:, 2:]) if width == 4 else 0.5
    mean, spread = TARGETS.mean(axis=0), TARGETS.std(axis=0)
    exact = stats.t(df, mean + spread * raw[:, :2], spread * scale * np.ones((96, 2)))
    log_density = exact.logpdf(TARGETS).sum(axis=1)
    predictor = Predictor(model)
    assert_same(loss, [-log_density.mean()], rtol=1e-4)
    assert_same(predictor.distribution(X).log_prob(TARGETS), log_density, rtol=1e-4)
    assert_same(predictor(X)["mean"], exact.mean(), atol=1e-4)
    assert_same(predictor(X)["aleatoric_variance"], exact.var(), rtol=1e-4)


@pytest.mark.parametrize("width", [1, 2])
@without_spread
@pytest.mark.slow
def test_bernoulli_is_scipys(width):
    network, logits = certain(width)
    model, labels, yes = eager(network, Bernoulli()), LABELS[:, :width], special.expit(logits)
    log_mass = stats.bernoulli(yes).logpmf(labels).sum(axis=1)
    predictor, both = Predictor(model), np.stack([1 - yes, yes], axis=-1).squeeze()
    assert_same(model.evaluate(X, labels.squeeze(), verbose=0), -log_mass.mean())
    assert_same(predictor.distribution(X).log_prob(labels.astype(int)), log_mass)
    assert_same(predictor(X)["probabilities"], both)
    assert_same(predictor(X)["entropy"], stats.entropy(both, axis=-1))
    assert_same(model(X), yes)


@pytest.mark.slow
def test_varying_noise_is_learned():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 2000)
    network = keras.Sequential([keras.Input((1,)), DenseFlipout(2)])
    rate = keras.optimizers.schedules.CosineDecay(0.05, 400)
    model = compiled(network, HeteroscedasticGaussian(standardize=False), rate=rate)
    model.fit(x, 2 * x + 0.3 * np.exp(x) * random.normal(size=2000), 200, epochs=40, verbose=0)
    noise = np.sqrt(model.predict([[-1], [0], [1]], verbose=0)["aleatoric_variance"][:, 0])
    assert_same(noise, 0.3 * np.exp([-1, 0, 1]), rtol=0.1)


@pytest.mark.slow
def test_outliers_barely_move_students_t():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 400)
    y = 2 * x + 0.1 * random.normal(size=400) + 20 * (np.arange(400) % 20 == 0)
    network = keras.Sequential([keras.Input((1,)), DenseFlipout(1)])
    model = compiled(network, StudentT(), rate=keras.optimizers.schedules.CosineDecay(0.05, 400))
    model.fit(x, y, 100, epochs=100, verbose=0)
    assert_same(model.predict([[0], [1]], verbose=0)["mean"], [[0], [2]], atol=0.06)


@pytest.mark.parametrize(
    ("likelihood", "width", "y"),
    [
        (HeteroscedasticGaussian, 4, TARGETS),
        (lambda: HeteroscedasticStudentT(7), 4, TARGETS),
        (lambda: StudentT(3), 2, TARGETS),
        (Bernoulli, 2, LABELS),
    ],
)
@pytest.mark.slow
def test_several_outputs_are_saved_and_exported(likelihood, width, y, tmp_path):
    model = eager(mlp(width), likelihood())
    model.fit(X, y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = Predictor(keras.saving.load_model(tmp_path / "model.keras"))
    assert_same(loaded(X), Predictor(model)(X), 0, 0)
    for export, name in [(tfsvi.export.tflite, "a.tflite"), (tfsvi.export.saved_model, "1")]:
        assert max(export(loaded, tmp_path / name, sample_inputs=X).errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: StudentT(2), "`df` must be a finite number above 2"),
        (lambda: compiled(mlp(3), HeteroscedasticGaussian()), "two units for each target"),
        (lambda: compiled(mlp(2), HeteroscedasticGaussian()).fit(X, TARGETS), "2 network output"),
        (lambda: compiled(mlp(), Bernoulli()).fit(X, np.full(96, 2)), "not a label from 0 to 1"),
        (lambda: compiled(mlp(), Bernoulli()).fit(X, np.full(96, 1.5)), "is no probability"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
