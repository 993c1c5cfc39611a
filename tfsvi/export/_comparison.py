"""How far a file's outputs are from its predictor's, and how far they may be."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tfsvi._utils.arguments import Array
from tfsvi.export._graph import ServingGraph, Tensors
from tfsvi.export._head_outputs import HeadOutputs, outputs_of

_OTHER_SEEDS = 4
_NOVELTY_ERRORS = 0.01, 0.05  # a rank magnifies rounding, and yet users compare it with 0.95
_ROUNDINGS = 4  # a file rounds as the predictor does, but on other rows and the other way
_LEAST_TERMS = 1e-6  # of the largest cost, for an action that costs nothing


class Tolerance(NamedTuple):
    """How far a file may be off. A mean 2 d deviations off costs what a deviation d off does."""

    worst: float  # for any output in any row
    mean: float = math.inf  # this and the next are for the 95th percentile of rows
    stddev: float = math.inf
    averages: dict[str, float] | None = None  # if so, single rows count only for being finite
    remedy: str = (
        "Look for an op that the runtime computes differently, or check with real rows as "
        "`sample_inputs`."
    )


EXACT = Tolerance(worst=1e-3)
_Check = tuple[str, float, float]  # a subject, its error and its limit


class Comparison:
    """A file's outputs for `graph.rows`, beside the predictor's or other `expected` ones.

    `places` are those of the answered rows, if they are not simply all of them in turn.

    Attributes:
        worst: The largest error of each output.
        moments: Those of the mean and the deviations, at the 95th percentile of rows.
        averages: Those over all rows, if the tolerance asks for them.
        share: The largest error as a share of its tolerance.
    """

    def __init__(
        self,
        graph: ServingGraph,
        actual: Tensors,
        tolerance: Tolerance,
        expected: Tensors | None = None,
        places: Array | None = None,
    ) -> None:
        self.graph, self._tolerance = graph, tolerance
        self.worst: dict[str, float] = {}
        self.moments: dict[str, float] = {}
        self.averages: dict[str, float] = {}
        expected = expected or graph.expected
        places = np.arange(len(next(iter(expected.values())))) if places is None else places
        self._thresholds = graph.thresholds(places)
        if tolerance is not EXACT:
            expected = expected | _conformal_outputs(graph, actual, self._thresholds)

        if online := graph.online:  # a state is judged by the answers that it leads to
            expected, actual = (
                each | {"next_state": online.expectations_after(each["next_state"], places)}
                for each in (expected, actual)
            )

        decisions = _decision_errors(graph, actual, actual)
        others = {name: values for name, values in expected.items() if name not in decisions}
        checks = self._check_each_output(others, actual)
        self.worst |= _decision_errors(graph, actual, expected)
        if math.isfinite(max(self.worst.values())):
            self.moments = _moment_errors(graph, expected, actual)
            for name, error in self.moments.items():
                limit = tolerance.mean if name == "mean" else tolerance.stddev
                checks.append((f"{name}, at the 95th percentile,", error, limit))
            if limits := tolerance.averages:
                self.averages = _average_errors(graph, expected, actual)
                checks = [(f"{x}, on average,", self.averages[x], limits[x]) for x in self.averages]
        checks += [(f"`{name}`", error, EXACT.worst) for name, error in decisions.items()]
        shares = [error / limit for _, error, limit in checks]
        self.share = max(shares)
        self._closest = checks[shares.index(self.share)]

    def require_within_tolerance(self) -> None:
        if not self.share <= 1:
            subject, error, limit = self._closest
            raise RuntimeError(
                f"The exported {subject} differs from the predictor's by {error:.2g}, past the "
                f"tolerance of {limit}, so nothing was written. {self._tolerance.remedy}"
            )

    def _check_each_output(self, expected: Tensors, actual: Tensors) -> list[_Check]:
        """Fills `worst`. The checks forgive what rounding explains."""
        graph = self.graph
        scales: Tensors = {}
        slack = {name: _ROUNDINGS * each for name, each in graph.rounding.items()}
        for index, head in graph.heads.items():
            own = outputs_of(head, expected)
            scales |= head.labelled(own.error_scales(self._thresholds.get(index)))
            slack |= {name: max(slack.get(name, 0), 1) for name in map(head.label, own.counts)}
        if "mean" in scales:
            scales["next_state"], slack["next_state"] = scales["mean"], slack.get("mean", 0)
        checks = []
        for name, values in expected.items():
            scale, limit = scales.get(name, 1), self._tolerance.worst
            if name in ("novelty", "drift"):
                limit = np.clip(limit, *_NOVELTY_ERRORS)
            self.worst[name] = _largest_error(actual[name], values, scale, slack=0)
            error = _largest_error(actual[name], values, scale, slack.get(name, 0))
            checks.append((f"`{name}`", error, limit))
        return checks


def monte_carlo_errors(graph: ServingGraph) -> dict[str, float]:
    """The predictor's own distance from what other seeds give, as a yardstick for the file's."""
    others = [graph.answers_with(seed=graph.ensemble.seed + 1 + x) for x in range(_OTHER_SEEDS)]
    average = {name: np.mean([each[name] for each in others], 0, float) for name in graph.expected}
    errors = _moment_errors(graph, average, graph.expected)
    # The average has an error too, which adds to the predictor's in squares.
    return {name: error / math.sqrt(1 + 1 / _OTHER_SEEDS) for name, error in errors.items()}


def _conformal_outputs(graph: ServingGraph, actual: Tensors, thresholds: dict[int, Any]) -> Tensors:
    """The intervals and sets that follow from a quantised file's own means or probabilities."""
    found: dict[str, tf.Tensor] = {}
    for index, head in graph.heads.items():
        if index in thresholds and not head.is_skewed:
            summary = tf.nest.map_structure(tf.constant, head.summary_in(actual))
            found |= head.labelled(head.conformal(summary, thresholds[index]))
    return {name: values.numpy() for name, values in found.items()}


