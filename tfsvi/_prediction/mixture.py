"""The draws of several snapshots, the memory that they take, and each head's outputs from them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._heads import Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._heads.quantiles import GRID_POINTS, LEAST_LEVEL, quantiles_on_line
from tfsvi._network.signature import Signature
from tfsvi._prediction import guard
from tfsvi._prediction.costs import Costs, decide
from tfsvi._prediction.method import AnyMethod
from tfsvi._prediction.snapshot import Snapshot

VALUES_PER_CHUNK = 2**21  # in the widest tensor: 8 MB, whatever the rows and the samples
_MOST_BYTES = 2**32


class Member(NamedTuple):
    """One snapshot's draws of one head. Its likelihood runs with the weights that were copied."""

    snapshot: Snapshot
    head: Head
    draws: tf.Tensor  # `[draws, batch, ..., width]`

    def statistics(self) -> Any:
        with self.snapshot.frozen():
            return self.head.statistics(self.draws)

    def expectations(self) -> tf.Tensor:
        with self.snapshot.frozen():
            return self.head.expectation(self.draws)

    def distribution(self, *, batch_first: bool = False, precise: bool = False) -> tfd.Distribution:
        """The likelihood at each draw, with `precise` in float64 if it can be."""
        likelihood, draws = self.head.likelihood, self.draws
        if precise and likelihood.accepts_float64:
            draws = tf.cast(draws, tf.float64)
        if batch_first:
            draws = tf.experimental.numpy.swapaxes(draws, 0, 1)
        with self.snapshot.frozen():
            if is_pooled(self.snapshot, self.head):
                return likelihood.pooled(draws, axis=1 if batch_first else 0)
            return likelihood.distribution(draws)


class MixtureDraws(NamedTuple):
    outputs: list[list[tf.Tensor]]  # for each snapshot, the draws of each of the network's outputs
    alarm: tf.Tensor | None  # see `guard`
    novelties: list[tf.Tensor]  # of the snapshots that are refined


class Mixture(NamedTuple):
    """Snapshots, each with the method that takes inputs of one signature through it."""

    snapshots: Sequence[Snapshot]
    methods: Sequence[AnyMethod]
    signature: Signature
    samples: int
    dtype: tf.DType

    def draws(self, *inputs: tf.Tensor, for_summary: bool = False) -> MixtureDraws:
        self._require_memory(for_summary)
        found = [method.draws(inputs, for_summary=for_summary) for method in self.methods]
        # A table's columns may have holes, so only their features are guarded.
        guarded = () if self.signature.table else inputs
        return MixtureDraws(
            [[tf.cast(draws, self.dtype) for draws in each.outputs] for each in found],
            guard.alarm(guarded, [features for each in found for features in each.features]),
            [tf.cast(each.novelty, self.dtype) for each in found if each.novelty is not None],
        )

    def members(self, index: int, draws: Sequence[tf.Tensor]) -> list[Member]:
        """From each snapshot's draws of the head at `index`."""
        return [
            Member(snapshot, snapshot.inspector.heads(self.signature)[index], own)
            for snapshot, own in zip(self.snapshots, draws, strict=True)
        ]

    def chunk_rows(self, inputs: Sequence[Any], *, for_summary: bool, at_least: int = 0) -> int:
        """How many rows like these fill a chunk, if each takes `at_least` so many values."""
        structures = [each.structure for each in self.methods]
        copies = sum(each.copies(for_summary=for_summary) for each in self.methods)
        values = VALUES_PER_CHUNK // max(copies, at_least // structures[0].values_per_row)
        return min(each.rows_within(values, inputs, self.signature) for each in structures)

    def _require_memory(self, for_summary: bool) -> None:
        size = sum(x.row_bytes(for_summary=for_summary) + x.constant_bytes() for x in self.methods)
        if size > _MOST_BYTES:
            raise ValueError(
                f"`samples` must keep the noise and a row's values in {_MOST_BYTES >> 30} GB. "
                f"Received: {self.samples}, which needs {size / 2**30:,.1f} GB for this network. "
                "Take fewer samples."
            )


def is_pooled(snapshot: Snapshot, head: Head) -> bool:
    """Whether one distribution, with the mean and the variance of all draws, stands for them."""
    return snapshot.refinement is not None and head.likelihood.has_location_and_scale


class HeadOutputs(NamedTuple):
    """What a predictor is to say of a head: the moments, and whatever else it was asked for."""

    head: Head
    quantiles: tuple[float, ...]
    level: float | None  # of its intervals or sets
    costs: Costs | None = None
    has_draws: bool = False

    def summarize(
        self, members: Sequence[Member], alarm: tf.Tensor | None, threshold: Any = None
    ) -> Summary:
        """`threshold` is what `calibrate` found for the level: for all rows, or for each."""
        head = self.head
        summary = head.summarize([each.statistics() for each in members])
        if isinstance(head, RegressionHead) and self._levels:
            summary |= self._quantiles(head, members, summary)
        if self.has_draws:
            draws = tf.concat([each.expectations() for each in members], axis=0)
            summary["draws"] = tf.transpose(draws, [1, 0, *range(2, draws.shape.rank)])
        # A skewed interval's floors and bounds could hide the alarm, so it comes before that.
        # Any other interval or set takes the alarm over from the mean or the probabilities.
        if threshold is not None and head.is_skewed:
            summary |= head.conformal(summary, threshold)
        summary = {name: guard.with_alarm(value, alarm) for name, value in summary.items()}
        if threshold is not None and not head.is_skewed:
            summary |= head.conformal(summary, threshold)
        if self.costs:
            summary |= decide(summary["probabilities"], self.costs["matrix"])
        return summary

    def grid_values(self, draws: int) -> int:
        """The most values that the search for quantiles holds at once for a row."""
        if not isinstance(self.head, RegressionHead):
            return 0
        outputs = math.prod(n or 1 for n in self.head.output_shape[1:])
        return GRID_POINTS * len(self._levels) * draws * outputs

    @property
    def _levels(self) -> list[float]:
        """Those that were asked for, and then the two from which a skewed interval grows."""
        if not (self.level and self.head.is_skewed):
            return list(self.quantiles)
        low, high = (1 - self.level) / 2, (1 + self.level) / 2
        return [*self.quantiles, max(low, LEAST_LEVEL), min(high, 1 - LEAST_LEVEL)]

    def _quantiles(
        self, head: RegressionHead, members: Sequence[Member], summary: Summary
    ) -> Summary:
        marginals = [head.marginals(each.distribution()) for each in members]
        mean, variance = summary["mean"], summary["variance"]
        places = quantiles_on_line(marginals, self._levels, mean, variance, head.support)
        found = {}
        if self.quantiles:
            asked = head.value_at(places[: len(self.quantiles)])
            found["quantiles"] = tf.transpose(asked, [*range(1, asked.shape.rank), 0])
        if len(self._levels) > len(self.quantiles):
            found["lower"], found["upper"] = places[-2], places[-1]
        return found
