"""Lets a regressor fit targets that float32 cannot carry, such as 1e9 + 1."""

from typing import NamedTuple

import numpy as np

from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardization import require_float32
from tfsvi.likelihoods._standardized import Floor


class TargetShift(NamedTuple):
    """The model sees `(y - offset) / scale`, which for nearly any targets is `y` itself."""

    offset: Array = np.zeros(1)
    scale: Array = np.ones(1)

    @classmethod
    def of(cls, mean: Array, spread: Array) -> "TargetShift":
        try:
            require_float32("y", mean, spread)
        except ValueError:
            return cls(mean, spread)
        return cls()

    def __call__(self, y: Array) -> Array:
        return (y - self.offset) / self.scale if y.ndim <= 2 else y

    def floor(self, value: float) -> Floor:
        """A floor under the targets, in the model's units."""
        floors = self(np.array(value)).tolist()
        return floors[0] if len(floors) == 1 else tuple(floors)
