"""What would stop a TFLite file from running whole on the GPU delegate or on TFLite Micro.

The delegate's limits follow its source, and Micro's come from running its kernels. The `Analyzer`
of TensorFlow or LiteRT is no help: in their wheels, it calls every file compatible with the GPU.
"""

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ai_edge_litert.schema_py_generated import TensorT, TensorType
from ai_edge_litert.tools.flatbuffer_utils import type_to_name

from _tfsvi_light.description import Description
from tfsvi.export import _litert, _micro
from tfsvi.export._comparison import Comparison, Tolerance
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph, Tensors
from tfsvi.export._layout import BROADCASTING, COMPARISONS, RANK, SLICES, is_a_row, op_names, padded

_ON_BOTH = COMPARISONS | op_names("""
    ABS ADD ADD_N AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION CONV_2D COS CUMSUM DEPTH_TO_SPACE
    DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EXP FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER
    HARD_SWISH LEAKY_RELU LOG LOGICAL_AND LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL
    NEG PACK PAD PADV2 PRELU REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT
    SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
""")

# The delegate reads these ops (gpu/common/model_builder.cc), and hands them to a backend, which
# may lack some (gpu/gl/kernels/registry.cc, gpu/common/selectors/operation_selector.cc).
_ON_THE_GPU = _ON_BOTH | op_names(
    "GELU ONE_HOT POW REDUCE_PROD RELU_0_TO_1 RELU_N1_TO_1 SELECT SIGN TILE"
)
_NOT_ON_OPENGL = COMPARISONS | op_names("""
    BATCH_MATMUL CAST CUMSUM GATHER LOGICAL_AND ONE_HOT REDUCE_MAX REDUCE_MIN REDUCE_PROD SELECT
    SELECT_V2 SIGN SPLIT SPLIT_V SUM TRANSPOSE UNPACK
""")
_NOT_ON_OPENCL_OR_METAL = op_names("FLOOR FLOOR_DIV FLOOR_MOD")
_GPU_TYPES = {  # other than floats, and the ops that take each
    "bool": COMPARISONS | op_names("CAST LOGICAL_AND SELECT SELECT_V2"),
    "int32": op_names("CAST GATHER ONE_HOT"),
}
_SELECTS = op_names("SELECT SELECT_V2")

_ON_MICRO = _ON_BOTH | op_names("""
    ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CEIL DYNAMIC_UPDATE_SLICE
    EMBEDDING_LOOKUP EXPAND_DIMS FILL GATHER_ND IF L2_NORMALIZATION L2_POOL_2D LOG_SOFTMAX
    LOGICAL_NOT LOGICAL_OR QUANTIZE REDUCE_ALL REVERSE_V2 ROUND SHAPE SPACE_TO_BATCH_ND SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM WHILE ZEROS_LIKE
""")
_COPIES = op_names("BROADCAST_TO IF RESHAPE SQUEEZE WHILE")
_MICRO_RARE_TYPES = {  # and the only ops that take each
    "float64": _COPIES,
    "int64": _COPIES | COMPARISONS | op_names("CONCATENATION MAXIMUM MINIMUM PACK"),
    "uint8": _COPIES,
    "uint16": _COPIES,
}
_MICRO_COMMON_TYPES = {  # and the ops that cannot give each
    "bool": op_names("GATHER PAD SELECT_V2 TRANSPOSE UNPACK"),
    "int32": op_names(
        "ABS CUMSUM FLOOR_DIV FLOOR_MOD GATHER MEAN NEG REDUCE_MAX REDUCE_MIN SELECT_V2 SUM "
        "TRANSPOSE"
    ),
}
_MICRO_RANKS = {"BROADCAST_TO": 5, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 5}
_MICRO_ROWS = 32
_OPEN = "an input's shape is open (see `batch_size`)"


