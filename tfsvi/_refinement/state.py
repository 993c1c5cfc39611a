"""Whether a model is refined, and whether that still holds for its weights."""

import dataclasses
import warnings
import weakref
import zlib
from typing import Any

import keras
import numpy as np

from tfsvi._refinement.refinement import Refinement


@dataclasses.dataclass
class State:
    is_wanted: bool = False  # from the first `refine` on
    rank: int | None = None  # as the user gave it
    refinement: Refinement | None = None
    is_training: bool = False

    def adopt(self, model: Any, refinement: Refinement, rank: int | None) -> None:
        self.is_wanted, self.rank = True, rank
        self.refinement = dataclasses.replace(refinement, checksum=_checksum(model))

    def valid(self, model: Any) -> Refinement | None:
        is_valid = self.refinement and self.refinement.checksum == _checksum(model)
        return self.refinement if is_valid else None

    def for_prediction(self, model: Any) -> Refinement | None:
        refinement = self.valid(model)
        if self.is_wanted and not (refinement or self.is_training):
            warnings.warn(
                "The model's weights have changed since it was refined, so it predicts without the "
                "refinement, and without `novelty`. Call `model.refine(x, y)` again.",
                stacklevel=4,
            )
        return refinement

    def save(self, model: Any, store: Any) -> None:
        """A checkpoint from the middle of a fit holds only the wish to be refined."""
        if self.is_wanted:
            store["refinement_rank"] = np.array(self.rank or 0)
        if refinement := self.valid(model):
            store["refinement"] = np.frombuffer(refinement.to_bytes(), np.uint8)

    def load(self, store: Any) -> None:
        keys = set(store.keys())
        if "refinement_rank" in keys or not self.is_training:
            self.is_wanted = "refinement_rank" in keys
            self.rank = (self.is_wanted and int(np.array(store["refinement_rank"]))) or None
        content = np.array(store["refinement"]).tobytes() if "refinement" in keys else None
        self.refinement = Refinement.from_bytes(content) if content else None


_states: weakref.WeakKeyDictionary[keras.Model, State] = weakref.WeakKeyDictionary()


def state_of(model: Any) -> State:
    return _states.setdefault(model, State()) if isinstance(model, keras.Model) else State()


def _checksum(model: Any) -> int:
    """Of the weights, in any order."""
    owners = model.network, *keras.tree.flatten(model.likelihood)
    weights = (weight for each in owners for weight in each.weights)
    return sum(zlib.crc32(each.numpy().tobytes()) for each in weights)
