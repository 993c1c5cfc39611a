"""Reads and edits the graph inside a TFLite file."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import ArrayLike

from tfsvi._utils.arguments import Array

# The first TFLite release that runs each op, and version of it, that a rewrite may add.
_OLDEST_TESTED = "2.14.0"  # stands in for any other
_FIRST_RELEASES = {
    ("ADD", 1): "1.5.0",
    ("BATCH_MATMUL", 1): "2.3.0",
    ("CONCATENATION", 1): "1.5.0",
    ("DEQUANTIZE", 2): "1.14.0",
    ("DEQUANTIZE", 3): "1.15.0",
    ("FULLY_CONNECTED", 6): "2.1.0",
    ("FULLY_CONNECTED", 9): "2.3.0",
    ("LESS", 1): "1.14.0",
    ("MUL", 1): "1.5.0",
    ("NEG", 1): "1.9.0",
    ("REDUCE_MAX", 1): "1.11.0",
    ("RESHAPE", 1): "1.5.0",
    ("SELECT_V2", 1): "2.2.0",
    ("SUB", 1): "1.6.0",
}
# NPU compilers give up a graph in which an op lacks its options, even empty ones.
_PLAIN_OPTIONS = {
    "ADD": schema.AddOptionsT,
    "BATCH_MATMUL": schema.BatchMatMulOptionsT,
    "MUL": schema.MulOptionsT,
    "REDUCE_MAX": schema.ReducerOptionsT,
    "REDUCE_MIN": schema.ReducerOptionsT,
    "SUB": schema.SubOptionsT,
}

Op: TypeAlias = schema.OperatorT


class Flatbuffer:
    """Tensors are known by their index in `graph`, which `each_graph` moves along."""

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.graph = self.model.subgraphs[0]
        self._constants: dict[Any, int] = {}
        for graph in self.model.subgraphs:  # an older LiteRT gives arrays that cannot be changed
            for part in (graph, *graph.operators, *graph.tensors):
                for field in ("inputs", "outputs", "shape", "shapeSignature"):
                    if isinstance(values := getattr(part, field, None), np.ndarray):
                        setattr(part, field, values.tolist())

    def each_graph(self) -> Iterator[schema.SubGraphT]:
        """The main graph, and then those of loops and branches."""
        for graph in self.model.subgraphs:
            self.graph, self._constants = graph, {}
            yield graph
        self.graph, self._constants = self.model.subgraphs[0], {}

    def name_of(self, op: Op) -> str:
        return flatbuffer_utils.opcode_to_name(self.model, op.opcodeIndex)

    def count_ops(self) -> dict[str, int]:
        names = (self.name_of(op) for graph in self.model.subgraphs for op in graph.operators)
        return dict(sorted(collections.Counter(names).items()))

    def each_op(self) -> Iterator[Op]:
        """Takes the ops out of `graph`, for a rewrite to put back or replace in turn."""
        ops, self.graph.operators = self.graph.operators, []
        return iter(ops)

    def shape(self, index: int) -> list[int]:
        return list(self.graph.tensors[index].shape or ())

    def open_shape(self, index: int) -> list[int]:
        """The shape, with -1 for an axis of any length."""
        return list(self.graph.tensors[index].shapeSignature or self.shape(index))

    def dtype(self, index: int) -> str:
        return flatbuffer_utils.type_to_name(self.graph.tensors[index].type).lower()

    def value(self, index: int) -> Array | None:
        """The tensor's, if it is a constant."""
        data = self.model.buffers[self.graph.tensors[index].buffer].data
        if index < 0 or data is None or not len(data):
            return None
        return np.frombuffer(data, self.dtype(index)).reshape(self.shape(index))

    def floats(self, index: int) -> Array | None:
        """The tensor's value, if it is a float32 constant."""
        return self.value(index) if self.dtype(index) == "float32" else None

    def positions(self, side: str) -> dict[str, int]:
        """The tensors of the "inputs" or "outputs" by name, in the order of the main graph."""
        (signature,) = self.model.signatureDefs
        names = {each.tensorIndex: each.name.decode() for each in getattr(signature, side)}
        return {names[index]: int(index) for index in getattr(self.model.subgraphs[0], side)}

    def constant(self, value: Array, step: ArrayLike | None = None, axis: int = 0) -> int:
        """With a `step`, or one for each place on `axis`, `value` holds multiples of it."""
        key = (value.tobytes(), value.shape, value.dtype, step is None or tuple(np.ravel(step)))
        if key not in self._constants:
            steps = None if step is None else quantization(step, axis=axis)
            self._constants[key] = index = self.tensor(value.shape, value.dtype.name, steps)
            self.graph.tensors[index].buffer = self._add_buffer(value.tobytes())
        return self._constants[key]

    def tensor(self, shape: Sequence[int], dtype: str = "float32", steps: Any = None) -> int:
        """A new one for an op to write to. `steps` is its `quantization`, and -1 an open axis."""
        tensor = schema.TensorT(
            name=f"added_{len(self.graph.tensors)}",
            shape=[1 if size == -1 else size for size in shape],
            shapeSignature=list(shape) if -1 in shape else None,
            type=getattr(schema.TensorType, dtype.upper()),
            quantization=steps,
        )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def like(self, index: int, shape: Sequence[int] | None = None) -> int:
        """A new one with another's type, and by default its shape."""
        shape = self.open_shape(index) if shape is None else shape
        return self.tensor(shape, self.dtype(index), self.graph.tensors[index].quantization)

    def append(
        self, name: str, inputs: Sequence[int], output: int, options: Any = None, version: int = 1
    ) -> int:
        """Adds an op at the end of the graph, and returns `output`."""
        op = Op(opcodeIndex=self.opcode(name, version), inputs=list(inputs), outputs=[output])
        if options is None and name in _PLAIN_OPTIONS:
            options = _PLAIN_OPTIONS[name]()
        if options is not None:
            op.builtinOptions = options
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.graph.operators.append(op)
        return output

    def append_reshape(self, index: int, shape: Sequence[int]) -> int:
        if self.open_shape(index) == list(shape):
            return index
        sizes = self.constant(np.array(shape, np.int32))
        return self.append("RESHAPE", [index, sizes], self.like(index, shape))

    def opcode(self, name: str, version: int) -> int:
        """The index of an op's code. A runtime that is too old for `version` refuses the file."""
        self._require_release(_FIRST_RELEASES.get((name, version), _OLDEST_TESTED))
        builtin = getattr(schema.BuiltinOperator, name)
        for index, code in enumerate(self.model.operatorCodes):
            if (code.builtinCode, code.version) == (builtin, version):
                return index
        in_a_byte = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(in_a_byte, version=version, builtinCode=builtin)
        )
        return len(self.model.operatorCodes) - 1

    def add_output(self, name: str, index: int) -> None:
        self.model.signatureDefs[0].outputs.append(schema.TensorMapT(name, index))
        self.graph.outputs.append(index)

    def add_metadata(self, name: str, content: bytes) -> None:
        entry = schema.MetadataT(name, self._add_buffer(content))
        self.model.metadata = [*(self.model.metadata or []), entry]

    def drop_inner_names(self) -> None:
        """Of all tensors but the inputs and the outputs, to save bytes."""
        for graph in self.each_graph():
            for index in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
                graph.tensors[index].name = None

    def content(self) -> bytes:
        """The file, without what no op touches any more. Tensors get new indices."""
        buffers = [_AlignedBuffer()]
        places: dict[int, int] = {}

        def place(index: int) -> int:
            if (data := self.model.buffers[index].data) is None or not len(data):
                return 0
            if index not in places:
                places[index] = len(buffers)
                buffers.append(_AlignedBuffer(data))
            return places[index]

        for number, graph in enumerate(self.each_graph()):
            signatures = [x for x in self.model.signatureDefs or [] if x.subgraphIndex == number]
            _drop_idle_tensors(graph, signatures)
            for tensor in graph.tensors:
                tensor.buffer = place(tensor.buffer)
                if tensor.quantization and tensor.quantization.scale is None:
                    tensor.quantization = None
        for entry in self.model.metadata or []:
            entry.buffer = place(entry.buffer)
        self.model.buffers = buffers
        builder = _SharingBuilder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _require_release(self, release: str) -> None:
        """Raises the metadata's `min_runtime_version` to `release`, if it is lower."""
        for entry in self.model.metadata or []:
            if entry.name == b"min_runtime_version":
                buffer = self.model.buffers[entry.buffer]
                releases = [bytes(buffer.data).rstrip(b"\0"), release.encode()]
                latest = max(releases, key=lambda each: [*map(int, re.findall(rb"\d+", each))])
                buffer.data = np.frombuffer(latest.ljust(len(buffer.data), b"\0"), np.uint8)

    def _add_buffer(self, content: bytes) -> int:
        self.model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1


