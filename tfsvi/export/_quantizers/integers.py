"""Rewrites a trunk's ops in integers, with float32 on either side of them.

`ai-edge-quantizer` does the same, but pins another release of LiteRT.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Conv2DOptionsT

from tfsvi._utils.anonymity import roundest
from tfsvi._utils.arguments import Array
from tfsvi.export._flatbuffer import Flatbuffer, Op, quantization
from tfsvi.export._quantizers.trunk import Extent, Trunk

# How far a range reaches, as a multiple of the rows' own. For 8 bits it is about 1.26, and
# irrational: with a round one, inputs on a grid, such as pixels, fall exactly halfway between two
# steps. XNNPACK rounds such a tie to the even step and TFLite Micro away from 0, so they disagree.
_HEADROOM = {8: 2 ** (1 / 3), 16: 8.0}
_MOST_ROUNDING = 1.03
# Each op's versions for 8 and for 16 bits. An op that only moves values keeps its input's range.
_MOVING = {
    "AVERAGE_POOL_2D": (2, 3),
    "MAX_POOL_2D": (2, 3),
    "PAD": (2, 3),
    "RESHAPE": (1, 1),
    "STRIDED_SLICE": (2, 5),
}
_COMPUTING = {
    "ADD": (2, 4),
    "LEAKY_RELU": (1, 2),
    "MEAN": (2, 3),
    "MUL": (3, 4),
    "RELU": (2, 3),
    "SUB": (2, 5),
}
_VERSIONS = {
    **_MOVING,
    **_COMPUTING,
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "DEQUANTIZE": (2, 3),
    "QUANTIZE": (1, 2),
    "REDUCE_MAX": (2, 3),
    "REDUCE_MIN": (2, 3),
}
_BOUNDS = {
    ActivationFunctionType.RELU: (0, math.inf),
    ActivationFunctionType.RELU6: (0, 6),
    ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}
_UNBOUNDED = -math.inf, math.inf


class IntegerTrunk:
    """Rewrites `file` when it is made. Each float32 tensor of the trunk gets an integer twin.

    A value is `step * (integer - zero)`. Kernels have 8 bits and a step for each unit, and
    activations have `bits` and one step, from their range over the user's rows.

    Attributes:
        clip_limits: For each end of a range that can clip, the tensor `[batch]` of each row's
            extreme value, and the limit at or past which that row has clipped.
        kernels: The float32 tensors that it rounded.
    """

    def __init__(self, file: Flatbuffer, trunk: Trunk, bits: int, batch_size: int) -> None:
        self._file, self._trunk, self._bits, self._rows = file, trunk, bits, batch_size
        self._dtype = f"int{bits}"
        self._integers: dict[int, int] = {}  # by float32 tensor, its integer twin
        self._unwritten: set[int] = set()  # float32 tensors for which only the twin is computed
        self.clip_limits: dict[int, float] = {}
        self.kernels: list[int] = []
        for op in file.each_op():
            if op.outputs[0] in trunk.products:
                self._append_product(op)
            elif self._can_follow(op):
                self._append_follower(op)
            else:
                self._restore(op.inputs)
                file.graph.operators.append(op)
        self._restore(file.graph.outputs)

    def _can_follow(self, op: Op) -> bool:
        """After the last product, float32 is more exact and costs little."""
        name, output = self._file.name_of(op), op.outputs[0]
        floats = [x for x in op.inputs if self._file.dtype(x) == "float32"]
        computed = [x for x in floats if self._file.value(x) is None]
        if not (computed and self._integers.keys() >= set(computed)):
            return False
        if name in ("RESHAPE", "MAX_POOL_2D"):  # which round nothing
            return output in self._trunk.members
        return name in _MOVING | _COMPUTING and output in self._trunk.feeding

    def _append_follower(self, op: Op) -> None:
        file, name, (output,) = self._file, self._file.name_of(op), op.outputs
        inputs = [self._integer(x) if file.dtype(x) == "float32" else x for x in op.inputs]
        if name in ("ADD", "SUB"):
            op.builtinOptions.potScaleInt16 = False  # or steps must be powers of two
        if name in _MOVING:
            twin = file.like(inputs[0], file.shape(output))
            self._keep(output, self._append(name, inputs, twin, op.builtinOptions))
        else:
            bounds = (0, math.inf) if name == "RELU" else _bounds_of(op)
            twin = self._twin(output, file.shape(output), bounds)
            self._keep(output, self._append(name, inputs, twin, op.builtinOptions))
            self._check_clipping(twin, twin, bounds)

    def _append_product(self, op: Op) -> None:
        """A dense layer becomes a convolution, since older runtimes give it one step alone."""
        file, name, how = self._file, self._file.name_of(op), op.builtinOptions
        source, (output,), shape = op.inputs[0], op.outputs, file.shape(op.outputs[0])
        x, kernel = self._integer(source), np.array(file.floats(op.inputs[1]), float)
        if name == "FULLY_CONNECTED":
            units, width = kernel.shape
            lead = [self._rows, 1, math.prod(shape) // units // self._rows]
            x, kernel = file.append_reshape(x, [*lead, width]), kernel[:, None, None]
            activation = how.fusedActivationFunction
            how = Conv2DOptionsT(strideW=1, strideH=1, fusedActivationFunction=activation)
            name, shape = "CONV_2D", [*lead, units]
        axis = 0 if name == "CONV_2D" else 3
        bias = file.floats(op.inputs[2]) if len(op.inputs) > 2 else None
        bias = np.zeros(kernel.shape[axis]) if bias is None else bias
        step = file.graph.tensors[x].quantization.scale[0]
        constants = self._rounded(kernel, bias, axis, step, self._trunk.extents[source].means)
        twin = self._twin(output, shape, _bounds_of(op))
        self._append(name, [x, *constants], twin, how)
        self._check_clipping(twin, twin, _bounds_of(op))
        self._keep(output, file.append_reshape(twin, file.shape(output)))
        self.kernels.append(op.inputs[1])

    def _rounded(
        self, kernel: Array, bias: Array, axis: int, step: float, means: Array | float
    ) -> list[int]:
        """The bias makes up for what rounding the kernel adds to an average row."""
        others = tuple(each for each in range(4) if each != axis)
        # A unit of tiny weights gets a step that still lets its bias fit in 30 bits.
        least = np.maximum(np.abs(bias) / step / 2**30, 1e-20)
        steps = np.maximum(np.abs(kernel).max(others) / 127, least).astype(np.float32)
        integers = np.round(kernel / np.expand_dims(steps, others))
        if np.size(means) == kernel.shape[-1]:
            errors = integers * np.expand_dims(steps, others) - kernel
            bias = bias - np.sum(errors * means, others)
        bias = np.round(bias / (step * steps)).astype(f"int{4 * self._bits}")
        constant = self._file.constant
        return [constant(integers.astype(np.int8), steps, axis), constant(bias, step * steps)]

    def _integer(self, index: int) -> int:
        file = self._file
        if (values := file.floats(index)) is not None:
            step = float(np.abs(values).max() or 1) / np.iinfo(self._dtype).max
            return file.constant(np.round(values / step).astype(self._dtype), step)
        if index not in self._integers:
            twin = self._twin(index, file.shape(index), _UNBOUNDED)
            self._check_clipping(index, twin, _UNBOUNDED)
            self._integers[index] = self._append("QUANTIZE", [index], twin)
        return self._integers[index]

    def _twin(self, index: int, shape: list[int], bounds: tuple[float, float]) -> int:
        """An integer tensor for the range of tensor `index`, within its activation's `bounds`."""
        low, high = _range(self._trunk.extents[index], bounds, _HEADROOM[self._bits])
        if self._bits == 16:  # whose zero must be 0
            steps = quantization(max(high, -low) / 32767)
        else:
            step = (high - low) / 255
            steps = quantization(step, -128 - round(low / step))
        return self._file.tensor(shape, self._dtype, steps)

    def _check_clipping(self, index: int, twin: int, bounds: tuple[float, float]) -> None:
        """Compares tensor `index` with the ends of `twin`, unless an activation stops there."""
        file, steps = self._file, self._file.graph.tensors[twin].quantization
        (step,), (zero,), most = steps.scale, steps.zeroPoint, np.iinfo(self._dtype).max
        low, high = step * (-most - 1 - zero), step * (most - zero)
        margin = (high - low) / 510  # half a step of 8 bits
        ends = {"REDUCE_MIN": low + margin} if low - margin > bounds[0] else {}
        ends |= {"REDUCE_MAX": high - margin} if high + margin < bounds[1] else {}
        if ends and file.dtype(index) == "int16":  # which Micro cannot reduce
            coarse = file.tensor(file.shape(index), "int8", quantization(high / 127))
            index = self._append("QUANTIZE", [index], coarse)
        if len(shape := file.shape(index)) < 2 or shape[0] != self._rows:
            index = file.append_reshape(index, [self._rows, math.prod(shape) // self._rows])
        axes = file.constant(np.arange(1, len(file.shape(index)), dtype=np.int32))
        for name, limit in ends.items():
            append = file.append if file.dtype(index) == "float32" else self._append
            self.clip_limits[append(name, [index, axes], file.like(index, [self._rows]))] = limit

    def floats(self, index: int) -> int:
        """Tensor `index` in float32."""
        if self._file.dtype(index) == "float32":
            return index
        return self._append("DEQUANTIZE", [index], self._file.tensor(self._file.shape(index)))

    def _keep(self, index: int, twin: int) -> None:
        self._integers[index] = twin
        self._unwritten.add(index)

    def _restore(self, tensors: Iterable[int]) -> None:
        """Writes these float32 tensors from their twins, for an op that stays in float32."""
        for index in sorted(self._unwritten & set(tensors)):
            self._append("DEQUANTIZE", [self._integers[index]], index)
            self._unwritten.remove(index)

    def _append(self, name: str, inputs: list[int], output: int, how: Any = None) -> int:
        narrow, wide = _VERSIONS[name]
        is_wide = "int16" in map(self._file.dtype, (inputs[0], output))
        return self._file.append(name, inputs, output, how, wide if is_wide else narrow)


def _bounds_of(op: Op) -> tuple[float, float]:
    return _BOUNDS.get(getattr(op.builtinOptions, "fusedActivationFunction", None), _UNBOUNDED)


def _range(extent: Extent, bounds: tuple[float, float], headroom: float) -> tuple[float, float]:
    """From ends that are rounded outward, since each is one row's value."""
    low, high = (roundest(end, _MOST_ROUNDING * end) for end in (extent.low, extent.high))
    room = (headroom - 1) * (high - low or 1) / (1 if bounds[0] == 0 else 2)
    return max(low - room, bounds[0]), min(high + room, bounds[1])
