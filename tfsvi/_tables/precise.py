"""A model's answers in float64, since scikit-learn asks for more digits than float32 has."""

import dataclasses
import threading

import keras
import tensorflow as tf

from tfsvi._network.inspector import Inspector
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.refiner import checksum
from tfsvi._tables.layer import columns_of
from tfsvi._utils.arguments import Array
from tfsvi._utils.copying import blank_copy
from tfsvi.model import BayesianModel


class PrecisePredictor:
    """Gives what `Predictor(model)` does, for an estimator's model, and follows its changes."""

    def __init__(self, model: BayesianModel) -> None:
        self.model, self.columns = model, columns_of(model.network)
        self._lock = threading.Lock()
        self._unrefined: dict[int, Snapshot] = {}  # by the checksum of the weights
        self._ensemble: Ensemble | None = None

    def predict(self, features: Array, quantiles: tuple[float, ...] = ()) -> dict[str, Array]:
        with self._lock:
            ensemble = self._current()
        if quantiles:
            ensemble = dataclasses.replace(ensemble, quantiles=quantiles)
        return chunks.predict(ensemble, features)

    def _current(self) -> Ensemble:
        if (weights := checksum(self.model)) not in self._unrefined:
            self._unrefined, self._ensemble = {weights: self._snapshot()}, None
        refinement = self.model.refiner.for_prediction()
        if not self._ensemble or self._ensemble.snapshots[0].refinement is not refinement:
            dtype = tf.float64 if self.model.likelihood.accepts_float64 else tf.float32
            self._ensemble = Ensemble([self._unrefined[weights].refined(refinement)], dtype=dtype)
        return self._ensemble

    def _snapshot(self) -> Snapshot:
        """Of a copy of the layers behind `Columns`."""
        layers = [each for each in self.model.network.layers if each.weights]
        copies = [blank_copy(each, dtype="float64") for each in layers]
        inputs = keras.Input((self.columns.encoding.width,), dtype="float64")
        network = keras.Sequential([inputs, *copies])
        network.set_weights([x for each in layers for x in each.get_weights()])
        return Snapshot(Inspector(network, {"": self.model.likelihood}))
