"""What an estimator keeps from `fit`, and its predictions."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import scipy.special
import tensorflow as tf

from tfsvi._data.held_out import NO_ROWS
from tfsvi._data.sample import sample_of
from tfsvi._data.sources import Batching, Data, read_data
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.correction import Linear
from tfsvi._refinement.fitting.refine import DEFAULT_RANK, refine
from tfsvi._refinement.fitting.rows import Reader
from tfsvi._refinement.fitting.update import update
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.refinement import Refinement
from tfsvi._tables import exact, recipe, workers
from tfsvi._tables.blueprint import Blueprint
from tfsvi._tables.kinds import config_of, from_config
from tfsvi._tables.layer import TableFeatures
from tfsvi._tables.limits import SoftLimits
from tfsvi._tables.rows import Rows
from tfsvi._tables.table import Table
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import softly_limited
from tfsvi.likelihoods import Likelihood
from tfsvi.likelihoods._standardization import require_float32
from tfsvi.likelihoods._standardized import Floor, Standardized, floor_under
from tfsvi.model import BayesianModel

_LEAST_NOISE = 1e-4  # of the targets' spread
_MOST_EXACT_RANK = 2048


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
    refinement: AnyRefinement | None = None
    held_out: Array | None = None  # the identities of the rows that steered alpha, if any did
    table: Table | None = None  # if the features are not the columns themselves
    blueprint: Blueprint | None = None  # with one, the targets are not standardised
    likelihood_weights: list[Array] | None = None
    learns_prior: bool = False
    floor: Floor = None  # of the quantiles, in the targets' units
    x_limits: Array | None = None  # soft ones for the standardised features, `[2, features]`
    redraws: bool = False  # a classifier's logits, unless an earlier release has pickled it
    ramps: list[Array] | None = None  # the weights of a `Ramps` layer
    is_exact: bool = False  # under `noise=0`
    exact_rows: tuple[Array, ...] | None = None  # then its own, since `update` solves anew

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
        outputs = chunks.predict(self._ensemble, x := self._inputs(x))
        if not self._exact_process:
            return outputs
        mean, variance = self._exact_process.moments(x)
        total = variance + outputs["aleatoric_variance"]
        return outputs | {"mean": mean, "epistemic_variance": variance, "variance": total}

    def quantiles(self, x: Array, levels: tuple[float, ...]) -> Array:
        """`[rows, targets, levels]`, in the targets' units."""
        assert self.y_mean is not None
        assert self.y_scale is not None
        if self._exact_process:
            own = {name: each[..., None] for name, each in self.outputs(x).items()}
            found = own["mean"] + np.sqrt(own["variance"]) * scipy.special.ndtri(levels)
        else:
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
        data = self._data(own := self.standardized(rows))
        sample = sample_of(data, NO_ROWS if self.held_out is None else self.held_out)
        if self.is_exact:  # which takes more features than rows
            rank = rank or min(max(DEFAULT_RANK, 3 * len(rows.x)), _MOST_EXACT_RANK)
        options: Any = {"interpolates": self.is_exact, "verbose": verbose}
        found, _ = refine(Reader(self._snapshot, data.signature), sample, rank, **options)
        refined = self.changed(refinement=found, exact_rows=rows[:3] if self.is_exact else None)
        if self.df < math.inf or self.noise:
            return refined
        # A refinement trusts quiet rows most, which draws the mean of skewed targets their way.
        bias = np.average(own.y - refined.outputs(own.x)["mean"], axis=0, weights=own.weights)
        (correction,) = found.corrections
        process = Linear(correction.process.slopes, correction.process.intercepts + bias)
        corrections = [dataclasses.replace(correction, process=process)]
        return self.changed(refinement=dataclasses.replace(found, corrections=corrections))

    def updated(self, x: Array, y: Array, rank: int | None) -> "Fitted":
        assert self.refinement
        rows, floor = Rows(x, y, np.ones(len(y))), floor_under(y.reshape(len(y), -1), self.floor)
        data = self._data(self.standardized(rows))
        if self.exact_rows:
            rows = Rows(*map(np.concatenate, zip(self.exact_rows, rows[:3], strict=True)))
            return self.refined(rows, rank, verbose=0).changed(floor=floor)
        _, refinement = update(self.refinement, self._snapshot, data.signature, data.chunks())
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
        model = BayesianModel(self._network(), self.likelihood(), alpha=alpha, refine=False)
        workers.set_weights(model.network, self.weights, self.ramps)
        if refinement := self.refinement:
            rank = None if refinement.rank == DEFAULT_RANK else refinement.rank
            model.refiner.adopt(refinement, rank)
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

    def _data(self, rows: Rows) -> Data:
        batching = Batching(None, names=("X", "y", "sample_weight"), takes_steps=False)
        arrays = self._inputs(rows.x), rows.y, rows.weights
        return read_data(self._snapshot.inspector, arrays, batching, groups=rows.labels)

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
    def _exact_process(self) -> exact.ExactProcess | None:
        if not (self.exact_rows and exact.suits(self.exact_rows[0])):
            return None
        rows = self.standardized(Rows(*self.exact_rows))
        y = rows.y.reshape(len(rows.x), -1)
        noise = np.resize(self.noise or (), y.shape[1])
        noise[noise <= _LEAST_NOISE] /= 4  # which float64 resolves
        return exact.ExactProcess(self._inputs(rows.x), y, noise)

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
