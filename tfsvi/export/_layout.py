"""Rewrites a TFLite file so that a GPU finds each axis where the CPU does.

LiteRT's GPU code holds every tensor as batch x height x width x channels. It takes a computed
tensor's first axis for the batch, and aligns a constant by its last. So it runs a sum of
`[draws, 1, width]` and `[1, width]`, and gives wrong answers. With axes of 1 in front, up to four
in all, the two readings agree, and a CPU does the same work as before.
"""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfsvi.export._flatbuffer import Flatbuffer, Op


def op_names(text: str) -> set[str]:
    return set(text.split())


RANK = 4
COMPARISONS = op_names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
BROADCASTING = COMPARISONS | op_names("ADD DIV MAXIMUM MINIMUM MUL POW SQUARED_DIFFERENCE SUB")
SLICES = {"SLICE": (0, 1), "STRIDED_SLICE": (0, 1, 1)}  # with the arguments for an axis of 1
_REDUCTIONS = op_names("MEAN REDUCE_MAX REDUCE_MIN SUM")
_ON_ALL_INPUTS = BROADCASTING | {"CONCATENATION", "SELECT_V2"}
_ON_FIRST_INPUT = {*_REDUCTIONS, *SLICES} | op_names("""
    ABS CAST COS DEQUANTIZE ELU EXP EXPAND_DIMS FLOOR FULLY_CONNECTED GELU LEAKY_RELU LOG LOGISTIC
    NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RSQRT SIN SOFTMAX SQRT SQUARE TANH TRANSPOSE
""")


def lay_out_for_gpus(file: Flatbuffer) -> None:
    """An op that has no rule here keeps its shapes."""
    tensors = _Reshaped(file)
    for op in file.each_op():
        name, places = file.name_of(op), _data(file, op)
        shapes = [file.open_shape(index) for index in op.inputs]
        if places and _needs_four_axes(file, op, places):
            if name in ("RESHAPE", "EXPAND_DIMS"):
                tensors.share(op.outputs[0], op.inputs[0])
                continue
            wholes = _in_four_axes(file, op, shapes[places[0]])
            op.outputs = list(map(tensors.write, op.outputs, wholes))
            widest = max(places, key=lambda at: len(shapes[at]))
            for at in places:
                if not (name in BROADCASTING and at != widest and is_a_row(shapes[at], wholes[0])):
                    shapes[at] = padded(shapes[at])
        op.inputs = list(map(tensors.read, op.inputs, shapes))
        if name == "ADD":
            _put_the_widest_first(file, op)
        file.graph.operators.append(op)
    for output in file.graph.outputs:
        if output not in tensors.forms_of(output).values():
            tensors.reshape(output, output)


def padded(shape: list[int], rank: int = RANK) -> list[int]:
    return [1] * (rank - len(shape)) + shape


def is_a_row(shape: list[int], whole: list[int]) -> bool:
    """Whether a GPU broadcasts this matrix to four axes."""
    return whole[0] == 1 and shape in ([1, 1], [1, whole[-1]])


class _Reshaped:
    """Has each tensor's values in any shape, and adds a RESHAPE when an op first needs one."""

    def __init__(self, file: Flatbuffer) -> None:
        self._file = file
        self._forms: dict[int, dict[tuple[int, ...], int]] = {}

    def forms_of(self, index: int) -> dict[tuple[int, ...], int]:
        """The tensors that hold its values, by their shapes."""
        return self._forms.setdefault(index, {tuple(self._file.open_shape(index)): index})

    def share(self, index: int, source: int) -> None:
        self._forms[index] = self.forms_of(source)

    def write(self, index: int, shape: list[int]) -> int:
        if shape != self._file.open_shape(index):
            self._forms[index] = {tuple(shape): self._file.like(index, shape)}
        return self.forms_of(index)[tuple(shape)]

    def read(self, index: int, shape: list[int]) -> int:
        file, forms = self._file, self.forms_of(index)
        is_constant = file.value(index) is not None
        if index < 0 or (is_constant and len(file.shape(index)) < 2):
            return index
        if tuple(shape) not in forms:
            forms[tuple(shape)] = other = file.like(index, shape)
            if is_constant:
                file.graph.tensors[other].buffer = file.graph.tensors[index].buffer
            else:
                self.reshape(index, other)
        return forms[tuple(shape)]

    def reshape(self, index: int, output: int) -> None:
        sizes = self._file.constant(np.array(self._file.open_shape(output), np.int32))
        self._file.append("RESHAPE", [next(iter(self.forms_of(index).values())), sizes], output)


