"""What would stop a TFLite file from running whole on the GPU delegate or on TFLite Micro."""

import re
from collections.abc import Iterator

from ai_edge_litert.schema_py_generated import TensorType

from tfsvi.export._flatbuffer import Flatbuffer

# The ops that each has a kernel for. TensorFlow's `Analyzer` is no help: in its wheel, it calls
# every file compatible with the GPU.
_ON_BOTH = """
    ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTH_TO_SPACE
    DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG
    NOT_EQUAL PACK PAD PADV2 PRELU REDUCE_MAX RELU RELU6 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT
    SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV
"""
_ON_THE_GPU = """
    ATAN2 GELU ONE_HOT POW REDUCE_ALL REDUCE_ANY REDUCE_MIN REDUCE_PROD RELU_N1_TO_1 SELECT SIGN
    TILE TOPK_V2
"""
_ON_MICRO = """
    ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO EXPAND_DIMS FILL GATHER_ND
    IF L2_NORMALIZATION L2_POOL_2D LOG_SOFTMAX SHAPE SPACE_TO_BATCH_ND SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK WHILE ZEROS_LIKE
"""
_GPU_RANK = 4


def find_obstacles(file: Flatbuffer) -> dict[str, list[str]]:
    return {"gpu_delegate": list(_for_the_gpu(file)), "tflite_micro": list(_for_micro(file))}


def _for_both(file: Flatbuffer, own_ops: str) -> Iterator[str]:
    main = file.model.subgraphs[0]
    if any(-1 in (main.tensors[index].shapeSignature or ()) for index in main.inputs):
        yield "an input's shape is open (see `batch_size`)"
    if missing := sorted(file.count_ops().keys() - re.findall(r"\w+", _ON_BOTH + own_ops)):
        yield f"it has no {', '.join(missing)}"


def _for_the_gpu(file: Flatbuffer) -> Iterator[str]:
    yield from _for_both(file, _ON_THE_GPU)
    main = file.model.subgraphs[0]
    ops = [op for op in main.operators if file.name_of(op) != "DEQUANTIZE"]
    shapes = [main.tensors[index].shape or [] for op in ops for index in op.outputs]
    if any(len(shape) > _GPU_RANK for shape in shapes):
        yield f"a tensor has more than {_GPU_RANK} axes"
    if len({shape[0] for shape in shapes if len(shape) > 1}) > 1:
        yield "tensors differ in their first axis, which its OpenGL backend refuses"


def _for_micro(file: Flatbuffer) -> Iterator[str]:
    yield from _for_both(file, _ON_MICRO)
    operands = [
        {graph.tensors[index].type for index in op.inputs if index >= 0}
        for graph in file.model.subgraphs
        for op in graph.operators
    ]
    if any(TensorType.FLOAT16 in types for types in operands):
        yield "it takes no float16 weights"
    if any({TensorType.INT8, TensorType.FLOAT32} <= types for types in operands):
        yield "it has no int8 arithmetic on float inputs"