class _Op(NamedTuple):
    """An op with its tensors. `computed` are those that are no constants."""

    name: str
    inputs: list[TensorT]
    outputs: list[TensorT]
    computed: list[TensorT]

    @property
    def rank(self) -> int:
        return max((len(tensor.shape or ()) for tensor in self.computed), default=0)


def find_obstacles(file: Flatbuffer) -> dict[str, list[str]]:
    """For each runtime, the reasons that its known limits give why the file does not suit it."""
    ops = list(_ops(file))
    shared = [_OPEN] if any(-1 in file.open_shape(x) for x in file.graph.inputs) else []
    for_the_gpu, for_micro = list(_for_the_gpu(ops)), list(_for_micro(ops))
    return {"gpu_delegate": shared + for_the_gpu, "tflite_micro": shared + for_micro}


def micro_verdict(
    graph: ServingGraph,
    content: bytes,
    description: Description,
    actual: Tensors,
    tolerance: Tolerance,
    known: list[str],
) -> tuple[int | None, list[str]]:
    """The arena and the obstacles by a run, which overrules the `known` ones if it can be made.

    `actual` are LiteRT's outputs for `graph.rows`.
    """
    if not graph.batch_size or _OPEN in known or not _micro.is_installed():
        return None, known
    batches = _litert.full_batches(_MICRO_ROWS, graph.batch_size) % len(actual[next(iter(actual))])
    inputs = [graph.rows[each["name"]][batches] for each in description["inputs"]]
    names = [each["name"] for each in description["outputs"]]
    try:
        arena_bytes, outputs = _micro.run(content, inputs, names)
    except _micro.RefusedError as error:
        return None, known or [f"it said: {error}"]
    expected = {name: values[batches.ravel()] for name, values in actual.items()}
    if not Comparison(graph, outputs, tolerance, expected, batches.ravel()).share <= 1:
        return None, ["its answers are not LiteRT's"]
    return arena_bytes, []


def _ops(file: Flatbuffer) -> Iterator[_Op]:
    for graph in file.model.subgraphs:
        computed = set(graph.inputs)
        for op in graph.operators:
            if (name := file.name_of(op)) != "DEQUANTIZE" or op.inputs[0] in computed:
                computed.update(op.outputs)
            yield _Op(
                name,
                inputs=[graph.tensors[index] for index in op.inputs if index >= 0],
                outputs=[graph.tensors[index] for index in op.outputs],
                computed=[graph.tensors[i] for i in (*op.inputs, *op.outputs) if i in computed],
            )


def _for_the_gpu(ops: list[_Op]) -> Iterator[str]:
    def refuses(op: _Op, tensor: TensorT, dtype: str) -> bool:
        return dtype not in ("float32", "float16") and op.name not in _GPU_TYPES.get(dtype, ())

    yield from _missing_kernels(ops, _ON_THE_GPU, refuses)
    if any(op.rank > RANK for op in ops):
        yield f"a tensor has more than {RANK} axes"
    else:
        yield from _listed("it would misread the axes of", {x.name for x in ops if _misreads(x)})
    yield from _listed("it refuses this use of", {x.name for x in ops if _is_misused(x, ops)})
    kernels = [(op.inputs[1], op) for op in ops if op.name == "BATCH_MATMUL"]
    if any(len(kernel.shape) > 2 and kernel not in op.computed for kernel, op in kernels):
        yield "its BATCH_MATMUL takes no stack of constant kernels"
    names = {op.name for op in ops}
    yield from _listed("its OpenCL and Metal backends have no", names & _NOT_ON_OPENCL_OR_METAL)
    yield from _listed("its OpenGL backend has no", names & _NOT_ON_OPENGL)
    means = [(op.inputs[0].shape, op.outputs[0].shape or [1]) for op in ops if op.name == "MEAN"]
    if any(len(x or ()) != RANK or x[-1] != y[-1] for x, y in means):
        yield "its OpenGL backend has a MEAN only over height and width"
    shapes = [tensor.shape or [] for op in ops if op.computed for tensor in op.outputs]
    if len({shape[0] for shape in shapes if len(shape) > 1}) > 1:
        yield "tensors differ in their first axis, which its OpenGL backend refuses"


