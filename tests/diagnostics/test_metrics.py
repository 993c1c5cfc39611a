"""The scores of `metrics`, against closed forms and other libraries."""

import keras
import numpy as np
import pytest
import scoringrules
import sklearn.metrics
import tensorflow_probability as tfp
from scipy import optimize, stats

import tfsvi
from tests.helpers import assert_same, mlp, regression_data, untrained, without_spread
from tfsvi import metrics
from tfsvi._diagnostics.curves import risk_curve
from tfsvi.likelihoods import Bernoulli, HeteroscedasticStudentT

X, _ = regression_data(300)
RANDOM = np.random.default_rng(1)
Y = RANDOM.normal(size=(300, 2)) * [1, 2]
LABELS = RANDOM.integers(3, size=300)


@pytest.mark.slow
def test_regression_scores_equal_the_mixtures_closed_forms(regressor):
    scores = metrics.evaluate(regressor, X, Y, level=0.8)
    means = np.moveaxis(regressor.draws(X).numpy().astype("float64"), 0, -1)
    stddevs = np.broadcast_to([[0.5], [2.0]], means.shape)

    def quantile(share):
        def excess(value):
            return stats.norm.cdf(value[..., None], means, stddevs).mean(axis=-1) - share

        return optimize.newton(excess, means.mean(axis=-1))

    low, high = quantile(0.1), quantile(0.9)
    density = stats.norm.pdf(Y[..., None], means, stddevs).mean(axis=-1)
    assert_same(scores["rmse"], np.sqrt(np.mean((Y - means.mean(axis=-1)) ** 2, axis=0)))
    assert_same(scores["log_likelihood"], np.log(density).mean(axis=0))
    assert_same(scores["crps"], scoringrules.crps_mixnorm(Y, means, stddevs).mean(0), rtol=1e-3)
    assert_same(scores["width"], (high - low).mean(axis=0), rtol=1e-3)
    assert_same(scores["coverage"], ((low <= Y) & (high >= Y)).mean(axis=0), atol=1.5 / 300)
    assert "output 1" in str(scores)
    assert "should be 0.8, give or take 0.046 on 300 rows" in str(scores)


@without_spread
@pytest.mark.slow
def test_heavy_tails_and_a_flat_y():
    model = tfsvi.BayesianModel(mlp(2, init_stddev=1e-9), HeteroscedasticStudentT(4))
    outputs = {name: value[:, 0] for name, value in model.predict(X, verbose=0).items()}
    exact = (4, outputs["mean"], np.sqrt(outputs["variance"] / 2))
    scores = metrics.evaluate(model, X, Y[:, 0])
    assert scores["log_likelihood"] == pytest.approx(stats.t.logpdf(Y[:, 0], *exact).mean())
    assert scores["crps"] == pytest.approx(scoringrules.crps_t(Y[:, 0], *exact).mean(), rel=1e-3)
    assert scores["width"] == pytest.approx(2 * 2.1318 * exact[2].mean(), rel=1e-3)


def test_classification_scores_equal_the_libraries(classifier):
    scores, p = metrics.evaluate(classifier, X, LABELS), classifier.predict(X)["probabilities"]
    wrong = (p.argmax(axis=1) != LABELS)[np.argsort(-p.max(axis=1))]
    expected = {
        "accuracy": 1 - wrong.mean(),
        "log_likelihood": -sklearn.metrics.log_loss(LABELS, p),
        "brier_score": 3 * sklearn.metrics.mean_squared_error(np.eye(3)[LABELS], p),
        "calibration_error": float(tfp.stats.expected_calibration_error(15, np.log(p), LABELS)),
        "risk_at_50": wrong[:150].mean(),
        "risk_at_80": wrong[:240].mean(),
        "risk_area": np.mean([wrong[:count].mean() for count in range(1, 301)]),
    }
    assert_same(dict(scores), expected, rtol=1e-4)


def test_each_label_of_several_has_its_column():
    model = tfsvi.BayesianModel(mlp(2), Bernoulli())
    yes = model.predict(X, verbose=0)["probabilities"][..., 1]
    assert_same(metrics.evaluate(model, X, Y > 0)["accuracy"], ((yes > 0.5) == (Y > 0)).mean(0))


def test_tied_rows_share_their_risk_in_any_order():
    curve = risk_curve(np.array([0.0, 1, 0, 1]), np.array([0.1, 0.1, 0, 0.7]))
    assert_same(curve, np.array([0, 1 / 4, 1 / 3, 1 / 2]))


@pytest.mark.slow
def test_a_calibrated_predictor_is_judged_on_its_own_bounds(regressor, classifier):
    calibrated = regressor.calibrate(X, Y, 0.5)
    assert_same(metrics.evaluate(calibrated, X, Y)["coverage"], np.full(2, 151 / 300))
    assert metrics.evaluate(classifier.calibrate(X, LABELS), X, LABELS)["coverage"] == 271 / 300
    with pytest.raises(ValueError, match=r"calibrated for 0\.5"):
        metrics.evaluate(calibrated, X, Y, level=0.9)


def test_sequences_are_refused():
    model = untrained(keras.Sequential([keras.Input((4, 3)), tfsvi.layers.DenseFlipout(1)]))
    with pytest.raises(ValueError, match=r"outputs of shape \(rows, width\)"):
        metrics.evaluate(model, np.ones((2, 4, 3)), np.ones((2, 4, 1)))


def test_detection_scores_equal_scikit_learns_with_ties():
    familiar, unfamiliar = RANDOM.integers(10, size=200), RANDOM.integers(3, 15, size=50)
    scores = metrics.detection(lambda rows: rows, familiar, unfamiliar, recall=0.8)
    labelled = np.arange(250) >= 200, np.concatenate([familiar, unfamiliar])
    false_alarms, recalls, _ = sklearn.metrics.roc_curve(*labelled, drop_intermediate=False)
    assert scores["auroc"] == pytest.approx(sklearn.metrics.roc_auc_score(*labelled))
    assert scores["false_alarms"] == pytest.approx(false_alarms[recalls >= 0.8][0])
    assert "to catch 80% of the others" in str(scores)
    with pytest.raises(
        ValueError, match=r"`unfamiliar` scores of shape \(2,\), of which 1 are NaN"
    ):
        metrics.detection(lambda rows: rows, familiar, [1, np.nan])
