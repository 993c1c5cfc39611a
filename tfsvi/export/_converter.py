"""Converts a graph to a TFLite file, and mends what runtimes could not take of the result.

It is the only use of `tf.lite.TFLiteConverter`, which TensorFlow has announced that it will remove.
`docs/architecture.md` says why LiteRT's own converter does not replace it.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.schema_py_generated import ConcatenationOptionsT

from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import SIGNATURE_KEY, TFLiteGraph, kept_log_level
from tfsvi.export._layout import lay_out_for_gpus

_MOST_JOINED = 10  # inputs of Micro's CONCATENATION


def convert(graph: TFLiteGraph) -> bytes:
    """A float32 file of built-in ops."""
    with tempfile.TemporaryDirectory() as folder, kept_log_level():
        graph.save(Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=[SIGNATURE_KEY])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            content = converter.convert()
        except Exception as error:  # its ConverterError has no public name
            raise ValueError(_why_unconverted(graph, str(error))) from error
    file = Flatbuffer(content)
    is_changed = _broadcast_zeros(file) | _separate_outputs(file)
    return file.content() if is_changed else content


def _broadcast_zeros(file: Flatbuffer) -> bool:
    """Mends sums with `x * 0`, which comes as a constant whose open axes have length 0."""
    is_changed = False
    for op in file.graph.operators:
        if file.name_of(op) in ("ADD", "SUB") and 0 not in file.shape(op.outputs[0]):
            for at, index in enumerate(op.inputs):
                if 0 in (shape := file.shape(index)):
                    op.inputs[at] = file.constant(np.zeros(np.maximum(shape, 1), file.dtype(index)))
                    is_changed = True
    return is_changed


def _separate_outputs(file: Flatbuffer) -> bool:
    """Equal outputs, such as a Poisson's mean and variance, come as one tensor."""
    entries = file.model.signatureDefs[0].outputs
    if len(set(file.graph.outputs)) == len(entries):
        return False
    file.graph.outputs = []
    for entry in entries:
        if entry.tensorIndex in file.graph.outputs:
            factors = [entry.tensorIndex, file.constant(np.ones(1, np.float32))]
            entry.tensorIndex = file.append("MUL", factors, file.like(entry.tensorIndex))
        file.graph.outputs.append(entry.tensorIndex)
    return True


def _why_unconverted(graph: TFLiteGraph, said: str) -> str:
    """An error message for what the converter `said`, which lists the ops that it has left."""
    left = re.findall(r"^\ttf\.(\w+)(\(.*)", said, re.MULTILINE)
    if in_float64 := sorted({op for op, types in left if "f64>" in types}):
        names = [spec.name for spec in graph.signature.specs if spec.dtype == tf.float64]
        names += [layer.name for layer in graph.layers() if layer.compute_dtype == "float64"]
        return (
            f"`predictor` has a network that computes in float64, for which TFLite has no "
            f"{', '.join(in_float64)}. Received these inputs and layers in float64: "
            f"{list(dict.fromkeys(names))}. Build the network in float32, or export a SavedModel."
        )
    return (
        "`predictor` has a network that TFLite's built-in ops cannot run. A recurrent layer needs "
        "`batch_size` here, or `unroll=True`; otherwise replace the layer behind what the "
        "converter names, or export a SavedModel.\n"
        + (", ".join(sorted({op for op, _ in left})) or said[-1500:])
    )


def make_portable(file: Flatbuffer) -> None:
    """Replaces ops that GPUs, Micro or its older builds lack, and lays the axes out for GPUs."""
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
            elif (
                name == "ZEROS_LIKE" and file.dtype(first) == "float32"
            ):  # which NaN must not spoil
                zero, shape = file.constant(np.zeros((), np.float32)), file.open_shape(first)
                either = file.append("LESS", [first, zero], file.tensor(shape, "bool"))
                file.append("SELECT_V2", [either, zero, zero], output)
            elif name == "REDUCE_MIN" and is_fixed and file.dtype(first) == "float32":
                negated = [file.append("NEG", [first], file.like(first)), op.inputs[1]]
                peak = file.append("REDUCE_MAX", negated, file.like(output), op.builtinOptions)
                file.append("NEG", [peak], output)
            else:
                graph.operators.append(op)
    lay_out_for_gpus(file)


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
