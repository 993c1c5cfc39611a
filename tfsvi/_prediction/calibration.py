"""What a calibrated predictor knows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfsvi._utils.arguments import Array


class Calibration(NamedTuple):
    """Without `thresholds`, a predictor gives the raw outputs from which they are found."""

    level: float
    by_class: bool = False
    jointly: bool = False
    thresholds: Mapping[int, Array] | None = None  # by the place of a head's output
    # With `by`, each head's thresholds have a first axis for the groups. See `groups.py`.
    by: str | None = None
    column: tuple[int, ...] = ()  # the index of its input, and its place in a row of that
    groups: tuple[Any, ...] = ()  # their keys
