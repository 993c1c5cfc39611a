"""Tells when a fit at a fixed alpha has collapsed, which its loss does not show."""

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data import subsets
from tfsvi._data.batch import Batch
from tfsvi._data.sources import Data
from tfsvi._diagnostics.skill import MOST_ROWS, Targets, reference_skill
from tfsvi._heads import Head
from tfsvi._heads.censored import CensoredHead
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._training.objective import Objective
from tfsvi._utils.arguments import Array

KEPT_SKILL = 0.5  # of the reference's, below which a model has lost the data
MOST_NOISE = 2.0  # that the weights' draws add to the outputs, beside the targets' variance
REMEDY = "Make the network anew, and leave `alpha` out, so that `fit` steers it."
_FEWEST_STEPS, _GROWTH = 200, 1.2
_FAINT = 0.5  # a layer's strength, and the share of its first strength
_NEAR_ROWS = 4096
_SAMPLES = 16
_MOST_VALUES = 2**19  # in the widest tensor of one sample


class HealthCheck:
    """Looks once training has gone on by a fifth, so that a loop of short fits pays little."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._last_step = 0
        self._first_strengths: list[float] = []

    def before_fit(self) -> None:
        self._first_strengths = self._first_strengths or self._strengths()

    def finding(self, data: Data) -> str | None:
        """What has gone wrong, with its remedy. It reads rows only if a layer has grown faint."""
        step, rows = int(self._objective.step.numpy()), self._objective.num_examples or 0
        if step < _FEWEST_STEPS or self._last_step <= step < _GROWTH * self._last_step:
            return None
        self._last_step = step
        pairs = zip(self._strengths(), self._first_strengths, strict=False)
        if not any(now < _FAINT * min(first, 1) for now, first in pairs):
            return None
        # A finding on the first rows must hold for all of them, since they may be sorted.
        near = max(data.first.size, min(rows, _NEAR_ROWS))
        found = self._look(data, near)
        found = self._look(data, rows) if found and rows > near else found
        return found and f"{found} {REMEDY}"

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
        findings = (self._collapse(data, batch, index) for index in heads)
        return next(filter(None, findings), None)

    def _collapse(self, data: Data, batch: Batch, head: int) -> str | None:
        targets, at_means = self._skill_at_means(data, batch, head)
        by_predictor, noise = self._skill_and_noise(data, batch, head, targets)
        skill = max(at_means, by_predictor)
        if not (skill < KEPT_SKILL or noise > MOST_NOISE):
            return None
        if not (reference := reference_skill(batch.inputs, targets)):
            return None
        if skill < KEPT_SKILL * reference:
            shortfall = _shortfall(skill, reference)
            return f"The model has collapsed: the KL term has switched its weights off. {shortfall}"
        if noise > MOST_NOISE:
            return (
                "The KL term is carrying the model to a collapse: the noise of its weights has "
                f"grown to {noise:.2g} times the targets' variance."
            )
        return None

    def _skill_at_means(self, data: Data, batch: Batch, index: int) -> tuple[Targets, float]:
        targets, at_means = self._at_means(data, batch, index)
        return targets, _skill(data.heads[index], targets, at_means)

    def _at_means(self, data: Data, batch: Batch, index: int) -> tuple[Targets, Array]:
        head, y = data.heads[index], batch.targets[index]
        outputs = self._objective.inspector.outputs_at_means(data.signature, batch.inputs)
        outputs = keras.tree.flatten(outputs)[index]
        ones = tf.ones(head.target_shape(outputs.shape))
        targets = Targets.of(head, y, head.weighted(ones, outputs, batch.weights[index]))
        return targets, head.expectation(tf.cast(outputs, tf.float32)).numpy()

    def _summary(self, data: Data, batch: Batch, index: int) -> dict[str, tf.Tensor]:
        ensemble = Ensemble([Snapshot(self._objective.inspector)], _SAMPLES)
        outputs = ensemble.summarize(data.signature, *map(tf.constant, batch.inputs))
        return data.heads[index].summary_in(outputs)

    def _skill_and_noise(
        self, data: Data, batch: Batch, index: int, targets: Targets
    ) -> tuple[float, float]:
        """The predictor's skill, and its epistemic variance beside the targets' own."""
        head, found = data.heads[index], self._summary(data, batch, index)
        noise = targets.beside_constant(np.array(found.get("epistemic_variance", 0)))
        return _skill(head, targets, head.expectation_in(found).numpy()), noise


def _skill(head: Head, targets: Targets, predictions: Array) -> float:
    """By the kinder measure, since a robust fit of outliers rightly has large squared errors."""
    skill = targets.skill(predictions)
    return skill if head.classifies else max(skill, targets.absolute_skill(predictions))


def _shortfall(skill: float, reference: float) -> str:
    return (
        f"On its own training rows it removes {max(skill, 0):.0%} of a constant's error, where a "
        f"simple regression removes {reference:.0%}."
    )
