"""Whether a model is refined, and whether that still holds for its weights."""

import dataclasses
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfsvi._refinement.refinement import AnyRefinement, Refinement

KEY = "refinement"  # in a model's store

_SOLVING = threading.RLock()


@dataclasses.dataclass
class State:
    """`fit` only leaves a way to solve, so a loop of short fits pays for one solve."""

    is_wanted: bool = False  # by every `fit`
    is_due: bool = False  # a `fit` or a `refine` has made one for some earlier weights
    rank: int | None = None  # as the user gave it
    is_training: bool = False
    _refinement: AnyRefinement | None = None
    _solve: Callable[[], Refinement | None] | None = None
    _checksum: int = 0  # of the weights that either is for

    def adopt(self, model: Any, refinement: AnyRefinement, rank: int | None) -> None:
        self.defer(model, None)
        self._refinement, self.rank = refinement, rank

    def defer(self, model: Any, solve: Callable[[], Refinement | None] | None) -> None:
        self.is_wanted = self.is_due = True
        self._refinement, self._solve, self._checksum = None, solve, checksum(model)

    def valid(self, model: Any) -> AnyRefinement | None:
        """The refinement of the model's present weights, if there is one."""
        with _SOLVING:
            if not (self._refinement or self._solve) or self._checksum != checksum(model):
                return None
            if self._solve:
                self._refinement, self._solve = self._solve(), None
                self.is_due = bool(self._refinement)
            return self._refinement

    def for_prediction(self, model: Any) -> AnyRefinement | None:
        refinement = self.valid(model)
        if self.is_due and not (refinement or self.is_training):
            warnings.warn(
                "The model's weights have changed since it was refined, so it predicts without the "
                "refinement, and without `novelty`. Call `model.refine(x, y)` again.",
                stacklevel=4,
            )
        return refinement

    @property
    def version(self) -> tuple[Any, ...]:
        """Objects of which one is replaced whenever the answers may change."""
        return self._refinement, self._solve, self.is_training

    def save(self, model: Any, store: Any) -> None:
        """A checkpoint from the middle of a fit holds only that a refinement is due."""
        if refinement := self.valid(model):
            store[KEY] = as_array(refinement, self._checksum)
        if self.is_due or (self.is_wanted and self.is_training):
            store["refinement_rank"] = np.array(self.rank or 0)

    def load(self, store: Any) -> None:
        keys = set(store.keys())
        self.is_due = "refinement_rank" in keys
        if self.is_due:
            self.is_wanted, self.rank = True, int(np.array(store["refinement_rank"])) or None
        self._solve = self._refinement = None
        if KEY in keys:
            self._refinement = Refinement.from_bytes(np.array(store[KEY]).tobytes())
            self._checksum = self._refinement.checksum


_states: weakref.WeakKeyDictionary[keras.Model, State] = weakref.WeakKeyDictionary()


def state_of(model: Any) -> State:
    return _states.setdefault(model, State()) if isinstance(model, keras.Model) else State()


def as_array(refinement: AnyRefinement, checksum: int) -> np.ndarray:
    """As a store holds it."""
    return np.frombuffer(dataclasses.replace(refinement, checksum=checksum).to_bytes(), np.uint8)


def checksum(model: Any) -> int:
    """Of the weights, in any order."""
    owners = model.network, *keras.tree.flatten(model.likelihood)
    weights = (weight for each in owners for weight in each.weights)
    return sum(zlib.crc32(each.numpy().tobytes()) for each in weights)
