"""`metrics.diagnose`: gathers the evidence on held-out rows, and reports it."""

import dataclasses
import math
import textwrap
from typing import Any

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._diagnostics import inputs
from tfsvi._diagnostics.assessment import Assessment, CensoredAssessment, assess
from tfsvi._diagnostics.evidence import Evidence
from tfsvi._diagnostics.findings import advice_on
from tfsvi._diagnostics.skill import MOST_ROWS, targets_of
from tfsvi._network.inspector import Inspector, by_head_name
from tfsvi._prediction.snapshot import Snapshot
from tfsvi.model import BayesianModel
from tfsvi.predictor import Predictor

_LEVEL = 0.9
_SLACK = 0.02  # of a coverage or a confidence, that is harmless however many rows show it
_FEWEST_ROWS, _MOST_VALUES = 16, 2**22  # of the sample; the second are in its widest tensor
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
    _coverage_words: tuple[str, str]

    def __repr__(self) -> str:
        simple = f"removes {self.reference_skill:.0%}" if self.reference_skill else "finds nothing"
        odd = [f"{name} {fault}" for name, fault in self.far_from_unit_size.items()]
        if len(odd) > _LISTED:
            odd[_LISTED:] = [f"and {len(odd) - _LISTED} more"]
        observed, promise = self._coverage_words
        table = {
            "skill": [f"removes {self.skill:z.0%} of a constant's error; a simple fit {simple}"],
            observed: [f"{self.coverage:.1%}, where {promise} {self.promised:.1%}"],
            "units switched off": [f"{x:.0%} of {name}" for name, x in self.switched_off.items()],
            "far from unit size": odd,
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
    assessment = _assessment(model, x, y, name)
    head, batch, rows = assessment.head, assessment.batch, assessment.batch.size
    outputs = assessment.predictor.predict(x)
    targets = targets_of(head, *batch.targets, *batch.weights)
    if math.isnan(skill := targets.skill(head.expectation_in(outputs))):
        raise ValueError(
            f"`y` has one value in all {rows} of its rows, so nothing can beat a constant. Pass "
            "rows whose targets differ."
        )
    coverage, promised = assessment.coverage()
    columns = inputs.named_columns(assessment.signature, batch.inputs)
    uncertainty = assessment.epistemic(outputs, targets.weights).reshape(rows, -1).sum(axis=1)
    (index,) = assessment.predictor.ensemble.heads(assessment.signature)
    evidence = Evidence(
        Snapshot(Inspector(model.network, by_head_name(model.likelihood))),
        assessment.signature,
        index,
        _sample(assessment),
        is_steered=model.alpha == "auto",
        is_refined=assessment.predictor.ensemble.is_refined,
        skill=skill,
        overconfidence=_overconfidence(assessment.coverage_without_ties(), promised, rows),
        column_names=list(columns),
    )
    return Diagnosis(
        rows,
        skill,
        evidence.reference_skill,
        coverage,
        promised,
        evidence.switched_off,
        evidence.far_from_unit_size,
        inputs.drivers(columns, uncertainty),
        advice_on(evidence) or "None: nothing is wrong on these rows.",
        assessment.coverage_words,
    )


def _assessment(model: BayesianModel, x: Any, y: Any, name: str | None) -> Assessment:
    if name is None and isinstance(model.likelihood, dict):
        raise ValueError(
            f"`diagnose` takes one of the heads {list(model.likelihood)} at a time. Name it as "
            "`head`, and pass its targets."
        )
    assessment = assess(model if name is None else Predictor(model)[name], x, y, _LEVEL)
    if isinstance(assessment, CensoredAssessment):
        raise ValueError(
            "`diagnose` needs the targets' values, but `y` has bounds. Use `metrics.evaluate` and "
            "`plots.calibration`."
        )
    return assessment


def _sample(assessment: Assessment) -> Batch:
    """Evenly spaced rows, as many as the network's size allows."""
    rows, signature = assessment.batch, assessment.signature
    structure = assessment.predictor.ensemble.inspector.structure(signature)
    affordable = structure.rows_within(_MOST_VALUES, rows.inputs, signature)
    count = min(max(affordable, _FEWEST_ROWS), MOST_ROWS, rows.size)
    return rows.take(np.linspace(0, rows.size - 1, count).astype(int))


def _overconfidence(coverage: float, promised: float, rows: int) -> float:
    """The shortfall of the coverage, or 0 if that is slight or within two standard errors."""
    tolerance = _SLACK + 2 * math.sqrt(promised * (1 - promised) / rows)
    return promised - coverage if abs(promised - coverage) > tolerance else 0.0
