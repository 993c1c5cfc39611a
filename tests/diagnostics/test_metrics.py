import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scoringrules
import sklearn.metrics
import tensorflow_probability as tfp
from scipy import optimize, stats

import tfsvi
from tests.helpers import assert_same, eager, mlp, regression_data, untrained, without_spread
from tfsvi import Predictor, metrics, plots
from tfsvi._diagnostics.curves import risk_curve
from tfsvi.likelihoods import Bernoulli, Categorical, HeteroscedasticStudentT

X, _ = regression_data(300)
RANDOM = np.random.default_rng(1)
Y = RANDOM.normal(size=(300, 2)) * [1, 2]
LABELS = RANDOM.integers(3, size=300)


@pytest.fixture(autouse=True)
def _no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def regressor():
    return Predictor(untrained(mlp(2, init_stddev=0.3), [0.5, 2]), samples=20, method="weights")


@pytest.fixture
def classifier():
    return Predictor(tfsvi.BayesianModel(mlp(3, init_stddev=0.3), Categorical()))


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


def line(ax, label):
    return next(each for each in ax.lines if each.get_label() == label).get_xydata()


def test_bands_show_the_predictors_outputs(regressor, classifier):
    calibrated = regressor.calibrate(X, Y)
    outputs = {name: value[:, 1] for name, value in calibrated.predict(X).items()}
    ax = plots.bands(calibrated, X, Y, along=-np.arange(300), output=1)
    assert_same(line(ax, "predicted mean")[::-1, 1], outputs["mean"])
    outer, inner = (each.get_paths()[0].vertices[:, 1].max() for each in ax.collections[:2])
    assert_same(outer, outputs["upper"].max())
    assert_same(inner, np.max(outputs["mean"] + 1.64485 * np.sqrt(outputs["epistemic_variance"])))
    assert_same(ax.collections[2].get_offsets()[:, 1], Y[:, 1])
    with pytest.raises(ValueError, match="classifier"):
        plots.bands(classifier, X)
    with pytest.raises(ValueError, match=r"`output` must be one of \[0, 1\]"):
        plots.bands(regressor, X, output=2)


def test_a_predictor_is_calibrated_on_its_own_samples_and_overconfident_on_wider_ones(regressor):
    y = regressor.distribution(X).sample(seed=0).numpy()
    promised, observed = line(plots.calibration(regressor, X, y), "observed").T
    assert np.abs(observed - promised).max() < 0.08
    assert line(plots.calibration(regressor, X, 5 * y), "observed")[90, 1] < 0.6


def test_a_classifiers_curves_agree_with_its_scores(classifier):
    scores = metrics.evaluate(classifier, X, LABELS)
    curve = line(plots.risk_coverage(classifier, X, LABELS), "surest first")
    assert curve[149] == pytest.approx([0.5, scores["risk_at_50"]])
    p = classifier.predict(X)["probabilities"]
    in_bin = np.floor(10 * p.max(axis=1)) == 3
    first = [p.max(axis=1)[in_bin].mean(), (p.argmax(axis=1) == LABELS)[in_bin].mean()]
    assert line(plots.calibration(classifier, X, LABELS), "observed")[0] == pytest.approx(first)


@pytest.mark.slow
def test_history_puts_validation_at_its_epochs():
    history = eager().fit(X, Y[:, 0], epochs=5, validation_split=0.2, validation_freq=2)
    data, kl, _ = plots.history(history)
    assert_same(line(data, "validation"), np.column_stack([[2, 4], history.history["val_loss"]]))
    assert line(kl, "training")[:, 1].tolist() == history.history["kl"]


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


@pytest.mark.slow
def test_novelty_is_scored_and_drawn_once_the_model_is_refined():
    model = untrained(mlp())
    with pytest.raises(ValueError, match=r"not refined. Call `model.refine"):
        plots.novelty(model, X)
    model.refine(X[:200], Y[:200, 0], rank=64)
    assert dict(metrics.detection(model, X[200:], X + 20)) == {"auroc": 1, "false_alarms": 0}
    _, familiar, shifted = plots.novelty(model, X[200:], shifted=X + 20).lines
    thresholds, shares = familiar.get_data()
    novelty = model.predict(X[200:], verbose=0)["novelty"]
    assert_same(shares, np.mean(novelty[:, None] > thresholds, axis=0))
    assert shifted.get_label() == "shifted: 100% above 0.95"
