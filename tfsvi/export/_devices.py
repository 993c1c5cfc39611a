"""What would stop a TFLite file from running whole on the GPU delegate or on TFLite Micro."""

import contextlib
import io
import re
from collections.abc import Iterator

import tensorflow as tf
from ai_edge_litert.schema_py_generated import TensorType

from tfsvi.export._flatbuffer import Flatbuffer

# The built-in ops that Micro has a kernel for.
_MICRO_OPS = frozenset(
    re.findall(
        r"\w+",
        """
        ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_ARGS
        BROADCAST_TO CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D
        DEQUANTIZE DIV ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD
        FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION
        L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR
        LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU
        REDUCE_MAX RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT
        SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
        SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV
        UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK WHILE ZEROS_LIKE
        """,
    )
)
_GPU_RANK = 4
_OPEN_SHAPE = "an input's shape is open (see `batch_size`)"


def find_obstacles(content: bytes) -> dict[str, list[str]]:
    file = Flatbuffer(content)
    inputs = [file.graph.tensors[index] for index in file.graph.inputs]
    both = [_OPEN_SHAPE] if any(-1 in (each.shapeSignature or ()) for each in inputs) else []
    return {
        "gpu_delegate": list(dict.fromkeys([*both, *_on_the_gpu(file, content)])),
        "tflite_micro": list(dict.fromkeys([*both, *_on_micro(file)])),
    }


def _on_the_gpu(file: Flatbuffer, content: bytes) -> Iterator[str]:
    """TensorFlow's analyzer shares its rules for ops with the delegate, but only prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        tf.lite.experimental.Analyzer.analyze(model_content=content, gpu_compatibility=True)
    pattern = r"Op#\d+ (\w+).*\nGPU COMPATIBILITY WARNING: (.*)"
    for op, reason in re.findall(pattern, printed.getvalue()):
        yield f"{op}: {reason.strip().rstrip('.')}"
    if any(len(each.shape or ()) > _GPU_RANK for each in file.graph.tensors):
        yield f"a tensor has more than {_GPU_RANK} axes"
    ops = [op for op in file.graph.operators if file.name_of(op) != "DEQUANTIZE"]
    results = [file.graph.tensors[index] for op in ops for index in op.outputs]
    if len({each.shape[0] for each in results if len(each.shape or ()) > 1}) > 1:
        yield "tensors differ in their first axis, which the OpenGL backend refuses"


def _on_micro(file: Flatbuffer) -> Iterator[str]:
    if missing := sorted(file.count_ops().keys() - _MICRO_OPS):
        yield f"it has no {', '.join(missing)}"
    for op in file.graph.operators:
        types = {file.graph.tensors[index].type for index in op.inputs if index >= 0}
        if TensorType.FLOAT16 in types or {TensorType.INT8, TensorType.FLOAT32} <= types:
            yield "it takes neither float16 weights nor int8 ones in a float product"
