"""All that `refine` leaves in a model, and the bytes in which it is saved."""

import dataclasses
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfsvi._refinement.kernel import Kernel
from tfsvi._refinement.linearization import Linearization
from tfsvi._refinement.novelty import Distance, Novelty
from tfsvi._refinement.opinion import Opinion
from tfsvi._refinement.readings import Stage
from tfsvi._refinement.term import NoisePattern, Term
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
    holds_rows: bool = True  # as inducing points: for exact targets, and in all of format 3

    @property
    def values(self) -> int:
        """About how many numbers a predictor holds for it, and multiplies for each row."""
        arrays = [x for each in self.novelty.distances for x in (each.axes, each.centers)]
        for term in self.terms:
            arrays += [term.precision, term.mean, *term.linearization.kernels]
            arrays += [term.kernel.points] if term.kernel else []
            arrays += [term.noise_pattern.coefficients] if term.noise_pattern else []
            arrays += [x for x in [term.linearization.projection] if x is not None]
        if self.opinion:
            arrays += [self.opinion.kernel.points, self.opinion.coefficients]
        whitenings = sum(len(term.kernel.points) ** 2 for term in self.terms if term.kernel)
        return whitenings + sum(each.size for each in arrays)

    def without_rows(self) -> "Refinement":
        """Of one that holds them for exact targets."""
        terms = [term.without_rows(self.rank) for term in self.terms]
        return dataclasses.replace(self, terms=terms, holds_rows=False)

    def to_bytes(self) -> bytes:
        """An `.npz` of the arrays, with the rest in JSON. Reading it runs no code."""
        arrays: list[Array] = []

        def encoded(value: Any) -> Any:
            if dataclasses.is_dataclass(value):
                own = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
                return {"class": type(value).__name__, **own}
            if isinstance(value, np.generic):
                return value.item()
            arrays.append(value)
            return {"array": f"arr_{len(arrays) - 1}"}

        layout = json.dumps(self, default=encoded)
        np.savez(file := io.BytesIO(), *arrays, layout=layout)
        return file.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Refinement":
        arrays = np.load(io.BytesIO(content))

        def decoded(entry: dict[str, Any]) -> Any:
            return (
                arrays[entry["array"]] if "array" in entry else _PARTS[entry.pop("class")](**entry)
            )

        return json.loads(str(arrays["layout"]), object_hook=decoded)

    def __reduce__(self) -> tuple[Any, ...]:
        return Refinement.from_bytes, (self.to_bytes(),)


_PARTS = {
    each.__name__: each
    for each in (
        Refinement,
        Stage,
        Term,
        NoisePattern,
        Linearization,
        Kernel,
        Novelty,
        Distance,
        Opinion,
    )
}
