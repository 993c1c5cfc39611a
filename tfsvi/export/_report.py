"""What an export wrote, and how closely it follows its predictor."""

import dataclasses
from pathlib import Path

import numpy as np

from tfsvi._arguments import Array, Shape
from tfsvi._prediction.predictor import Predictor

TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Print it for a summary.

    Attributes:
        path: What was written.
        size: Its size in bytes.
        inputs: The shape and type of each input, by name. `None` is an axis of any length.
        outputs: Likewise for the outputs.
        errors: For each output, the largest difference from the predictor on the checked rows:
            in standard deviations for a mean or a bound, relative for a variance, else absolute.
    """

    path: Path
    size: int
    inputs: dict[str, tuple[Shape, str]]
    outputs: dict[str, tuple[Shape, str]]
    errors: dict[str, float]

    def __str__(self) -> str:
        width = max(map(len, [*self.inputs, *self.outputs]))
        lines = [f"{self.path} ({self.size / 1000:,.1f} kB)"]
        for kind, tensors in (("in ", self.inputs), ("out", self.outputs)):
            for name, (shape, dtype) in tensors.items():
                error = f"  error {self.errors[name]:.0e}" if kind == "out" else ""
                axes = ", ".join("any" if size is None else str(size) for size in shape)
                lines.append(f"  {kind} {name:<{width}}  {dtype}[{axes}]{error}")
        return "\n".join(lines)


def compare(
    predictor: Predictor, expected: dict[str, Array], actual: dict[str, Array]
) -> dict[str, float]:
    """Each output's largest error. Raises if one is past the tolerance."""
    scales = predictor._likelihood._error_scales(expected, predictor._threshold)
    errors = {}
    for name, value in expected.items():
        if not np.isfinite(value).all():
            raise ValueError(
                f"The predictor's `{name}` is not finite on the rows that check the export, so "
                "nothing was written. Pass a few real rows as `sample_inputs`."
            )
        same_shape = actual[name].shape == value.shape
        difference = np.subtract(actual[name], value, dtype=float) if same_shape else np.inf
        errors[name] = float(np.max(np.abs(difference) / scales[name]))
        if not errors[name] <= TOLERANCE:
            raise RuntimeError(
                f"The exported `{name}` differs from the predictor's by {errors[name]:.2g}, past "
                f"the tolerance of {TOLERANCE}, so nothing was written. Look for an op that the "
                "runtime computes differently, or check with real rows as `sample_inputs`."
            )
    return errors