def _misreads(op: _Op) -> bool:
    """Whether a GPU would refuse its shapes, or take one axis for another. See `_layout.py`."""

    def held(shape: list[int]) -> list[int]:
        return padded(shape[:1], 1) + padded(shape[1:], RANK - 1)

    if not op.computed:
        return False
    shapes, whole = [list(x.shape or ()) for x in op.inputs], list(op.outputs[0].shape or ())
    if op.name in SLICES:
        return not (3 if op.name == "SLICE" else RANK) <= len(shapes[0]) == len(whole)
    if op.name == "MEAN":
        return any(x not in (1, y) for x, y in zip(held(whole), held(shapes[0]), strict=True))
    if op.name not in BROADCASTING:
        return False
    for tensor, shape in zip(op.inputs, shapes, strict=True):
        found = held(shape) if tensor in op.computed else [1, *padded(shape)[1:]]
        if found != held(padded(shape, len(whole))):
            return True
    if op.name == "ADD" and held(list(op.computed[0].shape or ())) != held(whole):
        return True
    matrices = [x for x in shapes if len(x) == 2 < len(whole) and op.name in ("ADD", "MUL")]
    return any(len(whole) == 3 or not is_a_row(x, whole) for x in matrices)


def _is_misused(op: _Op, ops: list[_Op]) -> bool:
    """A comparison that nothing reads does not count: it ends the file, and the CPU makes it."""
    if op.name in _SELECTS:
        branches = [(list(x.shape or ()), x in op.computed) for x in op.inputs[1:]]
        whole = list(op.outputs[0].shape or ())
        return any(
            x not in ([], [1], whole) or (len(x) == 2 and not is_own) for x, is_own in branches
        )
    if op.name not in COMPARISONS:
        return False
    readers = [each.name for each in ops if op.outputs[0] in each.inputs]
    is_read_once = len(readers) <= 1 and set(readers) <= _SELECTS | {"CAST"}
    return op.inputs[0] is op.inputs[1] or not is_read_once


def _for_micro(ops: list[_Op]) -> Iterator[str]:
    def refuses(op: _Op, tensor: TensorT, dtype: str) -> bool:
        if dtype in _MICRO_RARE_TYPES:
            return op.name not in _MICRO_RARE_TYPES[dtype]
        return tensor in op.outputs and op.name in _MICRO_COMMON_TYPES.get(dtype, ())

    yield from _missing_kernels(ops, _ON_MICRO, refuses)
    for name, limit in _MICRO_RANKS.items():
        if (rank := max((op.rank for op in ops if op.name == name), default=0)) > limit:
            yield f"its {name} takes at most {limit} axes, not {rank}"
    operands = [{tensor.type for tensor in op.inputs} for op in ops]
    if any(TensorType.FLOAT16 in types for types in operands):
        yield "it takes no float16 weights"
    if any({TensorType.INT8, TensorType.FLOAT32} <= types for types in operands):
        yield "it has no int8 arithmetic on float inputs"


def _missing_kernels(
    ops: list[_Op], known: set[str], refuses: Callable[[_Op, TensorT, str], bool]
) -> Iterator[str]:
    """Names the ops that a runtime lacks, and those that it has only for other types."""
    yield from _listed("it has no", {op.name for op in ops} - known)
    refused = collections.defaultdict(set)
    for op in ops:
        for tensor in op.computed:
            if op.name in known and refuses(op, tensor, dtype := type_to_name(tensor.type).lower()):
                refused[dtype].add(op.name)
    for dtype, names in sorted(refused.items()):
        yield f"it has no {', '.join(sorted(names))} of {dtype}"


def _listed(start: str, names: set[str]) -> list[str]:
    return [f"{start} {', '.join(sorted(names))}"] if names else []
