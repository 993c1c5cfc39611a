"""A first steered fit standardises inputs that are in their own units."""

import functools
import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.helpers import assert_same
from tfsvi._training.input_units import units_for
from tfsvi.export import _litert
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.layers._base import variational_layers
from tfsvi.layers._inputs import InputUnits

Z = np.random.default_rng(0).normal(size=(400, 3))
X = (Z * [50_000, 1e-4, 1] + [200_000, 0, 0]).astype("float32")
Y = Z.sum(axis=1, keepdims=True).astype("float32")


def sequential(*first):
    return keras.Sequential([keras.Input((3,)), *first, DenseFlipout(8, "relu"), DenseFlipout(1)])


def model_of(network, likelihood=None, alpha="auto", **options):
    likelihood = likelihood or tfsvi.likelihoods.Gaussian()
    model = tfsvi.BayesianModel(network, likelihood, alpha=alpha, refine=False)
    model.compile(**{"optimizer": keras.optimizers.Adam(0.03), "jit_compile": False, **options})
    return model


def units_in(model):
    """Those of the variational layers, and then those of the plain ones."""
    own = [each.input_units for each in variational_layers(model.network) if each.input_units]
    return [*own, *model.state.memory.plain_units.values()]


def begin_fit(model, x=X, y=Y, **options):
    """Makes a fit's preparations, and no step."""
    model.fit(x, y, epochs=0, verbose=0, **options)
    return model


def error(means):
    return np.sqrt(np.mean((np.asarray(means) - Y) ** 2)) / Y.std()


def mean(model):
    return model.predict(X, verbose=0)["mean"]


def unscaled(outputs):
    return np.asarray(outputs) * Y.std() + Y.mean()


class Subclassed(keras.Model):
    def __init__(self, first=DenseFlipout, finish=lambda outputs, _: outputs, **options):
        super().__init__(**options)
        self.hidden, self.last, self.finish = first(8, "relu"), DenseFlipout(1), finish

    def call(self, x):
        return self.finish(self.last(self.hidden(keras.ops.concatenate([x, x[:, :1]], 1))), x)


FIRST_LAYERS = {"variational": list, "plain": lambda: [layers.Dense(8)]}


@functools.cache
def trained(kind):
    keras.utils.set_random_seed(0)
    model = model_of(sequential(*FIRST_LAYERS[kind]()))
    model.evaluate(X, Y, verbose=0)  # traces from before the units
    model.network.predict(X, verbose=0)
    with pytest.warns(UserWarning, match="has not seen any data"):
        mean(model)
    model.fit(X, Y, epochs=15, verbose=0)
    return model


@pytest.fixture(params=FIRST_LAYERS)
def kind(request):
    return request.param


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
    expected = InputUnits([2020, 0, 0, 1024, 0], [4, 2**-20, 128, 1024, 1])
    assert units_for(np.stack(columns, axis=1)) == expected


def test_columns_of_one_kind_share_their_units():
    units = units_for(1000 + Z * [80, 90, 100])
    assert len(set(units.center)) == len(set(units.scale)) == 1


def test_a_pixel_that_was_always_dark_has_the_scale_of_the_others():
    pixels = np.random.default_rng(0).integers(0, 256, (400, 64)) * (np.arange(64) > 0)
    assert set(units_for(pixels).scale) == {64}


@pytest.mark.slow
def test_everything_takes_raw_inputs(kind):
    fitted = trained(kind)
    network, likelihood = fitted.network, fitted.likelihood
    assert [each.scale for each in units_in(fitted)] == [[2**16, 2**-13, 1]]
    assert fitted.evaluate(X, Y, verbose=0) < 0.5
    answers = [mean(fitted), fitted(X), fitted.draws(X, seed=0)[0], unscaled(network(X))]
    answers += [tfsvi.Predictor(fitted, method=x).predict(X)["mean"] for x in ("local", "moments")]
    answers += [unscaled(network.predict(X, verbose=0))]
    for other in (
        network,
        keras.Sequential([keras.Input((3,)), network]),
        keras.Model(network.inputs[0], network.outputs[0]),
        keras.Sequential([keras.Input((3,)), *network.layers]),
    ):
        answers += [mean(model_of(other, likelihood)), unscaled(other(X))]
    assert max(map(error, answers)) < 0.3
    assert not tfsvi.metrics.diagnose(fitted, X, Y).far_from_unit_size


