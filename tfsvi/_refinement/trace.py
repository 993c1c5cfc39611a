"""What a refinement needs of one pass through a network, and the walk that records it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, Graph, run
from tfsvi._utils.arguments import Shape
from tfsvi._utils.numerics import spread_over

_FEW_INPUTS = 64  # among which distances still mean something
_MOST_INPUTS = 4096  # that are viewed one by one, not as channels


class Activation(NamedTuple):
    """Floats for each row. `shape` is the symbol's, without the batch, and so the same for any."""

    values: tf.Tensor
    shape: Shape

    @property
    def fits_in_a_vector(self) -> bool:
        return len(self.shape) <= 1 or (None not in self.shape and self._size <= _MOST_INPUTS)

    def as_vector(self) -> tf.Tensor:
        if len(self.shape) == 1 or not self.fits_in_a_vector:
            return channel_means(self.values)
        return tf.reshape(self.values, [-1, self._size])

    @property
    def _size(self) -> int:
        return math.prod(n or 1 for n in self.shape)


@dataclasses.dataclass
class Trace:
    """Its dicts are by the `id` of a symbol of the graph."""

    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # The floats that the first learned layers take, once they are preprocessed.
    entrance: dict[int, Activation] = dataclasses.field(default_factory=dict)
    is_entrance_whole: bool = True  # or else it leaves out some of what the network is told
    tokens: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)  # that embeddings take
    last_inputs: tf.Tensor | None = None  # of the last learned layer
    last_positions: Shape | None = None  # their shape between the batch and the last axis
    last_map: tf.Tensor | None = None  # the last learned tensor before it that has positions
    # By the number of a dense layer that no input bypasses: its inputs and its pre-activations.
    dense: dict[int, tuple[tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=dict)

    @property
    def has_few_inputs(self) -> bool:
        return sum(each.as_vector().shape[-1] for each in self.entrance.values()) <= _FEW_INPUTS

    @property
    def has_telling_inputs(self) -> bool:
        """Whether distances between inputs mean something, as those between images do not."""
        return bool(self.entrance) and (self.has_few_inputs or self.last_map is None)


class Recorder:
    """Visits a graph's calls, and fills in `trace`."""

    def __init__(self, graph: Graph, watch: Callable[[Any], Any]) -> None:
        """`watch` is told of each float tensor before a layer takes it."""
        self.trace, self._graph, self._watch = Trace(), graph, watch
        self._learned: set[int] = set()  # the symbols that depend on learned weights
        self._latest_map: tf.Tensor | None = None

    def __call__(self, call: Call, args: Any, kwargs: Any) -> Any:
        trace, symbols, layers = self.trace, (call.args, call.kwargs), layers_in(call.operation)
        learns = bool(layers and private_keras.learned_variables(call.operation))
        if not (learns or self._learned & set(map(id, keras.tree.flatten(symbols)))):
            return run(call, args, kwargs)  # preprocessing

        values = keras.tree.map_structure(_as_declared, symbols, (args, kwargs))
        taken, codes = self._floats(symbols, values), _codes(symbols, values)
        self._watch([each.values for each in taken.values()])
        outputs = run(call, *values)
        given = self._floats(call.outputs, outputs)

        if learns and not taken and call is not self._graph.calls[-1]:  # as an embedding
            self._enter(given)
        else:
            self._enter({key: each for key, each in taken.items() if key not in self._learned})
            trace.is_entrance_whole &= codes.keys() <= self._learned
        if any(isinstance(each, keras.layers.Embedding) for each in layers):
            trace.tokens |= {key: each for key, each in codes.items() if each.dtype.is_integer}
        if is_embedding(call.operation):  # whose indices may be floats
            trace.tokens |= {key: each.values for key, each in taken.items()}
        if learns and taken:
            first, trace.last_map = next(iter(taken.values())), self._latest_map
            trace.last_inputs, trace.last_positions = first.values, first.shape[:-1]
        if maps := [each.values for each in given.values() if len(each.shape) > 1]:
            self._latest_map = maps[-1]
        self._learned.update(map(id, call.outputs))
        return outputs

    def _enter(self, activations: dict[int, Activation]) -> None:
        self.trace.entrance |= activations
        self.trace.is_entrance_whole &= all(x.fits_in_a_vector for x in activations.values())

    def _floats(self, symbols: Any, values: Any) -> dict[int, Activation]:
        """By symbol, those that hold floats for each row."""
        batch = None, self._graph.outputs[0].shape[0]
        return {
            id(symbol): Activation(value, tuple(symbol.shape[1:]))
            for symbol, value in _tensors(symbols, values)
            if "float" in symbol.dtype and symbol.ndim and symbol.shape[0] in batch
        }


def is_embedding(layer: Any) -> bool:
    """Plain or variational."""
    return isinstance(getattr(layer, "layer", layer), keras.layers.Embedding)


def layers_in(operation: Any) -> Sequence[keras.Layer]:
    return private_keras.all_layers(operation) if isinstance(operation, keras.Layer) else []


def channel_means(values: tf.Tensor) -> tf.Tensor:
    """Over the positions that are not masked."""
    if not (axes := list(range(1, values.shape.rank - 1))):
        return values
    if (mask := private_keras.get_mask(values)) is None:
        return tf.reduce_mean(values, axes)
    weights = spread_over(tf.cast(mask, values.dtype), values.shape.rank)
    return tf.reduce_mean(values * weights, axes) / (tf.reduce_mean(weights, axes) + 1e-7)


def _as_declared(symbol: Any, value: Any) -> Any:
    """Keras' encoders of text and categories promise floats, and give integers."""
    is_float = isinstance(symbol, keras.KerasTensor) and "float" in symbol.dtype
    return tf.cast(value, symbol.dtype) if is_float and value.dtype.is_integer else value


def _tensors(symbols: Any, values: Any) -> list[tuple[Any, tf.Tensor]]:
    pairs = zip(*map(keras.tree.flatten, [symbols, values]), strict=True)
    return [(symbol, value) for symbol, value in pairs if isinstance(symbol, keras.KerasTensor)]


def _codes(symbols: Any, values: Any) -> dict[int, tf.Tensor]:
    """By symbol, those that hold integers or text."""
    pairs = _tensors(symbols, values)
    return {id(key): value for key, value in pairs if "int" in key.dtype or key.dtype == "string"}
