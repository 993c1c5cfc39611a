"""The whole of such a refinement."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

from tfsvi._saving import records
from tfsvi._saving.migrations.format_3.novelty import Novelty
from tfsvi._saving.migrations.format_3.opinion import Opinion
from tfsvi._saving.migrations.format_3.readings import Stage
from tfsvi._saving.migrations.format_3.term import Term
from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Refinement:
    """The names of its fields, and of its parts' fields, are a saved format."""

    stages: Sequence[Stage]  # from the last layer down
    held: Sequence[int]  # the layers whose mean-field noise the terms replace, numbered likewise
    terms: Sequence[Term]
    novelty: Novelty
    noise: Array | None  # scales the variance of the likelihood's noise, for each target
    rank: int
    checksum: int = 0  # of the weights that it belongs to
    spread: float = 1.0  # scales the deviations of the other layers' draws
    opinion: Opinion | None = None  # of a classifier

    is_exportable: ClassVar[bool] = False

    @property
    def replaced_layers(self) -> Sequence[int]:
        return self.held

    @property
    def noise_factors(self) -> dict[str, Array]:
        return {} if self.noise is None else {"": self.noise}

    @functools.cached_property
    def values(self) -> int:
        """About how many numbers a predictor holds for it."""
        return len(self.to_bytes()) // 8

    def to_bytes(self) -> bytes:
        return records.to_bytes(self)
