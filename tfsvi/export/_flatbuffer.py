"""Reads and edits the graph inside a TFLite file."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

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
    ("MUL", 1): "1.5.0",
    ("NEG", 1): "1.9.0",
    ("REDUCE_MAX", 1): "1.11.0",
    ("RESHAPE", 1): "1.5.0",
    ("SELECT_V2", 1): "2.2.0",
}


class Flatbuffer:
    """Tensors are known by their index in `graph`, which `each_graph` moves along."""

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.graph = self.model.subgraphs[0]
        self._constants: dict[Any, int] = {}
        for graph in self.model.subgraphs:  # an older LiteRT gives arrays that cannot be changed
            for part in (graph, *graph.operators, *graph.tensors):
                vars(part).update(
                    {k: v.tolist() for k, v in vars(part).items() if isinstance(v, np.ndarray)}
                )

    def each_graph(self) -> Iterator[Any]:
        """The main graph, and then those of loops and branches."""
        for graph in self.model.subgraphs:
            self.graph, self._constants = graph, {}
            yield graph
        self.graph, self._constants = self.model.subgraphs[0], {}

    def name_of(self, op: Any) -> str:
        return flatbuffer_utils.opcode_to_name(self.model, op.opcodeIndex)

    def count_ops(self) -> dict[str, int]:
        names = (self.name_of(op) for graph in self.model.subgraphs for op in graph.operators)
        return dict(sorted(collections.Counter(names).items()))

    def each_op(self) -> Iterator[Any]:
        """Takes the ops out of `graph`, for a rewrite to put back or replace in turn."""
        ops, self.graph.operators = self.graph.operators, []
        return iter(ops)

    def shape(self, index: int) -> list[int]:
        shape = self.graph.tensors[index].shape
        return [] if shape is None else list(map(int, shape))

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

    def constant(self, value: Array, step: Any = None, axis: int = 0) -> int:
        """With a `step`, or one for each place on `axis`, `value` holds multiples of it."""
        key = (value.tobytes(), value.shape, value.dtype, step is None or tuple(np.ravel(step)))
        if key not in self._constants:
            buffer = schema.BufferT()
            buffer.data = np.frombuffer(key[0], np.uint8)
            self.model.buffers.append(buffer)
            tensor = schema.TensorT()
            tensor.shape = list(value.shape)
            tensor.type = getattr(schema.TensorType, value.dtype.name.upper())
            tensor.buffer = len(self.model.buffers) - 1
            if step is not None:
                tensor.quantization = quantization(step, axis=axis)
            self._constants[key] = self._add_tensor(tensor)
        return self._constants[key]

    def result(self, like: int, width: int | None = None) -> int:
        """A float32 tensor for an op to write to, with another's shape but for its `width`."""
        other, tensor = self.graph.tensors[like], schema.TensorT()
        tensor.shape, tensor.shapeSignature = other.shape, other.shapeSignature
        if width is not None:
            tensor.shape = [*other.shape[:-1], width]
            tensor.shapeSignature = other.shapeSignature and [*other.shapeSignature[:-1], width]
        return self._add_tensor(tensor)

    def tensor(self, shape: Sequence[int], dtype: str = "float32", steps: Any = None) -> int:
        """One of a fixed shape for an op to write to. `steps` is its `quantization`."""
        tensor = schema.TensorT()
        tensor.shape, tensor.quantization = list(shape), steps
        tensor.type = getattr(schema.TensorType, dtype.upper())
        return self._add_tensor(tensor)

    def like(self, index: int, shape: Sequence[int] | None = None) -> int:
        """Likewise, with another's type, and by default its shape."""
        shape = self.shape(index) if shape is None else shape
        return self.tensor(shape, self.dtype(index), self.graph.tensors[index].quantization)

    def append_reshape(self, index: int, shape: Sequence[int]) -> int:
        if self.shape(index) == list(shape):
            return index
        sizes = self.constant(np.array(shape, np.int32))
        return self.append("RESHAPE", [index, sizes], self.like(index, shape))

    def append(
        self, name: str, inputs: Sequence[int], output: int, options: Any = None, version: int = 1
    ) -> int:
        """Adds an op at the end of the graph, and returns `output`."""
        op = schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self.opcode(name, version), list(inputs), [output]
        if options is not None:
            op.builtinOptions = options
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.graph.operators.append(op)
        return output

    def append_matrix(self, index: int, width: int) -> int:
        """Adds an op that reshapes a tensor to `[-1, width]`, and returns its output."""
        other, tensor = self.graph.tensors[index], schema.TensorT()
        tensor.shape = [math.prod(other.shape) // width, width]
        tensor.shapeSignature = other.shapeSignature and [-1, width]
        shape = self.constant(np.array([-1, width], np.int32))
        return self.append("RESHAPE", [index, shape], self._add_tensor(tensor))

    def opcode(self, name: str, version: int) -> int:
        """The index of an op's code. A runtime that is too old for `version` refuses the file."""
        self._require_release(_FIRST_RELEASES.get((name, version), _OLDEST_TESTED))
        builtin = getattr(schema.BuiltinOperator, name)
        for index, code in enumerate(self.model.operatorCodes):
            if (code.builtinCode, code.version) == (builtin, version):
                return index
        code = schema.OperatorCodeT()
        code.builtinCode, code.version = builtin, version
        code.deprecatedBuiltinCode = min(
            builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        )
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1

    def add_output(self, name: str, index: int) -> None:
        entry = schema.TensorMapT()
        entry.name, entry.tensorIndex = name, index
        self.model.signatureDefs[0].outputs.append(entry)
        self.graph.outputs = [*self.graph.outputs, index]

    def add_metadata(self, name: str, content: bytes) -> None:
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer = name, len(self.model.buffers)
        buffer.data = np.frombuffer(content, np.uint8)
        self.model.buffers.append(buffer)
        self.model.metadata = [*(self.model.metadata or []), entry]

    def strip(self) -> None:
        """Drops the inner tensors' names. Ops keep even empty options, which NPU compilers read."""
        for graph in self.each_graph():
            for index in set(range(len(graph.tensors))) - {*graph.inputs, *graph.outputs}:
                graph.tensors[index].name = None

    def content(self) -> bytes:
        """The file, without what no op touches any more. Tensors get new indices."""
        buffers = [_AlignedBuffer(None)]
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
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def _require_release(self, release: str) -> None:
        """Raises the metadata's `min_runtime_version` to `release`, if it is lower."""
        for entry in self.model.metadata or []:
            if entry.name == b"min_runtime_version":
                buffer = self.model.buffers[entry.buffer]
                releases = [bytes(buffer.data).rstrip(b"\0"), release.encode()]
                latest = max(releases, key=lambda each: [*map(int, re.findall(rb"\d+", each))])
                buffer.data = np.frombuffer(latest.ljust(len(buffer.data), b"\0"), np.uint8)

    def _add_tensor(self, tensor: Any) -> int:
        tensor.name = f"added_{len(self.graph.tensors)}"
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1


def quantization(step: Any, zero: int = 0, axis: int = 0) -> Any:
    """An integer stands for `step` times its distance from `zero`."""
    steps = schema.QuantizationParametersT()
    steps.scale, steps.zeroPoint = np.ravel(step).tolist(), [zero] * np.size(step)
    steps.quantizedDimension = axis
    return steps


def options(kind: str, **fields: Any) -> Any:
    """An op's, such as `options("Concatenation", axis=1)`."""
    made = getattr(schema, f"{kind}OptionsT")()
    vars(made).update(fields)
    return made


def _drop_idle_tensors(graph: Any, signatures: list[Any]) -> None:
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


class _AlignedBuffer(schema.BufferT):
    """The format promises data on 16-byte boundaries, which its Python writer leaves out."""

    def __init__(self, data: Array | None) -> None:
        super().__init__()
        self.data = data

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
