"""Scores that tell whether a predictor's uncertainty can be trusted."""

from typing import Any

import numpy as np
import scipy.stats

from tfsvi._diagnostics.assessment import assess, novelty_of
from tfsvi._diagnostics.comparison import comparison_of
from tfsvi._diagnostics.diagnosis import Diagnosis, diagnosis_of
from tfsvi._diagnostics.scores import Comparison, GroupScores, Scores
from tfsvi._diagnostics.subgroups import subgroups
from tfsvi._utils import arguments
from tfsvi.model import BayesianModel

__all__ = ["Diagnosis", "Scores", "compare", "detection", "diagnose", "evaluate"]


def evaluate(
    predictor: Any, x: Any, y: Any, *, level: float | None = None, by: Any = None
) -> Scores | GroupScores:
    """Scores each output on rows that training has not seen.

    Args:
        predictor: A `Predictor`, a model or an estimator.
        x: Arrays, as for `fit`.
        y: Their targets. Missing ones are left out. Censored ones give no `rmse` or `crps`, and
            for `coverage` each is drawn from the model, between its bounds.
        level: That of the intervals, 0.9 by default. A calibrated predictor is judged on its own
            intervals or sets, and any other on the central intervals of its distribution.
        by: The name or the position of a column, or a value for each row. The model need not take
            a column of `x`. The result then maps each value to the scores of its rows, with empty
            cells under None. Its table marks any group whose coverage is too low for chance.

    Returns:
        Each score by name: a float, or `[outputs]` for several. It prints as a table, and has
        `standard_errors` in the same form. A regression has `rmse`, `log_likelihood`, `crps`, and
        the `coverage` and `width` of its intervals. A classifier has `accuracy`, `log_likelihood`,
        `brier_score`, `calibration_error` (over 15 bins), `risk_at_50` and `risk_at_80` (the error
        rates on that percentage of its surest rows) and `risk_area`. With two classes it has `auc`,
        if it is calibrated `coverage` and `set_size`, and with `costs` its actions' mean `cost`.

    Example:
        ```python
        print(tfsvi.metrics.evaluate(predictor, x_test, y_test))
        print(tfsvi.metrics.evaluate(predictor, x_test, y_test, by=x_test[:, 0] > 0))
        ```
    """
    assessment = assess(predictor, x, y, level)
    batch, level = assessment.batch, assessment.level
    if by is None:
        return Scores(assessment.estimates(np.arange(batch.size)), level, batch.size)
    groups = subgroups(by, x, assessment.signature, batch.inputs)
    estimates = {value: assessment.estimates(rows) for value, rows in groups.items()}
    targets = {value: assessment.is_known[rows].sum(0).tolist() for value, rows in groups.items()}
    return GroupScores(estimates, targets, level)


def compare(
    a: Any, b: Any, x: Any, y: Any, *, level: float | None = None, groups: Any = None
) -> Comparison:
    """Tells which of two predictors is better, from their scores on the same rows.

    The verdict is one paired t-test, so it calls equally good predictors different 5% of the time.
    It judges the log-likelihood, summed over any outputs. If one predictor gives some targets a
    probability where the other gives a density, it judges `crps`. The verdict is on these two
    predictors: another seed of either may score differently.

    Args:
        a: A `Predictor`, a model or an estimator.
        b: Another, for the same targets.
        x: Rows that neither has seen in training.
        y: Their targets.
        level: As for `evaluate`. Intervals or sets of different levels are not compared.
        groups: A label for each row, such as its patient, if a group's rows have like errors.

    Returns:
        For each score of `evaluate`, a's less b's and the standard error of that. It prints as a
        table that ends with its `verdict`. Its `better` is `"a"`, `"b"`, or None if neither is.

    Example:
        ```python
        comparison = tfsvi.metrics.compare(predictor, model, x_test, y_test)
        difference, standard_error = comparison["log_likelihood"]
        print(comparison)
        ```
    """
    return comparison_of(assess(a, x, y, level), assess(b, x, y, level), groups)


def diagnose(model: BayesianModel, x: Any, y: Any, *, head: str | None = None) -> Diagnosis:
    """Tells what is wrong with a trained model, if anything, and what to do next.

    Args:
        model: A `BayesianModel`, such as an estimator's `model_`.
        x: Arrays, as for `fit`. Rows that training has seen would hide overfitting.
        y: Their targets. Several count alike, whatever their units.
        head: Which of several heads to look at.

    Returns:
        The findings. They print as a table.

    Example:
        ```python
        print(tfsvi.metrics.diagnose(model, x_test, y_test))
        ```
    """
    if not isinstance(model, BayesianModel):
        raise TypeError(
            f"`model` must be a BayesianModel. Received a {type(model).__name__}. Pass the model "
            "that a predictor was made from, or an estimator's `model_`."
        )
    return diagnosis_of(model, x, y, head)


def detection(predictor: Any, familiar: Any, unfamiliar: Any, *, recall: float = 0.95) -> Scores:
    """Scores how well `novelty` tells unfamiliar rows from familiar ones.

    Args:
        predictor: A `Predictor` of a refined model, or such a model. Or a function that gives each
            row any other score, which is higher for unfamiliar rows.
        familiar: Rows like the training rows, that training has not seen.
        unfamiliar: Rows that should be flagged.
        recall: The share of `unfamiliar` that must be flagged, for `false_alarms`.

    Returns:
        `auroc`, which is 0.5 by chance and 1 at best, and `false_alarms`, the share of `familiar`
        that is flagged too. It prints as a table.

    Example:
        ```python
        print(tfsvi.metrics.detection(model, x_test, x_test + 10))
        ```
    """
    recall = arguments.fraction("recall", recall)
    low, high = novelty_of(predictor, familiar=familiar, unfamiliar=unfamiliar)
    wins = scipy.stats.mannwhitneyu(high, low, method="asymptotic").statistic
    threshold = -np.quantile(-high, recall, method="inverted_cdf")
    scores = {"auroc": wins / (len(low) * len(high)), "false_alarms": np.mean(low >= threshold)}
    return Scores([{name: (float(x), np.nan) for name, x in scores.items()}], recall, len(low))
