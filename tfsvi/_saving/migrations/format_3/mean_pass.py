"""What such a refinement reads from a pass at the means."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._prediction.moments import activations
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.trace import Trace, channel_means
from tfsvi._saving.migrations.format_3.readings import Readings, Stage, View

_FEW_INPUTS = 64
_STEP = 0.05  # of the differences that give slopes, which also rounds off a ReLU's kink


class StagedPass:
    def __init__(self, mean_pass: MeanPass) -> None:
        self.snapshot, self.head = mean_pass.snapshot, mean_pass.heads[0]
        self.graph, self.structure = mean_pass.graph, mean_pass.structure
        self.trace = mean_pass.trace

    def read(self, trace: Trace, stages: Sequence[Stage]) -> tuple[Readings, list[View]]:
        dense, positions = (
            [trace.dense[each.layer] for each in stages],
            self.head.output_shape[1:-1],
        )
        hidden, latent = dense[0] if dense else (trace.last_inputs, trace.outputs[0])
        if hidden is None:
            hidden = latent
        elif not dense and trace.last_positions != positions:
            hidden = channel_means(hidden)
            latent = tf.reshape(latent, [-1, math.prod(latent.shape[1:])])
        (first, *_) = views = self._views(trace, hidden)
        is_one_row = None not in positions and math.prod(hidden.shape[1:-1]) == 1
        is_few = is_one_row and first.kind == "inputs" and first.values.shape[-1] <= _FEW_INPUTS
        is_few &= trace.is_entrance_whole
        slopes = []
        for stage, (_, affine) in zip(stages[1:], dense[1:], strict=True):
            above, below = (self.activate(stage, affine + step) for step in (_STEP, -_STEP))
            slopes.append((above - below) / (2 * _STEP))
        inputs = [hidden, *(inputs for inputs, _ in dense[1:])]
        readings = Readings(latent, inputs, slopes, first.values if is_few else hidden)
        return tf.nest.map_structure(_as_rows, readings), views

    def activate(self, stage: Stage, values: tf.Tensor) -> tf.Tensor:
        for function in self._functions(stage):
            values = function(values)
        return values

    def outputs(self, stages: Sequence[Stage], latent: tf.Tensor, shape: Any) -> tf.Tensor:
        """From `[..., rows, width]` to the network's outputs, of `shape` after the batch axis."""
        outputs = self.activate(stages[0], latent) if stages else latent
        if len(shape) == 1 and latent.shape[-1] == shape[0]:
            return outputs
        return tf.reshape(outputs, [*latent.shape[:-2], -1, *shape])

    def is_linear(self, stages: Sequence[Stage]) -> bool:
        """Whether the latent outputs are the network's."""
        return not stages or self._functions(stages[0]) == [keras.activations.linear]

    def _views(self, trace: Trace, hidden: tf.Tensor) -> list[View]:
        entrance = [each.as_vector() for each in trace.entrance.values()]
        views, width = [], sum(each.shape[-1] for each in entrance)
        if width and (trace.last_map is None or width <= _FEW_INPUTS):
            views.append(View(tf.concat([*map(_as_rows, entrance)], -1), "inputs"))
        if trace.last_map is not None or not views:
            channels = channel_means(hidden if trace.last_map is None else trace.last_map)
            views.append(View(_as_rows(channels), "channels"))
        variables = private_keras.learned_variables(self.snapshot.inspector.network)
        if sum(each.ndim > 1 for each in variables) > 2:  # more than one kernel and its scales
            views.append(View(_as_rows(channel_means(hidden)), "hidden"))
        return views

    def _functions(self, stage: Stage) -> list[Any]:
        layers = [
            self.structure.layers[stage.layer],
            *self._activation_layers[: stage.activation][-1:],
        ]
        return list(map(activations.function_of, layers))

    @functools.cached_property
    def _activation_layers(self) -> list[Any]:
        kinds = set(activations.LAYERS) - {keras.layers.PReLU}  # whose weights have a shape
        layers = private_keras.all_layers(self.snapshot.inspector.network)
        called = (call.operation for call in self.graph.calls)  # in an order that saving keeps
        return [each for each in dict.fromkeys([*called, *layers]) if type(each) in kinds]


def _as_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(values, [-1, values.shape[-1]]), tf.float64)
