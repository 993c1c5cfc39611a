"""What `metrics` returns: mappings that print as tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

Estimates = dict[str, tuple[float, float]]  # of one output: each score, and its standard error

_CHANCE = 0.05  # of a false alarm, in a whole table
_MEANINGS = {
    "rmse": "root mean square error of the mean",
    "accuracy": "share of rows whose likeliest class is right",
    "auc": "chance that a row of class 1 outscores one of class 0",
    "cost": "of the average action",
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
_FOR_EACH_GROUP = "rmse accuracy auc cost log_likelihood coverage width set_size"


class _Table(Mapping[Any, Any]):
    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Scores(_Table):
    """Scores by name, each a float, or an array for several outputs. Print it for a table.

    Attributes:
        standard_errors: Of each score, in the same form. NaN where the rows cannot tell one.
        rows: How many rows there were.
    """

    def __init__(self, outputs: list[Estimates], level: float, rows: int) -> None:
        pairs = _by_name(outputs)
        super().__init__({name: value for name, (value, _) in pairs.items()})
        self.standard_errors = {name: error for name, (_, error) in pairs.items()}
        self._outputs, self._level, self.rows = outputs, level, rows

    def __repr__(self) -> str:
        chance = 2 * math.sqrt(self._level * (1 - self._level) / self.rows)
        words = {"level": self._level, "chance": chance, "rows": self.rows}
        lines = [
            [name, *(_cell(*x[name]) for x in self._outputs), _MEANINGS[name].format(**words)]
            for name in self
        ]
        if len(self._outputs) > 1:
            lines.insert(0, ["", *(f"output {at}" for at in range(len(self._outputs))), ""])
        return _aligned(lines)


class GroupScores(_Table):
    """The `Scores` for each value of a column. Print it for a table of the main ones."""

    def __init__(
        self, outputs: dict[Any, list[Estimates]], targets: dict[Any, Sequence[int]], level: float
    ) -> None:
        super().__init__({x: Scores(outputs[x], level, max(*targets[x], 1)) for x in outputs})
        self._outputs, self._targets, self._level = outputs, targets, level

    def __repr__(self) -> str:
        names = [x for x in _FOR_EACH_GROUP.split() if x in next(iter(self.values()))]
        lines, tests = [["", "rows", *names, ""]], sum(map(len, self._outputs.values()))
        for value, outputs in self._outputs.items():
            for at, (scores, rows) in enumerate(zip(outputs, self._targets[value], strict=True)):
                covered = np.round(rows * scores.get("coverage", [math.nan])[0])
                is_low = scipy.stats.binom.cdf(covered, rows, self._level) < _CHANCE / tests
                label = f"{value}, output {at}" if len(outputs) > 1 else str(value)
                remark = f"covered less than {self._level:g}" if is_low else ""
                lines.append([label, f"{rows:,}", *(_cell(*scores[x]) for x in names), remark])
        return _aligned(lines)


class Comparison(_Table):
    """For each score, a's less b's and the standard error of that. Print it for a table.

    Attributes:
        better: `"a"` or `"b"`, or None if chance could explain the difference.
        verdict: The same as a sentence.
    """

    def __init__(
        self, outputs: list[list[Estimates]], judge: str, lead: float, p_value: float
    ) -> None:
        """`outputs` has a's, b's and their differences. `lead` is a's, in the score `judge`."""
        super().__init__(_by_name(outputs[-1]))
        self._outputs = list(zip(*outputs, strict=True))
        self.better = ("a" if lead > 0 else "b") if p_value < _CHANCE else None
        verdict = f"{self.better} is better" if self.better else "Neither is clearly better"
        self.verdict = f"{verdict}: {judge} differs by {abs(lead):.2g} (p = {p_value:.2g})."

    def __repr__(self) -> str:
        lines = [["", "a", "b", "a - b"]]
        for at, (a, b, paired) in enumerate(self._outputs):
            lines += [[f"output {at}", "", "", ""]] if len(self._outputs) > 1 else []
            lines += [[x, _cell(a[x][0]), _cell(b[x][0]), _cell(*paired[x])] for x in paired]
        return f"{_aligned(lines)}\n{self.verdict}"


def _by_name(outputs: list[Estimates]) -> dict[str, tuple[Any, Any]]:
    if len(outputs) == 1:
        return outputs[0]
    return {name: tuple(np.transpose([each[name] for each in outputs])) for name in outputs[0]}


def _cell(value: float, error: float = math.nan) -> str:
    rounded = "" if math.isnan(error) else f" ± {float(f'{error:.2g}'):g}"
    return f"{value:.4g}{rounded}"


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
