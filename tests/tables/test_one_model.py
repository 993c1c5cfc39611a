"""An estimator and its `model_` are one."""

import copy

import numpy as np
import pytest

import tfsvi
from tests.helpers import assert_same
from tests.tables.test_raw_tables import messy
from tfsvi.sklearn import BayesianClassifier, BayesianRegressor

pytestmark = pytest.mark.slow

(FRAME, PRICES, _), (NEW, NEW_PRICES, _) = messy(600, 0), messy(60, 1)
NEW = NEW.assign(floor=[5] * 10 + [10] * 50)  # with a level that `update` must learn
COLUMNS = ["floor", "income", "size"]


def answers(estimator, x):
    if hasattr(estimator, "predict_proba"):
        return [estimator.predict_proba(x), estimator.novelty(x)]
    return [*estimator.predict(x, return_std=True), estimator.novelty(x)]


def models_answers(model, x):
    outputs = tfsvi.Predictor(model).predict(x)
    if "probabilities" in outputs:
        return [outputs["probabilities"], outputs["novelty"]]
    return [outputs["mean"][:, 0], np.sqrt(outputs["variance"][:, 0]), outputs["novelty"]]


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (BayesianRegressor, np.log),
        (BayesianRegressor, np.square),  # which are skewed
        (BayesianClassifier, lambda y: np.where(y > 10, "dear", "cheap")),
    ],
)
def test_they_agree_before_and_after_refine_and_update(kind, targets):
    x, y, new, new_y = FRAME[COLUMNS], targets(PRICES), NEW[COLUMNS], targets(NEW_PRICES)
    estimator = kind(random_state=0, steps=600, rank=64).fit(x, y)
    twin, first = copy.deepcopy(estimator), answers(estimator, new)

    def assert_agree(ours, theirs):
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other, rtol=2e-3, atol=2e-3 * np.abs(own).mean())

    assert_agree(first, models_answers(estimator.model_, new))
    estimator.model_.refine(x, y, rank=64)
    assert_agree(answers(estimator, new), models_answers(estimator.model_, new))
    assert_agree(answers(estimator, new), first)

    estimator.update(new, new_y)
    twin.model_.update(new, new_y)
    assert np.abs(answers(estimator, new)[0] - first[0]).max() > 0.05
    assert_agree(answers(estimator, new), models_answers(twin.model_, new))
    assert_agree(answers(twin, new), answers(estimator, new))
