"""The ensemble of `model.predict`, kept for as long as the model stays as it is."""

import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot


class KeptEnsemble:
    """Not a Keras object, so that none of this is tracked or saved."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._ensemble: Ensemble | None = None
        self._layers: list[keras.Layer] = []
        self._attributes: list[Any] = []
        self._values: list[tuple[keras.Variable, Any]] = []

    def current(self, snapshot: Callable[[], Snapshot], *others: Any) -> Ensemble:
        """`others` are what else a snapshot depends on."""
        if self._ensemble and self._is_unchanged(others):
            return self._ensemble
        # A trace is wasted on weights that change again at once, as between epochs.
        is_kept = not self._ensemble or self._ensemble.has_repaid_a_trace
        self._ensemble = Ensemble([own := snapshot()], is_kept=is_kept)
        owners = self._inspector.owners
        self._layers = [layer for each in owners for layer in private_keras.all_layers(each)]
        self._attributes = self._current_attributes(others)
        self._values = [(variable, x.numpy()) for variable, x in own.state]
        return self._ensemble

    def _is_unchanged(self, others: Any) -> bool:
        now = self._current_attributes(others)
        if len(now) != len(self._attributes) or not all(map(operator.is_, now, self._attributes)):
            return False
        return all(np.array_equal(variable.numpy(), then) for variable, then in self._values)

    def _current_attributes(self, others: Any) -> list[Any]:
        """Such as a layer's prior, its activation, or what it has adapted to."""
        holders = [*self._layers, self._inspector.memory]
        return [*others, *(value for each in holders for value in vars(each).values())]
