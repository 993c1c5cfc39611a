"""How far a file's outputs are from its predictor's, and how far they may be."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._heads import Head
from tfsvi._prediction import chunks
from tfsvi._utils.arguments import Array
from tfsvi.export._graph import ServingGraph, Tensors

_OTHER_SEEDS = 4
_NOVELTY_ERRORS = 0.01, 0.05  # a rank magnifies rounding, and yet users compare it with 0.95
_ROUNDINGS = 4  # a file rounds as the predictor does, but on other rows and the other way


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


class Comparison:
    """A file's outputs for `graph.rows`, beside the predictor's or other `expected` ones.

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
    ) -> None:
        expected, self._remedy = dict(expected or graph.expected), tolerance.remedy
        scales, steps = {"novelty": 1.0, "clipped": 1.0}, dict[str, float]()
        for index, head in graph.heads.items():
            threshold = graph.ensemble.threshold(index)
            if tolerance is not EXACT and threshold is not None and not head.is_skewed:
                # A quantised file's intervals and sets follow from its own means or probabilities.
                own = tf.nest.map_structure(tf.constant, head.summary_in(actual))
                expected |= head.labelled(
                    {k: v.numpy() for k, v in head.conformal(own, threshold).items()}
                )
            scales |= head.labelled(head.error_scales(head.summary_in(expected), threshold))
            steps |= head.labelled(dict.fromkeys(head.whole_outputs, 1.0))
        limits = {"novelty": np.clip(tolerance.worst, *_NOVELTY_ERRORS)}
        self.worst, found = {}, []
        for name, value in expected.items():
            error = functools.partial(_largest_error, actual[name], value, scales[name])
            self.worst[name], allowed = (
                error(0),
                max(_ROUNDINGS * graph.rounding.get(name, 0), steps.get(name, 0)),
            )
            found.append((f"`{name}`", error(allowed), limits.get(name, tolerance.worst)))
        is_finite = math.isfinite(max(self.worst.values()))
        self.moments = _moment_errors(graph, expected, actual) if is_finite else {}
        for name, typical in self.moments.items():
            limit = tolerance.mean if name == "mean" else tolerance.stddev
            found.append((f"{name}, at the 95th percentile,", typical, limit))
        self.averages = {}
        if tolerance.averages and is_finite:
            self.averages = _average_errors(graph, expected, actual)
            found = [
                (f"{k}, on average,", v, tolerance.averages[k]) for k, v in self.averages.items()
            ]
        self._largest = max(found, key=lambda each: each[1] / each[2])
        self.share = self._largest[1] / self._largest[2]

    def require_within_tolerance(self) -> None:
        if not self.share <= 1:
            what, error, limit = self._largest
            raise RuntimeError(
                f"The exported {what} differs from the predictor's by {error:.2g}, past the "
                f"tolerance of {limit}, so nothing was written. {self._remedy}"
            )


def monte_carlo_errors(graph: ServingGraph) -> dict[str, float]:
    """The predictor's own distance from what other seeds give, as a yardstick for the file's."""
    ensemble, rows = graph.ensemble, graph.raw_rows
    seeds = range(ensemble.seed + 1, ensemble.seed + 1 + _OTHER_SEEDS)
    others = [chunks.predict(dataclasses.replace(ensemble, seed=seed), rows) for seed in seeds]
    average = {name: np.mean([each[name] for each in others], 0, float) for name in graph.expected}
    errors = _moment_errors(graph, average, graph.expected)
    # The average has an error too, which adds to the predictor's in squares.
    return {name: error / math.sqrt(1 + 1 / _OTHER_SEEDS) for name, error in errors.items()}


def _largest_error(actual: Array, expected: Array, scale: Any, allowed: float) -> float:
    if actual.shape != expected.shape:
        return math.inf
    errors = np.abs(np.subtract(actual, expected, dtype=float))
    error = np.max(np.maximum(errors - allowed, 0) / scale)
    return math.inf if np.isnan(error) else float(error)


def _moment_errors(graph: ServingGraph, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """Those of the worst head."""
    found = [
        _head_errors(x, x.summary_in(expected), x.summary_in(actual)) for x in graph.heads.values()
    ]
    return {name: max(each[name] for each in found) for name in found[0]}


def _average_errors(graph: ServingGraph, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """What users rely on: the loss of log-likelihood, the size of the deviation, and the ranks."""
    losses, shifts = [], []
    for head in graph.heads.values():
        ours, theirs = head.summary_in(expected), head.summary_in(actual)
        losses.append(np.mean(head.divergence(ours, theirs)))
        ratios = head.checked_moments(theirs)[2] / head.checked_moments(ours)[2]
        shifts.append(abs(np.mean(np.log(ratios))) / 2)
    errors = {"log_likelihood": max(losses), "epistemic_stddev": max(shifts)}
    if "novelty" in expected:
        errors["novelty"] = np.mean(np.abs(actual["novelty"] - expected["novelty"]))
    return {name: float(value) for name, value in errors.items()}


def _head_errors(head: Head, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """The 95th percentile, over rows, of the error of a row's worst output."""
    mean, variance, epistemic = head.checked_moments(expected)
    its_mean, its_variance, its_epistemic = head.checked_moments(actual)
    # A mean far from 0 may round either way in float32, which is no fault of the file.
    shift = np.maximum(np.abs(its_mean - mean) - np.spacing(np.abs(mean)), 0)
    errors = {
        "mean": shift / np.sqrt(variance),
        "stddev": np.abs(np.sqrt(its_variance / variance) - 1),
        "epistemic_stddev": np.abs(np.sqrt(its_epistemic / epistemic) - 1),
    }
    return {
        name: float(np.percentile(each.reshape(len(each), -1).max(axis=1), 95))
        for name, each in errors.items()
    }
