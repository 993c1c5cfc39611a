"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
import functools

import keras
import tensorflow as tf

from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._tables import recipe, workers
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardization import require_float32
from tfsvi.model import BayesianModel


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Plain arrays, which pickle and cost nothing to make, unlike a Keras model.

    It predicts as `Predictor(self.model())` does, but in float64: scikit-learn asks for more digits
    than float32 has, and so does a target of 1e9 + 1.
    """

    weights: recipe.Weights
    x_mean: Array
    x_scale: Array
    y_mean: Array | None = None  # these two are None for a classifier
    y_scale: Array | None = None
    df: float = recipe.DEGREES_OF_FREEDOM

    def outputs(self, x: Array) -> dict[str, Array]:
        """The predictor's, for standardised targets."""
        return chunks.predict(self._ensemble, (x - self.x_mean) / self.x_scale)

    def model(self) -> BayesianModel:
        """The same posterior in Keras, for raw rows and in the target's units."""
        require_float32("X", self.x_mean, self.x_scale)
        # Not Normalization, which treats any spread below 1e-7 as 1e-7.
        scale, offset = 1 / self.x_scale, -self.x_mean / self.x_scale
        rescaling = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")
        network, likelihood = self._architecture.network(rescaling), self._architecture.likelihood()
        model = BayesianModel(network, likelihood, dtype="float32")
        workers.set_weights(network, self.weights)
        if self.y_mean is not None:
            likelihood.set_units(self.y_mean, self.y_scale)
        return model

    @property
    def _architecture(self) -> recipe.Architecture:
        widths = len(self.x_mean), *(len(bias) for *_, bias in self.weights)
        return recipe.Architecture(widths, self.y_mean is None, self.df)

    @functools.cached_property
    def _ensemble(self) -> Ensemble:
        snapshot = workers.float64_snapshot(self._architecture, self.weights)
        return Ensemble([snapshot], dtype=tf.float64)
