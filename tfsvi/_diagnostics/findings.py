"""What can be wrong with a trained model: the one list behind `fit`'s warning and `diagnose`.

To add a finding, add an entry to `FINDINGS`, and to `Evidence` whatever it needs measured.
"""

from collections.abc import Callable
from typing import NamedTuple

from tfsvi._diagnostics.evidence import Evidence

_KEPT_SKILL = 0.5  # of the reference's, below which a model has lost the data
_NO_SKILL = 0.02
_MOSTLY_OFF = 0.5  # of a layer's units
_MOST_NOISE = 2.0  # that the weights' draws may add, beside the targets' variance

_STEER = "Make the network anew, and leave `alpha` out, so that `fit` steers it."
_CALIBRATE = (
    "If training has not seen them, call `Predictor(model).calibrate(x, y)` for intervals or sets "
    "that hold their level."
)


class Finding(NamedTuple):
    holds: Callable[[Evidence], bool]
    advice: str  # a template, which is given the evidence
    fit_warns: bool = False  # if so, it cannot rest on what only `diagnose` measures


def _is_weak(seen: Evidence) -> bool:
    return seen.skill < max(_KEPT_SKILL * seen.reference_skill, _NO_SKILL)


def _needs_scaling(seen: Evidence) -> bool:
    """A network that does well on large inputs, as some pretrained ones do, needs no change."""
    return bool(seen.far_from_unit_size) and (_is_weak(seen) or seen.skill < seen.reference_skill)


def _has_overfitted(seen: Evidence) -> bool:
    is_unmended = _is_weak(seen) or not seen.is_refined
    return seen.overconfidence > 0 and not seen.is_steered and is_unmended


def _kl_has_won(seen: Evidence) -> bool:
    """`fit` sees that happen. Later, it shows as a weak model with a layer mostly switched off."""
    return not seen.is_steered and (
        seen.has_faded or (_is_weak(seen) and max(seen.switched_off.values()) > _MOSTLY_OFF)
    )


def _has_collapsed(seen: Evidence) -> bool:
    could_be = _kl_has_won(seen) and seen.network_skill < _KEPT_SKILL  # which spares the reference
    return could_be and seen.network_skill < _KEPT_SKILL * seen.reference_skill


def _is_collapsing(seen: Evidence) -> bool:
    return _kl_has_won(seen) and seen.weight_noise > _MOST_NOISE and seen.reference_skill > 0


# In the order in which one fault hides the next.
FINDINGS = [
    Finding(
        _needs_scaling,
        "Scale the inputs, which the prior takes to be of about unit size. Start a new network "
        "with a `keras.layers.Normalization`, and call its `adapt(x)`.",
    ),
    Finding(_has_overfitted, f"The model is too sure of itself. {_STEER} Leave `refine` out too."),
    Finding(
        lambda seen: _is_weak(seen) and not seen.reference_skill,
        "Neither the model nor a simple fit predicts these rows better than a constant. Check "
        "that `x` and `y` belong together, or find more rows or better inputs.",
    ),
    Finding(
        _has_collapsed,
        "The model has collapsed: the KL term has switched its weights off. It removes "
        "{0.network_skill:.0%} of a constant's error, where a simple regression removes "
        "{0.reference_skill:.0%}. " + _STEER,
        fit_warns=True,
    ),
    Finding(
        _is_collapsing,
        "The KL term is carrying the model to a collapse: the noise of its weights has grown to "
        "{0.weight_noise:.2g} times the targets' variance. " + _STEER,
        fit_warns=True,
    ),
    Finding(
        _is_weak,
        "The model misses what a simple fit finds. Train for longer, and check that these rows "
        "are prepared as the training rows were.",
    ),
    Finding(
        lambda seen: seen.overconfidence < 0 and not (seen.is_steered or seen.is_refined),
        f"The model is less sure than it could be. {_STEER} Leave `refine` out too.",
    ),
    Finding(
        lambda seen: not seen.is_refined,
        "Call `model.refine` on the training rows, to make the model unsure away from them.",
    ),
    Finding(
        lambda seen: seen.overconfidence > 0, f"The model is too sure of these rows. {_CALIBRATE}"
    ),
    Finding(
        lambda seen: seen.overconfidence < 0,
        f"The model is less sure of these rows than it could be. {_CALIBRATE}",
    ),
]


def advice_on(seen: Evidence, *, in_fit: bool = False) -> str | None:
    """That of the first finding which holds."""
    findings = (each for each in FINDINGS if each.fit_warns or not in_fit)
    return next((each.advice.format(seen) for each in findings if each.holds(seen)), None)
