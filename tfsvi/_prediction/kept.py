"""The ensemble of `model.predict`, kept for as long as the model stays as it is."""

import operator
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras, private_tfp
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
        self._variables: list[keras.Variable] = []
        self._compare: tf.types.experimental.ConcreteFunction | None = None

    def current(self, snapshot: Callable[[], Snapshot], version: Callable[[], Any]) -> Ensemble:
        """`version` gives the other objects that a snapshot depends on."""
        is_alike = _are_same(self._current_attributes(version()), self._attributes)
        if self._ensemble and is_alike and self._has_values_of(self._ensemble):
            return self._ensemble
        # A trace is wasted on weights that change again at once, as between epochs.
        is_kept = not self._ensemble or self._ensemble.has_repaid_a_trace
        self._inspector.prepare_to_predict()
        ensemble = Ensemble([own := snapshot()], is_kept=is_kept)
        owners, variables = self._inspector.owners, [variable for variable, _ in own.state]
        if not _are_same(variables, self._variables):
            self._compare = _comparison(own.state)
            self._has_values_of(ensemble)  # a graph's first run is slow
        self._layers = [layer for each in owners for layer in private_keras.all_layers(each)]
        self._ensemble, self._variables = ensemble, variables
        self._attributes = self._current_attributes(version())
        return ensemble

    def _has_values_of(self, ensemble: Ensemble) -> bool:
        values = [value for _, value in ensemble.snapshots[0].state]
        return bool(private_tfp.call_unchecked(self._compare, values).numpy())

    def _current_attributes(self, others: Any) -> list[Any]:
        """Such as a layer's prior, its activation, or what it has adapted to."""
        holders = [*self._layers, self._inspector.memory]
        return [*others, *(value for each in holders for value in vars(each).values())]


def _are_same(objects: list[Any], others: list[Any]) -> bool:
    return len(objects) == len(others) and all(map(operator.is_, objects, others))


def _comparison(state: list[tuple[keras.Variable, tf.Tensor]]) -> Any:
    """A graph, since reading each variable from Python takes longer than a prediction."""
    variables = [variable for variable, _ in state]

    def are_equal(*values: tf.Tensor) -> tf.Tensor:
        pairs = zip(variables, values, strict=True)
        return tf.reduce_all([tf.reduce_all(tf.equal(x.value, then)) for x, then in pairs])

    specs = [tf.TensorSpec.from_tensor(value) for _, value in state]
    return tf.function(are_equal, autograph=False).get_concrete_function(*specs)
