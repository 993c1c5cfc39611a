"""A first steered fit standardises inputs that are in their own units."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tfsvi._network.entrance import free_inputs
from tfsvi._network.signature import Signature
from tfsvi._network.units import Units, all_units, set_units, units_of
from tfsvi._tables import workers
from tfsvi._training.input_units import units_for
from tfsvi.export import _litert
from tfsvi.layers import DenseFlipout, Variational

pytestmark = pytest.mark.slow

Z = np.random.default_rng(0).normal(size=(400, 3))
X = (Z * [50_000, 1e-4, 1] + [200_000, 0, 0]).astype("float32")
Y = Z.sum(axis=1, keepdims=True).astype("float32")


def sequential(*first):
    return keras.Sequential([keras.Input((3,)), *first, DenseFlipout(8, "relu"), DenseFlipout(1)])


def model_of(network, likelihood=None, alpha="auto"):
    model = tfsvi.BayesianModel(network, likelihood or tfsvi.likelihoods.Gaussian(), alpha=alpha)
    model.compile(keras.optimizers.Adam(0.03), jit_compile=False)
    return model


def error(means):
    return np.sqrt(np.mean((np.asarray(means) - Y) ** 2)) / Y.std()


def mean(model):
    return model.predict(X, verbose=0)["mean"]


def unscaled(outputs):
    return np.asarray(outputs) * Y.std() + Y.mean()


class Subclassed(keras.Model):
    def __init__(self, finish=lambda outputs, _: outputs):
        super().__init__()
        self.hidden, self.last, self.finish = layers.Dense(8, "relu"), DenseFlipout(1), finish

    def call(self, x):
        return self.finish(self.last(self.hidden(keras.ops.concatenate([x, x[:, :1]], 1))), x)


@pytest.fixture(scope="module")
def fitted():
    keras.utils.set_random_seed(0)
    model = model_of(sequential(layers.Dense(8)))
    model.evaluate(X, Y, verbose=0)  # a loop and an ensemble from before the units
    with pytest.warns(UserWarning, match="has not seen any data"):
        mean(model)
    model.fit(X, Y, epochs=15, verbose=0)
    return model


def test_columns_of_about_unit_size_are_left_alone():
    random = np.random.default_rng(0)
    columns = [Z[:, 0], random.random(400), np.arange(400) < 2, np.ones(400), np.zeros(400)]
    assert units_for(np.stack(columns, axis=1)) is None
    faint = random.random((400, 64)) * np.where(np.arange(64) < 10, 0.01, 1)
    assert units_for(faint) is None


def test_units_are_round_and_ignore_outliers():
    with_outliers = np.where(np.arange(400) < 3, 1e12, 100 * Z[:, 0])
    columns = [
        2020 + 4 * (Z[:, 0] - np.median(Z[:, 0])),
        2**-20 * Z[:, 1],
        with_outliers,
        np.full(400, 1000),
        Z[:, 2],
    ]
    expected = Units([2020, 0, 0, 1024, 0], [4, 2**-20, 128, 1024, 1])
    assert units_for(np.stack(columns, axis=1)) == expected


def test_columns_of_one_kind_share_their_units():
    units = units_for(1000 + Z * [80, 90, 100])
    assert len(set(units.center)) == len(set(units.scale)) == 1


def test_a_pixel_that_was_always_dark_has_the_scale_of_the_others():
    pixels = np.random.default_rng(0).integers(0, 256, (400, 64)) * (np.arange(64) > 0)
    assert set(units_for(pixels).scale) == {64}


def test_everything_takes_raw_inputs(fitted):
    network, likelihood = fitted.network, fitted.likelihood
    assert units_of(network)[0].scale == [2**16, 2**-13, 1]
    assert fitted.evaluate(X, Y, verbose=0) < 0.5
    answers = [mean(fitted), fitted(X), fitted.draws(X, seed=0)[0], unscaled(network(X))]
    answers += [tfsvi.Predictor(fitted, method="moments")(X)["mean"]]
    answers += [unscaled(network.predict(X, verbose=0))]
    wrapping = keras.Sequential([keras.Input((3,)), network])
    for other in (network, wrapping, keras.Model(network.inputs[0], network.outputs[0])):
        answers += [mean(model_of(other, likelihood))]
    assert max(map(error, answers)) < 0.3
    assert not tfsvi.metrics.diagnose(fitted, X, Y).far_from_unit_size


def test_files_keep_the_units(fitted, tmp_path):
    fitted.save(tmp_path / "m.keras")
    fitted.save_weights(tmp_path / "m.weights.h5")
    other = model_of(sequential(layers.Dense(8)))
    other._trainer.build_optimizer()
    other.save_weights(tmp_path / "new.weights.h5")
    other.evaluate(X, Y, verbose=0)
    other.load_weights(tmp_path / "m.weights.h5")
    assert other.evaluate(X, Y, verbose=0) < 0.5
    pickled = pickle.loads(pickle.dumps(tfsvi.Predictor(fitted)))
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for answer in (mean(other), mean(loaded), pickled(X)["mean"]):
        np.testing.assert_allclose(answer, mean(fitted), atol=1e-5)
    other.load_weights(tmp_path / "new.weights.h5")
    assert not all_units(other.network)
    assert other.network.autocast


@pytest.mark.parametrize("quantize", [None, "full_int8"])
def test_a_tflite_file_takes_raw_inputs(fitted, tmp_path, quantize):
    path = tmp_path / "m.tflite"
    tfsvi.export.tflite(
        tfsvi.Predictor(fitted), path, sample_inputs=X, quantize=quantize, batch_size=1
    )
    assert error(_litert.run(path.read_bytes(), {"inputs": X}, 1)["mean"]) < 0.3


def test_a_plain_copy_has_the_units_as_a_layer(fitted, tmp_path):
    tfsvi.mean_network(fitted.network).save(tmp_path / "plain.keras")
    assert error(unscaled(keras.saving.load_model(tmp_path / "plain.keras")(X))) < 0.3


def test_what_would_lose_the_units_warns(fitted, tmp_path):
    with pytest.warns(UserWarning, match="does not hold their units"):
        fitted.network.save(tmp_path / "network.keras")
    with pytest.warns(UserWarning, match="will pass them raw ones"):
        model_of(keras.Sequential([keras.Input((3,)), *fitted.network.layers]))


def test_a_subclassed_network_of_mixed_precision_learns_and_refines():
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = model_of(Subclassed())
    finally:
        keras.config.set_dtype_policy("float32")
    model.fit(X, Y, epochs=15, verbose=0)
    model.refine(X, Y, verbose=0)
    assert error(mean(model)) < 0.3
    assert not tfsvi.metrics.diagnose(model, X, Y).far_from_unit_size


def test_only_the_free_input_of_several_is_standardised():
    keras.utils.set_random_seed(0)
    inputs = {"x": keras.Input((3,), name="x"), "offset": keras.Input((1,), name="offset")}
    network = keras.Model(inputs, DenseFlipout(1)(inputs["x"]) + inputs["offset"])
    model, rates = model_of(network, tfsvi.likelihoods.Poisson()), np.exp(5 + Y / 2)
    x = {"x": X, "offset": np.full((400, 1), 5.0)}
    model.fit(x, np.round(rates), epochs=15, verbose=0)
    assert list(units_of(network)) == [1]
    assert np.abs(np.log(model.predict(x, verbose=0)["mean"] / rates)).mean() < 0.2
    assert np.isfinite(tfsvi.mean_network(network)(x)).all()


def test_a_fixed_alpha_and_later_fits_measure_nothing():
    model = model_of(sequential(), alpha=1.0)
    model.fit(X, Y, verbose=0)
    for each in (model, model_of(model.network)):
        each.alpha = "auto"
        each.fit(X, Y, validation_data=(X, Y), verbose=0)
    assert not all_units(model.network)


def test_a_refused_fit_leaves_no_units():
    model = model_of(sequential())
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=lambda _: 1 / 0)])
    assert not all_units(model.network)


def test_a_backup_keeps_its_own_units(tmp_path):
    first, second = model_of(sequential()), model_of(sequential())
    backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    first.fit(X, Y, callbacks=[backup], verbose=0)
    second.fit(np.concatenate([X, 9 * X]), np.tile(Y, (2, 1)), 32, 2, 0, [backup])
    assert all_units(second.network) == all_units(first.network) != []


def test_an_estimators_network_gets_no_units():
    model = workers._QuietModel(sequential(), tfsvi.likelihoods.Gaussian(), alpha="auto")
    model.compile("adam", jit_compile=False)
    model.fit(X, Y, verbose=0)
    assert not all_units(model.network)


def trained_dense():
    layer = layers.Dense(4)
    layer.build((None, 3))
    layer.bias.assign([0.1, 0.2, 0.3, 0.4])
    return layer


def with_units():
    set_units(network := sequential(), {0: Units([0.0] * 3, [2.0] * 3)})
    return keras.Sequential([keras.Input((3,)), network])


def as_sequence(layer):
    return sequential(layers.Reshape((3, 1)), layer, layers.Flatten())


OWN_PRIOR = tfsvi.priors.Normal(2.0, 0.1)
FREE = {
    "dropout": lambda: sequential(layers.Dropout(0.1), layers.Flatten()),
    "convolution": lambda: as_sequence(tfsvi.layers.Conv1DFlipout(2, 2)),
    "lstm": lambda: as_sequence(Variational(layers.LSTM(2))),
    "bidirectional": lambda: as_sequence(layers.Bidirectional(layers.GRU(2))),
    "subclassed": Subclassed,
}
BOUND = {
    "rescaling": lambda: sequential(layers.Rescaling(0.5)),
    "masking": lambda: sequential(layers.Reshape((3, 1)), layers.Masking(), layers.GRU(2)),
    "embedding": lambda: sequential(layers.Embedding(9, 2), layers.Flatten()),
    "noise": lambda: sequential(layers.GaussianNoise(1.0)),
    "frozen": lambda: sequential(layers.Dense(4, trainable=False)),
    "no bias": lambda: sequential(DenseFlipout(4, use_bias=False)),
    "prior": lambda: sequential(DenseFlipout(4, prior=OWN_PRIOR)),
    "wrapper's prior": lambda: sequential(Variational(layers.Dense(4), prior=OWN_PRIOR)),
    "pretrained": lambda: sequential(trained_dense()),
    "converted": lambda: tfsvi.bayesianize(
        keras.Sequential([keras.Input((3,)), layers.Dense(1)]), verbose=False
    ),
    "offset": lambda: Subclassed(lambda outputs, x: outputs + x[:, :1]),
    "passed on": lambda: Subclassed(lambda outputs, x: keras.ops.concatenate([outputs, x], 1)),
    "called twice": lambda: sequential(shared := layers.Dense(3), keras.Sequential([shared])),
    "has units": with_units,
}


@pytest.mark.parametrize("name", FREE | BOUND)
def test_which_networks_may_have_their_inputs_standardised(name):
    network = (FREE | BOUND)[name]()
    network(np.zeros((2, 3), "float32"))
    assert free_inputs(network, Signature.guesses("x", X)[0]) == ({0} if name in FREE else set())
