"""Prediction for a refined model, whatever the method."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._prediction.method import Draws, Method, Sampling
from tfsvi._prediction.noise import added_noise, independent_noise, rescaled
from tfsvi._refinement.correction import Change
from tfsvi._refinement.exact import ExactCorrection
from tfsvi._refinement.mean_pass import MeanPass, Trace, is_embedding
from tfsvi._refinement.novelty import Measures, distance_to_nearest, with_tokens_summarized
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

_MOST_PLACED = 64  # outputs that a product puts in order, since not every device can gather
_KEPT_MARGIN = 0.01  # of the distance from the network's own output to its bound


class Seen(NamedTuple):
    """What a refinement makes of a batch, before any draw."""

    trace: Trace
    measures: Measures
    place: tf.Tensor  # where patches see each row, without a head's own coordinates
    unseen: tf.Tensor  # `[batch, 1]`: 1 if a column that never varied has moved, and else 0
    kinds: list[bool]  # for each view, whether it is of tokens


class Refined:
    """Moves and scales the draws of `method`, and adds the refinement's own noise to them.

    With `draws_functions`, each sample is one function for all rows. Independent draws do not show
    their own moments, so those come from `balanced`, a second method.
    """

    def __init__(
        self,
        refinement: Refinement,
        mean_pass: MeanPass,
        method: Method,
        sampling: Sampling,
        *,
        draws_functions: bool,
        balanced: Method | None = None,
    ) -> None:
        self._refinement, self._pass, self._sampling = refinement, mean_pass, sampling
        self.method, self._balanced, self._draws_functions = method, balanced, draws_functions
        self._tables: dict[Any, Array] = {}
        self.structure = mean_pass.structure
        # Their own posteriors take in new rows, item by item.
        self._has_embeddings = any(map(is_embedding, self.structure.layers))

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        own = self.method.draws(inputs, for_summary=for_summary)
        steady = self._balanced.draws(inputs, for_summary=for_summary) if self._balanced else own
        seen = self.see(self._pass.trace(inputs))
        pairs = enumerate(zip(own.outputs, steady.outputs, strict=True))
        outputs = [self._head_draws(seen, at, *pair, for_summary) for at, pair in pairs]
        return Draws(outputs, own.features, self._novelty(seen))

    def see(self, trace: Trace) -> Seen:
        novelty = self._refinement.novelty
        views = with_tokens_summarized(self._pass.views(trace), novelty.surprisals)
        measures, kinds = novelty.measure(views), [view.is_of_tokens for view in views]
        parts = [x for x, is_token in zip(measures.coordinates, kinds, strict=True) if not is_token]
        columns = novelty.distances[0].scaling(views[0].values)
        moved = columns @ constant(self._refinement.unseen[:, None], columns.dtype)
        place = tf.concat([*(x / math.sqrt(len(parts)) for x in parts), moved], axis=-1)
        return Seen(trace, measures, place, tf.minimum(tf.square(moved), 1), kinds)

    def change(
        self, seen: Seen, index: int, mean: tf.Tensor, variance: tf.Tensor
    ) -> tuple[Change, tf.Tensor]:
        """That of the head at `index` before any `update`, and the places of its rows."""
        correction, coordinates = self._refinement.corrections[index], self.coordinates(seen, index)

        def by_row(values: tf.Tensor) -> tf.Tensor:
            if not self._pass.has_positions(seen.trace, index):
                return values
            ones = tf.reshape(tf.ones_like(coordinates[:, :1]), [keras.ops.shape(values)[0], -1, 1])
            return tf.reshape(values[:, None] * ones, [-1, values.shape[-1]])

        change = correction.change(coordinates, mean, variance, by_row(seen.measures.closeness))
        widest = constant(correction.most_variance, mean.dtype)
        prior = change.prior_variance + by_row(seen.unseen) * widest
        place = tf.concat([by_row(seen.place), coordinates], axis=-1) / self._refinement.length
        return change._replace(prior_variance=prior), place

    def coordinates(self, seen: Seen, index: int) -> tf.Tensor:
        sources, join = self._pass.location(seen.trace, index)
        return self._refinement.corrections[index].features.coordinates(join(sources))

    def patched(self, change: Change, place: tf.Tensor, index: int) -> Change:
        patch, correction = self._refinement.patches[index], self._refinement.corrections[index]
        if patch is None or isinstance(correction, ExactCorrection):
            return change
        shift, kept, added = patch.effect(place)
        return change._replace(
            mean=change.mean + safe_sqrt(change.prior_variance) * shift,
            added_variance=change.added_variance * kept + change.prior_variance * added,
            network_factor=change.network_factor * (1 if self._has_embeddings else kept),
        )

    def as_rows(self, trace: Trace, index: int, draws: tf.Tensor) -> tf.Tensor:
        """`[draws, rows, width]`, where a head's positions are either rows or columns."""
        shape = self._pass.heads[index].output_shape
        draws = tf.cast(draws, self._pass.dtype)
        if len(shape) == 2:
            return draws
        width: Any = shape[-1:] if self._pass.has_positions(trace, index) else shape[1:]
        return tf.reshape(draws, [draws.shape[0], -1, math.prod(width)])

    def copies(self, *, for_summary: bool) -> int:
        parts = zip(self._refinement.corrections, self._refinement.patches, strict=True)
        widest = max(max(x.values_per_row, patch.points.size if patch else 0) for x, patch in parts)
        shapes = [head.output_shape for head in self._pass.heads]
        own = max(
            math.prod(n or 1 for n in shape[1:-1])
            * max(widest, 4 * self._sampling.samples * (shape[-1] or 1))
            for shape in shapes
        )
        rest = self.method.copies(for_summary=for_summary)
        return max(rest, math.ceil(own / self.structure.values_per_row))

    def row_bytes(self, *, for_summary: bool) -> int:
        return 4 * self.copies(for_summary=for_summary) * self.structure.values_per_row

    def constant_bytes(self) -> int:
        return self.method.constant_bytes() + 4 * self._refinement.values

    def _head_draws(
        self, seen: Seen, index: int, own: tf.Tensor, steady: tf.Tensor, for_summary: bool
    ) -> tf.Tensor:
        head, correction = self._pass.heads[index], self._refinement.corrections[index]
        whole, steady = (self.as_rows(seen.trace, index, each) for each in (own, steady))
        draws, steady = (picked(each, correction.columns) for each in (whole, steady))
        mean = tf.reduce_mean(steady, axis=0)
        variance = tf.reduce_mean(tf.square(steady - mean), axis=0)
        change = self.patched(*self.change(seen, index, mean, variance), index)

        center = _within(correction.bounds, change.mean, mean)
        total = change.network_factor * variance + change.added_variance
        is_pooled = self._sampling.balanced and correction.matches_moments
        if is_pooled and for_summary and draws is whole and head.likelihood.has_location_and_scale:
            whole = draws = draws[:2]  # which carry a mean and a variance
        noise = self._noise(index, *draws.shape[::2])
        if is_pooled and (for_summary or not self._draws_functions):  # then only moments count
            moved = center + safe_sqrt(total) * noise
        else:
            if self._draws_functions:
                directions = correction.function_draws(self.coordinates(seen, index))
                if directions is not None:
                    noise = self._functions(index, directions, *draws.shape[::2])
            deviations = safe_sqrt(change.network_factor) * (draws - mean)
            deviations += safe_sqrt(change.added_variance) * noise
            if is_pooled:
                deviations = rescaled(deviations, total, axis=0)
            moved = center + deviations
        if not head.likelihood.has_location_and_scale:
            moved = _within(correction.bounds, moved, draws)

        outputs = _in_shape_of(own, with_columns(whole, correction.columns, moved))
        if change.noise_factor is None:
            return outputs
        # As further columns, which the likelihood splits off.
        factors = _in_shape_of(own, tf.sqrt(change.noise_factor) + tf.zeros_like(moved))
        return tf.concat([outputs, factors], axis=-1)

    def _novelty(self, seen: Seen) -> tf.Tensor:
        """A row near a patch's point is as familiar as a typical one, or more."""
        refinement, distances = self._refinement, seen.measures.distances
        if patches := [each for each in refinement.patches if each]:
            points = np.concatenate([each.points[:, : seen.place.shape[-1]] for each in patches])
            away = distance_to_nearest(
                seen.place, squared_length(seen.place), points * refinement.length
            )
            typical = refinement.novelty.typical
            limits = (away / refinement.reach + 0.5) * constant(typical, away.dtype)
            limits += constant(1e30 * np.array(seen.kinds), away.dtype)
            distances = tf.minimum(distances, limits)
        return refinement.novelty.rank(distances)

    def _noise(self, index: int, count: int, width: int) -> tf.Tensor:
        """`[count, 1, width]`."""
        if (key := (index, count)) not in self._tables:
            head, seed = self._pass.heads[index], [*self._sampling.seed, 0, 1, index]
            stddev = math.sqrt(self._refinement.corrections[index].most_variance.max())
            with tf.init_scope(), self._pass.snapshot.frozen():
                options: Any = {"balanced": self._sampling.balanced, "stddev": stddev}
                self._tables[key] = added_noise(head, count, width, seed, **options)
        return constant(self._tables[key], self._pass.dtype)

    def _functions(self, index: int, directions: tf.Tensor, count: int, width: int) -> tf.Tensor:
        """Noise `[count, rows, width]` of variance 1, as random blends of the baked draws."""
        seed = [*self._sampling.seed, 0, 0, index]
        blends = independent_noise(directions.shape[-1], (count * width,), seed)
        unit = directions / safe_sqrt(squared_length(directions))
        noise = tf.reshape(unit @ constant(blends, unit.dtype), [-1, count, width])
        return tf.transpose(noise, [1, 0, 2])


