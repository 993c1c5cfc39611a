"""One pass with every kernel at its mean, and what a refinement reads along the way."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, UnsupportedNetworkError, run
from tfsvi._network.signature import Signature
from tfsvi._prediction import activations
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.readings import Readings, Stage, View
from tfsvi._utils.numerics import spread_over
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._sampling import sampling

_FEW_INPUTS = 64  # among which distances still mean something
_MOST_INPUTS = 4096  # that are viewed one by one, not as channels
_STEP = 0.05  # of the differences that give slopes, which also rounds off a ReLU's kink
_SHAKEN_ROWS = 64


@dataclasses.dataclass
class Trace:
    """Its choices follow from the graph's symbols, so they are the same for any batch."""

    outputs: Any = None
    # By symbol, the floats that the first learned layers take, once they are preprocessed.
    entrance: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)
    is_entrance_whole: bool = True  # or else it leaves out some of what the network is told
    last_inputs: tf.Tensor | None = None  # of the last learned layer
    last_positions: Any = None  # their shape between the batch and the last axis
    last_map: tf.Tensor | None = None  # the last learned tensor before it that has positions
    # By layer, its inputs and its outputs before the activation.
    dense: dict[int, tuple[tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=dict)


class MeanPass:
    def __init__(self, snapshot: Snapshot, signature: Signature, dtype: tf.DType) -> None:
        self.snapshot, self.dtype = snapshot, dtype
        self.graph = snapshot.inspector.graph(signature)
        self.structure = snapshot.inspector.structure(signature).with_layers(snapshot.own)
        (self.head,) = snapshot.inspector.heads(signature)

    def trace(
        self, inputs: Sequence[Any], shake: Callable[[tf.Tensor], Any] | None = None
    ) -> Trace:
        """`shake` changes the product of each layer that could be a stage."""
        trace, maps = Trace(), [None]
        learned: set[int] = set()  # the symbols that depend on learned weights

        def product(layer: Any, x: Any) -> Any:
            layer = self.snapshot.own(layer)
            result = layer.apply_kernel(x, self.snapshot.posteriors[layer].mean)
            if isinstance(layer, AffineLayer) and layer in self.structure.bottlenecks:
                result = shake(result) if shake else result
                affine = result if layer.bias is None else result + layer.bias
                trace.dense[self.structure.layers.index(layer)] = x, affine
            return result

        def visit(call: Call, args: Any, kwargs: Any) -> Any:
            outputs, symbols = run(call, args, kwargs), (call.args, call.kwargs)
            learns = bool(_learned_variables(call.operation))
            if learns or learned & set(map(id, keras.tree.flatten(symbols))):
                taken = self._floats(symbols, (args, kwargs))
                entering = [(s, x) for s, x in taken if id(s) not in learned]
                if learns and not taken and call is not self.graph.calls[-1]:  # as an embedding
                    entering = self._floats(call.outputs, outputs)
                elif any(id(s) not in learned for s in _codes(symbols)):
                    trace.is_entrance_whole = False
                trace.is_entrance_whole &= all(_fits_in_a_vector(s) for s, _ in entering)
                trace.entrance |= {id(s): _as_vector(s, x) for s, x in entering}
                if learns and taken:
                    (symbol, trace.last_inputs), trace.last_map = taken[0], maps[-1]
                    trace.last_positions = tuple(symbol.shape[1:-1])
                maps.extend(x for s, x in self._floats(call.outputs, outputs) if s.ndim > 2)
                del maps[:-1]
                learned.update(map(id, call.outputs))
            return outputs

        with self.snapshot.frozen(), sampling(product):
            (trace.outputs,) = self.graph.walk(inputs, visit)
        return trace

    def stages(self, inputs: Sequence[Any]) -> list[Stage]:
        """The dense layers that make the outputs, last first.

        Their products are shaken, so that whatever follows shows itself, even if these rows never
        reach its bounds.
        """
        random, found = np.random.default_rng(0), list[Stage]()
        rows = np.arange(_SHAKEN_ROWS) % len(inputs[0])

        def shake(product: tf.Tensor) -> tf.Tensor:
            size = spread_over(np.geomspace(0.1, 1e4, _SHAKEN_ROWS), product.shape.rank)
            return tf.cast(size * random.normal(size=product.shape), product.dtype)

        trace = self.trace([tf.constant(each[rows]) for each in inputs], shake)
        wanted = trace.outputs
        for layer in sorted(trace.dense, reverse=True):
            taken, affine = trace.dense[layer]
            kernel = self.snapshot.posteriors[self.structure.layers[layer]].mean_matrix
            is_pointwise = taken.shape[:-1] == affine.shape[:-1]
            if not is_pointwise or kernel.shape[0] != taken.shape[-1]:
                break
            options = (Stage(layer, index) for index in range(len(self._activation_layers) + 1))
            if not (stage := next((s for s in options if self._gives(s, affine, wanted)), None)):
                break
            found.append(stage)
            wanted = taken
        return found

    def read(self, trace: Trace, stages: Sequence[Stage]) -> tuple[Readings, list[View]]:
        dense, positions = (
            [trace.dense[each.layer] for each in stages],
            self.head.output_shape[1:-1],
        )
        hidden, latent = dense[0] if dense else (trace.last_inputs, trace.outputs)
        if hidden is None:
            hidden = latent
        elif not dense and trace.last_positions != positions:
            hidden, latent = _channel_means(hidden), self._flattened_outputs(latent)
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
        return tf.nest.map_structure(self._rows, readings), views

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
        views, width = [], sum(each.shape[-1] for each in trace.entrance.values())
        if width and (trace.last_map is None or width <= _FEW_INPUTS):
            views.append(View(tf.concat([*map(self._rows, trace.entrance.values())], -1), "inputs"))
        if trace.last_map is not None or not views:
            channels = _channel_means(hidden if trace.last_map is None else trace.last_map)
            views.append(View(self._rows(channels), "channels"))
        variables = _learned_variables(self.snapshot.inspector.network)
        if sum(each.ndim > 1 for each in variables) > 2:  # more than one kernel and its scales
            views.append(View(self._rows(_channel_means(hidden)), "hidden"))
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

    def _gives(self, stage: Stage, affine: tf.Tensor, wanted: tf.Tensor) -> bool:
        if affine.shape.num_elements() != wanted.shape.num_elements():
            return False
        is_same = np.allclose(np.ravel(self.activate(stage, affine)), np.ravel(wanted), 1e-5, 0)
        return is_same and not any(map(activations.mixes_units, self._functions(stage)))

    def _floats(self, symbols: Any, values: Any) -> list[tuple[Any, tf.Tensor]]:
        """The pairs that hold floats for each row."""
        batch = None, self.graph.outputs[0].shape[0]
        return [
            (symbol, value)
            for symbol, value in zip(*map(keras.tree.flatten, [symbols, values]), strict=True)
            if isinstance(symbol, keras.KerasTensor) and "float" in symbol.dtype
            if symbol.ndim and symbol.shape[0] in batch
        ]

    def _flattened_outputs(self, outputs: tf.Tensor) -> tf.Tensor:
        if None in self.head.output_shape[1:]:
            raise UnsupportedNetworkError(
                "`refine` needs features for each position of the outputs, of shape "
                f"{self.head.output_shape}. End the network with a dense variational layer, or "
                "give it a fixed length."
            )
        return tf.reshape(outputs, [-1, math.prod(outputs.shape[1:])])

    def _rows(self, values: tf.Tensor) -> tf.Tensor:
        rows = values if values.shape.rank == 2 else tf.reshape(values, [-1, values.shape[-1]])
        return tf.cast(rows, self.dtype)


def _learned_variables(operation: Any) -> list[keras.Variable]:
    return private_keras.learned_variables(operation) if isinstance(operation, keras.Layer) else []


def _codes(symbols: Any) -> list[Any]:
    """Those that hold integers or text."""
    tensors = (each for each in keras.tree.flatten(symbols) if isinstance(each, keras.KerasTensor))
    return [each for each in tensors if "int" in each.dtype or each.dtype == "string"]


def _channel_means(values: tf.Tensor) -> tf.Tensor:
    """Over the positions that are not masked."""
    if not (axes := list(range(1, values.shape.rank - 1))):
        return values
    if (mask := private_keras.get_mask(values)) is None:
        return tf.reduce_mean(values, axes)
    weights = spread_over(tf.cast(mask, values.dtype), values.shape.rank)
    return tf.reduce_mean(values * weights, axes) / (tf.reduce_mean(weights, axes) + 1e-7)


def _fits_in_a_vector(symbol: Any) -> bool:
    shape = symbol.shape[1:]
    return len(shape) == 1 or (None not in shape and math.prod(shape) <= _MOST_INPUTS)


def _as_vector(symbol: Any, values: tf.Tensor) -> tf.Tensor:
    if symbol.ndim == 2 or not _fits_in_a_vector(symbol):
        return _channel_means(values)
    return tf.reshape(values, [-1, math.prod(symbol.shape[1:])])