def quantization(step: ArrayLike, zero: int = 0, axis: int = 0) -> schema.QuantizationParametersT:
    """An integer stands for `step` times its distance from `zero`."""
    return schema.QuantizationParametersT(
        scale=np.ravel(step).tolist(), zeroPoint=[zero] * np.size(step), quantizedDimension=axis
    )


def _drop_idle_tensors(graph: schema.SubGraphT, signatures: list[schema.SignatureDefT]) -> None:
    lists = [
        (owner, side)
        for owner in (graph, *graph.operators)
        for side in ("inputs", "outputs", "intermediates")
        if getattr(owner, side, None) is not None
    ]
    used = sorted({int(index) for each in lists for index in getattr(*each)} - {-1})
    places = {old: new for new, old in enumerate(used)} | {-1: -1}
    graph.tensors = [graph.tensors[index] for index in used]
    for owner, side in lists:
        setattr(owner, side, [places[index] for index in getattr(owner, side)])
    for entry in (x for each in signatures for x in (*each.inputs, *each.outputs)):
        entry.tensorIndex = places[entry.tensorIndex]


class _SharingBuilder(flatbuffers.Builder):
    """Writes equal vectors of 32-bit numbers once. Shapes alone are a tenth of a small file."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[bytes, int] = {}
        self._start = self._size = 0

    def StartVector(self, elemSize: int, numElems: int, alignment: int) -> int:
        self._start, self._size = self.Offset(), 4 + 4 * numElems if elemSize == 4 else 0
        return super().StartVector(elemSize, numElems, alignment)

    def PrependUOffsetTRelative(self, off: int) -> None:
        self._size = 0  # equal bytes would point to other places
        super().PrependUOffsetTRelative(off)

    def EndVector(self, *args: Any) -> int:
        end, size, self._size = super().EndVector(*args), self._size, 0  # a string has no start
        if not size:
            return end
        first = self._written.setdefault(bytes(self.Bytes[self.head : self.head + size]), end)
        if first != end:
            self.head += end - self._start
        return first


class _AlignedBuffer(schema.BufferT):
    """The format promises data on 16-byte boundaries, which its Python writer leaves out."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
