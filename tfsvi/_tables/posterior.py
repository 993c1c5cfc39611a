"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._arguments import Array
from tfsvi._model import BayesianModel
from tfsvi._prediction import guard
from tfsvi._tables import recipe, workers
from tfsvi.likelihoods import _moments
from tfsvi.likelihoods._varying_noise import positive

_VALUES_PER_CHUNK = 2**20


@dataclasses.dataclass(frozen=True)
class Posterior:
    """Plain arrays, which pickle and cost nothing to make, unlike a Keras model.

    It predicts what `Predictor(self.model())` does, but in float64: scikit-learn asks for more
    digits than float32 has, and so does a target of 1e9 + 1.
    """

    weights: recipe.Weights
    x_mean: Array
    x_scale: Array
    y_mean: Array | None = None  # these two are None for a classifier
    y_scale: Array | None = None
    df: float = recipe.DEGREES_OF_FREEDOM

    @property
    def architecture(self) -> recipe.Architecture:
        return recipe.Architecture.of(self.weights, self.y_mean is None, self.df)

    def mean_and_stddev(self, x: Array) -> tuple[Array, Array]:
        means, variances = [], []
        for outputs in self._outputs(x):
            location, raw = np.split(outputs, 2, axis=-1)
            noise = positive(raw).numpy() ** 2 / (1 - 2 / self.df)
            means.append(location.mean(axis=0))
            variances.append(location.var(axis=0) + noise.mean(axis=0))
        mean, variance = np.concatenate(means), np.concatenate(variances)
        return self.y_mean + self.y_scale * mean, self.y_scale * np.sqrt(variance)

    def probabilities(self, x: Array) -> Array:
        return np.concatenate([np.mean(tf.nn.softmax(each), axis=0) for each in self._outputs(x)])

    def model(self) -> BayesianModel:
        """The same posterior in Keras, for raw rows and in the target's units."""
        _moments.require_float32("X", self.x_mean, self.x_scale)
        architecture = self.architecture
        # Not Normalization, which treats any spread below 1e-7 as 1e-7.
        scale, offset = 1 / self.x_scale, -self.x_mean / self.x_scale
        rescaling = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")
        likelihood = architecture.likelihood(standardize=True)
        model = BayesianModel(architecture.network(rescaling), likelihood, dtype="float32")
        workers.set_weights(model.network, self.weights)
        if self.y_mean is not None:
            likelihood._standardize_by(self.y_mean, self.y_scale)
        return model

    def _outputs(self, x: Array) -> Iterator[Array]:
        """Raw outputs `[samples, rows, width]`, a chunk of rows at a time."""
        snapshot = workers.float64_snapshot(self.architecture, self.weights)
        signature: Any = snapshot.inspector.signature
        copies = snapshot.copies(signature, "local", False) * max(self.architecture.widths)
        rows = max(1, _VALUES_PER_CHUNK // copies)
        for start in range(0, len(x), rows):
            values = tf.constant((x[start : start + rows] - self.x_mean) / self.x_scale)
            outputs = snapshot.outputs(signature, [values], "local")[0].numpy()
            guard.require_finite([outputs], batch_axis=1)
            yield outputs
