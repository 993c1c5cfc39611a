"""One pass with every kernel at its mean, and where it says that a row lies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.trace import Recorder, Trace, channel_means, layers_in
from tfsvi.layers._affine import AffineLayer
from tfsvi.layers._sampling import sampling


class Location(NamedTuple):
    """The inputs of a head's Gaussian process, for each row or each position of a sequence."""

    sources: list[tf.Tensor]
    join: Callable[[Sequence[tf.Tensor]], tf.Tensor]  # those, or gradients along them, as a matrix


class MeanPass:
    """Gives its results in `dtype`, whatever the network's."""

    def __init__(self, snapshot: Snapshot, signature: Signature, dtype: tf.DType) -> None:
        self.snapshot, self.dtype = snapshot, dtype
        self.graph = snapshot.inspector.graph(signature)
        self.structure = snapshot.inspector.structure(signature).with_layers(snapshot.own)
        self.heads = snapshot.inspector.heads(signature)

    def trace(self, inputs: Sequence[Any], watch: Callable[[Any], Any] = id) -> Trace:
        """`watch` is told of each float tensor before a layer takes it."""
        recorder = Recorder(self.graph, watch)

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

    def location(self, trace: Trace, index: int) -> Location:
        """For the head at `index`: a few inputs, the last hidden layer, or of a wide table both."""
        shape, hidden = self.heads[index].output_shape[1:-1], self.hidden(trace)
        if self.has_positions(trace, index):
            matches = hidden.shape.rank == len(shape) + 2 and self._hidden_positions(trace, shape)
            source = hidden if matches else trace.outputs[index]
            return Location([source], lambda parts: self.as_rows(parts[0]))
        sees_inputs = trace.is_entrance_whole and trace.has_telling_inputs
        entrance = list(trace.entrance.values()) if sees_inputs else []
        learned = [] if sees_inputs and trace.has_few_inputs else [hidden]

        def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
            pairs = zip(entrance, parts, strict=False)
            vectors = [x._replace(values=y).as_vector() for x, y in pairs]
            vectors += map(channel_means, parts[len(entrance) :])
            return tf.concat([*map(self.as_rows, vectors)], axis=-1)

        return Location([*(each.values for each in entrance), *learned], join)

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
        is_opaque = len(layers_in(self.graph.calls[-1].operation)) > 1 and len(self.heads) == 1
        return trace.dense.get(len(self.structure.layers) - 1) if is_opaque else None
