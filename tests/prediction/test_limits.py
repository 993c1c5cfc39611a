"""Too few samples get a warning, and too many an error."""

import keras
import numpy as np
import pytest
from keras import layers

import tfsvi
from tests.helpers import assert_same, mlp, regression_data, untrained
from tests.prediction.helpers import network, outputs_of
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout
from tfsvi.likelihoods import Categorical

X, Y = regression_data(40)


@pytest.mark.slow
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
            outputs_of(model, X, method="weights")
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
        outputs_of(model, X, samples=10**6, method=method)


@pytest.mark.slow
def test_a_wide_trunk_counts_once_toward_the_limit():
    trunk = [layers.RepeatVector(2**18), layers.GlobalAveragePooling1D()]  # 3 MB for a row
    wide, narrow = (untrained(network(*each, mlp())) for each in (trunk, []))
    outputs = [Predictor(each, samples=2000).predict(np.ones((1, 3))) for each in (wide, narrow)]
    assert_same(*outputs)


def test_a_certain_class_is_not_taken_for_a_lack_of_spread():
    model = tfsvi.BayesianModel(mlp(3), Categorical())
    model.network.layers[-1].bias.assign([40.0, 0.0, 0.0])
    assert (outputs_of(model, X)["mutual_information"] < 1e-9).all()  # with no warning
