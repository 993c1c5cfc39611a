"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.state import state_of
from tfsvi._tables import recipe, workers
from tfsvi._training.data.sources import Batching, read_data
from tfsvi._training.refining.refine import default_rank, refine
from tfsvi._training.refining.rows import reading
from tfsvi._training.refining.update import update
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
    noise: tuple[float, ...] | None = None  # if it is fixed, in standardised units
    refinement: Refinement | None = None
    held_out: Array | None = (
        None  # the identities of the rows that steered alpha, if it was steered
    )

    def outputs(self, x: Array) -> dict[str, Array]:
        """The predictor's, for standardised targets."""
        return chunks.predict(self._ensemble, (x - self.x_mean) / self.x_scale)

    def with_fixed_noise(self, noise: Array) -> "Fitted":
        """Drops the outputs that predict the noise."""
        *hidden, last = self.weights
        means: Any = tuple(each[..., : len(noise)] for each in last)
        return dataclasses.replace(self, weights=[*hidden, means], noise=tuple(noise.tolist()))

    def refined(self, x: Array, y: Array, rank: int | None, verbose: Any) -> "Fitted":
        """`y` is standardised, here and in `updated`."""
        with self._reading(x, y, verbose) as reader:
            refined = self._with(
                refine(reader, rank, () if self.held_out is None else self.held_out)[0]
            )
        if self.df < math.inf or self.noise:
            return refined
        # A refinement trusts quiet rows most, which draws the mean of skewed targets their way.
        refinement: Any = refined.refinement
        bias = np.mean(y - refined.outputs(x)["mean"], axis=0)
        terms = [term.shifted(bias[term.columns]) for term in refinement.terms]
        return self._with(dataclasses.replace(refinement, terms=terms))

    def updated(self, x: Array, y: Array) -> "Fitted":
        assert self.refinement
        with self._reading(x, y, verbose=0) as reader:
            return self._with(update(reader, self.refinement))

    def model(self) -> BayesianModel:
        """The same posterior in Keras, for raw rows and in the target's units."""
        require_float32("X", self.x_mean, self.x_scale)
        # Not Normalization, which treats any spread below 1e-7 as 1e-7.
        scale, offset = 1 / self.x_scale, -self.x_mean / self.x_scale
        rescaling = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")
        network = self._architecture.network(rescaling)
        likelihood = self._architecture.likelihood(unit=self.y_scale)
        alpha: Any = "auto" if self._architecture.is_steered else 1.0
        model = BayesianModel(network, likelihood, alpha=alpha, dtype="float32")
        workers.set_weights(network, self.weights)
        if self.y_mean is not None:
            likelihood.set_units(self.y_mean, self.y_scale)
        if self.refinement:
            is_default = self.refinement.rank == default_rank(len(self.refinement.terms))
            state_of(model).adopt(
                model, self.refinement, None if is_default else self.refinement.rank
            )
        return model

    def _reading(self, x: Array, y: Array, verbose: Any) -> Any:
        rows = (x - self.x_mean) / self.x_scale, y, None
        data = read_data(self._snapshot.inspector, rows, Batching(None, names=("X", "y", "")))
        return reading(self._snapshot, data, verbose=verbose)

    def _with(self, refinement: Refinement) -> "Fitted":
        other = dataclasses.replace(self, refinement=refinement)
        vars(other)["_snapshot"] = self._snapshot
        return other

    @property
    def _architecture(self) -> recipe.Architecture:
        widths = len(self.x_mean), *(len(bias) for *_, bias in self.weights)
        is_steered = self.held_out is not None
        return recipe.Architecture(widths, self.y_mean is None, self.df, self.noise, is_steered)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return workers.float64_snapshot(self._architecture, self.weights)

    @functools.cached_property
    def _ensemble(self) -> Ensemble:
        return Ensemble([self._snapshot.refined(self.refinement)], dtype=tf.float64)
