"""Rows, networks and settings that would get a wrong answer get the right one, or a message."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import tfsvi
from tests.helpers import assert_same, compiled, deep_mlp, eager, mlp, regression_data, untrained
from tfsvi import Predictor, export
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Categorical, Gaussian

pytestmark = pytest.mark.slow

X, Y = regression_data(40)
FRAME = pd.DataFrame(X, columns=list("abc"))


def network(*body):
    return keras.Sequential([keras.Input((3,), name="features"), *body])


def plain_trunk():
    return untrained(network(layers.Dense(32, "relu"), layers.Dense(32, "relu"), DenseFlipout(1)))


def deep_classifier():
    body = [DenseFlipout(32, "relu") for _ in range(4)]
    return tfsvi.BayesianModel(network(*body, DenseFlipout(3)), Categorical())


def answers_of_files(predictor, x, folder, **options):
    export.saved_model(predictor, folder / "1")
    loaded = tf.saved_model.load(folder / "1")
    yield {k: v.numpy() for k, v in loaded.signatures["serving_default"](features=x).items()}
    export.tflite(predictor, folder / "model.tflite", sample_inputs=X, **options)
    yield Interpreter(str(folder / "model.tflite")).get_signature_runner()(features=x)


@pytest.mark.parametrize(
    ("make", "method"),
    [(plain_trunk, "local"), (plain_trunk, "moments"), (deep_classifier, "local")],
)
def test_a_file_answers_a_bad_row_with_nan_and_its_neighbours_as_ever(make, method, tmp_path):
    predictor = Predictor(make(), samples=8, method=method).calibrate(X, Y > 10)
    x = X[:12].copy()
    x[1::2, 0] = np.nan, np.inf, -np.inf, 3e38, 1e20, -1e19
    for outputs in answers_of_files(predictor, x, tmp_path):
        assert_same({k: v[::2] for k, v in outputs.items()}, predictor.predict(x[::2]), 1e-4, 1e-5)
        assert not outputs.pop("prediction_set", np.zeros(12))[1::2].any()
        assert all(np.isnan(value[1::2]).all() for value in outputs.values())


def test_python_names_a_row_that_overflows():
    model, x = untrained(deep_mlp()), X.copy()
    x[5, 1] = 1e20
    predictor = Predictor(model, samples=8)
    for call in (
        predictor,
        predictor.predict,
        predictor.distribution,
        predictor.draws,
        model.predict,
    ):
        with pytest.raises(ValueError, match="in row 5 that overflow"):
            call(x)


def test_huge_inputs_that_the_network_scales_down_are_answered():
    scaled = untrained(network(layers.Rescaling(1e-25), mlp()))
    assert_same(Predictor(scaled).predict(X * 1e25), Predictor(untrained(mlp())).predict(X), 1e-4)


@pytest.mark.parametrize("make", [lambda: mlp(2), lambda: keras.Sequential([DenseFlipout(2)])])
def test_columns_are_taken_by_name_after_saving_too(make, tmp_path):
    targets = pd.DataFrame({"u": Y[:, 0], "v": -9 * Y[:, 0]})
    x, y = FRAME[list("cab")].assign(extra=1), targets[["v", "u"]]
    model = eager(make())
    logs = model.fit(FRAME, targets, validation_data=(x, y), verbose=0).history
    assert logs["val_loss"] == [model.evaluate(X, targets.to_numpy(), verbose=0)]
    assert logs["val_loss"] == [model.evaluate(x, y, verbose=0)]
    expected = Predictor(model).calibrate(X, targets.to_numpy()).predict(X)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert_same(Predictor(each).calibrate(x, y).predict(x), expected)
        assert_same(each.predict(x, verbose=0)["mean"], expected["mean"])
        assert_same(each.predict(pd.DataFrame(X), verbose=0)["mean"], expected["mean"])
        with pytest.raises(ValueError, match=r"on: \['a', 'b', 'c'\]. Received: \['b', 'a', 'z'"):
            each.predict(FRAME.set_axis(list("baz"), axis=1))
        with pytest.warns(UserWarning, match="taken by position"):
            renamed = each.predict(FRAME.rename(columns={"c": "z"}), verbose=0)
        assert_same(renamed["mean"], expected["mean"])


def test_the_numbers_that_a_frame_makes_up_select_no_columns():
    plain, shuffled, frame = eager(), eager(), pd.DataFrame(X)
    plain.train_on_batch(frame, Y, num_examples=40)
    shuffled.train_on_batch(frame[[2, 0, 1]], Y, num_examples=40)
    assert_same(Predictor(plain).predict(frame[[2, 0, 1]]), Predictor(plain).predict(X))
    with pytest.raises(ValueError, match=r"has shape \(40, 4\)"):
        Predictor(plain).predict(pd.DataFrame(np.hstack([Y, X])))
    with pytest.warns(UserWarning, match="taken by position"):
        assert_same(Predictor(shuffled).predict(frame), Predictor(shuffled).predict(X))


@pytest.mark.parametrize("order", [1, -1])
def test_a_mixture_takes_the_columns_of_the_member_that_knows_them(order):
    models = [eager(), eager()]
    for model, x in zip(models, (X, FRAME), strict=True):
        model.train_on_batch(x, Y, num_examples=40)
    predictor = Predictor(models[::order])
    assert_same(predictor.predict(FRAME[list("cab")]), predictor.predict(X))


def test_a_mixture_of_models_that_saw_the_columns_in_other_orders_is_refused():
    models = [eager(), eager()]
    for model, order in zip(models, ("abc", "cab"), strict=True):
        model.train_on_batch(FRAME[list(order)], Y, num_examples=40)
    with pytest.raises(ValueError, match=r"`model\[1\]` has the columns"):
        Predictor(models)


ACTIVATIONS = sorted(
    name
    for name in vars(keras.activations)
    if name[0] != "_" and name not in ("get", "serialize", "deserialize", "threshold")
)
REFUSED = {"exponential", "glu", "hard_shrink", "log_softmax", "softmax", "sparsemax"}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_moments_of_every_activation_are_those_of_weight_draws_or_refused(name):
    first, last = DenseFlipout(4, name, init_stddev=1.8), DenseFlipout(1, init_stddev=0.1)
    model = untrained(network(first) if name == "glu" else network(first, last))
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"has the activation `{name}`"):
            Predictor(model, method="moments")
        return
    first.set_kernel_posterior(4 * first.kernel_posterior.mean(), 1.8)
    x = np.vstack([size * X[:3] for size in (0.3, 1, 5, 30)])
    draws = model.draws(x, 100_000, seed=0).numpy()
    outputs = Predictor(model, method="moments").distribution(x).components_distribution.mean()
    assert np.abs((np.mean(outputs, 1) - draws.mean(axis=0)) / draws.std(axis=0)).max() < 0.04
    assert_same(np.std(outputs, 1), draws.std(axis=0), rtol=0.04)


def test_moments_refuse_a_relu_that_jumps():
    body = [DenseFlipout(4), layers.ReLU(threshold=1.0, name="jump"), DenseFlipout(1)]
    with pytest.raises(ValueError, match="cannot handle 'jump'"):
        Predictor(untrained(network(*body)), method="moments")


@pytest.mark.parametrize("method", ["local", "weights", "moments"])
@pytest.mark.parametrize("likelihood", [lambda: Gaussian(1.0), Categorical])
def test_nesting_changes_no_answer(method, likelihood):
    a, b, c = (DenseFlipout(6, name, init_stddev=0.2) for name in ("relu", "relu", None))
    nest = keras.Sequential
    forms = [network(a, b, c), network(nest([a, b, c])), network(a, nest([nest([b]), c]))]
    flat, *others = (
        Predictor(tfsvi.BayesianModel(each, likelihood()), samples=8, method=method)(X)
        for each in forms
    )
    for other in others:
        assert_same(other, flat)


def test_nesting_changes_no_training_step():
    models = [eager(mlp()), eager(network(mlp()))]
    flat, nested = (each.fit(X, Y, batch_size=8, verbose=0).history for each in models)
    assert nested == flat


def test_one_sample_and_draws_that_never_differ_warn():
    with pytest.warns(UserWarning, match="`samples=1` has no spread"):
        Predictor(untrained(mlp()), samples=1)
    dead = network(
        DenseFlipout(4, "relu", bias_initializer=keras.initializers.Constant(-99)), DenseFlipout(2)
    )
    for model in (
        untrained(dead),
        untrained(mlp(init_stddev=1e-12)),
        tfsvi.BayesianModel(dead, Categorical()),
    ):
        with pytest.warns(UserWarning, match="draws are the same"):
            Predictor(model, method="weights").predict(X)
    assert Predictor(untrained(mlp())).predict([[0, 0, 0]])["epistemic_variance"] < 1e-20  # silent


@pytest.mark.parametrize("samples", [10**8, 10**9])
def test_too_many_samples_are_refused_at_once(samples):
    model = untrained(mlp())
    for call in (lambda: Predictor(model, samples=samples), lambda: model.draws(X, samples)):
        with pytest.raises(ValueError, match="`samples` must be at most 1,048,576"):
            call()


@pytest.mark.parametrize("method", ["local", "weights"])
def test_samples_that_a_wide_network_cannot_hold_are_refused(method):
    model = untrained(network(DenseFlipout(4096, "tanh"), DenseFlipout(1)))
    with pytest.raises(ValueError, match=r"GB for this network\. Take fewer samples"):
        Predictor(model, samples=10**6, method=method).predict(X)


def test_a_wide_trunk_counts_once_toward_the_limit():
    trunk = [layers.RepeatVector(2**18), layers.GlobalAveragePooling1D()]  # 3 MB for a row
    wide, narrow = (untrained(network(*each, mlp())) for each in (trunk, []))
    outputs = [Predictor(each, samples=2000).predict(np.ones((1, 3))) for each in (wide, narrow)]
    assert_same(*outputs)


@pytest.mark.parametrize("method", ["local", "weights"])
def test_a_layer_may_be_called_through_a_closure(method):
    class Indirect(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = mlp()
            self.run = lambda x: self.inner(x)

        def call(self, inputs):
            return self.run(inputs)

    model = untrained(Indirect())
    model(X)
    assert_same(model.draws(X, 4, seed=0), untrained(mlp()).draws(X, 4, seed=0))
    draws = model.draws(X, 4000, seed=0).numpy()
    outputs = Predictor(model, samples=1000, method=method).predict(X)
    assert_same(np.sqrt(outputs["epistemic_variance"]), draws.std(axis=0), rtol=0.1)


def test_a_certain_class_is_not_taken_for_a_lack_of_spread():
    model = tfsvi.BayesianModel(mlp(3), Categorical())
    model.network.layers[-1].bias.assign([40.0, 0.0, 0.0])
    assert (Predictor(model).predict(X)["mutual_information"] < 1e-9).all()  # with no warning


def test_a_stateful_layer_is_refused_by_name():
    body = [layers.LSTM(2, stateful=True, name="memory"), DenseFlipout(1)]
    with pytest.raises(ValueError, match="'memory' has `stateful=True`"):
        untrained(keras.Sequential([keras.Input((4, 3), batch_size=8), *body]))


def test_metrics_run_a_wrapped_layer_from_the_predictors_trace():
    calls = []

    def counted(values):
        calls.append(1)
        return values

    body = [layers.Reshape((3, 1)), Variational(layers.SimpleRNN(2, counted)), DenseFlipout(1)]
    predictor = Predictor(untrained(network(*body)), samples=4)
    mean = predictor.predict(X)["mean"]
    calls.clear()
    scores = tfsvi.metrics.evaluate(predictor, X, Y)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((mean - Y) ** 2)))
    assert not calls


@pytest.mark.parametrize("wrap", [Variational, lambda layer: layer])
def test_a_recurrent_network_trains_without_a_warning_by_default(wrap):
    model = compiled(
        network(layers.Reshape((3, 1)), wrap(layers.GRU(2)), DenseFlipout(1)), jit_compile="auto"
    )
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"])
