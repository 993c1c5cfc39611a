"""Prediction with such a refinement, whatever the method."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._heads import CategoricalHead
from tfsvi._prediction.method import Draws, Method, Sampling
from tfsvi._prediction.noise import added_noise, independent_noise, rescaled
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.refined import refined_method
from tfsvi._saving.migrations.format_3.mean_pass import StagedPass
from tfsvi._saving.migrations.format_3.readings import Readings
from tfsvi._saving.migrations.format_3.refinement import Refinement
from tfsvi._saving.migrations.format_3.term import Change
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt

_FAR_STDDEV = 2.0  # of a classifier's logits, far from the data


class Refined:
    """Adds the terms to a pass at the means. `rest` samples the layers that they do not replace.

    With `draws_functions`, each sample is one function for all rows.
    """

    def __init__(
        self,
        refinement: Refinement,
        mean_pass: StagedPass,
        rest: Method | None,
        sampling: Sampling,
        *,
        draws_functions: bool,
    ) -> None:
        self._pass, self._rest, self._draws_functions = mean_pass, rest, draws_functions
        self._refinement, self._sampling, self._head = refinement, sampling, mean_pass.head
        self._tables: dict[Any, Any] = {}
        self.structure = mean_pass.structure

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        stages, trace = self._refinement.stages, self._pass.trace(inputs)
        readings, views = self._pass.read(trace, stages)
        novelty, closeness = self._refinement.novelty(views)
        rest = self._rest and self._rest.draws(inputs, for_summary=for_summary)
        others = tf.cast(rest.outputs[0], tf.float64) if rest else None
        count = self._count(for_summary) if others is None else others.shape[0]
        whole = self._draws_functions and not self._moments_suffice(for_summary)
        shape = tf.unstack(tf.shape(trace.outputs[0]))[1:]
        shape = [
            known or size for known, size in zip(self._head.output_shape[1:], shape, strict=True)
        ]

        change = self._change(readings, count if whole else None)
        latent, variance, deviations = readings.latent, change.variance, change.deviations
        if self._refinement.opinion:
            latent = self._refinement.opinion.logits(readings)
        latent = latent if change.mean is None else latent + change.mean
        noise = self._noise(count, latent.shape[-1])
        if isinstance(self._head, CategoricalHead):
            # Back to logits that say nothing, as a row leaves the data.
            closeness = self._for_positions(closeness, latent)
            far = _FAR_STDDEV**2 * (1 - tf.square(closeness))
            latent, variance = closeness * latent, tf.square(closeness) * variance + far
            if deviations is not None:
                deviations = closeness * deviations + safe_sqrt(far) * noise
        if deviations is None:
            deviations = safe_sqrt(variance) * noise
        outputs = self._pass.outputs(stages, latent + deviations, shape)

        if others is not None and isinstance(self._head, CategoricalHead):
            others -= tf.cast(trace.outputs[0], others.dtype)
            kept = self._refinement.spread * closeness * tf.ones_like(latent)
            outputs += self._pass.outputs((), kept, shape) * others
        elif others is not None:  # the terms were fitted to what the pass at the means left over
            outputs += self._refinement.spread * (others - tf.reduce_mean(others, axis=0))
        if change.log_noise is not None:  # as further columns, which the likelihood splits off
            factors = self._pass.outputs((), tf.exp(change.log_noise / 2), shape)
            outputs = tf.concat([outputs, factors + tf.zeros_like(outputs)], axis=-1)
        has_rows = len(self._head.output_shape) == 2
        features = rest.features if rest else readings.inputs[:1] if has_rows else []
        return Draws([outputs], features, novelty)

    def copies(self, *, for_summary: bool) -> int:
        terms, opinion = self._refinement.terms, self._refinement.opinion
        kernels = [each.kernel for each in (*terms, opinion) if each and each.kernel]
        widest = max([2 * each.sources for each in terms] + [each.points.size for each in kernels])
        *sizes, width = (n or 1 for n in self._head.output_shape[1:])
        own = math.prod(sizes) * max(widest, 4 * self._count(for_summary) * width)
        rest = self._rest.copies(for_summary=for_summary) if self._rest else 1
        return max(rest, math.ceil(own / self.structure.values_per_row))

    def row_bytes(self, *, for_summary: bool) -> int:
        return 4 * self.copies(for_summary=for_summary) * self.structure.values_per_row

    def constant_bytes(self) -> int:
        terms, samples = self._refinement.terms, self._sampling.samples
        noise = (
            sum(x.sources * len(x.columns) for x in terms) * samples if self._draws_functions else 0
        )
        rest = self._rest.constant_bytes() if self._rest else self._pass.snapshot.state_bytes
        return rest + 4 * (noise + self._refinement.values)

    def _moments_suffice(self, for_summary: bool) -> bool:
        is_linear = self._head.likelihood.has_location_and_scale and not self._rest
        return for_summary and is_linear and self._pass.is_linear(self._refinement.stages)

    def _count(self, for_summary: bool) -> int:
        """Two draws carry a mean and a variance."""
        return min(self._sampling.samples, 2 if self._moments_suffice(for_summary) else 2**31)

    def _change(self, readings: Readings, functions: int | None) -> Change:
        """Of all the latent outputs, with as many whole functions as are asked for."""
        changes = []
        for index, term in enumerate(self._refinement.terms):
            seed, shape = [*self._sampling.seed, 0, 0, index], (term.sources, len(term.columns))
            noise = None
            if functions:
                noise = self._table(independent_noise, functions, shape, (*seed, 0))
            change = term.change(readings, noise, [*seed, 1])
            if functions and self._sampling.balanced:  # then they have just the outputs' moments
                change = change._replace(deviations=rescaled(change.deviations, change.variance, 0))
            changes.append(change)
        columns = np.concatenate([each.columns for each in self._refinement.terms])
        if len(changes) == 1 and len(columns) == readings.latent.shape[-1]:
            return changes[0]
        places = np.full(readings.latent.shape[-1], len(columns))  # past the end, for 0
        places[columns] = np.arange(len(columns))

        def placed(*parts: Any) -> tf.Tensor | None:
            if all(each is None for each in parts):
                return None
            pairs = zip(parts, changes, strict=True)
            filled = [tf.zeros_like(other.variance) if x is None else x for x, other in pairs]
            padded = tf.concat([*filled, tf.zeros_like(filled[0][..., :1])], axis=-1)
            return tf.gather(padded, places, axis=-1)

        return Change(*map(placed, *changes))

    def _noise(self, count: int, width: int) -> tf.Tensor:
        """`[count, 1, width]`."""
        return constant(self._table(self._new_noise, count, width), tf.float64)

    def _new_noise(self, count: int, width: int) -> Array:
        seed = [*self._sampling.seed, 0, 1]
        with tf.init_scope(), self._pass.snapshot.frozen():
            return added_noise(
                self._head, count, width, seed, balanced=self._sampling.balanced, stddev=_FAR_STDDEV
            )

    def _table(self, make: Any, *arguments: Any) -> Array:
        if (key := (make.__name__, *arguments)) not in self._tables:
            self._tables[key] = make(*arguments)
        return self._tables[key]

    def _for_positions(self, values: tf.Tensor, latent: tf.Tensor) -> tf.Tensor:
        """From `[batch, 1]` to `[rows, 1]`."""
        if len(self._head.output_shape) == 2:
            return values
        by_row = tf.reshape(latent[:, :1], [tf.shape(values)[0], -1])
        return tf.reshape(values * tf.ones_like(by_row), [-1, 1])


@refined_method.register
def _refined_method(
    refinement: Refinement,
    mean_pass: MeanPass,
    method: Method,
    sampling: Sampling,
    *,
    draws_functions: bool,
    balanced: Method | None,
) -> Any:
    rest = method if len(refinement.held) < len(method.structure.layers) else None
    return Refined(
        refinement, StagedPass(mean_pass), rest, sampling, draws_functions=draws_functions
    )
