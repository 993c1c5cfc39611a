"""What export asks of each kind of head: how to judge errors, and how to say "I don't know".

Each class holds one head's part of the answers for some rows, and has:
    mean, variance, epistemic_variance: The variances are floored where their errors do no harm.
    counts: The outputs that are whole numbers, which rounding can move by 1.
    error_scales: The size against which an output's error is judged, where it is not 1.
    divergence: KL(self || other) for each target: the log-likelihood that `other` loses.
    uninformed: The answer "I don't know", if these rows are familiar, at the quantiles' `levels`.
    uninformed_draws: So many draws that have the moments of that `answer`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from tfsvi._heads import CategoricalHead, Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._prediction.costs import decide
from tfsvi._utils.arguments import Array
from tfsvi.export._graph import ServingGraph

_BORDER = 1e-4  # a class this near to a set's threshold may be rounded to either side of it


class _RegressionOutputs:
    def __init__(self, head: RegressionHead, outputs: Summary) -> None:
        self._head, self.summary = head, head.summary_in(outputs)
        self.counts = ("quantiles", "lower", "upper") if head.support.is_discrete else ()
        self.mean, self.variance = self.summary["mean"], self.summary["variance"]
        self.epistemic_variance = self.summary["epistemic_variance"] + 1e-10 * self.variance

    def error_scales(self, threshold: Any) -> Summary:
        # The share of the mean allows for float32's rounding where the spread is tiny beside it.
        spread = np.sqrt(self.variance) + 0.01 * np.abs(self.mean)
        scales = {
            name: value + 1e-4 * spread**2 if name.endswith("variance") else spread
            for name, value in self.summary.items()
        }
        return scales | {"quantiles": spread[..., None], "draws": spread[:, None]}

    def divergence(self, other: "HeadOutputs") -> Array:
        """Between normal distributions of the same moments."""
        ratio = self.variance.astype(float) / other.variance
        return (ratio - 1 - np.log(ratio) + (self.mean - other.mean) ** 2 / other.variance) / 2

    def uninformed(self, levels: Sequence[float]) -> Summary:
        """Three times as wide as any of the rows' answers, and as all of them together."""
        summary, head = self.summary, self._head
        means, variances = np.asarray(self.mean, float), np.asarray(self.variance, float)
        mean, noise = means.mean(axis=0), summary["aleatoric_variance"].mean(axis=0)
        variance = 9 * np.maximum(variances.max(axis=0), variances.mean(axis=0) + means.var(axis=0))

        def beyond(bounds: Array, z: ArrayLike) -> Array:
            """`[..., levels]`: `z` standard deviations past the farthest of the rows' `bounds`."""
            farthest = np.where(np.less(z, 0), bounds.min(axis=0), bounds.max(axis=0))
            start = np.where(np.equal(z, 0), mean[..., None], farthest)
            place = start + z * np.sqrt(variance)[..., None]
            place = np.round(place) if self.counts else place
            return np.clip(place, head.lowest[..., None], head.highest)

        answer = {"mean": mean, "variance": variance, "aleatoric_variance": noise}
        answer["epistemic_variance"] = variance - noise
        if "lower" in summary:
            ends = beyond(np.stack([summary["lower"], summary["upper"]], axis=-1), [-1, 1])
            answer["lower"], answer["upper"] = ends[..., 0], ends[..., 1]
        if levels:
            answer["quantiles"] = beyond(summary["quantiles"], scipy.special.ndtri(levels))
        return answer

    def uninformed_draws(self, answer: Summary, samples: int) -> Array:
        z = scipy.special.ndtri((np.arange(samples) + 0.5) / samples)
        draws = answer["mean"] + np.multiply.outer(z, np.sqrt(answer["epistemic_variance"]))
        return np.clip(draws, self._head.support.low, self._head.support.high)


class _ClassifierOutputs:
    counts = ()

    def __init__(self, head: CategoricalHead, outputs: Summary) -> None:
        self._head, self.summary = head, head.summary_in(outputs)
        self.mean = self.summary["probabilities"]
        self.variance = self.mean * (1 - self.mean) + 1e-3
        # Where draws are close, mutual information is a weighted sum of their variances.
        self.epistemic_variance = self.summary["mutual_information"] + 1e-4

    def error_scales(self, threshold: Any) -> Summary:
        if threshold is None:
            return {}
        smaller, larger = (
            self._head.conformal(self.summary, threshold + shift)["prediction_set"]
            for shift in (-_BORDER, _BORDER)
        )
        return {"prediction_set": np.where(smaller == larger, 1.0, np.inf)}

    def divergence(self, other: "HeadOutputs") -> Array:
        ours, theirs = np.maximum(self.mean, 1e-30), np.maximum(other.mean, 1e-30)
        return np.sum(ours * (np.log(ours) - np.log(theirs)), axis=-1)

    def uninformed(self, levels: Sequence[float]) -> Summary:
        classes = self._head.classes
        doubt = dict.fromkeys(("entropy", "mutual_information"), np.log(classes))
        return {"probabilities": 1 / classes, "prediction_set": 1.0, **doubt}

    def uninformed_draws(self, answer: Summary, samples: int) -> Array:
        shape = -1, *[1] * (len(self._head.target_shape()) - 1)
        return self._head.as_expectation(np.arange(samples).reshape(shape) % self._head.classes)


HeadOutputs = _RegressionOutputs | _ClassifierOutputs


def outputs_of(head: Head, outputs: Summary) -> HeadOutputs:
    if isinstance(head, CategoricalHead):
        return _ClassifierOutputs(head, outputs)
    assert isinstance(head, RegressionHead)
    return _RegressionOutputs(head, outputs)


def uninformed_outputs(graph: ServingGraph) -> Summary:
    """The answer "I don't know" in every output, each of which broadcasts to a row."""
    ensemble, found = graph.ensemble, {"novelty": 1.0}
    for index, head in graph.heads.items():
        familiar = outputs_of(head, graph.expected)
        answer = familiar.uninformed(ensemble.quantiles)
        answer["draws"] = familiar.uninformed_draws(answer, ensemble.samples)
        if costs := ensemble.costs.get(index):
            answer |= decide(
                np.full_like(costs["matrix"][:1], answer["probabilities"]), costs["matrix"]
            )
        found |= head.labelled(answer)
    return found
