"""Prediction with such a refinement, whatever the method."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._heads import CategoricalHead
from tfsvi._prediction.method import Draws
from tfsvi._prediction.moments import activations
from tfsvi._prediction.noise import added_noise, independent_noise, rescaled
from tfsvi._refinement import refined
from tfsvi._refinement.mean_pass import MeanPass, Trace, channel_means
from tfsvi._refinement.views import Inputs
from tfsvi._saving.migrations.format_3.refinement import Refinement, Stage
from tfsvi._saving.migrations.format_3.term import Change, Readings
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant, safe_sqrt

_STEP = 0.05  # of the differences that give slopes, which also rounds off a ReLU's kink
_FAR_STDDEV = 2.0  # of a classifier's logits, far from the data


class StagedPass(MeanPass):
    """What such a refinement reads from a pass at the means."""

    def __init__(self, mean_pass: MeanPass, stages: Sequence[Stage]) -> None:
        super().__init__(mean_pass.snapshot, mean_pass.signature, tf.float64)
        self._stages, self.head = stages, self.heads[0]
        kinds = set(activations.LAYERS) - {keras.layers.PReLU}  # whose weights have a shape
        layers = private_keras.all_layers(self.snapshot.inspector.network)
        called = (call.operation for call in self.graph.calls)  # in an order that saving keeps
        following = [each for each in dict.fromkeys([*called, *layers]) if type(each) in kinds]
        chains = ([self.structure.layers[x.layer], *following[: x.activation][-1:]] for x in stages)
        self._functions = [list(map(activations.function_of, each)) for each in chains]
        self.is_linear = not stages or self._functions[0] == [keras.activations.linear]

    def read(self, trace: Trace) -> tuple[Readings, dict[str, tf.Tensor]]:
        """With the views of novelty, each `[batch, width]`."""
        dense = [trace.dense[each.layer] for each in self._stages]
        positions = self.head.output_shape[1:-1]
        hidden, latent = dense[0] if dense else (trace.last_inputs, trace.outputs[0])
        if hidden is None:
            hidden = latent
        elif not dense and trace.last_positions != positions:
            hidden = channel_means(hidden)
            latent = tf.reshape(latent, [-1, math.prod(latent.shape[1:])])
        views = self._views(trace, hidden)
        is_one_row = None not in positions and math.prod(hidden.shape[1:-1]) == 1
        is_few = is_one_row and "inputs" in views and trace.has_few_inputs
        location = views["inputs"] if is_few and trace.is_entrance_whole else hidden
        slopes = [
            (self.activate(affine + _STEP, at) - self.activate(affine - _STEP, at)) / (2 * _STEP)
            for at, (_, affine) in enumerate(dense[1:], 1)
        ]
        readings = Readings(latent, [hidden, *(x for x, _ in dense[1:])], slopes, location)
        return tf.nest.map_structure(self.as_rows, readings), views

    def activate(self, values: tf.Tensor, stage: int = 0) -> tf.Tensor:
        """Stage 0, if there is one, takes the latent outputs to the network's."""
        for function in self._functions[stage] if self._stages else ():
            values = function(values)
        return values

    def _views(self, trace: Trace, hidden: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = Inputs().read(self, trace)
        views = {} if inputs is None else {"inputs": inputs}
        if trace.last_map is not None or not views:
            views["channels"] = channel_means(hidden if trace.last_map is None else trace.last_map)
        if self.is_deep:
            views["hidden"] = channel_means(hidden)
        return {name: self.as_rows(each) for name, each in views.items()}


@refined.refined_method.register(Refinement)
class Refined(refined.Refined):
    """Adds the terms to a pass at the means. `method` samples the layers that they leave."""

    refinement: Refinement  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pass = StagedPass(self.mean_pass, self.refinement.stages)
        has_rest = len(self.refinement.held) < len(self.method.structure.layers)
        self._rest, self._head = self.method if has_rest else None, self._pass.head

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        readings, views = self._pass.read(trace := self._pass.trace(inputs))
        novelty, closeness = self.refinement.novelty(views)
        rest = self._rest and self._rest.draws(inputs, for_summary=for_summary)
        others = tf.cast(rest.outputs[0], tf.float64) if rest else None
        count = self._count(for_summary) if others is None else others.shape[0]
        whole = self.draws_functions and not self._moments_suffice(for_summary)
        sizes = zip(self._head.output_shape, tf.unstack(tf.shape(trace.outputs[0])), strict=True)
        shape = [known or size for known, size in sizes][1:]

        change = self._change(readings, count if whole else None)
        latent, variance, deviations = readings.latent, change.variance, change.deviations
        if self.refinement.opinion:
            latent = self.refinement.opinion.logits(readings)
        latent += change.mean
        noise = constant(self._table(self._new_noise, count, latent.shape[-1]), tf.float64)
        if isinstance(self._head, CategoricalHead):
            # Back to logits that say nothing, as a row leaves the data.
            closeness = self._for_positions(closeness, latent)
            far = _FAR_STDDEV**2 * (1 - tf.square(closeness))
            latent, variance = closeness * latent, tf.square(closeness) * variance + far
            if deviations is not None:
                deviations = closeness * deviations + safe_sqrt(far) * noise
        if deviations is None:
            deviations = safe_sqrt(variance) * noise
        outputs = _shaped(self._pass.activate(latent + deviations), shape)

        if others is not None and isinstance(self._head, CategoricalHead):
            others -= tf.cast(trace.outputs[0], others.dtype)
            kept = self.refinement.spread * closeness * tf.ones_like(latent)
            outputs += _shaped(kept, shape) * others
        elif others is not None:  # the terms were fitted to what the pass at the means left over
            outputs += self.refinement.spread * (others - tf.reduce_mean(others, axis=0))
        if change.log_noise is not None:  # as further columns, which the likelihood splits off
            factors = _shaped(tf.exp(change.log_noise / 2), shape)
            outputs = tf.concat([outputs, factors + tf.zeros_like(outputs)], axis=-1)
        has_rows = len(self._head.output_shape) == 2
        features = rest.features if rest else readings.inputs[:1] if has_rows else []
        return Draws([outputs], features, novelty)

    def copies(self, *, for_summary: bool) -> int:
        terms, opinion = self.refinement.terms, self.refinement.opinion
        kernels = [each.kernel for each in (*terms, opinion) if each and each.kernel]
        widest = max([2 * each.sources for each in terms] + [each.points.size for each in kernels])
        *sizes, width = (n or 1 for n in self._head.output_shape[1:])
        own = math.prod(sizes) * max(widest, 4 * self._count(for_summary) * width)
        rest = self._rest.copies(for_summary=for_summary) if self._rest else 1
        return max(rest, math.ceil(own / self.structure.values_per_row))

    def constant_bytes(self) -> int:
        terms, samples = self.refinement.terms, self.sampling.samples
        noise = samples * sum(x.sources * len(x.columns) for x in terms)
        rest = self._rest.constant_bytes() if self._rest else self._pass.snapshot.state_bytes
        return rest + 4 * (self.refinement.values + (noise if self.draws_functions else 0))

    def _moments_suffice(self, for_summary: bool) -> bool:
        is_linear = self._head.likelihood.has_location_and_scale and not self._rest
        return for_summary and is_linear and self._pass.is_linear

    def _count(self, for_summary: bool) -> int:
        """Two draws carry a mean and a variance."""
        return min(self.sampling.samples, 2 if self._moments_suffice(for_summary) else 2**31)

    def _change(self, readings: Readings, functions: int | None) -> Change:
        """Of all the latent outputs, with as many whole functions as are asked for."""
        changes = []
        for index, term in enumerate(self.refinement.terms):
            seed, shape = [*self.sampling.seed, 0, 0, index], (term.sources, len(term.columns))
            noise = None
            if functions:
                noise = self._table(independent_noise, functions, shape, (*seed, 0))
            change = term.change(readings, noise, [*seed, 1])
            if functions and self.sampling.balanced:  # then they have just the outputs' moments
                change = change._replace(deviations=rescaled(change.deviations, change.variance, 0))
            changes.append(change)
        columns = np.concatenate([each.columns for each in self.refinement.terms])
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

    def _new_noise(self, count: int, width: int) -> Array:
        """`[count, 1, width]`."""
        seed = [*self.sampling.seed, 0, 1]
        with tf.init_scope(), self._pass.snapshot.frozen():
            return added_noise(
                self._head, count, width, seed, balanced=self.sampling.balanced, stddev=_FAR_STDDEV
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


def _shaped(rows: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """From `[..., rows, width]` to the network's outputs, of `shape` after the batch axis."""
    if len(shape) == 1 and rows.shape[-1] == shape[0]:
        return rows
    return tf.reshape(rows, [*rows.shape[:-2], -1, *shape])
