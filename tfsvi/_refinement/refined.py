"""Prediction for a refined model, whatever the method."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._prediction.method import AnyMethod, Draws, Method, Sampling
from tfsvi._prediction.noise import added_noise, independent_noise, rescaled
from tfsvi._refinement.correction import Change
from tfsvi._refinement.mean_pass import MeanPass, Trace, is_embedding
from tfsvi._refinement.patch import squared_distances
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.views import activation_views, token_views
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

_MOST_PLACED = 64  # outputs that a product puts in order, since not every device can gather


class RefinedBatch:
    """What a refinement makes of a batch, before any draw. An `index` is the place of a head.

    Attributes:
        coordinates: For each head, those in which its correction sees the rows.
        distances: Of each row in each view of the novelty, before any `update`.
    """

    def __init__(self, refinement: Refinement, mean_pass: MeanPass, trace: Trace) -> None:
        self._refinement, self._pass, self.trace = refinement, mean_pass, trace
        novelty, activations = refinement.novelty, activation_views(mean_pass, trace)
        tokens = token_views(trace.tokens.values(), novelty.surprisals, mean_pass.dtype)
        measures = novelty.measure(activations | tokens)
        self.distances = tf.concat([each.with_excess for each in measures], axis=-1)
        self._closeness = novelty.closeness(measures)
        self._is_of_tokens = [each.view in tokens for each in novelty.distances]

        # Patches place a row by its activations, and by how far any constant input has moved.
        pairs = zip(measures, self._is_of_tokens, strict=True)
        parts = [each.coordinates for each, is_of_tokens in pairs if not is_of_tokens]
        moved = measures[0].columns @ constant(refinement.unseen[:, None], mean_pass.dtype)
        self._place = tf.concat([*(x / math.sqrt(len(parts)) for x in parts), moved], axis=-1)
        self._has_moved = tf.minimum(tf.square(moved), 1)

        self.coordinates = []
        for index, correction in enumerate(refinement.corrections):
            sources, join = mean_pass.location(trace, index)
            self.coordinates.append(correction.features.coordinates(join(sources)))

    def prior(self, index: int, mean: tf.Tensor, variance: tf.Tensor) -> Change:
        """The change to these moments of the network's draws, before any `update`."""
        correction = self._refinement.corrections[index]
        closeness = self._by_position(index, self._closeness)
        change = correction.change(self.coordinates[index], mean, variance, closeness)
        widest = constant(correction.most_variance, mean.dtype)
        prior_variance = change.prior_variance + self._by_position(index, self._has_moved) * widest
        return change._replace(prior_variance=prior_variance)

    def posterior(self, index: int, mean: tf.Tensor, variance: tf.Tensor) -> Change:
        """The same, with what `update` has learned."""
        change, patch = self.prior(index, mean, variance), self._refinement.patches[index]
        if patch is None or not self._refinement.corrections[index].takes_patches:
            return change
        shift, kept, added = patch.effect(self.places(index))
        # An embedding's own posterior has taken in the new rows already, item by item.
        has_embeddings = any(map(is_embedding, self._pass.structure.layers))
        return change._replace(
            mean=change.mean + safe_sqrt(change.prior_variance) * shift,
            added_variance=change.added_variance * kept + change.prior_variance * added,
            network_factor=change.network_factor * (1 if has_embeddings else kept),
        )

    def places(self, index: int) -> tf.Tensor:
        """Where the head's patch sees the rows, in lengths of its kernel."""
        parts = [self._by_position(index, self._place), self.coordinates[index]]
        return tf.concat(parts, axis=-1) / self._refinement.length

    def novelty(self) -> tf.Tensor:
        """A row near a patch's point is as familiar as a typical one, or more."""
        refinement, place, distances = self._refinement, self._place, self.distances
        if points := [each.points[:, : place.shape[-1]] for each in refinement.patches if each]:
            centers = np.concatenate(points) * refinement.length
            away = tf.reduce_min(squared_distances(place, centers), axis=-1, keepdims=True)
            typical = constant(refinement.novelty.typical, away.dtype)
            limits = (away / refinement.reach + 0.5) * typical
            limits += constant(np.where(self._is_of_tokens, 1e30, 0), away.dtype)
            distances = tf.minimum(distances, limits)
        return refinement.novelty.rank(distances)

    def _by_position(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """Repeats each row's values for its positions, if those count as the head's rows."""
        if not self._pass.has_positions(self.trace, index):
            return values
        ones = tf.ones_like(self.coordinates[index][:, :1])
        ones = tf.reshape(ones, [keras.ops.shape(values)[0], -1, 1])
        return tf.reshape(values[:, None] * ones, [-1, values.shape[-1]])


@dataclasses.dataclass(eq=False)
class Refined:
    """Moves and scales the draws of `method`, and adds the refinement's own noise to them."""

    refinement: Refinement
    mean_pass: MeanPass
    method: Method
    sampling: Sampling
    draws_functions: bool  # whether each sample is one function for all rows
    balanced: Method | None  # gives the moments, where independent draws do not show their own

    def __post_init__(self) -> None:
        self.structure, self._tables = self.mean_pass.structure, dict[Any, Array]()

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        own = self.method.draws(inputs, for_summary=for_summary)
        steady = self.balanced.draws(inputs, for_summary=for_summary) if self.balanced else own
        batch = RefinedBatch(self.refinement, self.mean_pass, self.mean_pass.trace(inputs))
        pairs = enumerate(zip(own.outputs, steady.outputs, strict=True))
        outputs = [self._head_draws(batch, at, *pair, for_summary) for at, pair in pairs]
        return Draws(outputs, own.features, batch.novelty())

    def copies(self, *, for_summary: bool) -> int:
        parts = zip(self.refinement.corrections, self.refinement.patches, strict=True)
        widest = max(max(x.values_per_row, patch.points.size if patch else 0) for x, patch in parts)
        shapes = [head.output_shape for head in self.mean_pass.heads]
        own = max(
            math.prod(n or 1 for n in shape[1:-1])
            * max(widest, 4 * self.sampling.samples * (shape[-1] or 1))
            for shape in shapes
        )
        rest = self.method.copies(for_summary=for_summary)
        return max(rest, math.ceil(own / self.structure.values_per_row))

    def row_bytes(self, *, for_summary: bool) -> int:
        return 4 * self.copies(for_summary=for_summary) * self.structure.values_per_row

    def constant_bytes(self) -> int:
        return self.method.constant_bytes() + 4 * self.refinement.values

    def _head_draws(
        self, batch: RefinedBatch, index: int, own: tf.Tensor, steady: tf.Tensor, for_summary: bool
    ) -> tf.Tensor:
        """refined mean + √network_factor (draw - mean) + √added_variance noise, for each draw."""
        correction = self.refinement.corrections[index]
        is_location_scale = self.mean_pass.heads[index].likelihood.has_location_and_scale
        whole, steady = (self.mean_pass.draws_as_rows(batch.trace, index, x) for x in (own, steady))
        draws, steady = (picked(each, correction.columns) for each in (whole, steady))
        mean = tf.reduce_mean(steady, axis=0)
        variance = tf.reduce_mean(tf.square(steady - mean), axis=0)
        change = batch.posterior(index, mean, variance)

        total = change.network_factor * variance + change.added_variance
        matches_moments = self.sampling.balanced and correction.matches_moments
        if matches_moments and for_summary and is_location_scale and draws is whole:
            whole = draws = draws[:2]  # which carry a mean and a variance
        count, _, width = draws.shape
        if matches_moments and (for_summary or not self.draws_functions):
            deviations = safe_sqrt(total) * self._noise(index, count, width)
        else:
            noise = self._correlated_noise(batch, index, count, width)
            deviations = safe_sqrt(change.network_factor) * (draws - mean)
            deviations += safe_sqrt(change.added_variance) * noise
            if matches_moments:
                deviations = rescaled(deviations, total, axis=0)
        moved = correction.within_bounds(change.mean, mean) + deviations
        if not is_location_scale:
            moved = correction.within_bounds(moved, draws)

        outputs = _in_shape_of(own, _with_columns(whole, correction.columns, moved))
        if change.noise_factor is None:
            return outputs
        # As further columns, which the likelihood splits off.
        zeros = tf.zeros((count, 1, width), moved.dtype)
        factors = _in_shape_of(own, tf.sqrt(change.noise_factor) + zeros)
        return tf.concat([outputs, factors], axis=-1)

    def _noise(self, index: int, count: int, width: int) -> tf.Tensor:
        """Of variance 1, and the same for every row: `[count, 1, width]`."""
        if (key := (index, count)) not in self._tables:
            head, seed = self.mean_pass.heads[index], [*self.sampling.seed, 0, 1, index]
            stddev = math.sqrt(self.refinement.corrections[index].most_variance.max())
            with tf.init_scope(), self.mean_pass.snapshot.frozen():
                self._tables[key] = added_noise(
                    head, count, width, seed, balanced=self.sampling.balanced, stddev=stddev
                )
        return constant(self._tables[key], self.mean_pass.dtype)

    def _correlated_noise(
        self, batch: RefinedBatch, index: int, count: int, width: int
    ) -> tf.Tensor:
        """Where draws are functions, random blends of the process's own, `[count, rows, width]`."""
        correction, coordinates = self.refinement.corrections[index], batch.coordinates[index]
        functions = correction.function_draws(coordinates) if self.draws_functions else None
        if functions is None:
            return self._noise(index, count, width)
        seed = [*self.sampling.seed, 0, 0, index]
        blends = independent_noise(functions.shape[-1], (count * width,), seed)
        unit = functions / safe_sqrt(squared_length(functions))
        noise = tf.reshape(unit @ constant(blends, unit.dtype), [-1, count, width])
        return tf.transpose(noise, [1, 0, 2])


@functools.singledispatch
def refined_method(refinement: Any, *parts: Any, **options: Any) -> AnyMethod:
    """Takes the fields of `Refined`. Another kind of refinement registers its own class."""
    return Refined(refinement, *parts, **options)


def picked(values: tf.Tensor, columns: Array) -> tf.Tensor:
    """Those columns of the last axis."""
    if len(columns) == (width := values.shape[-1]):
        return values
    if np.array_equal(columns, np.arange(len(columns))):
        return values[..., : len(columns)]
    if width > _MOST_PLACED:
        return tf.gather(values, columns, axis=-1)
    return tf.tensordot(values, constant(np.eye(width)[:, columns], values.dtype), axes=1)


def _with_columns(values: tf.Tensor, columns: Array, replacements: tf.Tensor) -> tf.Tensor:
    if len(columns) == (width := values.shape[-1]):
        return replacements
    others = np.setdiff1d(np.arange(width), columns)
    if np.array_equal(columns, np.arange(len(columns))):
        return tf.concat([replacements, values[..., len(columns) :]], axis=-1)
    joined = tf.concat([replacements, picked(values, others)], axis=-1)
    return tf.gather(joined, np.argsort([*columns, *others]), axis=-1)


def _in_shape_of(draws: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if draws.shape.rank == 3:
        return rows
    return tf.reshape(rows, [rows.shape[0], -1, *keras.ops.shape(draws)[2:]])
