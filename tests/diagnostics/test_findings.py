"""The warning at the end of `fit`, and `metrics.diagnose`."""

import keras
import numpy as np
import pandas as pd
import pytest

import tfsvi
from tests.helpers import classification_data, compiled, eager, mlp, regression_data, untrained
from tfsvi.layers import DenseFlipout, Variational
from tfsvi.likelihoods import Bernoulli, Categorical, StudentT
from tfsvi.metrics import diagnose
from tfsvi.priors import Normal

pytestmark = pytest.mark.slow

X, Y = regression_data(100)
X_TEST, Y_TEST = regression_data(500, seed=1)
NOISE = np.random.default_rng(1).normal(size=100)


def wide(outputs=1, **options):
    sizes = [(96, "relu"), (96, "relu"), (outputs, None)]
    return keras.Sequential([keras.Input((3,)), *(DenseFlipout(*x, **options) for x in sizes)])


def train(model, x, y, steps=1500):
    model.fit(x, y, steps_per_epoch=steps, verbose=0)
    return model


def linear(mean, stddev, noise=0.5):
    """The model that made `Y`, but for these weights."""
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1, name="only")])
    network.layers[0].set_kernel_posterior(np.reshape(mean, (3, 1)), np.reshape(stddev, (3, 1)))
    network.layers[0].bias.assign([10.0])
    return untrained(network, noise)


@pytest.fixture(scope="module")
def wide_model(reusable):
    keras.utils.set_random_seed(0)
    return reusable(compiled(wide(), rate=0.02))


@pytest.mark.parametrize("learns_prior", [False, True])
def test_a_collapse_gets_one_warning_and_the_same_diagnosis(learns_prior, wide_model):
    model = compiled(wide(prior=Normal(scale=None)), rate=0.02) if learns_prior else wide_model()
    with pytest.warns(UserWarning, match="has collapsed.*leave `alpha` out") as raised:
        train(model, X[:50], Y[:50])
    assert [each.filename for each in raised] == [__file__]
    found = diagnose(model, X_TEST, Y_TEST)
    assert found.skill < 0.1
    assert max(found.switched_off.values()) > 0.9
    assert found.next_step.startswith("The model has collapsed")
    if not learns_prior:
        assert diagnose(model, X[:50], Y[:50]).next_step == str(raised[0].message)


def test_the_remedy_for_a_collapse_works():
    mended = train(compiled(wide(), alpha="auto", refine=True, rate=0.02), X[:50], Y[:50])
    assert diagnose(mended, X_TEST, Y_TEST).skill > 0.75


def test_a_collapsed_classifier_gets_it_too():
    model = compiled(mlp(3, init_stddev=0.01), Categorical(), alpha=100, rate=0.05)
    with pytest.warns(UserWarning, match="has collapsed"):
        train(model, *classification_data(100), steps=600)


def test_noise_that_outgrows_the_targets_gets_it_while_the_mean_is_still_good():
    model = compiled(linear([3, -1, 0], [0.1] * 3).network, untrained(mlp()).likelihood, rate=0.0)
    train(model, X, Y, steps=1)
    model.network.layers[0].set_kernel_posterior([[3], [-1], [0]], 5.0)
    with pytest.warns(UserWarning, match="carrying the model to a collapse"):
        train(model, X, Y, steps=200)
    train(model, X, Y, steps=10)  # too soon to look again


def test_a_network_that_has_yet_to_learn_is_not_taken_to_have_collapsed():
    model = train(
        compiled(wide(init_stddev=0.3), alpha=0, optimizer=keras.optimizers.SGD(1e-9)),
        X,
        Y,
        steps=200,
    )
    found = diagnose(model, X, Y)
    assert found.skill < found.reference_skill / 2


def test_refining_makes_up_for_underfitting():
    model = train(compiled(rate=1e-6), X, Y, steps=1)
    model.refine(X, Y)
    assert diagnose(train(model, X, Y, steps=200), X_TEST, Y_TEST).skill > 0.75