def _data(file: Flatbuffer, op: Op) -> list[int]:
    """The places of the inputs that are no arguments or weights. Empty for an op without a rule."""
    name, options = file.name_of(op), op.builtinOptions
    if name in _ON_ALL_INPUTS:
        places = list(range(len(op.inputs)))
    else:
        places = [0] if name in _ON_FIRST_INPUT else [1] if name == "SPLIT" else []
    arguments = [x for at, x in enumerate(op.inputs) if at not in places]
    shapes = [file.open_shape(x) for x in (*op.inputs, *op.outputs) if x >= 0]
    if name == "FULLY_CONNECTED":
        suits = shapes[0][-1] == shapes[1][-1]
    else:
        suits = all(file.value(x) is not None and file.dtype(x) == "int32" for x in arguments)
    suits &= all(len(shape) <= RANK and shape.count(-1) <= 1 for shape in shapes)
    suits &= file.dtype(op.outputs[0]) in ("float32", "bool") if op.outputs else False
    # A computed tensor without axes may be one whose rank is unknown.
    suits &= all(file.shape(x) or file.value(x) is not None for x in op.inputs if x >= 0)
    adds_axes = name == "STRIDED_SLICE" and (options.ellipsisMask or options.newAxisMask)
    return places if suits and not adds_axes else []


def _ranks(file: Flatbuffer, indices: list[int]) -> set[int]:
    return {len(file.shape(index)) for index in indices if index >= 0}


def _needs_four_axes(file: Flatbuffer, op: Op, places: list[int]) -> bool:
    """A matrix or a vector is fine if its first axis is one row, or any number of rows."""
    name, tensors = file.name_of(op), [*(op.inputs[at] for at in places), *op.outputs]
    if name in COMPARISONS and op.outputs[0] in file.graph.outputs:  # no GPU reshapes booleans
        return False
    computed = _ranks(file, [x for x in tensors if file.value(x) is None])
    if name in SLICES or 3 in _ranks(file, tensors) or (name in BROADCASTING and len(computed) > 1):
        return True
    shapes = [file.open_shape(index) for index in tensors]
    return name != "DEQUANTIZE" and any(len(x) == 2 and x[0] > 1 for x in shapes)


def _in_four_axes(file: Flatbuffer, op: Op, shape: list[int]) -> list[list[int]]:
    """Moves the axes that `op` names for an input of this shape, and gives its outputs' shapes."""
    name, added = file.name_of(op), RANK - len(shape)
    options = op.builtinOptions = copy.copy(op.builtinOptions)

    def moved(at: int, front: Any = (), offset: int = 0) -> list[int]:
        own = np.ravel(np.asarray(file.value(op.inputs[at])))
        values = [*front, *(own % len(shape) + offset if offset else own)]
        op.inputs[at] = file.constant(np.array(values, np.int32))
        return values

    if name in _REDUCTIONS:
        axes = np.mod(moved(1, range(added), offset=added), RANK)
        kept = [1 if axis in axes else size for axis, size in enumerate(padded(shape))]
        own = file.open_shape(op.outputs[0])
        options.keepDims = options.keepDims or not (own == kept[2:] and own[0] == 1)
        return [kept if options.keepDims else own]
    if name == "FULLY_CONNECTED":
        version = file.model.operatorCodes[op.opcodeIndex].version
        op.opcodeIndex, options.keepNumDims = file.opcode(name, max(version, 6)), True
        return [padded([*shape[:-1], file.shape(op.outputs[0])[-1]])]
    for at, value in enumerate(SLICES.get(name, ()), start=1):
        moved(at, [value] * added)
    if name == "STRIDED_SLICE":
        return [_keep_all_axes(file, op, added)]
    if name == "TRANSPOSE":
        moved(1, range(added), offset=added)
    elif name == "SPLIT":
        moved(0, offset=added)
    elif name == "CONCATENATION":
        options.axis = options.axis % len(shape) + added
    return [padded(file.open_shape(index)) for index in op.outputs]


def _keep_all_axes(file: Flatbuffer, op: Op, added: int) -> list[int]:
    """Moves a STRIDED_SLICE's masks, makes each index a range of one, and gives the shape."""
    options, shape = op.builtinOptions, [1] * added + file.open_shape(op.outputs[0])
    starts, stops = (np.array(file.value(each)) for each in op.inputs[1:3])
    dropped, options.shrinkAxisMask = options.shrinkAxisMask << added, 0
    options.beginMask = options.beginMask << added & ~dropped
    options.endMask = options.endMask << added & ~dropped
    for axis in (each for each in range(RANK) if dropped >> each & 1):
        stops[axis] = starts[axis] + 1
        options.endMask |= int(stops[axis] == 0) << axis  # the last index
        shape.insert(axis, 1)
    op.inputs[2] = file.constant(stops)
    return shape


def _put_the_widest_first(file: Flatbuffer, op: Op) -> None:
    """A GPU's ADD cannot broadcast its first computed input. If both need that, its SUB can."""
    whole = padded(file.open_shape(op.outputs[0]))
    computed = [x for x in op.inputs if file.value(x) is None]
    full = [x for x in computed if padded(file.open_shape(x)) == whole]
    if file.dtype(op.outputs[0]) != "float32" or not computed or computed[0] in full:
        return
    first, second = op.inputs if op.inputs[0] == computed[0] else op.inputs[::-1]
    if full:
        op.inputs = [second, first]
        return
    if (value := file.value(second)) is None:
        op.inputs = [first, file.append("NEG", [second], file.like(second))]
    else:
        op.inputs = [first, file.constant(-value)]
    op.opcodeIndex, op.builtinOptionsType = file.opcode("SUB", 1), schema.BuiltinOptions.SubOptions
    op.builtinOptions = schema.SubOptionsT(op.builtinOptions.fusedActivationFunction)
