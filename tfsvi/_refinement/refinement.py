"""All that `refine` leaves in a model, and the bytes in which it is saved."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tfsvi._refinement.correction import (
    Correction,
    FourierFeatures,
    Linear,
    LogitCorrection,
    Metric,
    NoisePattern,
    RegressionCorrection,
)
from tfsvi._refinement.exact import ExactCorrection, ExactProcess, Kernel
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.novelty import Distance, Novelty, Scaling
from tfsvi._refinement.patch import Patch
from tfsvi._saving import migrations, records
from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Refinement:
    """The names of its fields, and of its parts' fields, are a saved format.

    Every constant that shapes a prediction is one of them, so retuning changes no saved model.
    """

    corrections: Sequence[Correction]  # for each head, in the order of the network's outputs
    patches: Sequence[Patch | None]  # likewise
    novelty: Novelty
    # How a patch sees a row. `unseen` takes the first view's scaled columns to how far those that
    # never varied have moved, and `length` is the kernel's.
    unseen: Array
    length: float
    reach: float  # the squared distance from a patch's point within which a row is familiar
    rank: int

    replaced_layers: ClassVar[Sequence[int]] = ()  # whose own spread it replaces
    is_exportable: ClassVar[bool] = True

    @property
    def noise_factors(self) -> dict[str, Array]:
        """On the variance of each likelihood's noise that was measured again, by head."""
        regressions = (x for x in self.corrections if isinstance(x, RegressionCorrection))
        return {each.head: each.noise for each in regressions if each.noise is not None}

    @property
    def values(self) -> int:
        """About how many numbers a predictor holds for it, and multiplies for each row."""
        points = [each.points for each in self.patches if each]
        points += [each.points for each in self._exact_processes]
        return _size(self) + sum(len(each) ** 2 for each in points)  # each has a whitening

    @property
    def holds_rows(self) -> bool:
        """As only the exact process of targets without noise does."""
        return bool(self._exact_processes)

    @property
    def _exact_processes(self) -> list[ExactProcess]:
        exact = (each for each in self.corrections if isinstance(each, ExactCorrection))
        return [process for each in exact for process in each.processes]

    def without_rows(self) -> "Refinement":
        """As an exported file may hold it."""
        corrections = [each.without_rows(self.rank) for each in self.corrections]
        return dataclasses.replace(self, corrections=corrections)

    def to_bytes(self) -> bytes:
        return records.to_bytes(self)

    @staticmethod
    def from_bytes(content: bytes) -> AnyRefinement:
        return migrations.old_refinement(content) or records.from_bytes(content, _PARTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Refinement.from_bytes, (self.to_bytes(),)


def _size(part: Any) -> int:
    if dataclasses.is_dataclass(part):
        part = [getattr(part, each.name) for each in dataclasses.fields(part)]
    return sum(map(_size, part)) if isinstance(part, list | tuple) else np.size(part)


_PARTS = (
    *(Refinement, RegressionCorrection, LogitCorrection, FourierFeatures, Linear, NoisePattern),
    *(ExactCorrection, ExactProcess, Kernel, Metric, Patch, Novelty, Distance, Scaling),
)
