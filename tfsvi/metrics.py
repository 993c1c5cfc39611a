"""Scores that tell whether a predictor's uncertainty can be trusted."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.stats

from tfsvi._diagnostics.assessment import assess, novelty_of
from tfsvi._diagnostics.diagnosis import Diagnosis, diagnosis_of
from tfsvi._utils import arguments
from tfsvi.model import BayesianModel

__all__ = ["Diagnosis", "Scores", "detection", "diagnose", "evaluate"]

_MEANINGS = {
    "rmse": "root mean square error of the mean",
    "accuracy": "share of rows whose likeliest class is right",
    "log_likelihood": "for each row, in nats; higher is better",
    "crps": "absolute error of the whole distribution",
    "brier_score": "squared error of the probabilities, 0 to 2",
    "calibration_error": "gap between confidence and accuracy",
    "risk_at_50": "error rate on the surest 50% of rows",
    "risk_at_80": "error rate on the surest 80% of rows",
    "risk_area": "that rate, averaged over all shares",
    "coverage": "should be {level:g}, give or take {chance:.2g} on {rows:,} rows",
    "width": "of the average interval",
    "set_size": "classes in the average prediction set",
    "auroc": "chance that an unfamiliar row outscores a familiar one",
    "false_alarms": "familiar rows flagged, to catch {level:.0%} of the others",
}


class Scores(Mapping[str, Any]):
    """Scores by name, each a float, or an array for several outputs. Print it for a table."""

    def __init__(self, outputs: list[dict[str, float]], level: float, rows: int) -> None:
        self._columns = {name: np.array([each[name] for each in outputs]) for name in outputs[0]}
        self._level, self._rows = level, rows

    def __getitem__(self, name: str) -> Any:
        values = self._columns[name]
        return values.item() if len(values) == 1 else values

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        chance = 2 * math.sqrt(self._level * (1 - self._level) / self._rows)
        lines = [
            f"{name:<18}{''.join(f'{value:>11.4g}' for value in values)}   "
            + _MEANINGS[name].format(level=self._level, chance=chance, rows=self._rows)
            for name, values in self._columns.items()
        ]
        if (outputs := len(next(iter(self._columns.values())))) > 1:
            lines.insert(0, " " * 18 + "".join(f"{f'output {i}':>11}" for i in range(outputs)))
        return "\n".join(lines)


def evaluate(predictor: Any, x: Any, y: Any, *, level: float | None = None) -> Scores:
    """Scores each output on rows that training has not seen.

    Args:
        predictor: A `Predictor`, or a model to make one from.
        x: Arrays, as for `fit`.
        y: Their targets. Missing ones are left out. Censored ones give no `rmse` or `crps`, and
            for `coverage` each is drawn from the model, between its bounds.
        level: That of the intervals, 0.9 by default. A calibrated predictor is judged on its own
            intervals or sets, and any other on the central intervals of its distribution.

    Returns:
        Each score by name: a float, or `[outputs]` for several. It prints as a table. A regression
        has `rmse`, `log_likelihood`, `crps`, and the `coverage` and `width` of its intervals. A
        classifier has `accuracy`, `log_likelihood`, `brier_score`, `calibration_error` (over 15
        bins), `risk_at_50` and `risk_at_80` (the error rates on that percentage of its surest
        rows) and `risk_area`; and if it is calibrated, `coverage` and `set_size`.

    Example:
        ```python
        print(tfsvi.metrics.evaluate(predictor, x_test, y_test))
        ```
    """
    assessment = assess(predictor, x, y, level)
    rows, outputs = assessment.is_known.shape
    scores = [assessment.scores(output) for output in range(outputs)]
    return Scores(scores, assessment.level, rows)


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
    return Scores([scores], recall, len(low))