@pytest.mark.parametrize("cluster", [False, True])
def test_a_robust_fit_of_outliers_on_one_side_gets_no_warning(cluster):
    x, y = regression_data(400)
    y = y + 30 * (x[:, 2:] > 1.3 if cluster else np.arange(400)[:, None] % 4 == 0)
    network = keras.Sequential([keras.Input((3,)), DenseFlipout(1)]) if cluster else mlp()
    found = diagnose(train(compiled(network, StudentT(df=2.1), rate=0.02), x, y), x, y)
    assert max(found.skill, 0) < found.reference_skill / 2


@pytest.mark.parametrize("labels", [1, 2, 3])
def test_yes_or_no_labels_are_checked_and_diagnosed(labels):
    model = compiled(mlp(labels, init_stddev=0.01), Bernoulli(), rate=0.05)
    y, y_test = X[:, :labels] > 0, X_TEST[:, :labels] > 0
    train(model, X, y, steps=600)
    probabilities = model.predict(X_TEST, verbose=0)["probabilities"][..., 1].reshape(y_test.shape)
    errors = [np.mean((each - y_test) ** 2) for each in (probabilities, y_test.mean(axis=0))]
    assert diagnose(model, X_TEST, y_test).skill == pytest.approx(1 - np.sqrt(np.divide(*errors)))
    model.alpha = 100
    with pytest.warns(UserWarning, match="has collapsed"):
        train(model, X, y, steps=600)


def test_the_check_reads_little_of_a_stream_and_its_failure_keeps_the_fit(monkeypatch):
    class Many(keras.utils.PyDataset):
        def __len__(self):
            return 10**4

        def __getitem__(self, index):
            read.append(index)
            return X, Y

    def refuse(*_):
        raise ValueError("Too large.")

    read, model = [], compiled(mlp(), untrained(mlp()).likelihood, alpha=1e8, rate=0.05)
    monkeypatch.setattr("tfsvi._diagnostics.evidence.Ensemble", refuse)
    with pytest.warns(UserWarning, match="could not check it. Too large"):
        assert model.fit(Many(), steps_per_epoch=200, num_examples=10**6, verbose=0).epoch == [0]
    assert len(read) < 300


def test_pure_noise_and_a_constant_get_no_warning(wide_model):
    model = wide_model()
    for y in (np.zeros(100), NOISE):
        train(model, X, y)
    assert diagnose(model, X, NOISE).next_step.startswith("Neither the model nor a simple fit")


def test_a_healthy_fit_does_not_pay_for_the_reference(monkeypatch):
    monkeypatch.setattr("tfsvi._diagnostics.evidence.reference_skill", None)
    model = train(compiled(rate=0.02), X, Y, steps=3000)
    assert min(model._trainer.health_check.signal_to_noise()) < 0.5


def test_skill_and_coverage_are_those_of_the_scores():
    model = linear([3, -1, 0], [0.01, 0.01, 0.2])
    found, scores = (each(model, X_TEST, Y_TEST) for each in (diagnose, tfsvi.metrics.evaluate))
    assert found.skill == pytest.approx(1 - scores["rmse"] / Y_TEST.std())
    assert found.coverage == scores["coverage"]
    assert (found.switched_off, found.far_from_unit_size) == ({"only": 0}, {})
    assert "model.refine" in found.next_step
    model.refine(X, Y)
    assert diagnose(model, X_TEST, Y_TEST).next_step.startswith("None")
    assert "calibrate" in diagnose(model, X_TEST, Y_TEST + NOISE.repeat(5)[:, None]).next_step
    assert "less sure of these rows" in diagnose(model, X, 10 + X @ [3, -1, 0]).next_step


