"""What a calibrated predictor knows."""

from collections.abc import Mapping
from typing import NamedTuple

from tfsvi._utils.arguments import Array


class Calibration(NamedTuple):
    """Without `thresholds`, a predictor gives the raw outputs from which they are found."""

    level: float
    by_class: bool = False
    jointly: bool = False
    thresholds: Mapping[int, Array] | None = None  # by the place of a head's output
