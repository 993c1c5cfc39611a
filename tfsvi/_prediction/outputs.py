"""One head's outputs from its draws: the moments, the quantiles, and any interval or set."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfsvi._heads import Head, RegressionHead
from tfsvi._heads.base import Summary
from tfsvi._heads.quantiles import GRID_POINTS, LEAST_LEVEL, quantiles_on_line
from tfsvi._prediction.guard import with_alarm
from tfsvi._prediction.mixture import Member
from tfsvi._utils.arguments import Array


class HeadOutputs(NamedTuple):
    """What a predictor is to say of a head."""

    head: Head
    quantiles: tuple[float, ...]
    level: float | None  # of its intervals or sets
    threshold: Array | None  # which `calibrate` finds for that level

    def summarize(self, members: Sequence[Member], alarm: tf.Tensor | None) -> Summary:
        head = self.head
        summary = head.summarize([each.statistics() for each in members])
        if isinstance(head, RegressionHead) and self._levels:
            summary |= self._quantiles(head, members, summary)
        # A skewed interval's floors and bounds could hide the alarm, so it comes before that.
        # Any other interval or set takes the alarm over from the mean or the probabilities.
        if self.threshold is not None and head.is_skewed:
            summary |= head.conformal(summary, self.threshold)
        summary = {name: with_alarm(value, alarm) for name, value in summary.items()}
        if self.threshold is not None and not head.is_skewed:
            summary |= head.conformal(summary, self.threshold)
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
