"""What one trial trace tells about a network: its outputs, and how it uses its kernels."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_tfp
from tfsvi._network.graph import UnsupportedNetworkError, run
from tfsvi._network.signature import Signature
from tfsvi._utils.arguments import Shape
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._sampling import Sampler, sampling

_BATCH = 1009  # a prime that no other axis is likely to equal
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv")
_LAST_FEW = 4  # layers that a refinement can include; each costs a search of the graph
_KEEPS_VALUES = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}


@dataclasses.dataclass(frozen=True)
class Structure:
    outputs: list[tuple[Shape, str]]  # each one's shape, and the op that computes it
    layers: list[VariationalLayer]  # in the order of their first calls
    once_per_row: list[VariationalLayer]  # those whose kernel meets a row as one vector, once
    bottlenecks: list[VariationalLayer]  # of the last few, those whose product no input bypasses
    batch_first: bool  # whether all variational layers' inputs have the batch as their first axis
    values_per_row: int  # in the widest tensor, with an axis of unknown length counted as 1
    convolves: bool
    loops: bool

    def with_layers(self, replace: Callable[[Any], Any]) -> "Structure":
        lists = self.layers, self.once_per_row, self.bottlenecks
        layers, once, necks = (list(map(replace, each)) for each in lists)
        return dataclasses.replace(self, layers=layers, once_per_row=once, bottlenecks=necks)

    def rows_within(self, values: int, inputs: Sequence[Any], signature: Signature) -> int:
        """How many rows like `inputs` keep the widest tensor within this many values."""
        length = max(
            math.prod(n for n, known in zip(x.shape[1:], spec.shape[1:], strict=True) if not known)
            for x, spec in zip(inputs, signature.specs, strict=True)
        )
        return max(1, values // max(1, self.values_per_row * length))


def structure_of(
    network: keras.Layer, signature: Signature, heads: int = 1, *, training: bool
) -> Structure:
    uses: dict[VariationalLayer, list[str]] = collections.defaultdict(list)
    leading_axes, outputs, products = set(), [], {}

    def trace(*inputs: tf.Tensor) -> None:
        graph = tf.compat.v1.get_default_graph()

        def note(layer: VariationalLayer, values: Any) -> Any:
            inner = tf.compat.v1.get_default_graph()
            _require_reachable(layer, inner, graph)
            axes = {tuple(t.shape[:1]) for t in keras.tree.flatten(values) if tf.is_tensor(t)}
            has_rows = inner is graph and axes == {(_BATCH,)}
            kind = "vectors" if layer.takes_vectors(values) else "rows"
            uses[layer].append(kind if has_rows else "other")
            leading_axes.update(axes)
            products[layer] = apply_mean_kernel(layer, values)
            return products[layer]

        visit = functools.partial(run, training=training)
        with sampling(note):
            outputs.extend(signature.graph(network, heads).walk(inputs, visit))

    specs = [tf.TensorSpec((_BATCH, *spec.shape[1:]), spec.dtype) for spec in signature.specs]
    with keras.StatelessScope():
        graph = tf.function(trace, autograph=False).get_concrete_function(*specs).graph
    for output in outputs:
        _require_output(network, output, has_draws=bool(uses))
    once = [layer for layer, calls in uses.items() if calls in (["rows"], ["vectors"])]
    inputs = graph.inputs[: len(specs)]
    return Structure(
        outputs=[((None, *each.shape[1:]), _producer(each)) for each in outputs],
        layers=list(uses),
        once_per_row=[layer for layer, calls in uses.items() if calls == ["vectors"]],
        bottlenecks=[x for x in once[-_LAST_FEW:] if not _bypasses(products[x], outputs, inputs)],
        batch_first=leading_axes == {(_BATCH,)},
        values_per_row=_values_per_row(graph),
        convolves=any(op.type.startswith(_CONVOLUTIONS) for op in graph.get_operations()),
        loops=any(op.type.endswith("While") for op in graph.get_operations()),
    )


def apply_mean_kernel(layer: VariationalLayer, inputs: tf.Tensor) -> tf.Tensor:
    return layer.apply_kernel(inputs, layer.mean_kernel())


def outputs_for(
    network: keras.Layer, signature: Signature, inputs: Any, sampler: Sampler = apply_mean_kernel
) -> Any:
    """What a network returns for these arrays, by default with every kernel at its mean."""
    with sampling(sampler):
        return network(signature.pack(list(map(tf.constant, inputs))), training=False)


def _require_reachable(layer: VariationalLayer, inner: tf.Graph, outer: tf.Graph) -> None:
    """A nested function keeps the noise of its first trace; a vectorised map hides its calls."""
    while inner is not outer and private_tfp.is_control_flow(inner):
        inner = inner.outer_graph
    if inner is not outer or private_tfp.is_vectorizing():
        raise UnsupportedNetworkError(
            f"Layer '{layer.name}' runs inside a nested `tf.function`, a `vectorized_map` or a "
            "`TimeDistributed` of unknown length, where its kernel cannot be drawn once for a "
            "row. Remove that wrapper: the layer takes sequences as it is."
        )


def _require_output(network: keras.Layer, output: tf.Tensor, *, has_draws: bool) -> None:
    if not has_draws:
        raise UnsupportedNetworkError(
            f"`network` calls no variational layer. Received: '{network.name}'. Use a layer from "
            "`tfsvi.layers`, such as `DenseFlipout` in place of `Dense`, outside any `tf.function`."
        )
    shape = output.shape
    if (shape.rank or 0) < 2 or shape[-1] is None or shape[0] not in (_BATCH, None):
        received = str(shape).replace(str(_BATCH), "batch")
        raise UnsupportedNetworkError(
            f"`network` must output (batch, ..., width) with a known width. Received shape "
            f"{received}. Keep the last axis, even when its size is 1."
        )


def _bypasses(product: Any, outputs: list[tf.Tensor], inputs: list[tf.Tensor]) -> bool:
    """Whether the values of the inputs reach the outputs by any other way than `product`."""
    seen, waiting = {each.op for each in keras.tree.flatten(product)}, [x.op for x in outputs]
    while waiting:
        if (op := waiting.pop()) not in seen and op.type != "Shape":
            seen.add(op)
            waiting += [each.op for each in op.inputs]
    return any(each.op in seen for each in inputs)


def _producer(tensor: tf.Tensor) -> str:
    while tensor.op.type in _KEEPS_VALUES:
        tensor = tensor.op.inputs[0]
    return tensor.op.type


def _values_per_row(graph: tf.Graph) -> int:
    shapes = (tensor.shape for op in graph.get_operations() for tensor in op.outputs)
    sizes = (math.prod(size or 1 for size in shape) for shape in shapes if shape.rank)
    return max((size // _BATCH for size in sizes if size % _BATCH == 0), default=1)
