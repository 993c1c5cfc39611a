"""The only use of `tf.lite.TFLiteConverter`, which TensorFlow has announced that it will remove.

`docs/architecture.md` says why LiteRT's own converter does not replace it.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import SIGNATURE_KEY, TFLiteGraph, kept_log_level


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
    return _with_separate_outputs(content)


def _with_separate_outputs(content: bytes) -> bytes:
    """Equal outputs, such as a Poisson's mean and variance, come as one tensor."""
    file = Flatbuffer(content)
    entries = file.model.signatureDefs[0].outputs
    if len(set(file.graph.outputs)) == len(entries):
        return content
    file.graph.outputs = []
    for entry in entries:
        if entry.tensorIndex in file.graph.outputs:
            factors = [entry.tensorIndex, file.constant(np.ones(1, np.float32))]
            entry.tensorIndex = file.append("MUL", factors, file.like(entry.tensorIndex))
        file.graph.outputs.append(entry.tensorIndex)
    return file.content()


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
