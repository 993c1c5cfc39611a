"""Scores that tell whether a predictor's uncertainty can be trusted."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.stats

from tfsvi._diagnostics.assessment import (
    Assessment,
    Columns,
    known_rows,
    novelty_of,
    reliability,
    risk_curve,
)
from tfsvi._diagnostics.diagnosis import Diagnosis, diagnosis_of
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.model import BayesianModel

__all__ = ["Diagnosis", "Scores", "detection", "diagnose", "evaluate"]

_BINS = 15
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
        Each score by name: a float, or `[outputs]` for several. It prints as a table.

    Example:
        ```python
        print(tfsvi.metrics.evaluate(predictor, x_test, y_test))
        ```
    """
    assessment = Assessment(predictor, x, y, level)
    columns = assessment.rows()
    rows, outputs = columns["loss"].shape
    score = _regression if assessment.is_regression else _classification
    scores = [score(known_rows(columns, index)) for index in range(outputs)]
    if assessment.is_censored:  # errors from values that the model made up would flatter it
        scores = [{k: v for k, v in each.items() if k not in ("rmse", "crps")} for each in scores]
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
    return Scores([_detection(low, high, recall)], recall, len(low))


def _detection(familiar: Array, unfamiliar: Array, recall: float) -> dict[str, float]:
    wins = scipy.stats.mannwhitneyu(unfamiliar, familiar, method="asymptotic").statistic
    threshold = -np.quantile(-unfamiliar, recall, method="inverted_cdf")
    return {
        "auroc": wins / (len(familiar) * len(unfamiliar)),
        "false_alarms": float(np.mean(familiar >= threshold)),
    }


def _regression(rows: Columns) -> dict[str, float]:
    return {
        "rmse": math.sqrt(rows["loss"].mean()),
        "log_likelihood": rows["log_likelihood"].mean(),
        "crps": rows["crps"].mean(),
        "coverage": rows["covered"].mean(),
        "width": np.mean(rows["upper"] - rows["lower"]),
    }


def _classification(rows: Columns) -> dict[str, float]:
    confidence, accuracy, counts = reliability(rows["loss"], rows["uncertainty"], _BINS)
    risk = risk_curve(rows["loss"], rows["uncertainty"])
    scores = {
        "accuracy": 1 - rows["loss"].mean(),
        "log_likelihood": rows["log_likelihood"].mean(),
        "brier_score": rows["brier_score"].mean(),
        "calibration_error": np.average(np.abs(confidence - accuracy), weights=counts),
        "risk_at_50": risk[math.ceil(len(risk) / 2) - 1],
        "risk_at_80": risk[math.ceil(len(risk) * 4 / 5) - 1],
        "risk_area": risk.mean(),
    }
    if "covered" in rows:
        scores |= {"coverage": rows["covered"].mean(), "set_size": rows["set_size"].mean()}
    return scores
