"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._columns.kinds import config_of, from_config
from tfsvi._columns.layer import TableFeatures
from tfsvi._columns.limits import SoftLimits
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.state import state_of
from tfsvi._tables import recipe, workers
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.rows import Rows
from tfsvi._tables.table import Table
from tfsvi._training.data.sources import Batching, read_data
from tfsvi._training.refining.refine import default_rank, refine
from tfsvi._training.refining.rows import reading
from tfsvi._training.refining.update import update
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import softly_limited
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._standardization import require_float32
from tfsvi.likelihoods._standardized import Floor, Standardized, floor_under
from tfsvi.model import BayesianModel

_LEAST_NOISE = 1e-4  # of the targets' spread


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Plain arrays, which pickle and cost nothing to make, unlike a Keras model.

    It predicts as `Predictor(self.model())` does, but in float64: scikit-learn asks for more digits
    than float32 has, and so does a target of 1e9 + 1.
    """

    weights: recipe.Weights
    x_mean: Array
    x_scale: Array  # infinite for a feature that is left out
    y_mean: Array | None = None  # these two are None for a classifier
    y_scale: Array | None = None
    df: float = recipe.DEGREES_OF_FREEDOM
    noise: tuple[float, ...] | None = None  # if it is fixed, in standardised units
    refinement: Refinement | None = None
    held_out: Array | None = None  # the identities of the rows that steered alpha, if any did
    table: Table | None = None  # if the features are not the columns themselves
    blueprint: Blueprint | None = None  # with one, the targets are not standardised
    likelihood_weights: list[Array] | None = None
    learns_prior: bool = False
    floor: Floor = None  # of the quantiles, in the targets' units
    x_limits: Array | None = None  # soft ones for the standardised features, `[2, features]`
    redraws: bool = False  # a classifier's logits, unless an earlier release has pickled it
    ramps: list[Array] | None = None  # the weights of a `Ramps` layer
    is_exact: bool = False  # under `noise=0`, for which the refinement keeps the rows

    def to_state(self) -> dict[str, Any]:
        """Plain data, which names none of tfsvi's classes."""
        state: Any = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        table: Any = self.table
        objects: Any = {
            "refinement": self.refinement and self.refinement.to_bytes(),
            "table": table and ([*map(config_of, table.columns)], table.is_by_name),
            "blueprint": self.blueprint and tuple(self.blueprint),
            "held_out": None if self.held_out is None else self.held_out[:0],  # only `fit` needs it
        }
        return state | objects

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Fitted":
        content, table, blueprint = map(state.get, ("refinement", "table", "blueprint"))
        objects: Any = {
            "refinement": content and Refinement.from_bytes(content),
            "table": table and Table([*map(from_config, table[0])], table[1]),
            "blueprint": blueprint and Blueprint(*blueprint),
        }
        return cls(**state | objects)

    def outputs(self, x: Array) -> dict[str, Array]:
        """The predictor's, from features, for standardised targets."""
        return chunks.predict(self._ensemble, self._inputs(x))

    def quantiles(self, x: Array, levels: tuple[float, ...]) -> Array:
        """`[rows, targets, levels]`, in the targets' units."""
        assert self.y_mean is not None
        assert self.y_scale is not None
        ensemble = dataclasses.replace(self._ensemble, quantiles=levels)
        found = chunks.predict(ensemble, self._inputs(x))["quantiles"]
        floor = np.array(-np.inf if self.floor is None else self.floor)[..., None]
        return np.maximum(self.y_mean[:, None] + self.y_scale[:, None] * found, floor)

    def standardized(self, rows: Rows) -> Rows:
        if self.y_mean is None or self.blueprint:
            return rows
        return rows._replace(y=(rows.y - self.y_mean) / self.y_scale)

    def with_fixed_noise(self, noise: Array) -> "Fitted":
        """Drops the outputs that predict the noise."""
        *hidden, last = self.weights
        means: Any = tuple(each[..., : len(noise)] for each in last)
        fixed, is_exact = tuple(np.maximum(noise, _LEAST_NOISE).tolist()), not noise.all()
        return dataclasses.replace(self, weights=[*hidden, means], noise=fixed, is_exact=is_exact)

    def refined(self, rows: Rows, rank: int | None, verbose: Any) -> "Fitted":
        rows, held_out = self.standardized(rows), () if self.held_out is None else self.held_out
        with self._reading(rows, verbose) as reader:
            found, _ = refine(reader, rank, held_out, holds_rows=self.is_exact)
        refined = self.changed(refinement=found)
        if self.df < math.inf or self.noise:
            return refined
        # A refinement trusts quiet rows most, which draws the mean of skewed targets their way.
        bias = np.average(rows.y - refined.outputs(rows.x)["mean"], axis=0, weights=rows.weights)
        terms = [term.shifted(bias[term.columns]) for term in found.terms]
        return self.changed(refinement=dataclasses.replace(found, terms=terms))

    def updated(self, x: Array, y: Array) -> "Fitted":
        assert self.refinement
        with self._reading(self.standardized(Rows(x, y, np.ones(len(y)))), verbose=0) as reader:
            refinement = update(reader, self.refinement)
        floor = floor_under(y.reshape(len(y), -1), self.floor)
        return self.changed(refinement=refinement, floor=floor)

    def changed(self, **changes: Any) -> "Fitted":
        """In fields that the network does not depend on, so it need not be built again."""
        other = dataclasses.replace(self, **changes)
        vars(other)["_snapshot"] = self._snapshot
        return other

    def likelihood(self) -> Likelihood:
        """A new one, in the target's units."""
        likelihood = self.architecture.likelihood(unit=self.y_scale)
        likelihood.build((None, self.architecture.widths[-1]))
        if self.blueprint:
            likelihood.set_weights(self.likelihood_weights)
        elif self.y_mean is not None:
            likelihood.set_units(self.y_mean, self.y_scale)
        if isinstance(likelihood, Standardized):
            likelihood.floor = self.floor
        return likelihood

    def model(self) -> BayesianModel:
        """The same posterior in Keras, for raw rows and in the target's units."""
        require_float32("X", self.x_mean, np.nan_to_num(self.x_scale, posinf=0))
        if self.y_mean is not None and self.y_scale is not None:
            require_float32("y", self.y_mean, self.y_scale)
        alpha: Any = "auto" if self.architecture.is_steered else 1.0
        model = BayesianModel(self._network(), self.likelihood(), alpha=alpha, dtype="float32")
        workers.set_weights(model.network, self.weights, self.ramps)
        if refinement := self.refinement:
            is_default = refinement.rank == default_rank(len(refinement.terms))
            refinement = refinement.without_rows() if self.is_exact else refinement
            state_of(model).adopt(model, refinement, None if is_default else refinement.rank)
        return model

    def _inputs(self, x: Array) -> Array:
        x = (x - self.x_mean) / self.x_scale
        return (
            x if self.x_limits is None else softly_limited(tf.constant(x), *self.x_limits).numpy()
        )

    def _network(self) -> keras.Model:
        # Not Normalization, which treats any spread below 1e-7 as 1e-7.
        scale, offset = 1 / self.x_scale, -self.x_mean / self.x_scale
        rescaling = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")
        layers, width = [rescaling, *self.architecture.layers()], len(scale)
        if self.x_limits is not None:
            layers.insert(1, SoftLimits(*self.x_limits.tolist()))
        if self.table:
            columns, width = self.table.columns, len(self.table.columns)
            layers.insert(0, TableFeatures([*map(config_of, columns)]))
        if not (self.table and self.table.is_by_name):
            return keras.Sequential(
                [keras.Input((width,), dtype="float32", name="features"), *layers]
            )
        inputs = [keras.Input((), dtype="string" if x.is_text else "float32") for x in columns]
        return keras.Model(inputs, functools.reduce(lambda x, layer: layer(x), layers, inputs))

    def _reading(self, rows: Rows, verbose: Any) -> Any:
        rows = rows._replace(x=self._inputs(rows.x))
        names = "X", "y", "sample_weight"
        data = read_data(self._snapshot.inspector, rows, Batching(None, names=names))
        return reading(self._snapshot, data, verbose=verbose)

    @property
    def architecture(self) -> recipe.Architecture:
        widths = len(self.x_mean), *(len(bias) for *_, bias in self.weights)
        is_steered = self.held_out is not None
        return recipe.Architecture(
            widths,
            self.y_mean is None,
            self.df,
            self.noise,
            is_steered,
            self.blueprint,
            self.learns_prior,
            len(self.ramps[1]) if self.ramps else 0,
        )

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return workers.float64_snapshot(
            self.architecture, self.weights, self.ramps, self.likelihood_weights
        )

    @functools.cached_property
    def _ensemble(self) -> Ensemble:
        dtype = (
            tf.float64 if self._snapshot.inspector.likelihoods[""].accepts_float64 else tf.float32
        )
        return Ensemble(
            [self._snapshot.refined(self.refinement)], dtype=dtype, redraws=self.redraws
        )
