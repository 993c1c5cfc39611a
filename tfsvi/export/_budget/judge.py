"""How far answers are from the full predictor's. It teaches a student, and chooses among files."""

import math
from collections.abc import Iterable

import numpy as np
import scipy.special
import tensorflow as tf

from tfsvi._heads import CategoricalHead, Head
from tfsvi._heads.base import Summary
from tfsvi._utils.arguments import Array
from tfsvi.export import _litert
from tfsvi.export._budget.made_up import are_finite, taken
from tfsvi.export._comparison import Comparison, Tolerance
from tfsvi.export._graph import ServingGraph, Tensors
from tfsvi.export._head_outputs import outputs_of

# Beside a nat of log-likelihood: the squared log ratio of the epistemic variances, and the
# divergence of the novelty as if it were a probability.
_EPISTEMIC_WEIGHT, _NOVELTY_WEIGHT = 0.02, 0.5
_KNEE = 1.0
_LEVEL = 0.9
_ANY = Tolerance(
    worst=math.inf,
    averages=dict.fromkeys(["log_likelihood", "epistemic_stddev", "novelty"], math.inf),
)


def losses(heads: Iterable[Head], full: Summary, other: Summary) -> tf.Tensor:
    """For each row, KL(full || other) of the targets, and smaller terms for the two doubts."""
    total = 0.0
    for head in heads:
        ours, theirs = head.summary_in(full), head.summary_in(other)
        if isinstance(head, CategoricalHead):
            divergence = tf.reduce_sum(
                _surprise(ours["probabilities"], theirs["probabilities"]), -1
            )
            doubts = [each["mutual_information"] + 1e-3 for each in (ours, theirs)]
        else:  # between normal distributions of the same moments
            log_ratio = tf.math.log(ours["variance"]) - tf.math.log(theirs["variance"])
            shift = (ours["mean"] - theirs["mean"]) * tf.math.rsqrt(theirs["variance"])
            divergence = (tf.exp(tf.minimum(log_ratio, 30)) - 1 - log_ratio + tf.square(shift)) / 2
            doubts = [x["epistemic_variance"] + 1e-3 * ours["variance"] for x in (ours, theirs)]
        terms = divergence + _EPISTEMIC_WEIGHT * tf.square(_log(doubts[0]) - _log(doubts[1]))
        total += tf.reduce_mean(terms, list(range(1, len(terms.shape))))
    if "novelty" in full:
        ours, theirs = full["novelty"], other["novelty"]
        ours, theirs = 0.0005 + 0.999 * ours, 0.0005 + 0.999 * theirs
        total += _NOVELTY_WEIGHT * (_surprise(ours, theirs) + _surprise(1 - ours, 1 - theirs))
    return softened(total)


def softened(nats: tf.Tensor) -> tf.Tensor:
    """Logarithmic past the knee, so that no one row decides."""
    return _KNEE * tf.asinh(tf.minimum(nats / _KNEE, 1e15))


def _surprise(ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
    return ours * (_log(ours) - _log(theirs))


def _log(values: tf.Tensor) -> tf.Tensor:
    return tf.math.log(values + 1e-30)


class Judge:
    """Scores files on real rows that teach no student, and on any that are made up from those.

    Args:
        graph: The full predictor's, with those real rows.
        made_up: The others, as a file takes them.
        full: The full predictor's float32 file.
    """

    def __init__(self, graph: ServingGraph, made_up: Tensors | None, full: bytes) -> None:
        self._graph, self._trials = graph, [(graph.rows, graph.expected)]
        if made_up:
            answers = self._run(full, made_up)
            kept = are_finite(answers)
            self._trials.append((taken(made_up, kept), taken(answers, kept)))

    def loss(self, content: bytes) -> float:
        """Infinite for a file that fails on any row."""
        heads = self._graph.heads.values()
        means = [np.mean(losses(heads, y, self._run(content, x))) for x, y in self._trials]
        return float(np.nan_to_num(np.mean(means), nan=math.inf))

    def comparison(self, content: bytes) -> Comparison:
        """For the report, on the real rows."""
        actual = self._run(content, self._graph.rows)
        comparison = Comparison(self._graph, actual, _ANY)
        comparison.averages = costs(self._graph, actual)
        return comparison

    def _run(self, content: bytes, rows: Tensors) -> Tensors:
        return _litert.run(content, rows, self._graph.batch_size)


def costs(graph: ServingGraph, actual: Tensors) -> dict[str, float]:
    """A file's average errors, with the change of coverage in the head where that is largest."""
    changes = [
        np.mean(_coverage(head, graph.expected, actual) - _coverage(head, *[graph.expected] * 2))
        for head in graph.heads.values()
    ]
    return Comparison(graph, actual, _ANY).averages | {"coverage": float(max(changes, key=abs))}


def _coverage(head: Head, full: Summary, other: Summary) -> Array:
    """The chance, if `full` is right, that the normal interval or the set of `other` holds."""
    ours, theirs = outputs_of(head, full), outputs_of(head, other)
    if isinstance(head, CategoricalHead):  # the last class counts in part, so that no set jumps
        order = np.argsort(-theirs.mean, axis=-1)
        believed, true = (np.take_along_axis(x.mean, order, axis=-1) for x in (theirs, ours))
        shares = 1 + (_LEVEL - believed.cumsum(axis=-1)) / (believed + 1e-30)
        return np.sum(true * shares.clip(0, 1), axis=-1)
    reach = scipy.special.ndtri((1 + _LEVEL) / 2) * np.sqrt(theirs.variance)
    ends = [(theirs.mean - ours.mean + x) / np.sqrt(ours.variance) for x in (-reach, reach)]
    return scipy.special.ndtr(ends[1]) - scipy.special.ndtr(ends[0])
