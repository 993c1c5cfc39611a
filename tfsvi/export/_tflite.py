"""Export for LiteRT, the runtime of TFLite files."""

import os
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from tfsvi import _arguments
from tfsvi._files import replacing
from tfsvi._prediction.predictor import Predictor
from tfsvi.export._graph import SIGNATURE_KEY, ServingGraph
from tfsvi.export._report import Report, compare


def tflite(
    predictor: Predictor,
    path: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    sample_inputs: Any = None,
) -> Report:
    """Writes a TFLite file of built-in ops, runs it, and compares its answers with the predictor's.

    Args:
        predictor: What to export. Its noise goes into the file as constants.
        path: The file. It appears whole or not at all.
        batch_size: Fixes the batch size. Without it, the file takes any.
        sample_inputs: Rows for the comparison. Without them, rows are made up.
    """
    batch_size = _arguments.optional_integer("batch_size", batch_size, minimum=1)
    if Path(path).is_dir():
        raise IsADirectoryError(f"`path` is a folder. Received: {path}. Pass a file's name.")
    graph = ServingGraph(predictor, sample_inputs, batch_size)
    content = _convert(graph)
    run = Interpreter(model_content=content).get_signature_runner(SIGNATURE_KEY)
    errors = compare(predictor, graph.expected, run(**graph.rows))
    with replacing(path) as staged:
        staged.write_bytes(content)
    return graph.report(path, len(content), errors)


def _convert(graph: ServingGraph) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, signature_keys=[SIGNATURE_KEY])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            return converter.convert()
        except Exception as error:  # its ConverterError has no public name
            raise ValueError(
                "`predictor` has a network that TFLite's built-in ops cannot run. A recurrent "
                "layer needs `batch_size` here, or `unroll=True`; otherwise replace the layer "
                f"that the converter names, or export a SavedModel.\n{str(error)[-1500:]}"
            ) from error