def test_the_input_with_the_unsure_weight_drives_the_uncertainty():
    model = linear([3, -1, 0], [0.01, 0.01, 0.2])
    x = X_TEST.copy()
    x[:, 2] = np.abs(x[:, 2])
    ((name, driver),) = diagnose(model, x, Y_TEST).drivers.items()
    assert name == "x[2]"
    assert driver.share > 0.9
    assert (driver.low, driver.high) == pytest.approx((np.sort(x[:, 2])[400], x[:, 2].max()))


@pytest.mark.parametrize(
    ("mean", "noise", "start"),
    [
        ([3, -1, 0], 0.2, "The model is too sure"),
        ([3, -1, 0], 2.0, "The model is less sure"),
        ([0.3, 0, 0], 3.0, "The model misses"),
    ],
)
def test_each_fault_has_its_next_step(mean, noise, start):
    assert diagnose(linear(mean, [0.01] * 3, noise), X_TEST, Y_TEST).next_step.startswith(start)


def test_units_that_are_drowned_or_dead_are_switched_off():
    network = mlp(init_stddev=0.01)
    hidden = network.layers[0]
    hidden.set_kernel_posterior(
        np.ones((3, 8)), np.repeat([[5, 0.01]], [2, 6], axis=1).repeat(3, 0)
    )
    hidden.bias.assign([0] * 7 + [-100])
    assert diagnose(untrained(network), X, Y).switched_off[hidden.name] == 3 / 8


def test_inputs_are_judged_after_normalisation_and_named_by_their_columns():
    frame = pd.DataFrame(X * [1, 500, 1e-3], columns=["age", "income", "dose"])
    found = diagnose(train(eager(), frame, Y, steps=1), frame, Y)
    assert list(found.far_from_unit_size) == ["income", "dose"]
    assert "Normalization" in found.next_step
    assert all(each in str(found) for each in ("income is about", "dose spans only 0.00"))
    assert max(map(len, str(found).splitlines())) <= 100

    scale = keras.layers.Normalization()
    scale.adapt(frame.to_numpy())
    network = keras.Sequential([keras.Input((3,)), scale, mlp()])
    assert not diagnose(untrained(network), frame, Y).far_from_unit_size


def test_a_plain_trunk_is_judged_by_its_inputs_and_not_by_its_features():
    trunk = keras.layers.Dense(8, "relu", kernel_initializer=keras.initializers.Constant(1e-3))
    model = untrained(keras.Sequential([keras.Input((3,)), trunk, DenseFlipout(1)]))
    assert list(diagnose(model, X * [1, 1, 20], Y).far_from_unit_size) == ["x[2]"]


def test_a_classifier_of_tokens():
    x = np.random.default_rng(0).integers(50, size=(40, 4))
    layers = [Variational(keras.layers.Embedding(50, 4)), keras.layers.GlobalAveragePooling1D()]
    inputs = keras.Input((4,), dtype="int32")
    network = keras.Sequential([inputs, *layers, DenseFlipout(1)])
    found = diagnose(tfsvi.BayesianModel(network, Bernoulli()), x, x[:, 0] % 2)
    assert (len(found.switched_off), found.far_from_unit_size) == (2, {})
    assert found.promised == pytest.approx(0.5, abs=0.02)
    assert "accuracy" in str(found)


def test_bad_input_to_diagnose():
    model = linear([3, -1, 0], [0.01] * 3)
    with pytest.raises(TypeError, match="Received a Predictor"):
        diagnose(tfsvi.Predictor(model), X, Y)
    with pytest.raises(ValueError, match="one value in all 100"):
        diagnose(model, X, np.full(100, 0.1))


def test_the_ties_of_counts_are_no_sign_of_too_little_confidence():
    network = linear([0.5, -0.5, 0], [0.01] * 3).network
    network.layers[-1].bias.assign([-1.0])
    model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Poisson(standardize=False), alpha=1.0)
    counts = tfsvi.Predictor(model).distribution(X_TEST).sample(seed=(0, 0)).numpy()
    found = diagnose(model, X_TEST, counts)
    assert found.coverage > 0.96
    assert "less sure" not in found.next_step