@pytest.mark.slow
def test_files_keep_the_units(kind, tmp_path):
    fitted, other = trained(kind), model_of(sequential(*FIRST_LAYERS[kind]()))
    fitted.save(tmp_path / "m.keras")
    fitted.save_weights(tmp_path / "m.weights.h5")
    other.optimizer.build(other.trainable_weights)
    other.save_weights(tmp_path / "new.weights.h5")
    other.evaluate(X, Y, verbose=0)
    other.load_weights(tmp_path / "m.weights.h5")
    assert other.evaluate(X, Y, verbose=0) < 0.5
    pickled = pickle.loads(pickle.dumps(tfsvi.Predictor(fitted)))
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert units_in(loaded) == units_in(other) == units_in(fitted)
    for answer in (mean(other), mean(loaded), pickled(X)["mean"]):
        np.testing.assert_allclose(answer, mean(fitted), atol=1e-5)
    other.load_weights(tmp_path / "new.weights.h5")
    assert not units_in(other)


@pytest.mark.slow
def test_the_network_alone_and_its_plain_copy_load_and_take_raw_inputs(kind, tmp_path):
    network = trained(kind).network
    for each in (network, tfsvi.mean_network(network)):
        each.save(tmp_path / "network.keras")
        assert error(unscaled(keras.saving.load_model(tmp_path / "network.keras")(X))) < 0.3


@pytest.mark.slow
def test_a_tflite_file_takes_raw_inputs(kind, tmp_path):
    predictor, path = tfsvi.Predictor(trained(kind)), tmp_path / "m.tflite"
    tfsvi.export.tflite(predictor, path, sample_inputs=X, batch_size=1)
    assert error(_litert.run(path.read_bytes(), {"inputs": X}, 1)["mean"]) < 0.3


@pytest.mark.slow
def test_an_integer_file_takes_raw_pixels(tmp_path):
    pixels, model = np.float32(120 + 40 * Z), model_of(sequential(layers.Dense(8)))
    model.fit(pixels, Y, epochs=15, verbose=0)
    predictor, path = tfsvi.Predictor(model), tmp_path / "m.tflite"
    tfsvi.export.tflite(predictor, path, sample_inputs=pixels, quantize="full_int8", batch_size=1)
    assert error(_litert.run(path.read_bytes(), {"inputs": pixels}, 1)["mean"]) < 0.3


def as_sequence(layer):
    return keras.Sequential(
        [keras.Input((2, 3)), layer, layers.Flatten(), DenseFlipout(1, seed=1, use_bias=False)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "use_ema"),
    [
        (lambda: layers.Conv1D(2, 2), True),
        (lambda: layers.Bidirectional(layers.GRU(2, unroll=True)), False),
    ],
)
def test_a_plain_layer_trains_as_it_would_on_standardised_inputs(make, use_ema):
    raw, y = X[:64].reshape(32, 2, 3), Y[:32]
    units, models = units_for(X[:64]), []
    for x in (raw, units(raw).numpy()):
        keras.utils.set_random_seed(0)
        optimizer = keras.optimizers.Adam(0.03, use_ema=use_ema, ema_momentum=0.5)
        model = begin_fit(
            model_of(as_sequence(make()), optimizer=optimizer, run_eagerly=True), x, y
        )
        for _ in range(3):
            model.train_on_batch(x, y, num_examples=32)
        optimizer.finalize_variable_values(model.trainable_weights)
        models.append(model.draws(x, 2, seed=0))
    assert_same(*models, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_subclassed_network_of_mixed_precision_learns_and_refines():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = model_of(Subclassed(autocast=False))
    finally:
        keras.config.set_dtype_policy("float32")
    model.fit(X, Y, epochs=15, verbose=0)
    model.refine(X, Y, rank=16, verbose=0)
    assert error(mean(model)) < 0.3
    assert not tfsvi.metrics.diagnose(model, X, Y).far_from_unit_size


@pytest.mark.slow
def test_an_offset_keeps_its_units():
    inputs = {"x": keras.Input((3,), name="x"), "offset": keras.Input((1,), name="offset")}
    network = keras.Model(inputs, DenseFlipout(1)(inputs["x"]) + inputs["offset"])
    model, rates = model_of(network, tfsvi.likelihoods.Poisson()), np.exp(5 + Y / 2)
    x = {"x": X, "offset": np.full((400, 1), 5.0)}
    model.fit(x, np.round(rates), epochs=15, verbose=0)
    assert np.abs(np.log(model.predict(x, verbose=0)["mean"] / rates)).mean() < 0.2
    assert np.isfinite(tfsvi.mean_network(network)(x)).all()


@pytest.mark.slow
def test_columns_that_are_learned_and_values_that_are_masked_are_not_measured():
    x = keras.Input((3,))
    learned = DenseFlipout(2, use_bias=False)(x)
    model = begin_fit(model_of(keras.Model(x, DenseFlipout(1)(layers.Concatenate()([learned, x])))))
    assert [each.scale for each in units_in(model)] == [[1, 1, 2**16, 2**-13, 1]]
    assert np.isfinite(model.draws(X)).all()

    padded = np.stack([X, np.full_like(X, -1e9)], axis=1)
    body = layers.Masking(-1e9), Variational(layers.GRU(2)), DenseFlipout(1)
    model = begin_fit(model_of(keras.Sequential([keras.Input((2, 3)), *body])), padded)
    assert units_in(model) == [units_for(X)]


@pytest.mark.slow
def test_a_fixed_alpha_and_later_fits_measure_nothing():
    model = model_of(sequential(), alpha=1.0, run_eagerly=True)
    model.fit(X[:64], Y[:64], verbose=0)
    for each in (model, model_of(model.network)):
        each.alpha = "auto"
        assert not units_in(begin_fit(each, validation_data=(X, Y)))


@pytest.mark.slow
def test_a_refused_fit_leaves_no_units(kind):
    model = model_of(sequential(*FIRST_LAYERS[kind]()))
    before = model.network.get_weights()
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=lambda _: 1 / 0)])
    assert not units_in(model)
    assert_same(model.network.get_weights(), before, 0, 0)


