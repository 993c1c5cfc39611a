"""Tells when the KL has overcome the data, which a falling loss does not show."""

import keras
import numpy as np
import tensorflow as tf

from tfsvi._heads.censored import CensoredHead
from tfsvi._network.batch import Batch
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._training.data import subsets
from tfsvi._training.data.sources import Data
from tfsvi._training.health.skill import MOST_ROWS, Targets, reference_skill
from tfsvi._training.objective import Objective

KEPT_SKILL = 0.5  # of the reference's, below which a model has lost the data
MOST_NOISE = 2.0  # that the weights' draws add to the outputs, beside the targets' variance
REMEDY = 'Make the network anew, and use `BayesianModel(network, likelihood, alpha="auto")`.'
STEERED_REMEDY = "Call `print(tfsvi.metrics.diagnose(model, x, y))` to look for the cause."
_FEWEST_STEPS, _GROWTH = 200, 1.2
_FAINT = 0.5  # a layer's strength, and the share of its first strength
_NEAR_ROWS = 4096
_SAMPLES = 16
_MOST_VALUES = 2**19  # in the widest tensor of one sample


class CollapseCheck:
    """Looks once training has gone on by a fifth, so that a loop of short fits pays little."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._last_step = 0
        self._first_strengths: list[float] = []

    def before_fit(self) -> None:
        self._first_strengths = self._first_strengths or self._strengths()

    def finding(self, data: Data) -> str | None:
        """What has happened, if anything. Each test runs only if a cheaper one has failed."""
        step, rows = int(self._objective.step.numpy()), self._objective.num_examples or 0
        if step < _FEWEST_STEPS or self._last_step <= step < _GROWTH * self._last_step:
            return None
        self._last_step = step
        pairs = zip(self._strengths(), self._first_strengths, strict=False)
        if not any(now < _FAINT * min(first, 1) for now, first in pairs):
            return None
        near = max(data.first.size, min(rows, _NEAR_ROWS))
        found = self._look(data, near)
        return self._look(data, rows) if found and rows > near else found  # they may be sorted

    def _strengths(self) -> list[float]:
        """Each layer's squared means, beside its variances."""
        posteriors = [each.posterior() for each in self._objective.inspector.layers if each.built]
        return [float(tf.nn.l2_loss(x.mean) / tf.nn.l2_loss(x.stddev)) for x in posteriors]

    def _look(self, data: Data, rows: int) -> str | None:
        """At a sample of this many first rows."""
        if not (sample := subsets.even_sample(data, min(MOST_ROWS, subsets.most_rows(data)), rows)):
            return None
        batch = max(sample, key=lambda each: each.size)
        structure = self._objective.inspector.structure(data.signature)
        most = structure.rows_within(_MOST_VALUES, batch.inputs, data.signature)
        batch = batch.map(lambda each: each[:: -(-len(each) // most)])
        # Bounds give no error that a constant's could be compared with.
        heads = [i for i, head in enumerate(data.heads) if not isinstance(head, CensoredHead)]
        findings = (self._finding_for(data, batch, index) for index in heads)
        return next(filter(None, findings), None)

    def _finding_for(self, data: Data, batch: Batch, head: int) -> str | None:
        skill, noise, targets = self._measure(data, batch, head)
        if not (skill < KEPT_SKILL or noise > MOST_NOISE):
            return None
        if not (reference := reference_skill(batch.inputs, targets)):
            return None
        if skill < KEPT_SKILL * reference:
            return (
                "The model has collapsed: the KL term has switched its weights off. On its own "
                f"training rows it removes {max(skill, 0):.0%} of a constant's error, where a "
                f"simple regression removes {reference:.0%}."
            )
        if noise > MOST_NOISE:
            return (
                "The KL term is carrying the model to a collapse: the noise of its weights has "
                f"grown to {noise:.2g} times the targets' variance."
            )
        return None

    def _measure(self, data: Data, batch: Batch, index: int) -> tuple[float, float, Targets]:
        """The skill, by the mean weights or the predictor, and the relative epistemic variance."""
        head, y, inspector = data.heads[index], batch.targets[index], self._objective.inspector
        inputs = list(map(tf.constant, batch.inputs))
        outputs = inspector.outputs_at_means(data.signature, batch.inputs)
        outputs = keras.tree.flatten(outputs)[index]
        ones = tf.ones(head.target_shape(outputs.shape))
        targets = Targets.of(head, y, head.weighted(ones, outputs, batch.weights[index]))
        found = Ensemble([Snapshot(inspector)], _SAMPLES).summarize(data.signature, *inputs)
        found = head.summary_in(found)
        at_means = head.expectation(tf.cast(outputs, tf.float32))
        skill = max(targets.skill(each.numpy()) for each in (at_means, head.expectation_in(found)))
        return skill, targets.beside_constant(np.array(found.get("epistemic_variance", 0))), targets
