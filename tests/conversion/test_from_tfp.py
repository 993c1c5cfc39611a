import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tensorflow_probability import distributions as tfd

import tfsvi
from tests.helpers import assert_same, eager, regression_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:tf_keras", "ignore:.*add_variable")

X, Y = regression_data()
Flipout, Reparameterization = tfp.layers.DenseFlipout, tfp.layers.DenseReparameterization
old = tf_keras.layers


def posterior(rho=-30.0, **options):
    constant = tf_keras.initializers.Constant(rho)
    return tfp.layers.default_mean_field_normal_fn(
        untransformed_scale_initializer=constant, **options
    )


def prior_of(make):
    return lambda dtype, shape, name, trainable, add: tfd.Independent(make(shape, add), 2)


@pytest.mark.slow
def test_a_trained_model_goes_through_the_whole_path(tmp_path):
    narrow = prior_of(lambda shape, _: tfd.Normal(tf.fill(shape, 0.1), 0.5))
    layers = [Flipout(8, tf.nn.relu, kernel_prior_fn=narrow), Reparameterization(1)]
    source = tf_keras.Sequential([tf_keras.Input((3,), name="features"), *layers])
    source.compile("adam", "mse")
    source.fit(X, Y, verbose=0)
    network = tfsvi.from_tfp(source)

    for twin, layer in zip(network.layers, layers, strict=True):
        assert type(twin).__name__ == type(layer).__name__
        assert_same(twin.kernel_posterior.mean(), layer.kernel_posterior.mean())
        assert_same(twin.kernel_posterior.stddev(), layer.kernel_posterior.stddev())
        assert_same(twin.bias.numpy(), layer.bias_posterior.mean())
    source(X)
    assert float(tfsvi.kl_divergence(network)) == pytest.approx(float(sum(source.losses)), rel=1e-5)

    before, model = source.get_weights(), eager(network)
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    predictor = tfsvi.Predictor(keras.saving.load_model(tmp_path / "model.keras"))
    assert list(tfsvi.export.tflite(predictor, tmp_path / "model.tflite").inputs) == ["features"]
    assert_same(source.get_weights(), before, 0, 0)


@pytest.mark.slow
def test_a_graph_with_plain_shared_and_nested_layers_gives_its_sources_outputs(tmp_path):
    scale = old.Normalization()
    scale.adapt(3 * X + 1)
    inputs = {"x": tf_keras.Input((3,)), "tokens": tf_keras.Input((4,), dtype="int32")}
    shared, inner = (Flipout(3, "tanh", kernel_posterior_fn=posterior()) for _ in range(2))
    nested = tf_keras.Sequential([old.Dense(3, kernel_regularizer="l2"), old.LeakyReLU(0.1), inner])
    text = old.LSTM(3)(old.Embedding(5, 2, mask_zero=True)(inputs["tokens"]))
    hidden = old.Dropout(0.5)(old.BatchNormalization()(shared(scale(inputs["x"]))))
    hidden = tf.concat(
        [2.0 * shared(nested(hidden)) + text, old.LayerNormalization()(hidden)[:, :2]], 1
    )
    last = Reparameterization(2, kernel_posterior_fn=posterior(), bias_posterior_fn=None)
    source = tf_keras.Model(inputs, last(hidden))
    x = {"x": X, "tokens": np.random.default_rng(0).integers(1, 5, (96, 4)) * [1, 1, 1, 0]}
    source(x, training=True)

    twin = tfsvi.from_tfp(source)
    twin.save(tmp_path / "twin.keras")
    for each in (twin, keras.saving.load_model(tmp_path / "twin.keras")):
        assert_same(each(x), source(x), atol=1e-5)
        assert each.count_params() == source.count_params()


@pytest.mark.slow
def test_an_unbuilt_model_keeps_its_settings():
    first = Flipout(
        4, "elu", kernel_posterior_fn=posterior(-2.0, loc_regularizer=tf_keras.regularizers.L2(0.5))
    )
    network = tfsvi.from_tfp(
        tf_keras.Sequential([first, old.Dropout(0.1), Flipout(1, trainable=False)])
    )
    eager(network).fit(X, Y, verbose=0)
    twin = network.layers[0]
    assert twin.init_stddev == pytest.approx(np.log1p(np.exp(-2)), rel=1e-5)
    assert (twin.kernel_regularizer.l2, twin.activation) == (0.5, keras.activations.elu)
    assert not network.layers[2].trainable
    assert not first.built


class Custom(tf_keras.Model):
    def call(self, inputs):
        return inputs


LAPLACE = prior_of(lambda shape, _: tfd.Laplace(tf.zeros(shape), 1.0))
LEARNED = prior_of(lambda shape, add: tfd.Normal(add(name="loc", shape=shape), 1.0))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda **k: Flipout(3, bias_posterior_fn=posterior(), **k), "its bias has a posterior"),
        (lambda **k: Flipout(3, kernel_prior_fn=None, **k), "no prior"),
        (lambda **k: Flipout(3, kernel_prior_fn=LAPLACE, kernel_divergence_fn=None, **k), "normal"),
        (lambda **k: Flipout(3, kernel_prior_fn=LEARNED, **k), "trainable"),
        (lambda **k: Flipout(3, kernel_posterior_tensor_fn=lambda q: q.mean(), **k), "not sample"),
        (lambda **k: Flipout(3, lambda x: x**2, **k), "activation"),
        (lambda **k: Flipout(3, "hard_sigmoid", **k), "activation"),
        (lambda **k: old.Dense(3, "hard_sigmoid", **k), "computes it differently"),
        (lambda **k: old.Lambda(abs, **k), "no layer like it"),
        (lambda **k: tfp.layers.IndependentBernoulli(3, **k), "outputs a distribution"),
        (Custom, "`call` of its own"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_converted_is_refused_by_name(make, reason):
    source = tf_keras.Sequential([tf_keras.Input((3,)), Flipout(3), make(name="culprit")])
    with pytest.raises(ValueError, match=f"layer 'culprit'.*{reason}"):
        tfsvi.from_tfp(source)


def test_an_unknown_op_is_refused_by_name():
    inputs = tf_keras.Input((3,))
    with pytest.raises(ValueError, match=r"layer 'tf\.math\.cumsum"):
        tfsvi.from_tfp(tf_keras.Model(inputs, tf.cumsum(Flipout(3)(inputs), 1)))
