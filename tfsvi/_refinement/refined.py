"""Prediction for a refined model, whatever the method."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._prediction.method import Draws, Method, Sampling
from tfsvi._prediction.noise import added_noise, independent_noise, rescaled
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.refined_batch import RefinedBatch
from tfsvi._refinement.refinement import Refinement
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt, squared_length

_MOST_PLACED = 64  # outputs that a product puts in order, since not every device can gather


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
        self._tables: dict[tuple[int, int], Array] = {}
        self.structure = mean_pass.structure

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        own = self.method.draws(inputs, for_summary=for_summary)
        steady = self._balanced.draws(inputs, for_summary=for_summary) if self._balanced else own
        batch = RefinedBatch(self._refinement, self._pass, self._pass.trace(inputs))
        pairs = enumerate(zip(own.outputs, steady.outputs, strict=True))
        outputs = [self._head_draws(batch, at, *pair, for_summary) for at, pair in pairs]
        return Draws(outputs, own.features, batch.novelty())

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
        self, batch: RefinedBatch, index: int, own: tf.Tensor, steady: tf.Tensor, for_summary: bool
    ) -> tf.Tensor:
        """refined mean + √network_factor (draw - mean) + √added_variance noise, for each draw."""
        correction = self._refinement.corrections[index]
        is_location_scale = self._pass.heads[index].likelihood.has_location_and_scale
        whole, steady = (self._pass.draws_as_rows(batch.trace, index, x) for x in (own, steady))
        draws, steady = (picked(each, correction.columns) for each in (whole, steady))
        mean = tf.reduce_mean(steady, axis=0)
        variance = tf.reduce_mean(tf.square(steady - mean), axis=0)
        change = batch.posterior(index, mean, variance)

        total = change.network_factor * variance + change.added_variance
        matches_moments = self._sampling.balanced and correction.matches_moments
        if matches_moments and for_summary and is_location_scale and draws is whole:
            whole = draws = draws[:2]  # which carry a mean and a variance
        count, _, width = draws.shape
        if matches_moments and (for_summary or not self._draws_functions):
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

        outputs = _in_shape_of(own, with_columns(whole, correction.columns, moved))
        if change.noise_factor is None:
            return outputs
        # As further columns, which the likelihood splits off.
        factors = _in_shape_of(own, tf.sqrt(change.noise_factor) + tf.zeros_like(moved))
        return tf.concat([outputs, factors], axis=-1)

    def _noise(self, index: int, count: int, width: int) -> tf.Tensor:
        """Of variance 1, and the same for every row: `[count, 1, width]`."""
        if (key := (index, count)) not in self._tables:
            head, seed = self._pass.heads[index], [*self._sampling.seed, 0, 1, index]
            stddev = math.sqrt(self._refinement.corrections[index].most_variance.max())
            with tf.init_scope(), self._pass.snapshot.frozen():
                self._tables[key] = added_noise(
                    head, count, width, seed, balanced=self._sampling.balanced, stddev=stddev
                )
        return constant(self._tables[key], self._pass.dtype)

    def _correlated_noise(
        self, batch: RefinedBatch, index: int, count: int, width: int
    ) -> tf.Tensor:
        """Where draws are functions, random blends of the process's own, `[count, rows, width]`."""
        correction, coordinates = self._refinement.corrections[index], batch.coordinates[index]
        functions = correction.function_draws(coordinates) if self._draws_functions else None
        if functions is None:
            return self._noise(index, count, width)
        seed = [*self._sampling.seed, 0, 0, index]
        blends = independent_noise(functions.shape[-1], (count * width,), seed)
        unit = functions / safe_sqrt(squared_length(functions))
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


def _in_shape_of(draws: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if draws.shape.rank == 3:
        return rows
    return tf.reshape(rows, [rows.shape[0], -1, *keras.ops.shape(draws)[2:]])
