"""A frame's columns are matched by their names."""

import keras
import numpy as np
import pandas as pd
import pytest

from tests.helpers import assert_same, eager, mlp, regression_data
from tfsvi import Predictor
from tfsvi.layers import DenseFlipout

pytestmark = pytest.mark.slow

X, Y = regression_data(40)


FRAME = pd.DataFrame(X, columns=list("abc"))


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
