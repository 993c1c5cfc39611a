import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import integrate, optimize, stats

import tfsvi
from tests.helpers import assert_same, compiled, regression_data
from tfsvi.layers import Conv2DFlipout, DenseFlipout, Variational
from tfsvi.priors import FanIn, Normal, ScaleMixture


def layer_with(prior, mean, stddev):
    layer = DenseFlipout(np.size(mean), prior=prior)
    layer.build((None, 1))
    layer.set_kernel_posterior(np.reshape(mean, (1, -1)), np.reshape(stddev, (1, -1)))
    return layer


def mixture_kl(mean, stddev, wide, narrow, weight):
    w = np.linspace(mean - 9 * stddev, mean + 9 * stddev, 200_001)
    log_prior = np.logaddexp(
        np.log(weight) + stats.norm.logpdf(w, 0, wide),
        np.log(1 - weight) + stats.norm.logpdf(w, 0, narrow),
    )
    posterior = stats.norm(mean, stddev)
    return integrate.simpson(posterior.pdf(w) * (posterior.logpdf(w) - log_prior), x=w)


@pytest.mark.parametrize("prior", [(1.0, 0.1, 0.5), (2.0, 0.002, 0.25)])
@pytest.mark.parametrize("mean", [0.0, 0.2, -3.0])
@pytest.mark.parametrize("stddev", [0.001, 0.1, 1.5])
def test_the_mixtures_kl_and_its_slope_equal_the_integral(prior, mean, stddev):
    layer = layer_with(ScaleMixture(*prior), mean, stddev)
    with tf.GradientTape() as tape:
        kl = tfsvi.kl_divergence(layer)
    assert float(kl) == pytest.approx(mixture_kl(mean, stddev, *prior), rel=1e-3, abs=1e-3)
    step = stddev / 100
    above, below = (mixture_kl(mean + each, stddev, *prior) for each in (step, -step))
    slope = tape.gradient(kl, layer.kernel_mean).numpy().item()
    assert slope == pytest.approx((above - below) / (2 * step), rel=0.01, abs=0.01)


def test_the_learned_scale_is_the_one_with_the_least_kl():
    mean, stddev = np.array([0.5, -2, 0.1]), np.array([0.1, 0.3, 1])

    def kl(scale):
        return np.sum(np.log(scale / stddev) + (mean**2 + stddev**2) / (2 * scale**2) - 0.5)

    best = optimize.minimize_scalar(kl, bounds=(0.01, 10))
    layer = layer_with(Normal(scale=None), mean, stddev)
    assert float(tfsvi.kl_divergence(layer)) == pytest.approx(best.fun)
    assert_same(layer.kernel_prior.stddev(), np.full((1, 3), best.x), rtol=1e-4)


@pytest.mark.parametrize("prior", [Normal(scale=None), ScaleMixture(2, 0.05, 0.3)])
@pytest.mark.slow
def test_they_train_compiled_and_are_saved(prior, tmp_path):
    x, y = regression_data()
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1, prior=prior)])
    model = compiled(network, rate=0.03, jit_compile=True)
    model.fit(x, y, epochs=100, verbose=0)
    assert model.likelihood.stddev == pytest.approx(0.5, rel=0.3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert tfsvi.kl_divergence(loaded) == tfsvi.kl_divergence(model)
    assert_same(loaded.predict(x, verbose=0), model.predict(x, verbose=0), 0, 0)


def test_a_mixture_needs_its_scales_in_order():
    with pytest.raises(ValueError, match=r"`wide` must be a finite number above 2"):
        ScaleMixture(wide=1, narrow=2)


@pytest.mark.parametrize(
    ("make", "shape", "fan_in"),
    [
        (lambda **prior: DenseFlipout(4, **prior), (7,), [7]),
        (lambda **prior: Conv2DFlipout(4, 3, **prior), (5, 5, 2), [18]),
        (lambda **prior: Variational(keras.layers.GRU(4), **prior), (3, 2), [2, 4]),
        (lambda **prior: Variational(keras.layers.Embedding(9, 4), **prior), (3,), [1]),
        (lambda **prior: Variational(keras.layers.DepthwiseConv2D(3), **prior), (5, 5, 2), [9]),
        (lambda **prior: Variational(keras.layers.SeparableConv1D(4, 3), **prior), (5, 2), [3, 2]),
        (lambda **prior: Variational(keras.layers.Conv1DTranspose(4, 3), **prior), (5, 2), [6]),
        (
            lambda **prior: Variational(keras.layers.EinsumDense("ab,bcd->acd", (3, 4)), **prior),
            (5,),
            [5],
        ),
    ],
)
def test_fan_in_follows_how_many_inputs_a_unit_sums(make, shape, fan_in):
    layer = make(prior=FanIn(3.0))
    layer(keras.Input(shape))
    variances = np.ravel(layer.kernel_prior.variance())
    assert list(dict.fromkeys(np.round(3 / variances, 3))) == fan_in
    expected = layer.kernel_posterior.kl_divergence(
        tfp.distributions.Independent(
            tfp.distributions.Normal(0.0, layer.kernel_prior.stddev()), layer.kernel_rho.ndim
        )
    )
    assert_same(tfsvi.kl_divergence(layer), expected)


def test_fan_in_keeps_its_gain_and_refuses_a_bad_one():
    layer = DenseFlipout.from_config(DenseFlipout(2, prior=FanIn([1, 4])).get_config())
    layer.build((None, 4))
    assert_same(layer.kernel_prior.stddev()[0], np.array([0.5, 1]))
    with pytest.raises(ValueError, match="`gain`"):
        FanIn(0)
    with pytest.raises(ValueError, match="`gain` of shape"):
        DenseFlipout(3, prior=FanIn([1, 4])).build((None, 4))
