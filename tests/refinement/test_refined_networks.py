"""Each kind of network and likelihood, refined, through every way to predict, save and export."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow_probability as tfp
from keras import layers

import tfsvi
from tests.helpers import Subclassed, assert_same, compiled, deep_mlp, mlp, refinement_of
from tests.refinement.models import untraced
from tfsvi import likelihoods
from tfsvi.layers import Conv2DFlipout, DenseFlipout, Variational

pytestmark = pytest.mark.slow

ROWS = 320


@keras.saving.register_keras_serializable(package="tests")
class LogRate(likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfp.distributions.Poisson(log_rate=outputs)


def stack(shape, *parts, dtype="float32"):
    return keras.Sequential([keras.Input(shape, name="features", dtype=dtype), *parts])


def converted(which):
    parts = layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(12, "relu")
    plain = stack((5, 5, 1), *parts, layers.Dense(3, "softmax"))
    return tfsvi.bayesianize(plain, layers=which, verbose=False)


def with_a_skip():
    x = keras.Input((3,), name="features")
    hidden = DenseFlipout(8, "relu")(x)
    return keras.Model(x, DenseFlipout(1)(hidden + DenseFlipout(8, "relu")(hidden)))


def value(x, random):
    columns = x.reshape(len(x), -1)
    return columns[:, :1] - columns[:, -1:] + random.normal(scale=0.3, size=(len(x), 1))


def label(x, _):
    return x.reshape(len(x), -1)[:, :3].argmax(axis=1)


# The network, the likelihood, and the targets.
CASES = {
    "deep": (deep_mlp, likelihoods.Gaussian, value),
    "skip": (with_a_skip, likelihoods.StudentT, value),
    "subclassed": (Subclassed, likelihoods.SquaredError, value),
    "two targets": (
        lambda: mlp(4),
        likelihoods.HeteroscedasticGaussian,
        lambda x, random: np.hstack([value(x, random), 100 * value(-x, random)]),
    ),
    "six targets": (
        lambda: mlp(6),
        likelihoods.Gaussian,
        lambda x, random: np.hstack([n * value(x, random) for n in range(1, 7)]),
    ),
    "positive": (
        lambda: stack((3,), DenseFlipout(8, "tanh"), DenseFlipout(1, "softplus")),
        likelihoods.Gaussian,
        lambda x, random: np.logaddexp(0, value(x, random)),
    ),
    "counts": (mlp, LogRate, lambda x, random: random.poisson(np.exp(value(x, random) / 2))),
    "plain head": (
        lambda: stack((3,), DenseFlipout(8, "relu"), layers.Dense(1)),
        likelihoods.Gaussian,
        value,
    ),
    "classes": (lambda: mlp(3), likelihoods.Categorical, label),
    "yes or no": (lambda: mlp(2), likelihoods.Bernoulli, lambda x, _: x[:, :2] > 0),
    "convolution": (
        lambda: stack((5, 5, 1), Conv2DFlipout(4, 3), layers.Flatten(), DenseFlipout(1)),
        likelihoods.Gaussian,
        value,
    ),
    "converted": (lambda: converted("last"), likelihoods.Categorical, label),
    "all converted": (lambda: converted("all"), likelihoods.Categorical, label),
    "recurrent": (
        lambda: stack((4, 2), Variational(layers.SimpleRNN(6, unroll=True)), DenseFlipout(1)),
        likelihoods.Gaussian,
        value,
    ),
    "sequence": (
        lambda: stack(
            (4, 2), layers.SimpleRNN(6, return_sequences=True, unroll=True), DenseFlipout(1)
        ),
        likelihoods.Gaussian,
        lambda x, random: x[..., :1] + random.normal(scale=0.3, size=(len(x), 4, 1)),
    ),
    "tags": (
        lambda: stack((4, 3), DenseFlipout(8, "relu"), DenseFlipout(3)),
        likelihoods.Categorical,
        lambda x, _: x.argmax(axis=-1),
    ),
}
STEERED = {"deep", "counts", "yes or no", "all converted", "tags"}  # these hold rows out


def refined(name):
    """The model, fresh rows with their targets, and their log-likelihood before `refine`."""
    keras.utils.set_random_seed(0)
    make, likelihood, target = CASES[name]
    network, random = make(), np.random.default_rng(0)
    x = random.normal(size=(ROWS + 500, *getattr(network, "input_shape", (None, 3))[1:]))
    x, y = np.float32(x), target(x, random)
    model = compiled(network, likelihood(), alpha="auto" if name in STEERED else 1.0, rate=0.02)
    model.fit(x[:ROWS], y[:ROWS], steps_per_epoch=400, verbose=0)
    before = np.mean(untraced(model).distribution(x[ROWS:]).log_prob(y[ROWS:]))
    model.refine(x[:ROWS], y[:ROWS])
    return model, x[ROWS:], y[ROWS:], before


@pytest.mark.parametrize("name", CASES)
def test_a_refined_model(name, tmp_path):
    model, x, y, before = refined(name)
    predictor = untraced(model)
    fresh = np.float32(np.random.default_rng(1).normal(size=(5000, *x.shape[1:])))
    flagged = np.mean(predictor.predict(fresh)["novelty"] > 0.8)
    check_that_it_knows_its_data(predictor, x, y, before)
    # Further out, draws have long tails. A wrapped layer takes a pass for each sample.
    check_that_all_methods_agree(model, x[:40].clip(-2, 2), 64 if name == "recurrent" else 1024)
    check_the_files(model, np.concatenate([x[:20], 4 * x[:20]]), tmp_path)
    check_the_update(model, 3 + x[:8], y[:8])
    assert 0.12 < flagged < 0.28


def check_that_it_knows_its_data(predictor, x, y, before):
    near, far = predictor.predict(x), predictor.predict(8 + x)
    assert np.mean(predictor.distribution(x).log_prob(y)) > before - 0.05 * y[0].size
    assert np.mean(far["novelty"] > 0.95) > 0.97
    if "variance" in near:
        ratio = np.median(far["epistemic_variance"]) / np.median(near["epistemic_variance"])
        assert ratio > 3
    else:
        even = 1 / 3 if far["probabilities"].shape[-1] == 3 else 1 / 2
        assert np.median(np.abs(far["probabilities"] - even)) < 0.03


def check_that_all_methods_agree(model, x, samples):
    predictor = untraced(model, samples=samples)
    expected = predictor.predict(x)
    first = "mean" if "mean" in expected else "probabilities"
    unit = np.sqrt(expected.get("variance", 0.25))
    for method in ("weights", "moments"):
        try:
            outputs = untraced(model, samples=samples, method=method).predict(x)
        except ValueError as error:  # then it refuses the unrefined network too
            assert method == "moments" and "refine" not in str(error)  # noqa: PT017, PT018
            continue
        assert_same(outputs["novelty"], expected["novelty"])
        assert np.abs((outputs[first] - expected[first]) / unit).max() < 0.15
        assert_same(np.sqrt(outputs.get("variance", 0.25)), unit, rtol=0.15)
    drawn = predictor.draws(x).numpy().mean(axis=0)
    mean = expected[first][..., 1] if drawn.ndim < expected[first].ndim else expected[first]
    assert np.abs((drawn - mean) / unit).max() < 0.15
    if "variance" in expected:
        assert_same(predictor.distribution(x).variance(), expected["variance"], rtol=0.1)


def check_the_files(model, x, folder):
    predictor = untraced(model, samples=4)
    expected = predictor.predict(x)
    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras")
    assert_same(untraced(loaded, samples=4).predict(x), expected)
    unpickled = pickle.loads(pickle.dumps(predictor))
    unpickled.ensemble.is_kept = predictor.ensemble.is_kept
    assert_same(unpickled.predict(x), expected)
    report = tfsvi.export.tflite(predictor, folder / "model.tflite", sample_inputs=x)
    assert report.errors.keys() == expected.keys()
    assert not [op for op in report.ops if op.startswith("Flex")]


def check_the_update(model, x, y):
    def scores():
        predictor = untraced(model)
        return np.mean(predictor.distribution(x).log_prob(y)), predictor.predict(x)["novelty"]

    (before, novelty), rank = scores(), refinement_of(model).rank
    model.update(x, y)
    after, new_novelty = scores()
    assert after > before
    assert new_novelty.max() < 0.9 < np.median(novelty)
    assert len(refinement_of(model).patches[0].points) <= rank / 2