@functools.singledispatch
def refined_method(
    refinement: Any,
    mean_pass: MeanPass,
    method: Method,
    sampling: Sampling,
    *,
    draws_functions: bool,
    balanced: Method | None,
) -> Refined:
    """`method`, corrected by `refinement`. Another kind of refinement registers its own."""
    return Refined(
        refinement, mean_pass, method, sampling, draws_functions=draws_functions, balanced=balanced
    )


def picked(values: tf.Tensor, columns: Array) -> tf.Tensor:
    """Those columns of the last axis."""
    if len(columns) == (width := values.shape[-1]):
        return values
    if np.array_equal(columns, np.arange(len(columns))):
        return values[..., : len(columns)]
    if width > _MOST_PLACED:
        return tf.gather(values, columns, axis=-1)
    return tf.tensordot(values, constant(np.eye(width)[:, columns], values.dtype), axes=1)


def with_columns(values: tf.Tensor, columns: Array, replacements: tf.Tensor) -> tf.Tensor:
    if len(columns) == (width := values.shape[-1]):
        return replacements
    others = np.setdiff1d(np.arange(width), columns)
    if np.array_equal(columns, np.arange(len(columns))):
        return tf.concat([replacements, values[..., len(columns) :]], axis=-1)
    joined = tf.concat([replacements, picked(values, others)], axis=-1)
    return tf.gather(joined, np.argsort([*columns, *others]), axis=-1)


def _within(bounds: Array | None, values: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
    """Inside the bounds of the network's outputs, strictly so wherever its `own` are."""
    if bounds is None:
        return values
    for ends, limit in zip(bounds, (tf.maximum, tf.minimum), strict=True):
        if np.isfinite(ends).any():
            ends = constant(np.clip(ends, -1e30, 1e30), own.dtype)
            values = limit(values, ends + _KEPT_MARGIN * (own - ends))
    return values


def _in_shape_of(draws: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if draws.shape.rank == 3:
        return rows
    return tf.reshape(rows, [rows.shape[0], -1, *keras.ops.shape(draws)[2:]])
