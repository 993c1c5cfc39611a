"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfsvi._arguments import Array
from tfsvi._model import BayesianModel
from tfsvi._prediction.baked_noise import baked_noise, importance, moment_matched
from tfsvi._tables import recipe, workers
from tfsvi.likelihoods import _moments
from tfsvi.likelihoods._varying_noise import positive

_SAMPLES, _SEED = 64, 0  # a `Predictor`'s defaults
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

    def mean_and_stddev(self, x: Array) -> tuple[Array, Array]:
        means, variances = [], []
        for outputs in self._outputs(x):
            location, raw = np.split(outputs, 2, axis=-1)
            noise = positive(raw).numpy() ** 2 / (1 - 2 / recipe.DEGREES_OF_FREEDOM)
            means.append(location.mean(axis=0))
            variances.append(location.var(axis=0) + noise.mean(axis=0))
        mean, variance = np.concatenate(means), np.concatenate(variances)
        return self.y_mean + self.y_scale * mean, self.y_scale * np.sqrt(variance)

    def probabilities(self, x: Array) -> Array:
        return np.concatenate([np.mean(tf.nn.softmax(each), axis=0) for each in self._outputs(x)])

    def model(self) -> BayesianModel:
        """The same posterior in Keras, for raw rows and in the target's units."""
        _moments.require_float32("X", self.x_mean, self.x_scale)
        architecture = recipe.Architecture.of(self.weights, classifies=self.y_mean is None)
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
        priors = recipe.Architecture.of(self.weights, self.y_mean is None).prior_scales()
        units = [
            importance(stddev, prior**2).sum(axis=0, keepdims=True)
            for (_, stddev, _), prior in zip(self.weights, priors, strict=True)
        ]
        noise = baked_noise(_SAMPLES, units, [_SEED, 0])
        rows = max(1, _VALUES_PER_CHUNK // max(each.size for each in noise))
        for start in range(0, len(x), rows):
            values = (x[start : start + rows] - self.x_mean) / self.x_scale
            for index, (mean, stddev, bias) in enumerate(self.weights):
                inputs = recipe.ACTIVATION(values).numpy() if index else values
                centres, variances = inputs @ mean + bias, inputs**2 @ stddev**2
                if 0 < index == len(noise) - 1:
                    values = moment_matched(centres, variances, noise[index].astype(float)).numpy()
                else:
                    values = centres + np.sqrt(variances) * noise[index]
            yield values
