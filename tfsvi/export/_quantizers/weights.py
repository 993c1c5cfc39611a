"""Finds the large constants of a TFLite file, and rewrites the ops that read them.

Scales are ops of their own, not the format's per-channel ones, which older runtimes refuse and
TFLite Micro misreads.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfsvi._utils.arguments import Array
from tfsvi.export._flatbuffer import Flatbuffer, Op
from tfsvi.export._quantizers import encodings
from tfsvi.export._quantizers.encodings import Encoding

_FEWEST_VALUES = 256  # below that, the ops that decode a constant outweigh the saving

_Encoder = Callable[[Array], list[Encoding]]
# Ops that multiply their first input by their second, a kernel, and may add their third, a bias.
_PRODUCTS: dict[str, _Encoder] = {
    "FULLY_CONNECTED": encodings.dense_encodings,
    "CONV_2D": lambda kernel: encodings.kernel_encodings(kernel, 0, None),
    "DEPTHWISE_CONV_2D": lambda kernel: encodings.kernel_encodings(kernel, 3, None),
    "BATCH_MATMUL": encodings.stack_encodings,
}
_TABLE_READERS = {"ADD", "SUB", "MUL", "GATHER"}


@dataclasses.dataclass(frozen=True)
class Weight:
    """A large constant, which equals itself in another conversion of the network."""

    digest: bytes
    encoder: _Encoder | None
    name: str = dataclasses.field(compare=False)
    values: Array = dataclasses.field(compare=False)

    def encodings(self) -> list[Encoding]:
        """From the smallest and quickest to the most exact."""
        return self.encoder(self.values) if self.encoder else []


def find_weights(content: bytes) -> list[Weight]:
    """Each once, however many ops read it."""
    file = Flatbuffer(content)
    ops = (op for graph in file.each_graph() for op in graph.operators)
    return list(dict.fromkeys(weight for op in ops for _, weight in _weights_of(file, op)))


def rewrite(content: bytes, plan: Mapping[Weight, Encoding]) -> bytes:
    file = Flatbuffer(content)
    for _ in file.each_graph():
        _rewrite_graph(file, plan)
    return file.content()


def _rewrite_graph(file: Flatbuffer, plan: Mapping[Weight, Encoding]) -> None:
    decoded: dict[int, int] = {}

    def stored(encoding: Encoding) -> int:
        index = file.constant(encoding.values, encoding.step)
        if encoding.rounds_inputs or encoding.values.dtype == np.float32:
            return index
        if index not in decoded:
            version = 2 if encoding.step else 3
            floats = file.tensor(file.shape(index))
            decoded[index] = file.append("DEQUANTIZE", [index], floats, version=version)
        return decoded[index]

    for op in file.each_op():
        planned = [(place, plan[each]) for place, each in _weights_of(file, op) if each in plan]
        for place, encoding in planned:
            original, op.inputs[place] = op.inputs[place], stored(encoding)
        if planned and file.name_of(op) in _PRODUCTS:
            _append_product(file, op, encoding, file.shape(original)[-1])
        else:
            file.graph.operators.append(op)


def _weights_of(file: Flatbuffer, op: Op) -> Iterator[tuple[int, Weight]]:
    for place, index in enumerate(op.inputs):
        values = file.floats(index)
        if values is None or values.size < _FEWEST_VALUES:
            continue
        encoder = _encoder(file, op, place, values)
        if encoder or np.squeeze(values).ndim > 1:
            names = [(file.graph.tensors[x].name or b"").decode() for x in (index, op.outputs[0])]
            paths = [part for name in names for part in name.split(";") if "/" in part]
            digest = hashlib.sha256(str(values.shape).encode() + values.tobytes()).digest()
            yield place, Weight(digest, encoder, (paths or names)[0], values)


def _encoder(file: Flatbuffer, op: Op, place: int, values: Array) -> _Encoder | None:
    name = file.name_of(op)
    if not np.isfinite(values).all():  # a mask, say
        return None
    if name in _TABLE_READERS:  # a vector may shift or scale the inputs, and saves little
        return encodings.table_encodings if np.squeeze(values).ndim > 1 else None
    if place != 1 or any(bias >= 0 and file.floats(bias) is None for bias in op.inputs[2:]):
        return None
    if name == "BATCH_MATMUL":
        is_stack = values.ndim == 3 and not (op.builtinOptions.adjX or op.builtinOptions.adjY)
        return _PRODUCTS[name] if is_stack else None
    return _PRODUCTS.get(name)


def _append_product(file: Flatbuffer, op: Op, encoding: Encoding, last_axis: int) -> None:
    """Surrounds `op`, which already reads `encoding.values`, with the rest of the encoding."""
    x, (output,) = op.inputs[0], op.outputs
    if file.name_of(op) == "FULLY_CONNECTED" and file.shape(x)[-1] != last_axis:
        rows = -1 if -1 in file.open_shape(x) else math.prod(file.shape(x)) // last_axis
        x = file.append_reshape(x, [rows, last_axis])  # the converter lets that op flatten it
    op.inputs[0], leading_axes = x, file.open_shape(x)[:-1]
    if encoding.input_scales is not None:
        op.inputs[0] = file.append("MUL", [x, file.constant(encoding.input_scales)], file.like(x))
    if encoding.projection is not None:
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        factors = [x, file.constant(encoding.projection), -1]
        projected = file.tensor([*leading_axes, len(encoding.projection)])
        op.inputs[0] = file.append("FULLY_CONNECTED", factors, projected, options, version=6)
    if encoding.rounds_inputs:
        # The runtime finds a range for each row, so a row's batch-mates do not matter.
        op.builtinOptions.asymmetricQuantizeInputs = True
        op.opcodeIndex = file.opcode("FULLY_CONNECTED", 9)
    file.graph.operators.append(op)
    if encoding.output_scales is not None:
        _append_output_scales(file, op, encoding.output_scales)
    if encoding.shared is not None:
        differences = file.graph.operators[-1].outputs[0] = file.like(output)
        shared = file.tensor([*leading_axes, encoding.shared.shape[-1]])
        file.append("BATCH_MATMUL", [x, file.constant(encoding.shared)], shared)
        file.append("ADD", [differences, shared], output)


def _append_output_scales(file: Flatbuffer, op: Op, scales: Array) -> None:
    """The product adds its bias before the scales, and its activation must come after them."""
    if len(op.inputs) > 2 and (bias := file.floats(op.inputs[2])) is not None:
        op.inputs[2] = file.constant(bias / scales)
    options = schema.MulOptionsT()
    if activation := getattr(op.builtinOptions, "fusedActivationFunction", None):
        options.fusedActivationFunction = activation
        op.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.NONE
    output, op.outputs = op.outputs[0], [file.like(op.outputs[0])]
    file.append("MUL", [op.outputs[0], file.constant(scales)], output, options)
