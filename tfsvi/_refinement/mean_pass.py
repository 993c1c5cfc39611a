"""One pass with every kernel at its mean, and where it says that a row lies."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.graph import Call, Graph, run
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils.arguments import Shape
from tfsvi._utils.numerics import spread_over
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._sampling import sampling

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


class _Recorder:
    """Visits a graph's calls, and fills in `trace`."""

    def __init__(self, graph: Graph, watch: Callable[[Any], Any]) -> None:
        self.trace, self._graph, self._watch = Trace(), graph, watch
        self._learned: set[int] = set()  # the symbols that depend on learned weights
        self._latest_map: tf.Tensor | None = None

    def __call__(self, call: Call, args: Any, kwargs: Any) -> Any:
        trace, symbols, layers = self.trace, (call.args, call.kwargs), _layers_in(call.operation)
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


def _layers_in(operation: Any) -> Sequence[keras.Layer]:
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


class MeanPass:
    """Gives its results in `dtype`, whatever the network's."""

    def __init__(self, snapshot: Snapshot, signature: Signature, dtype: tf.DType) -> None:
        self.snapshot, self.signature, self.dtype = snapshot, signature, dtype
        self.graph = snapshot.inspector.graph(signature)
        self.structure = snapshot.inspector.structure(signature).with_layers(snapshot.own)
        self.heads = snapshot.inspector.heads(signature)

    def trace(self, inputs: Sequence[Any], watch: Callable[[Any], Any] = id) -> Trace:
        """`watch` is told of each float tensor before a layer takes it."""
        recorder = _Recorder(self.graph, watch)

        def product(layer: Any, x: Any) -> Any:
            layer = self.snapshot.own(layer)
            if is_dense := isinstance(layer, AffineLayer) and layer in self.structure.bottlenecks:
                watch(x)
            result = layer.apply_kernel(x, self.snapshot.posteriors[layer].mean)
            if is_dense:
                affine = result if layer.bias is None else result + layer.bias
                recorder.trace.dense[self.structure.layers.index(layer)] = x, affine
            return result

        with self.snapshot.frozen(), sampling(product):
            recorder.trace.outputs = self.graph.walk(inputs, recorder)
        return recorder.trace

    @functools.cached_property
    def is_deep(self) -> bool:
        """Whether the network has more than one kernel and its scales."""
        variables = private_keras.learned_variables(self.snapshot.inspector.network)
        return sum(each.ndim > 1 for each in variables) > 2

    def hidden(self, trace: Trace) -> tf.Tensor:
        """The last hidden layer."""
        if dense := self._last_dense(trace):
            return dense[0]
        return trace.outputs[0] if trace.last_inputs is None else trace.last_inputs

    def location(
        self, trace: Trace, index: int
    ) -> tuple[list[tf.Tensor], Callable[..., tf.Tensor]]:
        """What a head's process sees: a few inputs, the last hidden layer, or of a wide table both.

        With it comes a function that joins those tensors, or gradients along them, into a matrix.
        """
        shape, hidden = self.heads[index].output_shape[1:-1], self.hidden(trace)
        if self.has_positions(trace, index):
            matches = hidden.shape.rank == len(shape) + 2 and self._hidden_positions(trace, shape)
            source = hidden if matches else trace.outputs[index]
            return [source], lambda parts: self.as_rows(parts[0])
        sees_inputs = trace.is_entrance_whole and trace.has_telling_inputs
        entrance = list(trace.entrance.values()) if sees_inputs else []
        learned = [] if sees_inputs and trace.has_few_inputs else [hidden]

        def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
            pairs = zip(entrance, parts, strict=False)
            vectors = [x._replace(values=y).as_vector() for x, y in pairs]
            vectors += map(channel_means, parts[len(entrance) :])
            return tf.concat([*map(self.as_rows, vectors)], axis=-1)

        return [*(each.values for each in entrance), *learned], join

    def has_positions(self, trace: Trace, index: int) -> bool:
        """Whether each position of a head's outputs counts as a row. If not, they are columns."""
        shape = self.heads[index].output_shape[1:-1]
        return bool(shape) and (None in shape or self._hidden_positions(trace, shape))

    def as_rows(self, values: tf.Tensor) -> tf.Tensor:
        rows = values if values.shape.rank == 2 else tf.reshape(values, [-1, values.shape[-1]])
        return tf.cast(rows, self.dtype)

    def draws_as_rows(self, trace: Trace, index: int, draws: tf.Tensor) -> tf.Tensor:
        """Those of the head at `index` as `[draws, rows, width]`."""
        shape, draws = self.heads[index].output_shape, tf.cast(draws, self.dtype)
        if len(shape) == 2:
            return draws
        columns = shape[-1:] if self.has_positions(trace, index) else shape[1:]
        return tf.reshape(draws, [draws.shape[0], -1, math.prod(n or 1 for n in columns)])

    def _hidden_positions(self, trace: Trace, positions: Any) -> bool:
        """Whether the last hidden layer has these."""
        if dense := self._last_dense(trace):
            return dense[0].shape[1:-1].as_list() == trace.outputs[0].shape[1:-1].as_list()
        return trace.last_positions == positions

    def _last_dense(self, trace: Trace) -> tuple[tf.Tensor, tf.Tensor] | None:
        """Only this shows the last hidden layer of a subclassed network."""
        is_opaque = len(_layers_in(self.graph.calls[-1].operation)) > 1 and len(self.heads) == 1
        return trace.dense.get(len(self.structure.layers) - 1) if is_opaque else None
