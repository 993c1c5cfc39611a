"""That the pictures show what the predictor and the scores say."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.helpers import assert_same, eager, mlp, regression_data, untrained
from tfsvi import metrics, plots

pytestmark = pytest.mark.slow

X, _ = regression_data(300)
RANDOM = np.random.default_rng(1)
Y = RANDOM.normal(size=(300, 2)) * [1, 2]
LABELS = RANDOM.integers(3, size=300)


@pytest.fixture(autouse=True)
def _no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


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


def test_history_puts_validation_at_its_epochs():
    history = eager().fit(X, Y[:, 0], 300, epochs=5, validation_split=0.2, validation_freq=2)
    data, kl, _ = plots.history(history)
    assert_same(line(data, "validation"), np.column_stack([[2, 4], history.history["val_loss"]]))
    assert line(kl, "training")[:, 1].tolist() == history.history["kl"]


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
