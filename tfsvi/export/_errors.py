"""How far a file's outputs are from its predictor's, and how far they may be."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._prediction.predictor import Predictor
from tfsvi.export._graph import ServingGraph, Tensors

_OTHER_SEEDS = 4


class Tolerance(NamedTuple):
    worst: float  # for any output in any row
    mean: float = math.inf  # this and the next are for the 95th percentile of rows
    stddev: float = math.inf

    def of(self, moment: str) -> float:
        return self.mean if moment == "mean" else self.stddev


# A mean that is off by 2 d standard deviations costs about as much log-likelihood as a standard
# deviation that is off by the share d.
TOLERANCES = {
    None: Tolerance(worst=1e-3),
    "float16": Tolerance(worst=0.1, mean=0.02, stddev=0.01),
    "int8": Tolerance(worst=0.3, mean=0.1, stddev=0.05),
}


def worst_errors(predictor: Predictor, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """The largest error of each output in `expected`."""
    scales = predictor._likelihood._error_scales(expected, predictor._threshold)
    errors = {}
    for name, value in expected.items():
        if not np.isfinite(value).all():
            raise ValueError(
                f"The predictor's `{name}` is not finite on the rows that check the export, so "
                "nothing was written. Pass a few real rows as `sample_inputs`."
            )
        same_shape = actual[name].shape == value.shape
        difference = np.subtract(actual[name], value, dtype=float) if same_shape else np.inf
        error = np.max(np.abs(difference) / scales[name])
        errors[name] = math.inf if np.isnan(error) else float(error)
    return errors


def moment_errors(predictor: Predictor, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """The 95th percentile, over rows, of the error of a row's worst output."""
    mean, variance, epistemic = predictor._likelihood._checked_moments(expected)
    its_mean, its_variance, its_epistemic = predictor._likelihood._checked_moments(actual)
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


def share_of_tolerance(graph: ServingGraph, actual: Tensors, quantize: str | None) -> float:
    """Above 1 if `actual` is out of tolerance."""
    return max(share for share, _ in _shares(graph, actual, quantize))


def require_within_tolerance(graph: ServingGraph, actual: Tensors, quantize: str | None) -> None:
    share, fault = max(_shares(graph, actual, quantize))
    if not share <= 1:
        raise RuntimeError(
            f"The exported {fault}, so nothing was written. Look for an op that the runtime "
            "computes differently, or check with real rows as `sample_inputs`."
        )


def expected_of(graph: ServingGraph, actual: Tensors, quantize: str | None) -> Tensors:
    """A quantised file's intervals and sets follow from its own means or probabilities."""
    predictor = graph.predictor
    if quantize is None or predictor._threshold is None:
        return graph.expected
    own = {name: tf.constant(value) for name, value in actual.items()}
    conformal = predictor._likelihood._conformal(own, predictor._threshold)
    return graph.expected | {name: value.numpy() for name, value in conformal.items()}


def monte_carlo_errors(graph: ServingGraph) -> dict[str, float]:
    """The predictor's own distance from what other seeds give, as a yardstick for the file's."""
    predictor, rows = graph.predictor, list(graph.rows.values())
    is_one_chunk = len(rows[0]) <= predictor._chunk_rows(graph.signature, rows)

    def outputs(seed: int) -> Tensors:
        other = predictor._reseeded(seed)
        if is_one_chunk:  # which is quicker run eagerly than traced
            return other._summarize(graph.signature, list(map(tf.constant, rows)))
        return other.predict(graph.signature.pack(rows))

    others = [outputs(predictor.seed + 1 + step) for step in range(_OTHER_SEEDS)]
    average = {name: np.mean([each[name] for each in others], 0, float) for name in graph.expected}
    errors = moment_errors(predictor, average, graph.expected)
    # The average has an error too, which adds to the predictor's in squares.
    return {name: error / math.sqrt(1 + 1 / _OTHER_SEEDS) for name, error in errors.items()}


def _shares(graph: ServingGraph, actual: Tensors, quantize: str | None) -> list[tuple[float, str]]:
    tolerance, expected = TOLERANCES[quantize], expected_of(graph, actual, quantize)
    worst = worst_errors(graph.predictor, expected, actual)
    found = [(f"`{name}`", error, tolerance.worst) for name, error in worst.items()]
    if quantize and math.isfinite(max(worst.values())):
        for name, error in moment_errors(graph.predictor, expected, actual).items():
            found.append((f"{name}, at the 95th percentile,", error, tolerance.of(name)))
    message = "{} differs from the predictor's by {:.2g}, past the tolerance of {}"
    return [(error / limit, message.format(what, error, limit)) for what, error, limit in found]
