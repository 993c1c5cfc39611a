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
_FIRST_RELEASES = {
    ("ADD", 1): "1.5.0",
    ("BATCH_MATMUL", 1): "2.3.0",
    ("DEQUANTIZE", 2): "1.14.0",
    ("DEQUANTIZE", 3): "1.15.0",
    ("FULLY_CONNECTED", 6): "2.1.0",
    ("FULLY_CONNECTED", 9): "2.3.0",
    ("MUL", 1): "1.5.0",
    ("RESHAPE", 1): "1.5.0",
}


class Flatbuffer:
    """Tensors are known by their index in `graph`, which `each_graph` moves along."""

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.graph = self.model.subgraphs[0]
        self._constants: dict[Any, int] = {}

    def each_graph(self) -> Iterator[Any]:
        """The main graph, and then those of loops and branches."""
        for graph in self.model.subgraphs:
            self.graph, self._constants = graph, {}
            yield graph

    def name_of(self, op: Any) -> str:
        return flatbuffer_utils.opcode_to_name(self.model, op.opcodeIndex)

    def count_ops(self) -> dict[str, int]:
        names = (self.name_of(op) for graph in self.model.subgraphs for op in graph.operators)
        return dict(sorted(collections.Counter(names).items()))

    def floats(self, index: int) -> Array | None:
        """The tensor's value, if it is a float32 constant."""
        tensor = self.graph.tensors[index]
        data = self.model.buffers[tensor.buffer].data
        if index < 0 or data is None or not len(data) or tensor.type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(tensor.shape)

    def constant(self, value: Array, step: float | None = None) -> int:
        """With a `step`, `value` holds integers that stand for their multiples of it."""
        key = (value.tobytes(), value.shape, value.dtype, step)
        if key not in self._constants:
            buffer = schema.BufferT()
            buffer.data = np.frombuffer(key[0], np.uint8)
            self.model.buffers.append(buffer)
            tensor = schema.TensorT()
            tensor.shape = list(value.shape)
            tensor.type = getattr(schema.TensorType, value.dtype.name.upper())
            tensor.buffer = len(self.model.buffers) - 1
            if step is not None:
                tensor.quantization = schema.QuantizationParametersT()
                tensor.quantization.scale, tensor.quantization.zeroPoint = [step], [0]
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
        self._require_release(_FIRST_RELEASES[name, version])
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

    def add_metadata(self, name: str, content: bytes) -> None:
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer, buffer.data = (
            name,
            len(self.model.buffers),
            np.frombuffer(content, np.uint8),
        )
        self.model.buffers.append(buffer)
        self.model.metadata = [*(self.model.metadata or []), entry]

    def content(self) -> bytes:
        """The file, without the constants that no op reads any more."""
        for graph in self.each_graph():
            used = {*graph.outputs, *(index for op in graph.operators for index in op.inputs)}
            for index, tensor in enumerate(graph.tensors):
                if index not in used and self.floats(index) is not None:
                    tensor.buffer, tensor.shape, tensor.name = 0, [0], b""
        needed = {tensor.buffer for graph in self.model.subgraphs for tensor in graph.tensors}
        needed |= {entry.buffer for entry in self.model.metadata or []}
        self.model.buffers = [
            _AlignedBuffer(buffer.data if index in needed else None)
            for index, buffer in enumerate(self.model.buffers)
        ]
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


class _AlignedBuffer(schema.BufferT):
    """The format promises data on 16-byte boundaries, which its Python writer leaves out."""

    def __init__(self, data: Array | None) -> None:
        super().__init__()
        self.data = data

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
