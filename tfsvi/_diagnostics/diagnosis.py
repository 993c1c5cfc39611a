"""The findings of `metrics.diagnose`, and the next step that follows from them."""

import dataclasses
import math
import textwrap
from typing import Any

import numpy as np

from tfsvi._diagnostics import check, inputs
from tfsvi._diagnostics.assessment import Assessment
from tfsvi._diagnostics.layers import switched_off
from tfsvi._diagnostics.skill import MOST_ROWS, Targets, reference_skill
from tfsvi.model import BayesianModel
from tfsvi.predictor import Predictor

_LEVEL = 0.9
_SLACK = 0.02  # of a coverage or a confidence, that is harmless however many rows show it
_MOSTLY_OFF = 0.5
_NO_SKILL = 0.02
_MOST_VALUES = 2**22
_LISTED = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `metrics.diagnose` returns. It prints as a table.

    Attributes:
        rows: How many it read.
        skill: The share of a constant's root mean square error that the model removes: 0 for none,
            and 1 for all. A classifier's error is that of its probabilities.
        reference_skill: That of a quick kernel regression on some of these rows, each left out in
            turn. It is 0 if it could be chance.
        coverage: The share of targets in their 90% intervals, or a classifier's accuracy.
        promised: What that should be: 0.9, or a classifier's mean confidence.
        switched_off: For each variational layer, the share of its units that the noise of their
            weights drowns, or that never change. A wide network needs few of its units.
        far_from_unit_size: What is wrong with each such input, after any `Normalization`.
        drivers: Up to three inputs that go with the epistemic uncertainty. Each has the `share` of
            it that it explains, and the range from `low` to `high` in which it is highest.
        next_step: What to do, in words.
    """

    rows: int
    skill: float
    reference_skill: float
    coverage: float
    promised: float
    switched_off: dict[str, float]
    far_from_unit_size: dict[str, str]
    drivers: dict[str, inputs.Driver]
    next_step: str
    _classifies: bool = False

    def __repr__(self) -> str:
        reference = (
            f"removes {self.reference_skill:.0%}" if self.reference_skill else "finds nothing"
        )
        odd = [f"{name} {fault}" for name, fault in self.far_from_unit_size.items()]
        promise = "its confidence is" if self._classifies else "the intervals promise"
        table = {
            "skill": [f"removes {self.skill:z.0%} of a constant's error; a simple fit {reference}"],
            "accuracy" if self._classifies else "coverage": [
                f"{self.coverage:.1%}, where {promise} {self.promised:.1%}"
            ],
            "units switched off": [f"{x:.0%} of {name}" for name, x in self.switched_off.items()],
            "far from unit size": odd[:_LISTED]
            + [f"and {len(odd) - _LISTED} more"] * (len(odd) > _LISTED),
            "drives uncertainty": [
                f"{name} explains {share:.0%}; highest from {low:.3g} to {high:.3g}"
                for name, (share, low, high) in self.drivers.items()
            ],
            "next step": textwrap.wrap(self.next_step, 76),
        }
        lines = [
            f"  {'' if at else name:<20}{text}"
            for name, texts in table.items()
            for at, text in enumerate(texts or ["no input"])
        ]
        return "\n".join([f"Diagnosis on {self.rows:,} rows", *lines])


def diagnosis_of(model: BayesianModel, x: Any, y: Any, name: str | None) -> Diagnosis:
    if name is None and isinstance(model.likelihood, dict):
        raise ValueError(
            f"`diagnose` takes one of the heads {list(model.likelihood)} at a time. Name it as "
            "`head`, and pass its targets."
        )
    assessment = Assessment(model if name is None else Predictor(model)[name], x, y, _LEVEL)
    if assessment.is_censored:
        raise ValueError(
            "`diagnose` needs the targets' values, but `y` has bounds. Use `metrics.evaluate` and "
            "`plots.calibration`."
        )
    ensemble, rows = assessment.predictor.ensemble, assessment.rows()
    signature = ensemble.inspector.signature_for("x", x)
    head, (targets,), count = ensemble.head(signature), assessment.targets, len(rows["loss"])
    outputs = assessment.predictor.predict(x)
    whole, is_known = Targets.of(head, targets, assessment.weights), rows["is_known"]
    if head.classifies:
        uncertainty = outputs["mutual_information"]
        coverage, promised = (1 - rows[x][is_known].mean() for x in ("loss", "uncertainty"))
    else:
        uncertainty = outputs["epistemic_variance"] * whole.weights
        coverage, promised = rows["covered"][is_known].mean(), _LEVEL
    if math.isnan(skill := float(whole.skill(head.expectation_in(outputs)))):
        raise ValueError(
            f"`y` has one value in all {count} of its rows, so nothing can beat a constant. Pass "
            "rows whose targets differ."
        )

    structure = ensemble.inspector.structure(signature)
    most = min(
        MOST_ROWS, max(structure.rows_within(_MOST_VALUES, assessment.inputs, signature), 16)
    )
    some = np.linspace(0, count - 1, min(most, count)).astype(int)
    sample = [each[some] for each in assessment.inputs]
    columns = inputs.named_columns(signature, assessment.inputs)
    found = Diagnosis(
        count,
        skill,
        reference_skill(sample, Targets.of(head, targets[some], assessment.weights[some])),
        float(coverage),
        float(promised),
        switched_off(ensemble.inspector, signature, sample),
        inputs.far_from_unit_size(ensemble.inspector, signature, sample, list(columns)),
        inputs.drivers(columns, uncertainty.reshape(count, -1).sum(axis=1)),
        "",
        head.classifies,
    )
    step = _next_step(found, is_steered=model.alpha == "auto", is_refined=ensemble.is_refined)
    return dataclasses.replace(found, next_step=step)


def _next_step(found: Diagnosis, *, is_steered: bool, is_refined: bool) -> str:
    """The first fault, in the order in which one hides the next."""
    chance = 2 * math.sqrt(found.promised * (1 - found.promised) / found.rows)
    excess = found.promised - found.coverage
    is_too_sure, is_too_wary = excess > chance + _SLACK, -excess > chance + _SLACK
    is_weak = found.skill < max(check.KEPT_SKILL * found.reference_skill, _NO_SKILL)
    # A network that does well on large inputs, as some pretrained ones do, needs no change.
    if found.far_from_unit_size and (is_weak or found.skill < found.reference_skill):
        return (
            "Scale the inputs, which the prior takes to be of about unit size. Start a new network "
            "with a `keras.layers.Normalization`, and call its `adapt(x)`."
        )
    if is_too_sure and not is_steered and (is_weak or not is_refined):
        return f"The model is too sure of itself. {check.REMEDY} Leave `refine` out too."
    if is_weak and not found.reference_skill:
        return (
            "Neither the model nor a simple fit predicts these rows better than a constant. Check "
            "that `x` and `y` belong together, or find more rows or better inputs."
        )
    if is_weak and max(found.switched_off.values()) > _MOSTLY_OFF and not is_steered:
        return f"The model has collapsed. {check.REMEDY}"
    if is_weak:
        return (
            "The model misses what a simple fit finds. Train for longer, and check that these rows "
            "are prepared as the training rows were."
        )
    if is_too_wary and not is_steered and not is_refined:
        return f"The model is less sure than it could be. {check.REMEDY} Leave `refine` out too."
    if not is_refined:
        return "Call `model.refine` on the training rows, to make the model unsure away from them."
    if is_too_sure or is_too_wary:
        return (
            f"The model is {'too' if is_too_sure else 'less'} sure of these rows"
            f"{'' if is_too_sure else ' than it could be'}. If training has not seen them, call "
            "`Predictor(model).calibrate(x, y)` for intervals or sets that hold their level."
        )
    return "None: nothing is wrong on these rows."