def _decision_errors(graph: ServingGraph, actual: Tensors, truth: Tensors) -> dict[str, float]:
    """By the probabilities in `truth`, and as shares of the least cost's terms.

    An action's error is what it costs beyond the best, so either side of a tie is right.
    """
    errors = {}
    for index in graph.heads.keys() & graph.ensemble.costs:
        label, matrix = graph.heads[index].label, graph.ensemble.costs[index]["matrix"]
        probabilities = truth[label("probabilities")].astype(float)
        costs, chosen = probabilities @ matrix.T, actual[label("action")][..., None]
        terms = np.take_along_axis(probabilities @ abs(matrix.T), costs.argmin(-1)[..., None], -1)
        scale = terms[..., 0] + _LEAST_TERMS * abs(matrix).max() + 1e-30
        paid = np.where(chosen == np.arange(len(matrix)), costs, np.inf).min(axis=-1)
        for name, found in (("action", paid), ("expected_cost", actual[label("expected_cost")])):
            errors[label(name)] = _largest_error(found, costs.min(axis=-1), scale, slack=0)
    return errors


def _largest_error(actual: Array, expected: Array, scale: ArrayLike, slack: float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    errors = np.abs(np.subtract(actual, expected, dtype=float))
    error = np.max(np.maximum(errors - slack, 0) / scale)
    return math.inf if np.isnan(error) else float(error)


def _moment_errors(graph: ServingGraph, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """The 95th percentile, over rows, of the error of a row's worst output, in the worst head."""
    found: dict[str, float] = {}
    for ours, theirs in _by_head(graph, expected, actual):
        # A mean far from 0 may round either way in float32, which is no fault of the file.
        shift = np.maximum(np.abs(theirs.mean - ours.mean) - np.spacing(np.abs(ours.mean)), 0)
        errors = {
            "mean": shift / np.sqrt(ours.variance),
            "stddev": abs(np.sqrt(theirs.variance / ours.variance) - 1),
            "epistemic_stddev": abs(
                np.sqrt(theirs.epistemic_variance / ours.epistemic_variance) - 1
            ),
        }
        for name, each in errors.items():
            by_row = each.reshape(len(each), -1).max(axis=1)
            found[name] = max(float(np.percentile(by_row, 95)), found.get(name, 0.0))
    return found


def _average_errors(graph: ServingGraph, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """What users rely on: the loss of log-likelihood, the size of the deviation, and the ranks."""
    losses, shifts = [], []
    for ours, theirs in _by_head(graph, expected, actual):
        losses.append(np.mean(ours.divergence(theirs)))
        ratios = theirs.epistemic_variance / ours.epistemic_variance
        shifts.append(abs(np.mean(np.log(ratios))) / 2)
    errors = {"log_likelihood": max(losses), "epistemic_stddev": max(shifts)}
    if "novelty" in expected:
        errors["novelty"] = np.mean(np.abs(actual["novelty"] - expected["novelty"]))
    return {name: float(value) for name, value in errors.items()}


def _by_head(graph: ServingGraph, *answers: Tensors) -> list[list[HeadOutputs]]:
    return [[outputs_of(head, each) for each in answers] for head in graph.heads.values()]
