"""Replaces the ops of our graphs that TFLite Micro lacks, or that its older builds do."""

import numpy as np
from ai_edge_litert.schema_py_generated import ConcatenationOptionsT

from tfsvi.export._flatbuffer import Flatbuffer

_MOST_JOINED = 10  # inputs of Micro's CONCATENATION


def make_portable(file: Flatbuffer) -> None:
    """For a file of fixed shapes, since Micro takes no other."""
    for graph in file.each_graph():
        for op in file.each_op():
            name, first, output = file.name_of(op), [*op.inputs, -1][0], [*op.outputs, -1][0]
            is_fixed = -1 not in file.open_shape(output)
            if name == "TILE" and is_fixed and file.shape(first) != file.shape(output):
                _append_tile(file, first, output)
            elif name == "CONCATENATION" and is_fixed:
                _append_joined(file, list(op.inputs), output, op.builtinOptions)
            elif name == "SELECT" and file.shape(first) == file.shape(output):
                file.append("SELECT_V2", op.inputs, output)
            elif name == "CAST" and [*map(file.dtype, (first, output))] == ["bool", "float32"]:
                # An older build logs that it cannot do this, and carries on with what was there.
                ends = [file.constant(np.array(each, np.float32)) for each in (1, 0)]
                file.append("SELECT_V2", [first, *ends], output)
            elif name == "REDUCE_MIN" and is_fixed and file.dtype(first) == "float32":
                negated = [file.append("NEG", [first], file.like(first)), op.inputs[1]]
                peak = file.append("REDUCE_MAX", negated, file.like(output), op.builtinOptions)
                file.append("NEG", [peak], output)
            else:
                graph.operators.append(op)


def _append_tile(file: Flatbuffer, part: int, output: int) -> None:
    for axis, size in enumerate(wanted := file.shape(output)):
        shape = file.shape(part)
        if (copies := size // shape[axis]) > 1:
            shape[axis] = size
            whole = output if shape == wanted else file.like(output, shape)
            part = _append_joined(file, [part] * copies, whole, ConcatenationOptionsT(axis))


def _append_joined(
    file: Flatbuffer, parts: list[int], output: int, how: ConcatenationOptionsT
) -> int:
    joined: dict[tuple[int, ...], int] = {}  # so that a tile makes each size of group once
    while len(parts) > _MOST_JOINED:
        groups = [tuple(parts[at : at + _MOST_JOINED]) for at in range(0, len(parts), _MOST_JOINED)]
        for group in (each for each in groups if each not in joined):
            shape = file.shape(output)
            shape[how.axis] = sum(file.shape(each)[how.axis] for each in group)
            joined[group] = file.append("CONCATENATION", group, file.like(output, shape), how)
        parts = [joined[group] for group in groups]
    return file.append("CONCATENATION", parts, output, how)