@pytest.mark.slow
def test_a_backup_keeps_its_own_units(kind, tmp_path):
    trained(kind).save_weights(tmp_path / "latest.weights.h5")
    model = model_of(sequential(*FIRST_LAYERS[kind]()))
    begin_fit(model, 9 * X, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert units_in(model) == units_in(trained(kind))


def trained_dense():
    layer = layers.Dense(4)
    layer.build((None, 3))
    layer.bias.assign([0.1, 0.2, 0.3, 0.4])
    return layer


def behind_reshape(*body):
    return sequential(layers.Reshape((1, 3)), *body, layers.Flatten())


OWN_PRIOR = tfsvi.priors.Normal(2.0, 0.1)
STANDARDIZED = {
    "dropout": lambda: sequential(layers.Dropout(0.1), layers.Flatten()),
    "convolution": lambda: behind_reshape(tfsvi.layers.Conv1DFlipout(2, 1)),
    "lstm": lambda: behind_reshape(Variational(layers.LSTM(2, unroll=True))),
    "subclassed": lambda: Subclassed(layers.Dense),
    "offset": lambda: Subclassed(finish=lambda outputs, x: outputs + 1e-6 * x[:, :1]),
}
UNCHANGED = {
    "normalised": lambda: sequential(layers.Normalization(mean=X.mean(0), variance=X.var(0))),
    "frozen": lambda: sequential(layers.Dense(4, trainable=False)),
    "no bias": lambda: sequential(DenseFlipout(4, use_bias=False)),
    "prior": lambda: sequential(DenseFlipout(4, prior=OWN_PRIOR)),
    "wrapper's prior": lambda: sequential(Variational(layers.Dense(4), prior=OWN_PRIOR)),
    "pretrained": lambda: sequential(trained_dense()),
    "wrapped pretrained": lambda: sequential(Variational(trained_dense())),
    "converted": lambda: tfsvi.bayesianize(
        keras.Sequential([keras.Input((3,)), layers.Dense(1)]), verbose=False
    ),
    "has units": lambda: keras.Sequential([keras.Input((3,)), trained("variational").network]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STANDARDIZED | UNCHANGED)
def test_only_a_new_affine_layer_starts_from_standardised_inputs(name):
    model = model_of(
        (STANDARDIZED | UNCHANGED)[name](), tfsvi.likelihoods.Gaussian(1.0, standardize=False)
    )
    model(X[:2])
    before = model._inspector.outputs_at_means(model._inspector.signature, [X[:8]])
    begin_fit(model, X[:8], Y[:8])
    after = model._inspector.outputs_at_means(model._inspector.signature, [X[:8]])
    assert np.abs(after).max() < 10 if name in STANDARDIZED else np.array_equal(after, before)
