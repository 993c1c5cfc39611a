"""What the rest of tfsvi asks of a refinement, whether it is today's or one that 0.2.0 saved."""

from collections.abc import Sequence
from typing import Protocol

from tfsvi._utils.arguments import Array


class AnyRefinement(Protocol):
    """Each kind also registers with `refined.refined_method` and `fitting.update.update`."""

    @property
    def rank(self) -> int: ...

    @property
    def noise_factors(self) -> dict[str, Array]:
        """On the variance of each likelihood's noise, by head. An empty name means the only one."""

    @property
    def replaced_layers(self) -> Sequence[int]:
        """The places, in the order of calls, of the layers whose own spread it replaces."""

    @property
    def is_exportable(self) -> bool:
        """One of 0.2.0 is not, since a file would give its training rows away."""

    def to_bytes(self) -> bytes: ...
