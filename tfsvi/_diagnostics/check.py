"""When, and on which rows, a fit at a fixed alpha looks for the findings that it warns of."""

import tensorflow as tf

from tfsvi._data import subsets
from tfsvi._data.batch import Batch
from tfsvi._data.sources import Data
from tfsvi._diagnostics.evidence import Evidence
from tfsvi._diagnostics.findings import advice_on
from tfsvi._diagnostics.skill import MOST_ROWS
from tfsvi._heads import CensoredHead
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._training.objective import Objective

_FEWEST_STEPS, _GROWTH = 200, 1.2
_FADED = 0.5  # a layer's signal-to-noise ratio, and the share of its first one
_NEAR_ROWS = 4096
_MOST_VALUES = 2**19  # in the widest tensor of one sample


class HealthCheck:
    """Looks once training has gone on by a fifth, so that a loop of short fits pays little."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._last_step = 0
        self._first_ratios: list[float] = []

    def before_fit(self) -> None:
        self._first_ratios = self._first_ratios or self.signal_to_noise()

    def finding(self, data: Data) -> str | None:
        """What has gone wrong, with its remedy. It reads rows only if a layer has faded."""
        step, rows = int(self._objective.step.numpy()), self._objective.num_examples or 0
        if step < _FEWEST_STEPS or self._last_step <= step < _GROWTH * self._last_step:
            return None
        self._last_step = step
        ratios = zip(self.signal_to_noise(), self._first_ratios, strict=False)
        if not any(now < _FADED * min(first, 1) for now, first in ratios):
            return None
        # A finding on the first rows must hold for all of them, since they may be sorted.
        near = max(data.first.size, min(rows, _NEAR_ROWS))
        advice = self._advice(data, near)
        return self._advice(data, rows) if advice and rows > near else advice

    def signal_to_noise(self) -> list[float]:
        """Of each layer: the sum of its weights' squared means, over that of their variances."""
        posteriors = [each.posterior() for each in self._objective.inspector.layers if each.built]
        return [float(tf.nn.l2_loss(x.mean) / tf.nn.l2_loss(x.stddev)) for x in posteriors]

    def _advice(self, data: Data, rows: int) -> str | None:
        """On a sample of this many first rows."""
        if not (sample := subsets.even_sample(data, min(MOST_ROWS, subsets.most_rows(data)), rows)):
            return None
        inspector, batch = self._objective.inspector, max(sample, key=lambda each: each.size)
        structure, snapshot = inspector.structure(data.signature), Snapshot(inspector)
        most = structure.rows_within(_MOST_VALUES, batch.inputs, data.signature)
        inputs, targets, weights = batch.map(lambda each: each[:: -(-len(each) // most)])
        for index, head in enumerate(data.heads):
            if isinstance(head, CensoredHead):  # bounds have no error to compare with a constant's
                continue
            own = Batch(inputs, [targets[index]], [weights[index]])
            evidence = Evidence(snapshot, data.signature, index, own, has_faded=True)
            if advice := advice_on(evidence, in_fit=True):
                return advice
        return None
