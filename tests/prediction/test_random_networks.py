"""Properties that hold for any network, on ones that are put together at random.

Set `TFSVI_RANDOM_NETWORKS` to try more of them.
"""

import os

import keras
import numpy as np
import pytest
import scipy.special
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import tfsvi
from tests.helpers import ESTIMATORS, assert_same
from tests.prediction.helpers import outputs_of
from tfsvi import Predictor
from tfsvi.layers._sampling import sampling
from tfsvi.likelihoods import Categorical, Gaussian

pytestmark = pytest.mark.slow

WIDTH = 6
ACTIVATIONS = [None, "relu", "relu", "tanh", "silu", "elu", "softplus", "leaky_relu", "sigmoid"]


class Builder:
    """Each block takes `[batch, WIDTH]` to the same shape."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.is_shared = False

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def variational(self, units=WIDTH, activation=None):
        return self.pick(*ESTIMATORS)(
            units,
            activation,
            bias_initializer=keras.initializers.RandomNormal(stddev=0.3),
            init_stddev=self.random.uniform(0.01, 0.04),
        )

    def block(self, x, depth=0):
        kinds = [self.dense, self.dense, self.plain, self.normalized]
        if depth < 2:
            kinds += [self.skipped, self.joined, self.shared, self.nested]
        return self.pick(*kinds)(x, depth + 1)

    def dense(self, x, _):
        return self.variational(WIDTH, self.pick(*ACTIVATIONS))(x)

    def plain(self, x, _):
        return layers.Dropout(0.5)(layers.Dense(WIDTH, self.pick(*ACTIVATIONS))(x))

    def normalized(self, x, _):
        spread = keras.initializers.RandomUniform(0.5, 2)
        return self.pick(
            layers.BatchNormalization(moving_variance_initializer=spread),
            layers.LayerNormalization(epsilon=0.3),
            layers.Normalization(mean=0.3, variance=2.0),
        )(x)

    def skipped(self, x, depth):
        return layers.Add()([x, self.block(x, depth)])

    def joined(self, x, depth):
        return self.dense(layers.Concatenate()([self.block(x, depth), self.dense(x, depth)]), depth)

    def shared(self, x, _):
        layer, self.is_shared = self.variational(WIDTH, "tanh"), True
        return layer(layer(x))

    def nested(self, x, depth):
        inner = keras.Input((WIDTH,))
        model = keras.Model(inner, self.block(self.block(inner, depth), depth))
        return self.pick(model, keras.Sequential([model]))(x)


def plain_draws(network, x, count):
    """Keras runs the network on copies of the rows, and each copy has its own kernels."""
    random, kernels = np.random.default_rng(0), {}
    rows = {name: np.tile(values, (count, 1)) for name, values in x.items()}

    def product(layer, inputs):
        if layer not in kernels:
            posterior = layer.kernel_posterior
            noise = random.standard_normal((count, *posterior.event_shape), "float32")
            kernels[layer] = posterior.mean() + posterior.stddev() * noise
        vectors = keras.ops.reshape(inputs, (count, -1, inputs.shape[-1]))
        return keras.ops.reshape(vectors @ kernels[layer], (-1, layer.units))

    with sampling(product):
        return network(rows, training=False).numpy().reshape(count, -1, 2).astype(float)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TFSVI_RANDOM_NETWORKS", 12))))
def test_methods_files_and_exports_agree(seed, tmp_path):
    keras.utils.set_random_seed(seed)
    build, names = Builder(seed), ["left", "right"][: 1 + seed % 2]
    inputs = {name: keras.Input((WIDTH // len(names),), name=name) for name in names}
    values = keras.ops.concatenate(list(inputs.values()), axis=1)
    for _ in range(build.pick(1, 2, 3)):
        values = build.block(values)
    network = keras.Model(inputs, build.variational(2)(values))
    classifies = seed % 3 == 2
    model = tfsvi.BayesianModel(network, Categorical() if classifies else Gaussian(0.1))
    x = {
        name: build.random.normal(size=(5, each.shape[1])).astype("f")
        for name, each in inputs.items()
    }

    draws = plain_draws(network, x, 20_000)
    draws = scipy.special.softmax(draws, axis=-1) if classifies else draws
    mean, spread = draws.mean(axis=0), draws.std(axis=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    methods = ["local", "weights"]
    if build.is_shared:
        with pytest.raises(ValueError, match="is shared"):
            Predictor(model, method="moments")
    else:
        methods.append("moments")
    default = Predictor(model).ensemble
    if default.method_name(default.inspector.signature) == "moments":
        methods.append("auto")
    for method in methods:
        outputs = outputs_of(model, x, samples=64 if method == "auto" else 4000, method=method)
        if classifies:
            ours = outputs["probabilities"], outputs["mutual_information"] ** 0.5
            exact = np.sum(draws * np.log(draws / mean), axis=-1).mean(axis=0) ** 0.5
        else:
            ours, exact = (outputs["mean"], outputs["epistemic_variance"] ** 0.5), spread
        assert np.abs((ours[0] - mean) / spread).max() < 0.06
        assert_same(ours[1], exact, rtol=0.06)

    options = {"samples": 8, "method": build.pick(*methods)}
    predictor = Predictor(model, **options)
    assert_same(outputs_of(loaded, x, **options), outputs_of(model, x, **options), 0, 0)
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    run = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    assert_same(run(**x), outputs_of(model, x, **options), 1e-3, 1e-6)
