import numpy as np
import pytest
from scipy import special, stats

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data, untrained
from tests.prediction.helpers import outputs_of
from tfsvi import Predictor
from tfsvi.likelihoods import Categorical, HeteroscedasticGaussian, StudentT

X, Y = regression_data(32)


@pytest.mark.slow
def test_it_is_the_equal_mixture_of_its_members():
    models = [eager(), eager()]
    for model, y in zip(models, (Y, 3 * Y + 5), strict=True):  # each has its own target units
        model.fit(X, y, verbose=0)
    predictor = Predictor(models, samples=15, method="weights")
    assert predictor.samples == 16
    draws = predictor.draws(X).numpy().astype("float64")
    noise = np.repeat([model.likelihood.stddev for model in models], 8)[:, None, None]
    outputs = predictor(X)
    assert_same(outputs["mean"], draws.mean(axis=0))
    assert_same(outputs["variance"], draws.var(axis=0) + np.mean(noise**2), rtol=1e-4)
    densities = special.logsumexp(stats.norm.logpdf(Y, draws, noise)[..., 0], axis=0) - np.log(16)
    assert_same(predictor.distribution(X).log_prob(Y), densities, rtol=1e-4)
    for model, part in zip(models, np.split(draws, 2), strict=True):
        alone = model.predict(X, verbose=0)
        assert (
            np.abs(part.mean(axis=0) - alone["mean"]) < alone["epistemic_variance"] ** 0.5
        ).all()


@pytest.mark.parametrize("method", ["local", "moments"])
@pytest.mark.slow
def test_members_of_different_shapes_export_as_one(method, tmp_path):
    other = mlp(3)
    other.add(tfsvi.layers.DenseFlipout(3))
    models = [tfsvi.BayesianModel(network, Categorical()) for network in (mlp(3), other)]
    predictor = Predictor(models, method=method)
    each = [model.predict(X, verbose=0)["probabilities"] for model in models]
    assert_same(predictor(X)["probabilities"], np.mean(each, axis=0), atol=0.01)
    for export, name in [(tfsvi.export.tflite, "a.tflite"), (tfsvi.export.saved_model, "1")]:
        assert max(export(predictor, tmp_path / name).errors.values()) < 1e-4


@pytest.mark.slow
def test_constant_and_varying_noise_mix():
    varying = tfsvi.BayesianModel(mlp(2), HeteroscedasticGaussian())
    mixed = Predictor([untrained(mlp(), 2.0), varying], samples=128)(X)["aleatoric_variance"]
    assert_same(mixed, (4 + outputs_of(varying, X)["aleatoric_variance"]) / 2, rtol=0.02)


@pytest.mark.parametrize(
    ("other", "aspect"),
    [
        (lambda: untrained(mlp(2)), "output shape"),
        (lambda: untrained(mlp(features=4)), "inputs"),
        (lambda: tfsvi.BayesianModel(mlp(), StudentT()), "likelihood"),
    ],
)
@pytest.mark.filterwarnings("ignore:StudentT has not seen any data")
def test_unlike_members_are_refused(other, aspect):
    with pytest.raises(ValueError, match=rf"`model\[1\]` has the {aspect}"):
        Predictor([untrained(mlp()), other()])
